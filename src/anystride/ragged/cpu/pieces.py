"""Cutting components into pieces, and handing a kernel the table of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from anystride.core.layouts import Layout
from anystride.core.operands import check_storage, reaches_of
from anystride.core.segments import Integers, numbered
from anystride.jit import Cell, Kernel, Operand, Value, View, lift, loop
from anystride.jit.launch import Argument, Counter, Grid, Launch, Placement
from anystride.jit.target import selected
from anystride.ragged.geometry import COMPONENT, Geometry, Placed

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
    """A kernel bound to a list of pieces, and to the layouts of its tensors."""

    def __init__(
        self,
        kernel: Kernel,
        dtype: torch.dtype,
        layouts: Mapping[str, Layout | None],
        written: Sequence[str],
        listing: Listing,
        arguments: Mapping[str, Argument],
    ) -> None:
        names, (table, costs, opens) = list(layouts), listing
        before = numpy.cumsum(costs) - costs
        threads, share = share_of(before[-1] + costs[-1], torch.get_num_threads())
        candidates = numpy.flatnonzero(opens)
        firsts = candidates[numpy.diff((before[candidates] / share).astype(numpy.int64), prepend=-1) > 0]
        # The costliest tasks go first, so that the threads finish together.
        work, stops = numpy.add.reduceat(costs, firsts), numpy.append(firsts[1:], len(costs))
        tasks = numpy.stack([firsts, stops], 1)[numpy.argsort(-(work // (2 * share)), kind="stable")]

        present = {name: x for name, x in layouts.items() if x is not None}
        origin, places = Counter(0, (0,)), dict.fromkeys(names)
        for name, x in present.items():
            places[name] = Placement(
                names.index(name), x.dtype, x.extent, origin, (0, 0, 0), x.negated, name in written
            )
        places["tasks"] = Placement(len(names), torch.int64, tasks.size, Counter(0, (2,)), (0, 0, 1), moved=False)
        places["pieces"] = Placement(len(names) + 1, torch.int64, table.size, origin, (0, 1, len(costs)), moved=False)
        grid = Grid((len(tasks),), (), min(threads, len(tasks)), int(work.max()) + 1)
        self._launch = Launch(kernel, dtype, selected(), grid, {**arguments, **places})
        self._reaches = reaches_of(names, present)
        self._tables = [torch.from_numpy(numpy.ascontiguousarray(x)) for x in (tasks, table)]

    def __call__(self, *tensors: Tensor | None) -> None:
        check_storage(tensors, self._reaches)
        self._launch(*tensors, *self._tables)


def entries(cell: Cell) -> Iterator[tuple[View, View]]:
    """In a kernel: the words of each of the task's pieces, and those of the piece after it, or its own again."""
    task, table = (cell.operand(name).as_view(torch.int64).part(0) for name in ("tasks", "pieces"))
    stop = task.get(0, 1)
    for number in loop(task.get(0, 0), stop):
        yield table.part(number), table.part(number + (number + 1 < stop).to(torch.int64))


def located(operand: Operand, entry: View, word: Value | int) -> Operand:
    """In a kernel: a tensor's part of a piece, from its words."""
    return replace(operand.moved(entry.get(word)), strides=(lift(0), entry.get(word + 1), entry.get(word + 2)))
