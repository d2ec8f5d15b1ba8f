"""Binding sweeps to the kernels."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anystride.attention import dropout
from anystride.attention.gpu import arguments, backward_kernels, bias_kernel, forward_kernels, mods, panels
from anystride.attention.gpu.plan import (
    SPLIT_COUNTERS,
    Step,
    Sweep,
    plan_backward,
    plan_forward,
    tiling_for,
    with_split_k,
)
from anystride.attention.mods import Mod, captured_sums, table_of
from anystride.attention.problem import Settings
from anystride.attention.space import BIASES, COUNTERS, GRAD_CAPTURED, KEYS, QUERIES, Space
from anystride.core.axes import Axis, merged
from anystride.core.division import ceil_div
from anystride.core.layouts import dense
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Plan
from anystride.core.splitk import add_partials
from anystride.core.symbolic import sym_max, sym_min
from anystride.gpu.launch import Launch
from anystride.gpu.machine import INTERPRETED, machine_for, types_for
from anystride.gpu.segments import segments_of
from anystride.gpu.tiling import Tiling, side
from anystride.gpu.views import sizes_of, strides_of, view_of

_KERNELS = {
    Step.ATTEND: forward_kernels.attend,
    Step.MERGE: forward_kernels.merge_parts,
    Step.DELTA: backward_kernels.row_deltas,
    Step.QUERY: backward_kernels.query_gradient,
    Step.KEY: backward_kernels.key_gradients,
    Step.BIAS: bias_kernel.bias_gradient,
}
QUICK_LENGTH = 128
"""The fewest queries and keys for which a quick loop is worth compiling."""

_TEMPORARIES = ("delta", "part_result", "part_statistics")
_COUNTED = ("row", *COUNTERS, *SPLIT_COUNTERS)
_SCORED = ("query", "key", "value", "mask", "bias", "seed", *_COUNTED)
_READ = {
    Step.ATTEND: (*_SCORED, "sinks"),
    Step.MERGE: ("part_result", "part_statistics"),
    Step.DELTA: ("result", "statistics", "grad_result", "grad_statistics"),
    **dict.fromkeys((Step.QUERY, Step.KEY, Step.BIAS), (*_SCORED, "statistics", "grad_result", "delta")),
}
_Viewed = tuple[arguments.Views, tuple[int, ...], tuple[int, ...]]
"""A sweep's views, with the sizes of its own axes and of the shared ones."""


def attend(plan: Plan, tensors: Mapping[str, Buffer], space: Space, settings: Settings) -> None:
    short = GRAD_CAPTURED in space.operands and all(space.operands[GRAD_CAPTURED].along[QUERIES:])
    with captured_sums(plan, tensors, 1, short, settings) as sums:
        Binding(plan, tensors, sums, space, settings, None).launch()


