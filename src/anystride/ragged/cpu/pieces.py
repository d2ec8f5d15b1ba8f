"""Cutting components into pieces, and handing a kernel the table of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from anystride.core.layouts import layout_of
from anystride.core.operands import check_storage, reaches_of
from anystride.core.segments import Integers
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
        parents = numpy.repeat(numpy.arange(len(self)), counts)
        parts, lengths = self.taken(parents), lengths[parents]
        passed = (numpy.arange(len(parents)) - (numpy.cumsum(counts) - counts)[parents]) * lengths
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


def share_of(total: float, threads: int) -> tuple[int, float]:
    """How many threads so much work repays, and the work for one task."""
    threads = max(1, min(threads, int(total // _THREAD_WORK)))
    return threads, min(max(total / (12 * threads) if threads > 1 else total, _THREAD_WORK), _MOST_WORK)


def launch(
    kernel: Kernel,
    dtype: torch.dtype,
    tensors: Mapping[str, Tensor | None],
    written: Sequence[str],
    table: Integers,
    costs: Costs,
    opens: NDArray[numpy.bool_] | None,
    arguments: Mapping[str, Argument],
) -> None:
    """Run a kernel over a table, which has a row for each word. A task may begin only at a piece that `opens`."""
    names, given = list(tensors), list(tensors.values())
    layouts = {name: layout_of(x) for name, x in tensors.items() if x is not None}
    check_storage(given, reaches_of(names, layouts))
    before = numpy.cumsum(costs) - costs
    threads, share = share_of(before[-1] + costs[-1], torch.get_num_threads())
    candidates = numpy.arange(len(costs)) if opens is None else numpy.flatnonzero(opens)
    firsts = candidates[numpy.diff(before[candidates] // share, prepend=-1) > 0]
    # The costliest tasks go first, so that the threads finish together.
    work, stops = numpy.add.reduceat(costs, firsts), numpy.append(firsts[1:], len(costs))
    tasks = numpy.stack([firsts, stops], 1)[numpy.argsort(-(work // share), kind="stable")]

    origin, places = Counter(0, (0,)), dict.fromkeys(names)
    for name, x in layouts.items():
        places[name] = Placement(names.index(name), x.dtype, x.extent, origin, (0, 0, 0), x.negated, name in written)
    places["tasks"] = Placement(len(names), torch.int64, tasks.size, Counter(0, (2,)), (0, 0, 1), moved=False)
    places["pieces"] = Placement(len(names) + 1, torch.int64, table.size, origin, (0, 1, table.shape[1]), moved=False)
    grid = Grid((len(tasks),), (), min(threads, len(tasks)), int(work.max()) + 1)
    Launch(kernel, dtype, selected(), grid, {**arguments, **places})(
        *given, torch.from_numpy(tasks), torch.from_numpy(table)
    )


def entries(cell: Cell) -> Iterator[tuple[View, View]]:
    """In a kernel: the words of each of the task's pieces, and those of the piece after it, or its own again."""
    task, table = (cell.operand(name).as_view(torch.int64).part(0) for name in ("tasks", "pieces"))
    stop = task.get(0, 1)
    for number in loop(task.get(0, 0), stop):
        yield table.part(number), table.part(number + (number + 1 < stop).to(torch.int64))


def located(operand: Operand, entry: View, word: Value | int) -> Operand:
    """In a kernel: a tensor's part of a piece, from its words."""
    return replace(operand.moved(entry.get(word)), strides=(lift(0), entry.get(word + 1), entry.get(word + 2)))
