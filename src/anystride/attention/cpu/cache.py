"""A program's keys or values, which lie one after another or in pages, and the two products with them."""

from collections.abc import Iterator

import torch

from anystride.attention.cpu.arguments import Extent, ScoreTile, Scoring
from anystride.jit import (
    Lines,
    Operand,
    Value,
    Var,
    View,
    cases,
    constant,
    fill,
    gemm,
    lift,
    loop,
    maximum,
    minimum,
    repeat,
    when,
    where,
)
from anystride.jit.routine import call_at

_LEAD_BYTES = 8192  # by which prefetching leads reading in place


class Cache:
    """Each product reads a block that `pack` has put in scratch; or the operand, given a routine of `few.py`."""

    def __init__(self, operand: Operand, page_stride: Value, width: Value, x: Scoring, extent: Extent) -> None:
        self._paging, self._page_stride, self._first_key = x.paging, page_stride, x.position.first_key
        self._pages = x.paging.table.as_view(torch.int64).part(0).part(extent.number)
        self._operand = operand.at(0, where(x.paging.table.present, 0, extent.first_key))
        self._width, self._packs, self._shared = width, x.few.times_keys == 0, lift(operand.strides[0]) == 0
        self._planes = where(self._shared, 1, x.position.members)

    def pack(self, tiles: View, start: Value, count: Value, transposed: bool = False) -> None:
        """Members that share their keys share them in scratch too."""
        for run, before, length in self._runs(start, where(self._packs, count, 0)):
            if transposed:
                run.T.load(tiles.at(0, 0, before), self._planes, self._width, length)
            else:
                run.load(tiles.at(0, before), self._planes, length, self._width)

    def times_transposed(
        self, out: View, left: View, packed: View, routine: Value, tile: ScoreTile, member: Value, prefetch: Lines
    ) -> None:
        """out = left @ the tile's keys, transposed."""
        with cases() as case:
            with case(self._packs):
                keys = packed.part(where(self._shared, 0, member)).at(0, tile.inset)
                gemm(out, left, keys, tile.height, tile.width, self._width, prefetch=prefetch)
            with case():
                for run, before, length in self._runs(tile.left, tile.width):
                    self._in_place(routine, out.at(0, before), left, run, tile, member, length)

    def add_times(
        self, out: View, left: View, packed: View, routine: Value, tile: ScoreTile, member: Value, prefetch: Lines
    ) -> None:
        """out += left @ the tile's keys.

        It is a single addition to `out`, as `carry` counts them. So keys that are read in place are first summed apart,
        in the scratch that would have held them packed.
        """
        with cases() as case:
            with case(self._packs):
                keys = packed.part(where(self._shared, 0, member)).at(tile.inset)
                gemm(out, left, keys, tile.height, self._width, tile.width, add=True, prefetch=prefetch)
            with case():
                sums = packed.part(0)
                fill(sums, tile.height, self._width, constant(0, sums.dtype))
                for run, before, length in self._runs(tile.left, tile.width):
                    self._in_place(routine, sums, left.at(0, before), run, tile, member, length)
                for r in loop(0, tile.height):
                    for d in loop(0, self._width, out.lanes):
                        out[r, d] += sums[r, d]

    def _in_place(
        self, routine: Value, out: View, left: View, run: Operand, tile: ScoreTile, member: Value, count: Value
    ) -> None:
        """What is read next is the next member's part of these keys, or after the last member the keys that follow."""
        between_members, between_keys = map(lift, run.strides[:2])
        further = (
            where(self._planes > 1, count, maximum(lift(_LEAD_BYTES) // (4 * maximum(self._width, 1)), 8))
            * between_keys
        )
        lead = where(member + 1 < self._planes, between_members, further - member * between_members)
        call_at(routine, out, left, run.part(member), tile.height, count, self._width, lead)

    def _runs(self, start: Value, count: Value) -> Iterator[tuple[Operand, Value, Value]]:
        """Each run of these keys that lies at one stride, with the number of keys before it, and its length."""
        done, size = Var(0), self._paging.page_size
        with repeat(lambda: done.value < count):
            distance, first, length = Var(0), Var(start + done.value), Var(count - done.value)
            with when(self._paging.table.present):
                page, within = (self._first_key + first.value) // size, (self._first_key + first.value) % size
                distance.value, first.value = self._pages.get(page) * self._page_stride, within - self._first_key
                length.value = minimum(length.value, size - within)
            yield self._operand.moved(distance.value).at(0, first.value), done.value, length.value
            done.value += length.value