class Binding:
    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Buffer],
        sums: Mapping[int, Buffer],
        space: Space,
        settings: Settings,
        longest: Sequence[int] | None,
    ) -> None:
        """`longest` bounds the queries and keys of a packed sequence."""
        machine = machine_for(plan.device)
        self._plan, self._settings, self._machine = plan, settings, machine
        self._sums, self._packed, self._mask = sums, longest, settings.mask_rule(tensors.get("mask"))
        self._slow, modded = panels.slow_biases(space, tensors), bool(settings.score_mod or settings.mask_mod)
        factors = [tensors[name].dtype for name in ("query", "key", "value")]
        counts = self._counts(space, tensors["query_segments"].shape[0] if longest else 0)
        types = types_for(machine, settings.dtype, factors, tensors.values(), counts, usual="tf32x3")
        self._types = types._replace(flushes=not modded)
        two_loops = machine.nvidia or INTERPRETED  # AMD's compiler aborts on some kernels that have them.
        self._quick = two_loops and types.coarse and not modded and sym_min(*self._longest(space)) >= QUICK_LENGTH
        if "grad_result" in tensors:
            sweeps = plan_backward(space, self._quick, self._slow)
            self._sweeps = [x if longest else with_split_k(x, machine, self._slow) for x in sweeps]
        else:
            self._sweeps = plan_forward(space, machine, longest is not None)
        self._given, self._tensors = tensors, {**tensors, **self._temporaries()}

    def _counts(self, space: Space, sequences: int) -> Sequence[int]:
        """The greatest numbers that the kernels count to, other than offsets into the tensors."""
        batch, lengths = math.prod(space.sizes[:QUERIES]), space.sizes[QUERIES:]
        steps = 0 if self._packed else batch * math.prod(ceil_div(n, 16) for n in lengths)
        padded = math.prod(n + panels.UNIT for n in lengths) if self._slow else 0
        return steps, sum(lengths), 2 * batch * lengths[0], padded, sequences * batch * 128

    def _temporaries(self) -> dict[str, Buffer]:
        space, dtype = self._sweeps[0].space, compute_type(self._settings.dtype)
        rows = math.prod(space.sizes[:KEYS])
        sizes = {name: rows * space.operands[name].width for name in _TEMPORARIES if name in space.operands}
        sizes |= {name: x.splits * x.space.operands[name].along[0] for x in self._sweeps for name in x.partials}
        return {name: self._plan.empty(dense((size,), dtype)) for name, size in sizes.items()}

    def launch(self) -> None:
        slow = [{name: self._tensors[name] for name in self._names(x) if name in self._slow} for x in self._sweeps]
        cuts = list(map(panels.panels_for, self._sweeps, slow))
        scratch = panels.scratch_for(self._plan, list(filter(None, cuts)), self._tensors)
        for sweep, cut in zip(self._sweeps, cuts, strict=True):
            space = sweep.space
            biases = [x for x in ("mask", "bias") if x in self._tensors and all(space.operands[x].along[QUERIES:])]
            bias_bytes = sum(self._tensors[name].dtype.itemsize for name in biases)
            tiling = tiling_for(sweep, self._longest(space), self._types, self._machine, bias_bytes)
            skips_tiles = sweep.step is Step.QUERY and (space.banded or space.masked or self._is_padded(space))
            for name in filter(BIASES.__contains__, sweep.written) if skips_tiles else ():
                self._plan.zero(self._tensors[name])
            bind = functools.partial(self._bind, sweep, cut, self._views(sweep, cut, scratch))
            step = Launch(self._plan, _KERNELS[sweep.step], tiling, bind)
            if cut:
                panels.launch_in_panels(self._plan, cut, step, self._tensors, scratch, self._types)
            else:
                self._plan.steps.append(step)
            for name in sweep.partials:
                gradient, stride = self._given[name], space.operands[name].along[0]
                copies = self._tensors[name].strided((stride, *gradient.strides), 0, (sweep.splits, *gradient.shape))
                self._plan.then(add_partials, gradient, copies)

    def _is_padded(self, space: Space) -> bool:
        if self._mask not in ("boolean", "lengths"):
            return False
        by_query, by_key = space.operands["mask"].along[QUERIES:]
        return not by_query and (self._mask == "boolean" or not by_key)

    def _bind(
        self, sweep: Sweep, cut: panels.Panels | None, viewed: _Viewed, tiling: Tiling
    ) -> tuple[int, Sequence[Any]]:
        space, step, settings, (views, own, shared) = sweep.space, sweep.step, self._settings, viewed
        widths = int(space.operands["query"].width), int(space.operands["value"].width)
        threshold = dropout.threshold(settings.dropout_p) if settings.dropout_p else 0
        queries, keys = space.sizes[QUERIES:]
        band = (
            (space.low, space.high) if settings.from_end else (sym_min(space.low, keys), sym_max(space.high, -queries))
        )
        splits = sweep.splits if sweep.partials else None
        sizes = arguments.Sizes(own, shared, queries, keys, *widths, *band, threshold, space.shift, splits)
        slices = ceil_div(widths[1] if step is Step.MERGE else max(widths), tiling.depth)
        depths = side(widths[0], tiling.depth), side(widths[1], tiling.depth)
        banded = (settings.left, settings.right) != (None, None) if settings.from_end else space.banded
        flags = banded, self._is_padded(space), settings.from_end, self._quick, *self._mods(step)
        types = self._types.summing(self._additions(sweep, math.prod(shared)) // sweep.splits)
        mode = arguments.Mode(types, tiling, *depths, slices, self._mask, *flags)

        table, blocks = None, ceil_div(keys if step is Step.KEY else queries, tiling.rows)
        if self._packed:
            query, key = (segments_of(self._tensors[f"{name}_segments"]) for name in ("query", "key"))
            own_table = key if step is Step.KEY else query
            table = arguments.Sequences(query, key, own_table, self._tensors["query"].shape[1])
            blocks += query.size
        each = {Step.ATTEND: slices * shared[0], Step.DELTA: 1}.get(step, slices)
        if step is Step.BIAS:
            by_query, by_key = space.operands[sweep.written[0]].along[QUERIES:]
            blocks, each = blocks if by_query else 1, ceil_div(keys, tiling.columns) if by_key else 1
        order = arguments.Order(blocks, sweep.points, 1)
        if cut:
            outside = cut.strips // cut.along
            order = arguments.Order(cut.height // tiling.rows, sweep.points // outside, cut.along)
        reals = (settings.scale_for(widths[0]), float(settings.penalty or 0), dropout.gain(settings.dropout_p))
        scalars = () if step in (Step.MERGE, Step.DELTA) else reals
        return sweep.points * order.blocks * order.strips * each, (views, sizes, table, order, *scalars, mode)

    def _mods(self, step: Step) -> tuple[Any, Any, Any, bool]:
        score_mod, mask_mod = self._settings.score_mod, self._settings.mask_mod
        if step in (Step.MERGE, Step.DELTA):
            return None, None, None, False
        sloped = bool(score_mod) and step in (Step.QUERY, Step.KEY) and Mod.of(score_mod).is_sloped
        adds = score_mod and self._sums and step is Step.QUERY
        return (
            mods.values_of(score_mod, sloped) if score_mod else None,
            mods.values_of(mask_mod, False) if mask_mod else None,
            mods.gradients_of(score_mod, tuple(self._sums)) if adds else None,
            sloped,
        )

    def _unplaced(self, step: Step) -> dict[str, Any]:
        """The views of what does not lie in the space."""
        views: dict[str, Any] = {}
        if step in (Step.MERGE, Step.DELTA):
            return views
        if pages := self._tensors.get("pages"):
            key, value = self._tensors["paged_key"], self._tensors["paged_value"]
            views["pages"] = view_of(pages, (*pages.strides, max(key.shape[1], 1), key.strides[0], value.strides[0]))
        if table := table_of(self._tensors, self._sums if step is Step.QUERY else {}):
            views["captured"] = tuple(
                [
                    x and view_of(x, (*[n for axis in zip(x.shape, x.strides, strict=True) for n in axis], 0))
                    for x in table
                ]
            )
        return views | {"numbers": mods.words_of(self._settings.numbers) or None}

    def _longest(self, space: Space) -> Sequence[int]:
        """Queries and keys of one sequence."""
        return self._packed or space.sizes[QUERIES:]

    def _additions(self, sweep: Sweep, shared_points: int) -> int:
        """How many a program sums into one number."""
        queries, keys = self._longest(sweep.space)
        if sweep.step is Step.BIAS:
            by_query, by_key = sweep.space.operands[sweep.written[0]].along[QUERIES:]
            return shared_points * (1 if by_query else queries) * (1 if by_key else keys)
        if sweep.step is Step.ATTEND:  # whose shared axis cuts the keys into parts
            return keys // shared_points
        return shared_points * {Step.QUERY: keys, Step.KEY: queries}.get(sweep.step, 0)

    def _names(self, sweep: Sweep) -> list[str]:
        """Of what a sweep reads, writes and counts."""
        counted = [name for name in _COUNTED if name in sweep.space.operands]
        return [name for name in (*_READ[sweep.step], *sweep.written) if name in self._tensors or name in counted]

    def _views(self, sweep: Sweep, cut: panels.Panels | None, scratch: Mapping[str, Buffer]) -> _Viewed:
        names, packed, outer = self._names(sweep), cut.packed if cut else {}, cut.outer if cut else []
        operands = {**sweep.space.operands, **packed}
        axes = [
            Axis(n, tuple([operands[x].along[a] for x in names])) for a, n in enumerate(sweep.space.sizes[:QUERIES])
        ]
        inner = merged(axes[n] for n in sweep.own if n not in outer)
        # Programs that read the same part of a mask run together, so that it comes from memory once.
        biases = [names.index(x) for x in ("mask", "bias") if x in names and all(operands[x].along[QUERIES:])]
        own = sorted(inner, key=lambda x: any(x.strides[n] for n in biases)) + [axes[n] for n in outer]
        shared = merged(x for n, x in enumerate(axes) if n not in sweep.own)
        views = self._unplaced(sweep.step)
        for position, name in enumerate(names):
            (query, key), feature = operands[name].along[QUERIES:], operands[name].feature
            groups = strides_of(own, position), strides_of(shared, position)
            if name not in self._tensors:
                views[name] = arguments.Strides(*groups, query if name == "row" else query or None, None, 0)
                continue
            width = int(operands[name].width)
            eights = width % 16 == 8 and "pages" not in views and not any(x % 8 for x in operands[name].along)
            panel = cut.placement(name) if cut and name in packed else None
            strides = arguments.Strides(*groups, query or None, key or None, feature, 1 if eights else None, panel)
            buffer = self._tensors[name]
            buffer = replace(scratch[name], negated=buffer.negated) if name in packed else buffer
            views[name.removeprefix("part_") if sweep.step is Step.ATTEND else name] = view_of(buffer, strides)
        return arguments.Views(**views), sizes_of(own), sizes_of(shared)
