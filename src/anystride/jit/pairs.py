"""The loader of the paired format, in which a word holds two bfloat16 from neighbouring rows."""

import functools
from dataclasses import replace

import torch

from anystride.jit import compiler, transfer
from anystride.jit.control import cases, loop, when
from anystride.jit.conversion import encode
from anystride.jit.routine import Routine
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, lift, minimum, where
from anystride.jit.views import View, local

_STAGED_ROWS, _STAGED_COLUMNS = 16, 32
_AHEAD = 16  # rows by which prefetching leads loading


@Routine
def _load_pairs(
    operand: View,
    tiles: View,
    planes: Value,
    rows: Value,
    columns: Value,
    cold: Value,
    *,
    stored: torch.dtype,
    negated: bool,
) -> None:
    """tiles[:planes, r, :columns] = rows 2r and 2r + 1 of the operand, rounded. An odd last row is paired with 0."""
    plane_stride, row_stride, column_stride = map(lift, operand.strides)
    with cases() as case:
        if stored == torch.bfloat16 and not negated:
            with case((row_stride == 2) & (rows & 1 == 0)):  # The words are there already.
                words = replace(operand, strides=(plane_stride, lift(4), column_stride), dtype=torch.float32)
                transfer.load(words, tiles, planes, rows >> 1, columns, cold, stored=torch.float32, negated=False)
            with case(column_stride == 2):
                for plane in loop(0, planes):
                    _interleave(operand.part(plane).dense(), tiles.part(plane), rows, columns, cold)
        with case():
            staged = local(torch.float32, 1, _STAGED_ROWS, _STAGED_COLUMNS).with_any_strides()
            for plane in loop(0, planes):
                for left in loop(0, columns, _STAGED_COLUMNS):
                    for top in loop(0, rows, _STAGED_ROWS):
                        shape = minimum(_STAGED_ROWS, rows - top), minimum(_STAGED_COLUMNS, columns - left)
                        block = operand.at(plane, top, left)
                        transfer.load(block, staged, lift(1), *shape, cold, stored=stored, negated=negated)
                        _round(staged.part(0), tiles.part(plane).at(top >> 1, left), *shape)


def paired_words(first: Value, second: Value, has_second: Value) -> Value:
    return (first.to(torch.int32) | where(has_second, second.to(torch.int32) << 16, 0)).bits_as(torch.float32)


def _interleave(source: View, tile: View, rows: Value, columns: Value, cold: Value) -> None:
    lanes, lead = tile.lanes, where(cold, _AHEAD, 0)
    whole = columns & -lanes
    for r in loop(0, rows, 2):
        both = r, minimum(r + 1, rows - 1)

        def pair(c: Value, count: Index | None = None, r: Value = r, both: tuple[Value, Value] = both) -> None:
            first, second = (source.at(row, c).read(lanes, count) for row in both)
            tile[r >> 1, c] = paired_words(first, second, r + 1 < rows)

        for c in loop(0, whole, lanes):
            source.prefetch(r + lead + (c // lanes & 1), c)  # A line holds two vectors' worth of a row.
            pair(c)
        with when(whole < columns):
            pair(whole, columns - whole)


def _round(staged: View, tile: View, rows: Value, columns: Value) -> None:
    for r in loop(0, rows, 2):
        for c in loop(0, columns, tile.lanes):
            first, second = (encode(staged[row, c], torch.bfloat16) for row in (r, minimum(r + 1, rows - 1)))
            tile[r >> 1, c] = paired_words(first, second, r + 1 < rows)


@functools.cache
def loader(stored: torch.dtype, negated: bool, target: Target) -> int:
    """The address of the routine that loads operands of this kind."""
    types = transfer.block_types(stored, torch.float32, target)
    return compiler.link(_load_pairs.compile(types, target, stored=stored, negated=negated))
