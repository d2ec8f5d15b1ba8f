"""Binding a reduction to its kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from anystride.core.axes import Axis, extent, merged
from anystride.core.division import ceil_div
from anystride.core.layouts import Shape, moving_strides
from anystride.core.operands import HALF
from anystride.core.plan import Buffer, Plan
from anystride.core.symbolic import sym_min
from anystride.expr.graph import from_text
from anystride.gpu.launch import launch
from anystride.gpu.machine import machine_for, types_for
from anystride.gpu.tiling import SMALLEST, Tiling, side
from anystride.gpu.views import View, on_device, sizes_of, strides_of, view_of
from anystride.lazy.gpu import kernels
from anystride.lazy.gpu.formula import formula_for
from anystride.lazy.gpu.leaves import Axes
from anystride.lazy.plan import plan_reduction
from anystride.lazy.problem import SELECTING, Settings
from anystride.lazy.ranges import Blocks

_KERNELS = {"sum": kernels.total, "product": kernels.product, "softmax": kernels.online_softmax}
_LANES = 32  # of a warp
_MOST_ENTRIES, _MOST_KEPT = 16, 64  # that a program holds: of the result, and of top-k
_SHORTEST_SPLIT, _PARTIAL_ELEMENTS = 512, 2_000_000


def splits(plan: Plan, kept: Shape, terms: int, keep: int, most: int, elements: int) -> int:
    wanted = 2 * machine_for(plan.device).processors * _LANES // math.prod(kept)
    return sym_min(wanted, most, terms // (_SHORTEST_SPLIT * keep), _PARTIAL_ELEMENTS // elements)


def reduce(
    plan: Plan, leaves: Sequence[Buffer], results: Sequence[Buffer], blocks: Blocks | None, settings: Settings
) -> None:
    sizes, machine = settings.sizes, machine_for(plan.device)
    chosen = plan_reduction(settings, leaves, _LANES, blocks is not None)
    kind, roots, roles = chosen.schedule.kind, from_text(chosen.schedule.formula), chosen.axes
    used = [*(leaves[n] for n in chosen.leaves), *results]
    moving = list(map(moving_strides, used))
    axes = {n: Axis(size, tuple([x[n] for x in moving])) for n, size in enumerate(sizes) if n not in roles}
    kept, summed = (merged(x for n, x in axes.items() if (n in settings.reduced) == y) for y in (False, True))

    def view(position: int) -> View:
        along = (None if axis is None else moving[position][axis] or None for axis in roles)
        groups = strides_of(kept, position), strides_of(summed, position)
        return view_of(used[position], Axes._make((*groups, *along, moving[position][-1])))

    views, count = list(map(view, range(len(used)))), len(chosen.leaves)
    lanes, inner, rows = (1 if axis is None else sizes[axis] for axis in roles)
    width = max(root.width for root in roots)
    entries = 1 if kind in (*SELECTING, "product") else min(width, _MOST_ENTRIES)
    # A formula's values may lie far outside a half dtype's range, so its products take float32 factors.
    computed = settings.compute_dtype
    needed = torch.float16 if settings.dtype in HALF and computed == torch.float32 else computed
    types = types_for(machine, needed, [computed], used, [*sizes, extent(summed)])
    formula, held = formula_for(chosen.schedule, entries), side(settings.keep, _MOST_KEPT, 1)

    def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
        pieces = ceil_div(rows * width, tiling.depth) if kind == "product" else ceil_div(width, entries)
        lane_blocks, table, ranges = ceil_div(lanes, tiling.rows), None, None
        if blocks is not None:
            listed = blocks.cut(tiling.rows)
            lane_blocks, table = len(listed), on_device(listed, machine.device)
            ranges = on_device(blocks.ranges, machine.device)
        extents = Axes(sizes_of(kept), sizes_of(summed), lanes, inner, rows, width)
        written = views[count], None if settings.kind == "sum" else views[-1]
        problem = kernels.Problem(
            tuple(views[:count]), *written, extents, lane_blocks, pieces, table, ranges, settings.keep
        )
        maxima = 1 if roots[0].width == 1 else entries
        terms = extent(summed) * (inner if kind == "product" else ceil_div(inner, tiling.columns))
        mode = kernels.Mode(types.summing(terms), tiling, kind, held if kind in SELECTING else entries, maxima)
        return extent(kept) * lane_blocks * pieces, (problem, *formula, mode)

    tiling = _tiling(kind, lanes, inner, rows * width, entries, types.accumulator.primitive_bitwidth // 32)
    launch(plan, _KERNELS.get(kind, kernels.top_k), tiling, bind, traced=blocks is None)


def _tiling(kind: str, lanes: int, inner: int, columns: int, entries: int, words: int) -> Tiling:
    """A sum keeps a whole tile in registers for each entry, so more entries mean smaller tiles."""
    if kind == "product":
        return Tiling(side(lanes, 64 // words), side(inner, 32 // words), side(columns, 64), stages=1)
    elements = max(SMALLEST**2, min(2048, 8192 // side(entries, _MOST_ENTRIES, 1)) // words)
    rows = side(lanes, max(elements // side(inner, 64), SMALLEST))
    return Tiling(rows, side(inner, elements // rows), SMALLEST, stages=1)
