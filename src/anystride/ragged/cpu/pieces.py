"""Cutting components into pieces, and handing a kernel the table of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from anystride.core.plan import Plan
from anystride.core.segments import Integers, numbered
from anystride.jit import Direct, Grid, Kernel, Operand, Value, View, lift, loop
from anystride.ragged.geometry import COMPONENT, Geometry, Placed
from anystride.runtime.program import run_once

Costs = NDArray[numpy.float64]
"""In multiply-adds, or their equal."""

PLACE_WORDS = 3
"""A tensor's part of a table's entry: the bytes to the piece, to its next row, and to its next column."""

_THREAD_WORK, _MOST_WORK = 150_000, 2e9


@dataclass(frozen=True)
class Pieces:
    """Boxes, each within one component. Corners and sizes have a row for each label."""

    components: Integers
    corners: Integers
    sizes: Integers

    @staticmethod
    def whole(geometry: Geometry, summed: int = COMPONENT) -> "Pieces":
        """The components that are not empty, except perhaps along the label `summed`."""
        components = numpy.flatnonzero(numpy.delete(geometry.sizes, summed, 0).all(0))
        sizes = geometry.sizes.take(components, 1)
        return Pieces(components, numpy.zeros_like(sizes), sizes)

    def __len__(self) -> int:
        return len(self.components)

    def taken(self, numbers: Integers) -> "Pieces":
        return Pieces(self.components.take(numbers), self.corners.take(numbers, 1), self.sizes.take(numbers, 1))

    def cut(self, label: int, most: Integers | int, multiple: int = 1) -> "Pieces":
        """Into about equal parts no longer than `most`, which is a `multiple`. The parts of a piece stay neighbours."""
        sizes = self.sizes[label]
        if (sizes <= most).all():
            return self
        lengths = numpy.maximum(-(-sizes // (numpy.maximum(-(-sizes // most), 1) * multiple)), 1) * multiple
        counts = numpy.maximum(-(-sizes // lengths), 1)
        parents, numbers = numbered(counts)
        parts, lengths = self.taken(parents), lengths[parents]
        passed = numbers * lengths
        parts.corners[label] += passed
        parts.sizes[label] = numpy.minimum(lengths, parts.sizes[label] - passed)
        return parts

    def starts(self, placed: Placed) -> Integers:
        starts = placed.starts.take(self.components)
        for corners, strides in zip(self.corners, placed.strides, strict=True):
            if corners.any():
                starts += corners * strides.take(self.components)
        return starts

    def place(self, placed: Placed, rows: int, columns: int, itemsize: int) -> list[Integers]:
        """A tensor's words."""
        steps = [placed.strides[label].take(self.components) for label in (rows, columns)]
        return [x * itemsize for x in (self.starts(placed), *steps)]


class Listing(NamedTuple):
    table: Integers
    """A row for each word, and a column for each piece."""
    costs: Costs
    opens: NDArray[numpy.bool_]
    """The pieces at which a task may begin."""


def share_of(total: float, threads: int) -> tuple[int, float]:
    """How many threads so much work repays, and the work for one task."""
    threads = max(1, min(threads, int(total // _THREAD_WORK)))
    return threads, min(max(total / (12 * threads) if threads > 1 else total, _THREAD_WORK), _MOST_WORK)


class TableLaunch:
    """A kernel bound to a list of pieces."""

    def __init__(
        self, kernel: Kernel, dtype: torch.dtype, names: Sequence[str], listing: Listing, arguments: Mapping[str, Any]
    ) -> None:
        table, costs, opens = listing
        before = numpy.cumsum(costs) - costs
        threads, share = share_of(before[-1] + costs[-1], torch.get_num_threads())
        candidates = numpy.flatnonzero(opens)
        firsts = candidates[numpy.diff((before[candidates] / share).astype(numpy.int64), prepend=-1) > 0]
        # The costliest tasks go first, so that the threads finish together.
        work, stops = numpy.add.reduceat(costs, firsts), numpy.append(firsts[1:], len(costs))
        tasks = numpy.stack([firsts, stops], 1)[numpy.argsort(-(work // (2 * share)), kind="stable")]

        self._kernel, self._dtype, self._names, self._arguments = kernel, dtype, names, arguments
        self._work, self._threads = int(work.max()) + 1, threads
        self._tables = [torch.from_numpy(numpy.ascontiguousarray(x)) for x in (tasks, table)]

    def __call__(self, *tensors: Tensor | None) -> None:
        run_once(self._plan, (*self._tables, *tensors))

    def _plan(self, plan: Plan, tensors: Any) -> None:
        (tasks, pieces, *others), grid = tensors, Grid()
        listed = {"tasks": tasks.at(grid.axis(tasks.shape[0])), "pieces": pieces.movedim(0, 1)}
        named = {name: x and x.strided(()) for name, x in zip(self._names, others, strict=True)}
        self._kernel.launch(
            plan, grid, self._dtype, self._work, self._threads, listed=listed, **named, **self._arguments
        )


@dataclass(frozen=True, eq=False)
class Listed:
    tasks: Direct
    pieces: Direct


def entries(listed: Listed) -> Iterator[tuple[View, View]]:
    """In a kernel: the words of each of the task's pieces, and those of the piece after it, or its own again."""
    task, table = (x.as_view(torch.int64).part(0) for x in (listed.tasks, listed.pieces))
    stop = task.get(0, 1)
    for number in loop(task.get(0, 0), stop):
        yield table.part(number), table.part(number + (number + 1 < stop).to(torch.int64))


def located(operand: Operand, entry: View, word: Value | int) -> Operand:
    """In a kernel: a tensor's part of a piece, from its words."""
    return replace(operand.moved(entry.get(word)), strides=(lift(0), entry.get(word + 1), entry.get(word + 2)))
