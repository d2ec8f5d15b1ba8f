"""Binds a projection's plan to the kernels, keeps it by layout, and runs it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anystride.core.layouts import Layout, layouts_from, padded, signature
from anystride.core.operands import check_storage, compute_type, reaches_of
from anystride.core.operators import Tensors
from anystride.jit import scratch
from anystride.jit.launch import Argument, Counter, Grid, Launch, Placement
from anystride.jit.scratch import Scratch
from anystride.jit.target import Target, selected
from anystride.pair.cpu import kernels
from anystride.pair.cpu.branch import ROWS_TOGETHER
from anystride.pair.cpu.plan import Plan, plan_projection
from anystride.pair.problem import (
    BACKWARD,
    FORWARD,
    MOVING,
    PARAMETERS,
    SIDES,
    Settings,
    check_projection,
    filled_by_backward,
)

_SUMMED = [f"grad_{side}_{name}" for side in SIDES for name in PARAMETERS]


def project(operands: Tensors, result: Tensor, settings: Settings) -> None:
    _run((*operands, result), settings, False)


def project_backward(
    operands: Tensors,
    result: Tensor | None,
    incoming: Tensor,
    gradients: Tensors,
    settings: Settings,
    adds: bool = False,
) -> None:
    """Add to the parameters' gradients, and fill the mask's. Fill the sources' too, or add to them if `adds`.

    Forward's result, if it was kept, saves a product.
    """
    _run((*operands, result if gradients[-1] is None else None, incoming, *gradients), settings, adds)


def _run(tensors: Tensors, settings: Settings, adds: bool) -> None:
    _prepare(signature(tensors), settings, adds, torch.get_num_threads(), selected()).run(tensors)


@dataclass(frozen=True)
class _Program:
    reaches: Mapping[int, tuple[str, int]]
    launch: Launch | None
    """None if there is no element to project onto."""
    cleared: tuple[int, ...] = ()
    sums: tuple[tuple[int, int], ...] = ()
    """For each wanted gradient of a parameter, its position in the call and where it starts in a chunk's copy."""
    partials: tuple[int, int] = (0, 0)
    """The number of chunks, and the elements of each."""
    dtype: torch.dtype = torch.float32

    def run(self, tensors: Any) -> None:
        check_storage(tensors, self.reaches)
        if self.launch is None:
            for position in self.cleared:
                tensors[position].zero_()
        elif not self.sums:
            self.launch(*tensors)
        else:
            memory = scratch.partials.array(math.prod(self.partials), self.dtype).zero_()
            self.launch(*tensors, memory)
            total, *others = memory.view(self.partials)
            for other in others:
                total += other
            for position, start in self.sums:
                gradient = tensors[position]
                gradient += total[start : start + gradient.numel()].view(gradient.shape)


@functools.lru_cache(maxsize=256)
def _prepare(described: Any, settings: Settings, adds: bool, threads: int, target: Target) -> _Program:
    backward, dtype = len(described) == len(BACKWARD), compute_type(settings.dtype)
    names = BACKWARD if backward else FORWARD
    layouts = layouts_from(names, described)
    reaches, shape = reaches_of(names, layouts), layouts["grad_result" if backward else "result"].shape
    check_projection(layouts, shape)
    if 0 in shape:
        return _Program(reaches, None, tuple(names.index(name) for name in filled_by_backward(layouts, adds)))

    for name in {"mask", "grad_mask"} & layouts.keys():
        layouts[name] = layouts[name]._replace(shape=(*shape[:-1], 1), strides=(*layouts[name].strides, 1))
    starts, count = {}, 0
    for name in filter(layouts.__contains__, _SUMMED):
        starts[name], count = count, count + math.prod(layouts[name].shape)
    widths = {side: layouts[f"{side}_weight"].shape[1] for side in SIDES if f"{side}_weight" in layouts}
    work = sum((width + 16) * (shape[-1] + 8) for width in widths.values()) * (3 if backward else 1)
    moving = {name: layouts[name] for name in MOVING if name in layouts}
    plan = plan_projection(moving, work, count, dtype, threads)

    def place(name: str) -> Placement | None:
        if (x := layouts.get(name)) is None:
            return None
        if name in starts:
            chunk, strides = Counter(starts[name], (count, 0)), (0, x.shape[-1], 1)
            return Placement(
                len(names), plan.partial_type, plan.chunks * count, chunk, strides, written=True, adds=True
            )
        along = [axis.strides[name] for axis in plan.axes[1::-1]] if name in moving else padded(x.strides, 3, 0)[:2]
        written = name != "grad_result" and name.startswith("grad_" if backward else "result")
        block, origin = (along[0], along[1], x.strides[-1]), Counter(0, (0, 0))
        summed = adds and name.endswith("source")
        return Placement(names.index(name), x.dtype, x.extent, origin, block, x.negated, written, summed)

    arguments: dict[str, Argument] = {
        **{name: place(name) for name in names},
        **_tiles(plan, moving),
        **_scratch(plan, widths, shape[-1], "gate_source" in layouts, backward),
        **{f"{side}_width": widths.get(side, 0) for side in SIDES},
        "width": shape[-1],
        "block": plan.block,
        "eps": float(settings.eps),
        "centred": settings.centred,
    }
    grid = Grid((plan.chunks,), (plan.steps,), plan.threads, plan.cell_work)
    launch = Launch(kernels.project_backward if backward else kernels.project, dtype, target, grid, arguments)
    sums = tuple((names.index(name), start) for name, start in starts.items())
    return _Program(reaches, launch, (), sums, (plan.chunks, count), plan.partial_type)


def _tiles(plan: Plan, moving: Mapping[str, Layout]) -> dict[str, Argument]:
    words: list[int] = []
    for axis in plan.axes:
        steps = (axis.strides[name] * moving[name].dtype.itemsize if name in moving else 0 for name in MOVING)
        words += [axis.size, axis.block, axis.cells, *(step * axis.block for step in steps)]
    return {
        "axes": tuple(words),
        "axis_count": len(plan.axes),
        "tiles": plan.tiles,
        "tiles_per_cell": plan.tiles_per_cell,
        "first_tile": Counter(0, (plan.steps * plan.tiles_per_cell, plan.tiles_per_cell)),
    }


def _scratch(plan: Plan, widths: Mapping[str, int], width: int, own_source: bool, backward: bool) -> dict[str, Scratch]:
    positions = plan.positions + ROWS_TOGETHER
    shapes = {"mask_tile": Scratch(2, positions, 1), "incoming": Scratch(backward, positions, plan.block)}
    for side in SIDES:
        features, present = widths.get(side, 0), side in widths
        own = present and (side == "value" or own_source)
        shapes |= {
            f"{side}_centred": Scratch(own * (1 + backward), positions, features),
            f"{side}_scales": Scratch(own, 1, positions),
            f"{side}_tile": Scratch(present, positions, plan.block),
            f"{side}_norm": Scratch(present, 4, features),
            f"{side}_biases": Scratch(present, 2, width),
            f"{side}_by_feature": Scratch(present, features, width),
            f"{side}_by_result": Scratch(2 * present * backward, width, features),
        }
    return shapes
