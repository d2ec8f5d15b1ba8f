"""Binds plans to the kernels, keeps them by layout, and runs them."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.gpu import arguments, backward_kernels, forward_kernels
from anystride.attention.gpu.plan import Step, Sweep, plan_backward, plan_forward, tiling_for, with_rows
from anystride.attention.problem import (
    BACKWARD_OPERANDS,
    BACKWARD_TENSORS,
    FORWARD_OPERANDS,
    FORWARD_RESULTS,
    FORWARD_TENSORS,
    Settings,
    add_gradients,
    outputs_among,
    read_sequences,
    result_layouts,
    scores_shape,
)
from anystride.attention.space import KEYS, QUERIES, TERMS, Space, packed_space, space_of
from anystride.core.allocation import allocate
from anystride.core.axes import Axis, merged
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, layouts_from, signature
from anystride.core.operands import INTEGERS, check_storage, compute_type, reaches_of
from anystride.core.operators import Results, Tensors
from anystride.core.segments import Integers, numbered
from anystride.gpu.launch import Launch
from anystride.gpu.machine import Machine, machine_for, types_for
from anystride.gpu.tiling import Tiling, side
from anystride.gpu.views import on_device, sizes_of, strides_of, view_of

_KERNELS = {
    Step.ATTEND: forward_kernels.attend,
    Step.MERGE: forward_kernels.merge_parts,
    Step.MEANS: backward_kernels.row_means,
    Step.QUERY: backward_kernels.query_gradient,
    Step.KEY: backward_kernels.key_gradients,
    Step.TERM: backward_kernels.term_gradient,
}
_TEMPORARIES = ("means", "part_result", "part_statistics")
_SCORED = ("query", "key", "value", "mask", "bias", "seed", "row")
_READ = {
    Step.ATTEND: _SCORED,
    Step.MERGE: ("part_result", "part_statistics"),
    Step.MEANS: ("result", "statistics", "grad_result"),
    **dict.fromkeys((Step.QUERY, Step.KEY, Step.TERM), (*_SCORED, "statistics", "grad_result", "means")),
}


def forward(operands: Tensors, settings: Settings, with_statistics: bool) -> Results:
    assert operands[0] is not None
    return _dense_forward(signature(operands), settings, with_statistics, machine_for(operands[0].device)).make(
        operands
    )


def backward(operands: Tensors, settings: Settings, wanted: tuple[bool, ...]) -> Results:
    assert operands[0] is not None
    return _dense_backward(signature(operands), settings, wanted, machine_for(operands[0].device)).make(operands)


def packed_forward(operands: Tensors, results: Results, settings: Settings) -> None:
    _packed(FORWARD_TENSORS, (*operands[:3], None, None, operands[3], *results), read_sequences(operands), settings)


def packed_backward(
    operands: Tensors, saved: Results, incoming: Tensor, gradients: Tensors, settings: Settings
) -> None:
    tensors = (*operands[:3], None, None, operands[3], *saved, incoming, *gradients[:3], None, None)
    _packed(BACKWARD_TENSORS, tensors, read_sequences(operands), settings)


@dataclass(frozen=True)
class _Program:
    names: Sequence[str]
    reaches: Mapping[int, tuple[str, int]]
    cleared: Sequence[str]
    """The outputs that start as zeros."""
    temporaries: Mapping[str, Layout]
    launches: Sequence[Launch]
    outputs: Sequence[Layout] = ()

    def make(self, operands: Tensors) -> Results:
        assert operands[0] is not None
        outputs = tuple([allocate(layout, operands[0].device) for layout in self.outputs])
        self.run((*operands, *outputs))
        return outputs

    def run(self, tensors: Tensors) -> None:
        check_storage(tensors, self.reaches)
        named = {name: x for name, x in zip(self.names, tensors, strict=False) if x is not None}
        for name in self.cleared:
            named[name].zero_()
        for name, layout in self.temporaries.items():
            named[name] = allocate(layout, named["query"].device)
        for launch in self.launches:
            launch(named)


@functools.lru_cache(maxsize=256)
def _dense_forward(described: Any, settings: Settings, with_statistics: bool, machine: Machine) -> _Program:
    layouts = layouts_from(FORWARD_OPERANDS, described)
    query, key, value = layouts["query"], layouts["key"], layouts["value"]
    results = result_layouts(query, value, scores_shape(query.shape, key.shape, value.shape), settings.dtype)
    layouts.update(zip(FORWARD_RESULTS[: 1 + with_statistics], results, strict=False))
    return replace(_dense(FORWARD_TENSORS, layouts, settings, machine), outputs=results[: 1 + with_statistics])


@functools.lru_cache(maxsize=256)
def _dense_backward(described: Any, settings: Settings, wanted: tuple[bool, ...], machine: Machine) -> _Program:
    layouts = layouts_from(BACKWARD_OPERANDS, described)
    gradients = add_gradients(layouts, wanted)
    return replace(_dense(BACKWARD_TENSORS, layouts, settings, machine), outputs=gradients)


def _dense(names: Sequence[str], layouts: Mapping[str, Layout], settings: Settings, machine: Machine) -> _Program:
    space = space_of(layouts, settings)
    if space.empty:
        return _Program(names, {}, outputs_among(layouts), {}, [])
    return _Binding(layouts, space, settings, machine, None).program(names)


def _packed(names: Sequence[str], tensors: Tensors, sequences: Integers, settings: Settings) -> None:
    assert tensors[0] is not None
    layouts = layouts_from(names, signature(tensors))
    lengths = {
        name: sequences[:, 3 if name in ("grad_key", "grad_value") else 1].sum() for name in outputs_among(layouts)
    }
    if 0 in layouts["result"].shape or 0 in layouts["value"].shape or not len(sequences):
        return _Program(names, {}, list(lengths), {}, []).run(tensors)
    space = packed_space(layouts, (1, layouts["query"].shape[0], layouts["key"].shape[0]), settings)
    program = _Binding(layouts, space, settings, machine_for(tensors[0].device), sequences).program(names)
    replace(program, cleared=[name for name, n in lengths.items() if n < layouts[name].shape[0]]).run(tensors)


class _Binding:
    def __init__(
        self,
        layouts: Mapping[str, Layout],
        space: Space,
        settings: Settings,
        machine: Machine,
        sequences: Integers | None,
    ) -> None:
        self._settings, self._machine, self._sequences = settings, machine, sequences
        if "grad_result" in layouts:
            self._sweeps = list(plan_backward(with_rows(space, "means", 1)))
        else:
            self._sweeps = plan_forward(space, machine, sequences is not None)
        space, wide = self._sweeps[0].space, compute_type(settings.dtype)
        self._temporaries = {
            name: Layout((math.prod(space.sizes[:KEYS]) * space.operands[name].width,), (1,), wide)
            for name in _TEMPORARIES
            if name in space.operands
        }
        self._given, self._layouts = layouts, {**layouts, **self._temporaries}
        steps = math.prod(space.sizes[:QUERIES]) * math.prod(ceil_div(n, 16) for n in space.sizes[QUERIES:])
        factors = [layouts[name].dtype for name in ("query", "key", "value")]
        counts = steps if sequences is None else 0, sum(space.sizes[QUERIES:])
        self._types = types_for(machine, settings.dtype, factors, self._layouts.values(), counts)
        mask = layouts.get("mask")
        hiding = (
            "boolean" if mask and mask.dtype == torch.bool else "lengths" if mask and mask.dtype in INTEGERS else ""
        )
        self._mask = "" if mask is None else "penalty" if settings.penalty is not None else hiding or "added"

    def program(self, names: Sequence[str]) -> _Program:
        launches, cleared = [], []
        for sweep in self._sweeps:
            space = sweep.space
            terms = [x for x in ("mask", "bias") if x in self._layouts and all(space.operands[x].along[QUERIES:])]
            term_bytes = sum(self._layouts[name].dtype.itemsize for name in terms)
            tiling = tiling_for(sweep, self._longest(space), self._types, self._machine, term_bytes)
            launches.append(Launch(_KERNELS[sweep.step], self._machine, tiling, functools.partial(self._bind, sweep)))
            if sweep.step is Step.QUERY and (space.banded or self._is_padded(space)):  # It skips some of their tiles.
                cleared += [name for name in sweep.written if name in TERMS]
        return _Program(names, reaches_of(names, self._given), cleared, self._temporaries, launches)

    def _is_padded(self, space: Space) -> bool:
        if self._mask not in ("boolean", "lengths"):
            return False
        by_query, by_key = space.operands["mask"].along[QUERIES:]
        return not by_query and (self._mask == "boolean" or not by_key)

    def _bind(self, sweep: Sweep, tiling: Tiling) -> tuple[int, Sequence[Any]]:
        space, step, settings = sweep.space, sweep.step, self._settings
        views, own, shared = self._views(sweep)
        widths = space.operands["query"].width, space.operands["value"].width
        threshold = dropout.threshold(settings.dropout_p) if settings.dropout_p else 0
        queries, keys = space.sizes[QUERIES:]
        band = min(space.low, keys), max(space.high, -queries)
        sizes = arguments.Sizes(own, shared, queries, keys, *widths, *band, threshold)
        slices = ceil_div(widths[1] if step is Step.MERGE else max(widths), tiling.depth)
        depths = side(widths[0], tiling.depth), side(widths[1], tiling.depth)
        flags = settings.softcap is not None, space.banded, self._is_padded(space)
        types = self._types.summing(self._terms(sweep, math.prod(shared)))
        mode = arguments.Mode(types, tiling, *depths, slices, self._mask, *flags)

        table, blocks = None, ceil_div(keys if step is Step.KEY else queries, tiling.rows)
        if self._sequences is not None:
            owners, numbers = numbered(-(-self._sequences[:, 3 if step is Step.KEY else 1] // tiling.rows))
            rows = self._sequences[owners]
            listed = numpy.column_stack([rows, rows[:, 0] * self._given["query"].shape[1], numbers])
            listed = listed[numpy.argsort(rows[:, 1 if step is Step.KEY else 3], kind="stable")]  # The last go first.
            table, blocks = on_device(listed, self._machine.device), len(listed)
        each = {Step.ATTEND: slices * shared[0], Step.MEANS: 1}.get(step, slices)
        if step is Step.TERM:
            by_query, by_key = space.operands[sweep.written[0]].along[QUERIES:]
            blocks, each = blocks if by_query else 1, ceil_div(keys, tiling.columns) if by_key else 1
        reals = (
            settings.scale_for(widths[0]),
            settings.softcap or 1,
            settings.penalty or 0,
            dropout.gain(settings.dropout_p),
        )
        scalars = () if step in (Step.MERGE, Step.MEANS) else map(float, reals)
        return sweep.points * blocks * each, (views, sizes, table, blocks, *scalars, mode)

    def _longest(self, space: Space) -> Sequence[int]:
        """Queries and keys of one sequence."""
        return space.sizes[QUERIES:] if self._sequences is None else list(map(int, self._sequences[:, 1::2].max(0)))

    def _terms(self, sweep: Sweep, shared_points: int) -> int:
        """How many a program sums into one number."""
        queries, keys = self._longest(sweep.space)
        if sweep.step is Step.TERM:
            by_query, by_key = sweep.space.operands[sweep.written[0]].along[QUERIES:]
            return shared_points * (1 if by_query else queries) * (1 if by_key else keys)
        if sweep.step is Step.ATTEND:  # whose shared axis cuts the keys into parts
            return keys // shared_points
        return shared_points * {Step.QUERY: keys, Step.KEY: queries}.get(sweep.step, 0)

    def _views(self, sweep: Sweep) -> tuple[arguments.Views, tuple[int, ...], tuple[int, ...]]:
        """With the sizes of the own axes and of the shared ones."""
        space = sweep.space
        names = [name for name in (*_READ[sweep.step], *sweep.written) if name in space.operands]
        axes = [
            Axis(n, tuple([space.operands[x].along[a] for x in names])) for a, n in enumerate(space.sizes[:QUERIES])
        ]
        own, shared = (merged(x for n, x in enumerate(axes) if (n in sweep.own) == side) for side in (True, False))
        views: dict[str, Any] = {}
        for position, name in enumerate(names):
            (query, key), feature = space.operands[name].along[QUERIES:], space.operands[name].feature
            groups = strides_of(own, position), strides_of(shared, position)
            if name == "row":
                views[name] = arguments.Strides(*groups, query, None, 0)
            else:
                role = name.removeprefix("part_")
                strides = arguments.Strides(*groups, query or None, key or None, feature)
                views[role if sweep.step is Step.ATTEND else name] = view_of(name, self._layouts[name], strides)
        return arguments.Views(**views), sizes_of(own), sizes_of(shared)
