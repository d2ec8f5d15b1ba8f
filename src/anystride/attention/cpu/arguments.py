"""What both kernels are given, and where a program and its tiles lie."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch

from anystride.attention.cpu.modding import ModArguments
from anystride.jit import (
    Coordinate,
    Flag,
    Float,
    Input,
    Int,
    MaybeDirect,
    MaybeInput,
    Operand,
    Tile,
    Value,
    Var,
    when,
    where,
)
from anystride.jit.parameters import Following


@dataclass(frozen=True, eq=False)
class Tiling:
    """As in `tiling.Tiling`."""

    group: Int
    query_span: Int
    key_span: Int
    tile_rows: Int
    key_block: Int
    width: Int
    value_width: Int


@dataclass(frozen=True, eq=False)
class Position:
    """Where a program lies in the space, and how much of it the program has."""

    members: Coordinate
    queries: Coordinate
    keys: Coordinate
    along_splits: Coordinate
    """Nothing, where splits have unequal numbers of programs and this one is past the end."""
    band_low: Coordinate
    band_high: Coordinate
    shift: Int
    first_key: Coordinate
    first_row: Coordinate
    rows_per_member: Int
    rows_per_query: Int


@dataclass(frozen=True, eq=False)
class Options:
    scale: Float
    from_end: Flag
    mask_rule: Int
    penalty: Float
    dropout_threshold: Int
    dropout_gain: Float


@dataclass(frozen=True, eq=False)
class Paging:
    table: MaybeDirect
    page_size: Int
    key_stride: Int
    value_stride: Int
    """Bytes from one page to the next."""


@dataclass(frozen=True, eq=False)
class Few:
    """The addresses of the routines of `few.py` for each product, or 0 where keys and values are packed."""

    times_keys: Int
    add_values: Int
    times_values: Int
    add_keys: Int
    times_results: Int


@dataclass(frozen=True, eq=False)
class Upcoming:
    """The next program's operands."""

    query: Following
    key: Following
    value: Following


@dataclass(frozen=True, eq=False)
class Scoring:
    """The arguments of both kernels."""

    query: Input
    key: Input
    value: Input
    mask: MaybeInput
    bias: MaybeInput
    seed: MaybeDirect
    sequence: MaybeDirect
    upcoming: Upcoming
    paging: Paging
    few: Few
    mods: ModArguments
    tiling: Tiling
    position: Position
    options: Options


@dataclass(frozen=True, eq=False)
class SharedTiles:
    queries: Tile
    row_numbers: Tile
    keys_transposed: Tile
    scores: Tile
    visible: Tile
    mask_tile: Tile
    bias_tile: Tile
    total: Tile


@dataclass(frozen=True, eq=False)
class ScoreTile:
    """Queries top .. top + height and keys left .. left + width, counted from the program's corner."""

    top: Value
    height: Value
    left: Value
    width: Value
    inset: Value
    """How far `left` is into the block of keys: a whole number of vectors."""


class KeyBlock(NamedTuple):
    start: Value
    length: Value
    number: Value
    """Counted from 1."""
    last: Value


Listed = enum.IntEnum("Listed", "FIRST_QUERY QUERIES FIRST_KEY KEYS FIRST_ROW NUMBER", start=0)
"""A row of the table of sequences: where one lies, dropout's number for its first row, and its own number."""


class Extent:
    """A program's queries and keys. They are a sequence from the table if there is one, or a part of the space."""

    def __init__(self, table: Operand, position: Position) -> None:
        words = {word: Var(0) for word in Listed}
        words[Listed.QUERIES].value, words[Listed.KEYS].value = position.queries, position.keys
        with when(table.present):
            for word, number in words.items():
                number.value = table.as_view(torch.int64).get(0, 0, word)
        self._first_query, self.queries, self.first_key, self.keys, self.first_row, self.number = (
            x.value for x in words.values()
        )
        self.shift = where(table.present, self.keys - self.queries, position.shift)
        self.row_factor = where(table.present, self.queries, 1)
        """With a table, the plan counts dropout's rows in heads, each of which has so many."""

    def of_queries(self, operand: Operand) -> Operand:
        return operand.at(0, self._first_query)

    def of_keys(self, operand: Operand) -> Operand:
        return operand.at(0, self.first_key)
