"""Plans a call from its components' sizes, and launches it. One launch covers them all, with no padding."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from anystride.contraction.axes import Axis
from anystride.contraction.gpu.plan import Groups, Mode, Schedule, plan_contraction, tiles_of
from anystride.core.layouts import layout_of
from anystride.core.operands import compute_type
from anystride.core.plan import Buffers, Plan, by_name
from anystride.core.segments import Integers, numbered
from anystride.gpu.launch import launch
from anystride.gpu.machine import Machine, Types, machine_for, types_for
from anystride.gpu.tiling import Tiling, side
from anystride.gpu.views import on_device, view_of
from anystride.ragged.geometry import COMPONENT, Geometry, Placed, Term, Terms, geometry_of
from anystride.ragged.gpu import kernels, packed
from anystride.ragged.gpu.tables import Strides, Table, evened, needed_type
from anystride.ragged.problem import TENSORS
from anystride.runtime.program import run_once

_PARTIAL_BYTES = 16_000_000
_SOFTMAX_TILE = 2048


def product(plan: Plan, terms: Terms, padding: float | None) -> None:
    if padding is None and packed.takes(plan, terms):
        packed.product(plan, terms)
    else:
        plan.then(_run_product, list(terms.items()), padding)


def softmax(plan: Plan, terms: Terms, label: int) -> None:
    plan.then(_run_softmax, list(terms.items()), label)


def _run_product(terms: Sequence[tuple[str, Term]], padding: float | None) -> None:
    geometry, named = geometry_of(dict(terms), padding is not None), {key: term.tensor for key, term in terms}
    result = named["result"]
    volumes = geometry.volumes() * bool(result.numel())
    present = numpy.flatnonzero(volumes)
    shared = len(present) > 1 and numpy.ptp(geometry.tensors["result"].starts[present]) == 0
    if (volumes.max() if shared else volumes.sum()) < result.numel():
        result.fill_(0 if padding is None else padding)
    if not len(present):
        return

    machine = machine_for(result.device)
    types = _types(machine, *needed_type({name: x.dtype for name, x in named.items()}), named, geometry)
    accumulator = max((compute_type(x.dtype) for x in named.values()), key=lambda dtype: dtype.itemsize)
    _gemm(named, _among(geometry, present), bool(shared), accumulator, types, machine)


def _gemm(
    named: Mapping[str, Tensor],
    geometry: Geometry,
    shared: bool,
    accumulator: torch.dtype,
    types: Types,
    machine: Machine,
) -> None:
    """If the components are `shared`, they are summed into one result."""
    moving = ("first", "second", "result") if "first" in named else ("addend", None, "result")
    steps = [
        [0 if x is None else int(geometry.tensors[x].strides[n].max()) for x in moving]
        for n in range(len(geometry.sizes))
    ]
    labels = [n for n, sizes in enumerate(geometry.sizes) if (sizes != 1).any()]
    typical = numpy.ceil(numpy.sqrt((geometry.sizes.astype(float) ** 2).mean(1))).astype(int).tolist()
    axes = [Axis(max(typical[n], 2), tuple(steps[n])) for n in labels]
    schedule = plan_contraction(axes, types, False, machine, geometry.count)
    schedule = Schedule(
        schedule.route, Groups(*([labels[n] for n in group] for group in schedule.groups)), schedule.tiling
    )

    def run(tensors: Mapping[str, Tensor], geometry: Geometry, bounds: Integers) -> None:
        _launch(kernels.grouped_gemm, TENSORS, tensors, geometry, schedule, bounds, types, machine)

    result = named["result"]
    if not shared:
        return run(named, geometry, numpy.arange(geometry.count + 1))
    tiles = int(_tiles(geometry, schedule, schedule.tiling)[0])
    num_splits = min(
        geometry.count, 2 * machine.processors // tiles, _PARTIAL_BYTES // (result.numel() * accumulator.itemsize)
    )
    if num_splits < 2:
        return run(named, geometry, numpy.array([0, geometry.count]))
    # Splits of about equal work sum into copies of the result, which is dense.
    work = numpy.cumsum(geometry.sizes.prod(0) + 1.0)
    split_of = numpy.unique(((work - 1) * num_splits // work[-1]).astype(numpy.int64), return_inverse=True)[1]
    partials = result.new_zeros((int(split_of[-1]) + 1, result.numel()), dtype=accumulator)
    placed = geometry.tensors["result"]._replace(starts=split_of * result.numel())
    bounds = numpy.searchsorted(split_of, numpy.arange(len(partials) + 1))
    run({**named, "result": partials}, Geometry(geometry.sizes, {**geometry.tensors, "result": placed}), bounds)
    result.as_strided((result.numel(),), (1,)).copy_(partials.sum(0))


def _run_softmax(terms: Sequence[tuple[str, Term]], label: int) -> None:
    geometry, tensors = geometry_of(dict(terms)), {key: term.tensor for key, term in terms}
    names, volumes = list(tensors), geometry.sizes.prod(0)
    target = tensors[names[-1]]
    if volumes.sum() < target.numel():
        target.zero_()
    if not volumes.any():
        return
    geometry, machine = _among(geometry, numpy.flatnonzero(volumes)), machine_for(target.device)
    steps, means = geometry.tensors[names[0]].strides.max(1), geometry.sizes.mean(1)
    rows = sorted((n for n in range(len(steps)) if n not in (label, COMPONENT)), key=steps.__getitem__)
    height = int(means[rows].prod())
    across = side(height, 64 if any(0 < steps[n] < steps[label] for n in rows) else 2, 1)
    depth = side(int(means[label]), _SOFTMAX_TILE // across, 1)
    tiling = Tiling(side(height, _SOFTMAX_TILE // depth, 1), 1, depth, stages=1)
    schedule = Schedule("sum", Groups([], rows, [], [label]), tiling)
    types = _types(machine, compute_type(target.dtype), [], tensors, geometry)
    order = (names[0], names[1] if len(names) > 2 else "", names[-1])
    _launch(kernels.softmax, order, tensors, geometry, schedule, numpy.arange(geometry.count + 1), types, machine)


def _types(
    machine: Machine, needed: torch.dtype, factors: list[torch.dtype], tensors: Mapping[str, Tensor], geometry: Geometry
) -> Types:
    layouts = {name: layout_of(x) for name, x in tensors.items()}
    longest = [max(x.shape, default=0) for x in layouts.values()]
    volume = max(int(numpy.where(x.strides != 0, 1, geometry.sizes).prod(0).max()) for x in geometry.tensors.values())
    return types_for(machine, needed, factors, layouts.values(), [*longest, volume])


def _among(geometry: Geometry, components: Integers) -> Geometry:
    sizes = geometry.sizes[:, components]
    tensors = geometry.tensors.items()
    return Geometry(
        sizes, {name: Placed(x.starts[components], evened(x.strides[:, components], sizes)) for name, x in tensors}
    )


def _tiles(geometry: Geometry, schedule: Schedule, tiling: Tiling) -> Integers:
    counts: Integers = tiles_of(Groups(*(geometry.sizes[group].prod(0) for group in schedule.groups)), tiling)
    return counts


def _launch(
    kernel: Any,
    names: Sequence[str],
    tensors: Mapping[str, Tensor],
    geometry: Geometry,
    schedule: Schedule,
    bounds: Integers,
    types: Types,
    machine: Machine,
) -> None:
    """The schedule's groups hold labels. The components between two of the `bounds` share their programs."""
    table = Table(geometry.count)
    sizes = table.add_groups(geometry.sizes, schedule.groups, 1)
    placed = {name: geometry.tensors[name] for name in tensors}
    strides = {
        n: Strides(table.add(x.starts), table.add_groups(x.strides, schedule.groups, 0)) for n, x in placed.items()
    }
    rows = on_device(table.rows, machine.device)

    def bind(views: Mapping[str, Any], tiling: Tiling) -> tuple[int, Sequence[Any]]:
        owners, numbers = numbered(_tiles(geometry, schedule, tiling)[bounds[:-1]])
        pieces = on_device(numpy.column_stack([bounds[owners], bounds[owners + 1], numbers]), machine.device)
        depths = geometry.sizes[schedule.groups.depth].prod(0) // (tiling.depth if schedule.route == "sum" else 1)
        terms = max(int(depths.max()), int(numpy.diff(bounds).max()))
        return len(owners), (
            *map(views.get, names),
            sizes,
            rows,
            rows.shape[1],
            pieces,
            Mode(types.summing(terms), tiling, schedule.route),
        )

    def plan_launch(plan: Plan, buffers: Buffers) -> None:
        views = {name: view_of(x, strides[name]) for name, x in by_name(list(tensors), buffers).items()}
        launch(plan, kernel, schedule.tiling, functools.partial(bind, views), traced=False)

    run_once(plan_launch, list(tensors.values()))
