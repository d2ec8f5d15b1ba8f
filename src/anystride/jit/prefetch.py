"""Fetching a block of an operand while a product runs, so that the tile loader finds it in the cache.

A tile of a large matrix is many short runs of memory, too short for the processor to see coming.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from anystride.jit.control import Var, loop
from anystride.jit.function import POINTER
from anystride.jit.values import Index, Value, lift, maximum, minimum, where
from anystride.jit.views import CACHE_LINE, Region, View


@dataclass(frozen=True, eq=False)
class Lines:
    """The cache lines that hold `memory[:runs, :length]`."""

    memory: View
    runs: Index
    length: Index

    @staticmethod
    def none() -> Lines:
        return Lines(View(POINTER(None), (lift(0), lift(0)), None, torch.uint8), 0, 0)

    @staticmethod
    def of(block: Region, plane: Value, planes: Value, rows: Value, columns: Value) -> Lines:
        """One plane's share of the lines of a block. Planes that lie in the same lines divide those among them."""
        plane_stride, row_stride, column_stride = map(lift, block.strides)
        by_rows = (row_stride > column_stride) | (row_stride == 0)
        runs, run_stride = where(by_rows, rows, columns), where(by_rows, row_stride, column_stride)
        count, stride = where(by_rows, columns, rows), where(by_rows, column_stride, row_stride)
        runs = where((run_stride == 0) | (rows <= 0), 0, runs)

        shared = plane_stride < stride
        share = where(shared, (runs + planes - 1) // planes, runs)
        offset = plane * where(shared, share * run_stride, plane_stride)
        step = maximum(stride, CACHE_LINE)
        length = minimum(count, (count * stride + CACHE_LINE - 1) // step + 1)  # one more, since runs aren't aligned
        return Lines(View(block.moved(offset).pointer, (run_stride, step), None, torch.uint8), share, length)


class Prefetcher:
    """Spreads the fetching of some lines evenly over about `calls` calls of `advance`."""

    def __init__(self, lines: Lines, calls: Value) -> None:
        self._lines = lines
        self._left, self._run, self._line = Var(lift(lines.runs) * lines.length), Var(0), Var(0)
        self._pace = self._left.value // maximum(calls, 1) + 1

    def advance(self) -> None:
        count = minimum(self._pace, self._left.value)
        for _ in loop(0, count):
            self._lines.memory.prefetch(self._run.value, self._line.value)
            ends = self._line.value + 1 == self._lines.length
            self._run.value += ends.to(torch.int64)
            self._line.value = where(ends, 0, self._line.value + 1)
        self._left.value -= count
