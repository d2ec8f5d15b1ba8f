"""What a plan can know of a ragged call without reading its offsets, and the launch that reads them."""

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from anystride.core.division import THREAD_WORK, ceil_div, threads_for
from anystride.core.plan import Buffer, Frame, Plan
from anystride.core.symbolic import bucket, sym_max, sym_min
from anystride.jit import Grid
from anystride.ragged.cpu.components import HEADS, TILE_COST, Form, Status, Word, measure
from anystride.ragged.geometry import COMPONENT, Term, Terms, count_components, geometry_of

Field = tuple[int, int]
"""A word of a component's row, and a factor."""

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

    def longest(self, labels: Iterable[int]) -> int:
        """The label along which an average component is longest: the first of equals, or COMPONENT if there is none."""

        def average(label: int) -> int:
            size: int = self._sizes.get(label, _GUESSED_SIZE)
            return size // sym_max(self.count, 1) if label in self._packed else size

        return max(labels, key=average, default=COMPONENT)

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
    ) -> tuple[dict[str, Any], Buffer, Buffer]:
        """Plan the check of the offsets, and the filling of what no component covers.

        The kernel knows the tensors by their places in `keys`, and the labels by theirs in `axes`. Returns its
        `Components`, so many counters at zero, and so many spare bytes.
        """
        width, forms, places = Word.SIZES + len(axes), [], []
        sizes = [(axis, Word.ONE, 1) for axis, label in enumerate(axes) if label not in self.labels]
        for key in keys:
            term = self.terms.get(key)
            forms.append(_form(term, width))
            start, fields = self._fields(key, width) if term else ((Word.ONE, 0), {})
            strides = [fields[label][1] if label in fields else (Word.ONE, 0) for label in axes]
            itemsize = term.tensor.dtype.itemsize if term else 0
            places.append([number for word, factor in (start, *strides) for number in (word, factor * itemsize)])
            sizes += [(axes.index(label), *size) for label, (size, _) in fields.items()]
            width += 0 if not term or not term.table else 1 + 2 * len(term.labels) if term.is_flat else 2

        spare_start = ceil_div(Status.COUNTERS + counters, 8) * 8  # on a cache line
        table_start = spare_start + ceil_div(spare, 8)
        workspace = plan.workspace((table_start + (self.count + 1) * width,), torch.int64)
        components = {
            "table": workspace.strided((width, 1), table_start),
            "count": self.count,
            "free_axes": free_axes,
            "head_axes": len(axes) - HEADS,
            "places": places,
        }
        tables = [_as_matrix(self.terms[key].table) if key in self.terms else None for key in keys]
        measure.launch(
            plan,
            Grid(),
            torch.float32,
            1,
            components=components,
            **dict(zip(("first", "second", "third", "fourth"), tables, strict=True)),
            forms=forms,
            sizes=sorted(sizes, key=lambda size: size[0]),
            size_count=len(sizes),
            pads=self._padding is not None,
            report=workspace,
            counters=counters,
        )
        self._act_on_report(plan, workspace.address)
        memory = replace(workspace, dtype=torch.uint8).strided((1,), 8 * spare_start)
        return components, workspace.strided((1,), Status.COUNTERS), memory

    def _fields(self, key: str, place: int) -> tuple[Field, dict[int, tuple[Field, Field]]]:
        """A tensor's start, and its size and stride along each label. Its table's words lie at `place` in a row."""
        term, fields = self.terms[key], {}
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


def _form(term: Term | None, place: int) -> list[int]:
    if not term or not term.table:
        return [Form.DENSE, 0, 0, 0, 0]
    form = Form.FLAT if term.is_flat else Form.OFFSETS if len(term.table.shape) == 1 else Form.SEGMENTS
    limit = term.tensor.shape[0 if term.is_flat else term.packed]
    return [form, term.table.dtype.itemsize, place, len(term.labels), limit]


def _as_matrix(table: Buffer | None) -> Buffer | None:
    return table and table.strided((*table.strides, 0)[:2])
