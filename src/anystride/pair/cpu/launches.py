"""Binding a projection's tiling to the kernels."""

import math
from collections.abc import Mapping
from typing import Any

from anystride.core.layouts import dense_strides
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Plan
from anystride.core.splitk import add_partials
from anystride.jit import Added, Grid, Scratch, at_most
from anystride.pair.cpu import kernels
from anystride.pair.cpu.branch import ROWS_TOGETHER
from anystride.pair.cpu.plan import Tiling, plan_projection
from anystride.pair.problem import BRANCH, MOVING, PARAMETERS, SIDES, Settings


def project(plan: Plan, given: Mapping[str, Buffer], settings: Settings, adds: bool) -> None:
    tensors, backward, dtype = dict(given), "grad_result" in given, compute_type(settings.dtype)
    if "grad_mask" in tensors:  # whose sum needs the value itself
        tensors.pop("result", None)
    for name in ("mask", "grad_mask"):
        if x := tensors.get(name):
            tensors[name] = x.strided((*x.strides, 1), 0, (*x.shape, 1))
    width = tensors["grad_result" if backward else "result"].shape[-1]
    features = {side: tensors[f"{side}_weight"].shape[1] for side in SIDES if f"{side}_weight" in tensors}
    work = sum((count + 16) * (width + 8) for count in features.values()) * (3 if backward else 1)
    summed = [name for side in SIDES for x in PARAMETERS if (name := f"grad_{side}_{x}") in tensors]
    count = sum(math.prod(tensors[name].shape) for name in summed)
    moving = {name: tensors[name] for name in MOVING if name in tensors}
    tiling, grid = plan_projection(moving, work, count, dtype, plan.threads), Grid()
    split_id = grid.axis(tiling.num_splits)
    first_tile = (split_id * tiling.steps + grid.axis(tiling.steps, serial=True)) * tiling.tiles_per_program

    partials, start = {}, 0
    if summed:
        memory = plan.zero(plan.workspace((tiling.num_splits, count), tiling.partial_type))
        for name in summed:
            shape = tensors[name].shape
            partials[name] = memory.strided((count, *dense_strides(shape)), start, (tiling.num_splits, *shape))
            start += math.prod(shape)

    def block(name: str) -> Buffer | Added | None:
        if name in partials:
            return Added(partials[name].strided(partials[name].strides[1:], split_id * count))
        if name not in moving:
            return tensors.get(name)
        rows, planes = (axis.strides[MOVING.index(name)] for axis in tiling.axes[:2])
        x = moving[name].strided((planes, rows, moving[name].strides[-1]))
        return Added(x) if adds and name.startswith("grad_") and name.endswith("source") else x

    def branch(side: str) -> dict[str, Any]:
        own_source = f"{side}_source" in tensors
        scratch = _scratch(tiling, side in features, own_source, features.get(side, 0), width, backward)
        return {**{name: block(f"{side}_{name}") for name in BRANCH}, **scratch, "features": features.get(side, 0)}

    positions = tiling.positions + ROWS_TOGETHER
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
    for name, copies in partials.items():
        plan.then(add_partials, tensors[name], copies, True)


def _axes(tiling: Tiling, moving: Mapping[str, Buffer]) -> list[list[int]]:
    itemsizes = [moving[name].dtype.itemsize if name in moving else 0 for name in MOVING]
    return [
        [
            x.size,
            x.block,
            x.programs,
            *(stride * size * x.block for stride, size in zip(x.strides, itemsizes, strict=True)),
        ]
        for x in tiling.axes
    ]


def _scratch(tiling: Tiling, present: bool, own: bool, features: int, width: int, backward: bool) -> dict[str, Scratch]:
    positions = tiling.positions + ROWS_TOGETHER
    return {
        "centred": Scratch(own * (1 + backward), positions, features),
        "scales": Scratch(own, 1, positions),
        "tile": Scratch(present, positions, tiling.block),
        "norm": Scratch(present, 4, features),
        "biases": Scratch(present, 2, width),
        "by_feature": Scratch(present, features, width),
        "by_result": Scratch(2 * present * backward, width, features),
    }
