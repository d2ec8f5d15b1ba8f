"""Binding a projection's tiling to the kernels."""

import math
from collections.abc import Mapping
from typing import Any

from anystride.core.division import ceil_div, piece_size
from anystride.core.layouts import dense_strides
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Plan
from anystride.core.splitk import add_partials
from anystride.core.symbolic import sym_min
from anystride.jit import Added, Grid, Scratch, at_most
from anystride.pair.cpu import kernels
from anystride.pair.cpu.branch import ROWS_TOGETHER
from anystride.pair.cpu.plan import Tiling, plan_projection
from anystride.pair.problem import (
    BRANCH,
    MOVING,
    PARAMETERS,
    SIDES,
    SOURCES,
    Settings,
    of_sample,
    result_shape,
    sample_shape,
    source_features,
)

_WEIGHT_BYTES = 3_000_000  # in each thread's scratch
_ALONG_WIDTH = {"result": -1, **{f"{side}_{name}": n for side in SIDES for name, n in (("weight", -2), ("bias", -1))}}


def project(plan: Plan, given: Mapping[str, Buffer], settings: Settings, adds: bool) -> None:
    """Large weights are taken a few of the result's features at a time. Backward keeps three copies of them."""
    width, copies = result_shape(given)[-1], 3 if "grad_result" in given else 1
    column = sum(source_features(given).values()) * copies * compute_type(settings.dtype).itemsize
    count, added = int(ceil_div(width * column, _WEIGHT_BYTES)), {f"grad_{name}" for name in SOURCES if adds}
    if count <= 1:
        return _launch(plan, given, settings, added)
    length = piece_size(width, count, 16)
    for number in range(int(ceil_div(width, length))):
        span = number * length, sym_min(length, width - number * length)
        part = {
            name: x if (axis := _ALONG_WIDTH.get(name.removeprefix("grad_"))) is None else x.narrow(axis, *span)
            for name, x in given.items()
        }
        _launch(plan, part, settings, added)
        added = {f"grad_{name}" for name in (*SOURCES, "mask")}


def _launch(plan: Plan, given: Mapping[str, Buffer], settings: Settings, added: set[str]) -> None:
    grid, samples, backward, dtype = Grid(), sample_shape(given), "grad_result" in given, compute_type(settings.dtype)
    index = [grid.axis(size) for size in samples]
    tensors = of_sample(given, index)
    if "grad_mask" in tensors:  # whose sum needs the value itself
        tensors.pop("result", None)
    for name in ("mask", "grad_mask"):
        if x := tensors.get(name):
            tensors[name] = x.strided((*x.strides, 1), 0, (*x.shape, 1))
    width, features = result_shape(tensors)[-1], source_features(tensors)
    work = sum((count + 16) * (width + 8) for count in features.values()) * (3 if backward else 1)
    summed = [name for side in SIDES for x in PARAMETERS if (name := f"grad_{side}_{x}") in tensors]
    count = sum(math.prod(tensors[name].shape) for name in summed)
    moving = {name: tensors[name] for name in MOVING if name in tensors}
    tiling = plan_projection(moving, work, count, dtype, plan.threads, math.prod(samples))
    split_id = grid.axis(tiling.num_splits)
    first_tile = (split_id * tiling.steps + grid.axis(tiling.steps, serial=True)) * tiling.tiles_per_program

    partials, start, copies = {}, 0, (tiling.num_splits, *samples)
    if summed:
        memory = plan.zero(plan.workspace((*copies, count), tiling.partial_type))
        for name in summed:
            shape = tensors[name].shape
            partials[name] = memory.strided((*memory.strides[:-1], *dense_strides(shape)), start, (*copies, *shape))
            start += math.prod(shape)
    own_partials = of_sample(partials, [split_id, *index])

    def block(name: str) -> Buffer | Added | None:
        if name in partials:
            return Added(own_partials[name])
        if name not in moving:
            return tensors.get(name)
        rows, planes = (axis.strides[MOVING.index(name)] for axis in tiling.axes[:2])
        x = moving[name].strided((planes, rows, moving[name].strides[-1]))
        return Added(x) if name in added else x

    positions = math.prod(tiling.tile) + ROWS_TOGETHER

    def branch(side: str) -> dict[str, Any]:
        present, own_source, depth = side in features, f"{side}_source" in tensors, features.get(side, 0)
        return {name: block(f"{side}_{name}") for name in BRANCH} | {
            "features": depth,
            "centred": _scratch(own_source * (1 + backward), positions, depth),
            "scales": _scratch(own_source, 1, positions),
            "tile": _scratch(present, positions, tiling.block),
            "norm": _scratch(present, 4, depth),
            "biases": _scratch(present, 2, width),
            "by_feature": _scratch(present, depth, width),
            "by_result": _scratch(2 * present * backward, width, depth),
        }

    arguments: dict[str, Any] = {
        "x": {
            **{side: branch(side) for side in SIDES},
            "mask": block("mask"),
            "mask_tile": Scratch(2, positions, 1),
            "width": width,
            "block": tiling.block,
            "eps": float(settings.eps),
            "centred": settings.centred,
        },
        "walk": {
            "axes": _axes(tiling, moving),
            "rank": len(tiling.axes),
            "first_tile": first_tile,
            "tiles": at_most(tiling.tiles - first_tile, tiling.tiles_per_program),
        },
        "result": block("result"),
    }
    if backward:
        arguments |= {f"of_{side}": {name: block(f"grad_{side}_{name}") for name in BRANCH} for side in SIDES}
        arguments |= {name: block(name) for name in ("grad_result", "grad_mask")}
        arguments["grad_output"] = Scratch(1, positions, tiling.block)
    kernel = kernels.project_backward if backward else kernels.project
    kernel.launch(plan, grid, dtype, tiling.program_work, tiling.threads, **arguments)
    for name, parts in partials.items():
        plan.then(add_partials, given[name], parts, True)


def _axes(tiling: Tiling, moving: Mapping[str, Buffer]) -> list[list[int]]:
    itemsizes = [moving[name].dtype.itemsize if name in moving else 0 for name in MOVING]
    rows = []
    for axis, length in zip(tiling.axes, tiling.tile, strict=True):
        steps = [size and stride * size * length for stride, size in zip(axis.strides, itemsizes, strict=True)]
        rows.append([axis.size, length, ceil_div(axis.size, length), *steps])
    return rows


def _scratch(planes: int, rows: int, columns: int) -> Scratch:
    """A tile that is not used gets no symbolic sizes, whose arithmetic would lengthen the trace."""
    return Scratch(planes, rows, columns) if planes else Scratch(0, 0, 0)
