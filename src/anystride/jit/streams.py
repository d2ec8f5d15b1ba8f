"""Fetching the next blocks of a product from memory while this one is multiplied.

A core can wait for only a few cache lines at once. So a packing loop runs at a fraction of the memory's speed with the
multipliers idle, and a long burst of prefetches stalls just the same. The microkernel asks for a few lines at a time.
"""

import enum
import functools
import operator
from dataclasses import dataclass

import torch

from anystride.jit.control import when
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Value, lift, where
from anystride.jit.views import CACHE_LINE, Region, View, local

COUNT = 3
_LINES = 8  # that `advance` asks for

_Pair = tuple[Value, Value]
_Word = enum.IntEnum("_Word", "RUNS RUN_STRIDE LENGTH STEP START DONE", start=0)
"""A stream is so many more runs, each of so many lines a step apart. Of the run at START, so many are DONE."""


@dataclass(frozen=True)
class Streams:
    """Blocks that are being fetched. One with a lower number goes first."""

    table: View

    @staticmethod
    def idle() -> "Streams":
        table = local(torch.int64, COUNT, len(_Word))
        for number in range(COUNT):
            table.set((number, _Word.RUNS), 0)
        return Streams(table)

    def start(self, number: int, block: Region, planes: Index, rows: Index, columns: Index) -> None:
        """Drop what is left of a stream, and begin on this block. Any address is allowed."""
        _start(self.table.part(number), block.address, *map(lift, (*block.strides, planes, rows, columns)))

    @property
    def active(self) -> Value:
        return functools.reduce(operator.or_, [self.table.get(n, _Word.RUNS) > 0 for n in range(COUNT)])

    def advance(self) -> None:
        number = lift(COUNT - 1)
        for earlier in reversed(range(COUNT - 1)):
            number = where(self.table.get(earlier, _Word.RUNS) > 0, earlier, number)
        stream = self.table.part(number)
        with when(stream.get(_Word.RUNS) > 0):
            runs, run_stride, length, step, start, done = map(stream.get, _Word)
            lines = Region(stream.elsewhere(start).pointer, (step,), None).at(done)
            for line in range(_LINES):
                lines.prefetch(line)
            ends = done + _LINES >= length
            stream.set(_Word.RUNS, runs - ends.to(torch.int64))
            stream.set(_Word.START, start + where(ends, run_stride, 0))
            stream.set(_Word.DONE, where(ends, 0, done + _LINES))


@Routine
def _start(stream: View, address: Value, *layout: Value) -> None:
    """The axes join a run of memory, densest first, for as long as they leave no gap. One more axis counts the runs."""
    axes = [(where(size > 1, stride, 0), size) for stride, size in zip(layout[:3], layout[3:], strict=True)]
    for a, b in ((0, 1), (1, 2), (0, 1)):
        axes[a], axes[b] = _exchanged(axes[a][0] > axes[b][0], axes[a], axes[b])
    span, runs, run_stride = lift(1), lift(1), lift(0)
    for stride, size in axes:
        joins = (runs == 1) & (stride <= span + CACHE_LINE)
        counts = ~joins & ((runs == 1) | (stride == runs * run_stride))
        span = span + where(joins, stride * (size - 1), 0)
        runs, run_stride = where(counts, runs * size, runs), where(counts & (runs == 1), stride, run_stride)
    length = (span + 2 * CACHE_LINE - 2) // CACHE_LINE
    down = (length < _LINES) & (runs > length)  # Short runs are taken side by side.
    (runs, run_stride), along = _exchanged(down, (runs, run_stride), (length, lift(CACHE_LINE)))
    empty = (layout[3] <= 0) | (layout[4] <= 0) | (layout[5] <= 0)
    for word, number in zip(_Word, (where(empty, 0, runs), run_stride, *along, address, lift(0)), strict=True):
        stream.set(word, number)


def _exchanged(condition: Value, a: _Pair, b: _Pair) -> tuple[_Pair, _Pair]:
    first = where(condition, b[0], a[0]), where(condition, b[1], a[1])
    return first, (where(condition, a[0], b[0]), where(condition, a[1], b[1]))
