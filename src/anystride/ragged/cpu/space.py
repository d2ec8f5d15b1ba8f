"""What a plan can know of a ragged call without reading its offsets, and the launch that reads them."""

import ctypes
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from anystride.attention.segments import as_matrix, form_of
from anystride.core import allocation
from anystride.core.division import THREAD_WORK, ceil_div, threads_for
from anystride.core.layouts import Layout
from anystride.core.plan import Buffer, Frame, Plan
from anystride.core.symbolic import bucket, sym_max, sym_min
from anystride.jit import Grid
from anystride.ragged.cpu.components import FLAT, HEADS, TILE_COST, Status, Word, measure
from anystride.ragged.geometry import COMPONENT, Term, Terms, count_components, geometry_of

Field = tuple[int, int]
"""A word of a component's row, and a factor."""
_ZERO: Field = Word.ONE, 0

TASKS_PER_THREAD = 16
_TASK_WORK = 2_000_000_000  # the most, so that Ctrl-C is answered
_UNBOUNDED, _GUESSED_SIZE = 1 << 30, 64  # for a size that only a flat tensor's table holds
_Report = ctypes.c_int64 * Status.COUNTERS


class Space:
    """The labels of a call. Its last term is the result."""

    def __init__(self, terms: Terms, padding: float | None = None) -> None:
        self.terms, self._padding = terms, padding
        self.count = count_components(terms.values(), padding is not None)
        self.moving = {key: self._moving(term) for key, term in terms.items()}
        """The labels along which each tensor varies."""
        self.labels = sorted({label for labels in self.moving.values() for label in labels})
        self._packed = {x.labels[x.packed] for x in terms.values() if x.table and not x.is_flat}
        self._sizes = {
            label: term.tensor.shape[term.labels.index(label)]
            for key, term in terms.items()
            for label in self.moving[key]
            if not term.is_flat
        }

    def _moving(self, term: Term) -> list[int]:
        def broadcasts(axis: int) -> bool:
            return self._padding is None and not term.is_flat and axis != term.packed and term.tensor.shape[axis] == 1

        return [label for axis, label in enumerate(term.labels) if label != COMPONENT and not broadcasts(axis)]

    def bound(self, label: int) -> int:
        """No component is longer than this along the label."""
        return 1 if label not in self.labels else self._sizes.get(label, _UNBOUNDED)

    def average(self, label: int) -> int:
        """Of the components' lengths along a label."""
        size: int = self._sizes.get(label, _GUESSED_SIZE)
        return size // sym_max(self.count, 1) if label in self._packed else size

    def longest(self, labels: Iterable[int]) -> int:
        """The label along which an average component is longest: the first of equals, or COMPONENT if there is none."""
        return max(labels, key=self.average, default=COMPONENT)

    def component_stride(self, key: str) -> int:
        """In a dense tensor, the elements from one component to the next."""
        term = self.terms[key]
        if term.table or COMPONENT not in term.labels or term.tensor.shape[term.labels.index(COMPONENT)] == 1:
            return 0
        return term.stride(COMPONENT)

    def work(self, per_element: int) -> int:
        """An upper bound on the multiply-adds."""
        elements = [math.prod(term.tensor.shape) for term in self.terms.values()]
        work: int = per_element * sum(elements) + TILE_COST * self.count
        if "first" not in self.terms:
            return work
        if len(self._sizes) == len(self.labels) and len(self._packed) < 2:
            return work + math.prod(self._sizes.values(), start=1 if self._packed else self.count)
        # Matrices of a, b and c elements have a product of √(abc) multiply-adds, and a sum of products has no more.
        return work + math.isqrt(math.prod(map(bucket, (*elements[:2], elements[-1]))))

    def measure(
        self, plan: Plan, keys: Sequence[str], axes: Sequence[int], free_axes: int, counters: int = 0, spare: int = 0
    ) -> tuple[dict[str, Any], Buffer]:
        """Plan the check of the offsets, and the filling of what no component covers.

        The kernel knows the tensors by their places in `keys`, and the labels by theirs in `axes`. Returns its
        `Components`, whose report has so many counters at zero, and so many spare bytes.
        """
        tables = {term.table.slot: term for term in self.terms.values() if term.table}
        width, starts, forms = Word.SIZES + len(axes), {}, []
        for slot, term in tables.items():
            limit = sym_min(*[_limit(x) for x in self.terms.values() if x.table and x.table.slot == slot])
            forms.append(
                [
                    FLAT if term.is_flat else form_of(term.table),
                    term.table.dtype.itemsize,
                    width,
                    len(term.labels),
                    limit,
                ]
            )
            starts[slot], width = width, width + (1 + 2 * len(term.labels) if term.is_flat else 2)
        sizes: list[tuple[int, int, int]] = [(n, Word.ONE, 1) for n, x in enumerate(axes) if x not in self.labels]
        places = []
        for key in keys:
            start, fields = self._fields(key, starts) if key in self.terms else (_ZERO, {})
            strides = [fields[label][1] if label in fields else _ZERO for label in axes]
            itemsize = self.terms[key].tensor.dtype.itemsize if key in self.terms else 0
            places.append([number for word, factor in (start, *strides) for number in (word, factor * itemsize)])
            sizes += [own for label, (size, _) in fields.items() if (own := (axes.index(label), *size)) not in sizes]

        spare_start = ceil_div(Status.COUNTERS + counters, 8) * 8  # on a cache line
        table_start = spare_start + ceil_div(spare, 8)
        workspace = _workspace(plan, table_start + (self.count + 1) * width)
        components = {
            "table": workspace.strided((width, 1), table_start),
            "report_offset": -8 * table_start,
            "count": self.count,
            "free_axes": free_axes,
            "head_axes": len(axes) - HEADS,
            "places": places,
        }
        matrices = [as_matrix(term.table) for term in tables.values()]
        measure.launch(
            plan,
            Grid(),
            torch.float32,
            1,
            components=components,
            **dict(itertools.zip_longest(("first", "second", "third", "fourth"), matrices)),
            forms=forms,
            form_count=len(forms),
            sizes=sorted(sizes, key=lambda size: size[0]),
            size_count=len(sizes),
            pads=self._padding is not None,
            counters=counters,
        )
        self._act_on_report(plan, workspace.address)
        memory = replace(workspace, dtype=torch.uint8).strided((1,), 8 * spare_start)
        return components, memory

    def _fields(self, key: str, places: dict[int, int]) -> tuple[Field, dict[int, tuple[Field, Field]]]:
        """A tensor's start, and its size and stride along each label. `places` locate the tables in a row."""
        term, fields = self.terms[key], {}
        place = places[term.table.slot] if term.table else 0
        for label in self.moving[key]:
            axis = term.labels.index(label)
            if term.is_flat:
                fields[label] = (place + 1 + axis, 1), (place + 1 + len(term.labels) + axis, term.tensor.strides[0])
            else:
                size = (place + 1, 1) if axis == term.packed else (Word.ONE, term.tensor.shape[axis])
                fields[label] = size, (Word.ONE, term.tensor.strides[axis])
        if not term.table:
            return (Word.INDEX, self.component_stride(key)), fields
        return (place, term.tensor.strides[0 if term.is_flat else term.packed]), fields

    def _act_on_report(self, plan: Plan, address: int) -> None:
        result, pads = list(self.terms.values())[-1].tensor, self._padding is not None
        terms, padding = plan.filler(list(self.terms.items())), plan.filler(self._padding if pads else 0)
        slot, elements = result.slot, plan.place(math.prod(result.shape))

        def step(frame: Frame, tensors: list[Any]) -> None:
            report = _Report.from_address(frame[address])
            if report[0]:
                geometry_of(dict(terms(frame, tensors)), pads)  # which raises, and names the component
                raise ValueError("the tensors' components differ in size, but equal sizes are expected")
            if report[1] < frame[elements]:
                tensors[slot].fill_(padding(frame, tensors))

        plan.steps.append(step)


def divide(work: int, threads: int) -> tuple[int, int]:
    """How many threads so much work repays, and into how many tasks it is cut."""
    threads = threads_for(work, threads)
    for_balance = sym_min(work // THREAD_WORK, TASKS_PER_THREAD * threads) if threads > 1 else 1
    return threads, sym_max(for_balance, work // _TASK_WORK)


def _limit(term: Term) -> int:
    """The length of the axis, or of the buffer, that the tensor's table divides."""
    length: int = term.tensor.shape[0 if term.is_flat else term.packed]
    return length


def _workspace(plan: Plan, words: int) -> Buffer:
    """As `plan.workspace`, but only for kernels. Making a tensor of it would take as long as a small product."""
    buffer, size = plan.given(Layout((words,), (1,), torch.int64)), plan.place(8 * words)
    assert buffer is not None
    address = buffer.address

    def reserve(frame: Frame, tensors: list[Any]) -> None:
        tensors.append(None)
        frame[address] = allocation.partials.reserve(frame[size])

    plan.steps.append(reserve)
    return buffer
