"""Binding a sweep to the kernels."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.cpu import few, modding
from anystride.attention.cpu.arguments import Listed
from anystride.attention.cpu.backward_kernel import attend_backward
from anystride.attention.cpu.forward_kernel import attend_forward, merge_splits
from anystride.attention.cpu.plan import Box, Sweep, plan_sweeps
from anystride.attention.cpu.scores import Rule
from anystride.attention.cpu.tiling import MEMBERS, scratch_shapes
from anystride.attention.mods import captured_sums, may_fault, raise_on_fault
from anystride.attention.problem import FORWARD_RESULTS, GRADIENTS, Settings
from anystride.attention.space import ALONG_KEYS, ALONG_QUERIES, BIASES, GRAD_CAPTURED, KEYS, QUERIES, Space, Strides
from anystride.core.division import ceil_div
from anystride.core.layouts import Shape, dense, dense_strides
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Plan
from anystride.core.splitk import add_partials
from anystride.jit import Added, Grid, at_most
from anystride.jit.target import selected


def attend(
    plan: Plan, tensors: Mapping[str, Buffer], space: Space, settings: Settings, unpacked: bool | None = None
) -> None:
    """A part of a packed call says whether it is `unpacked`, which is `Space.few`."""
    space = replace(space, few=few.suits(tensors, space) if unpacked is None else unpacked)
    dtype, fault = compute_type(settings.dtype), may_fault(settings) and plan.zero(plan.empty(dense((1,), torch.int64)))
    tensors = {**tensors, "fault": fault} if fault else tensors
    for sweep in plan_sweeps(space, {name: x.dtype for name, x in tensors.items()}, dtype, plan.threads):
        for name, output in sweep.outputs.items():
            if not output.copies and (output.adds or (name in BIASES and (space.banded or space.masked))):
                plan.zero(tensors[name])
        with _captured_sums(plan, sweep, tensors, settings) as sums:
            for box in sweep.boxes(dtype):
                launch(plan, sweep, box, tensors, settings, sums)
    if settings.penalty is not None and "grad_mask" in tensors:
        plan.then(Tensor.mul_, tensors["grad_mask"], settings.penalty)
    if fault:
        plan.then(raise_on_fault, fault)


def _captured_sums(
    plan: Plan, sweep: Sweep, tensors: Mapping[str, Buffer], settings: Settings
) -> AbstractContextManager[dict[int, Buffer]]:
    if GRAD_CAPTURED not in sweep.outputs:
        return nullcontext({})
    along = sweep.space.operands[GRAD_CAPTURED].along
    copies = 1 if sweep.split_axis is None or along[sweep.split_axis] else sweep.num_splits
    return captured_sums(plan, tensors, copies, all(along[QUERIES:]), settings)


def launch(
    plan: Plan, sweep: Sweep, box: Box, tensors: Mapping[str, Buffer], settings: Settings, sums: Mapping[int, Buffer]
) -> None:
    """One kernel over one box. With a "sequence" among the tensors, the space's first axis counts that table's rows."""
    space, dtype = sweep.space, compute_type(settings.dtype)
    grid = Grid(even="sequence" not in tensors and not space.masked)
    corner, split_id = _corner(sweep, box, grid)
    partials = _partials(plan, sweep, box, dtype)

    def operand(name: str) -> Buffer | None:
        return _block(name, tensors[name], space.operands[name], corner) if name in tensors else None

    def output(name: str) -> Buffer | Added | None:
        if name in partials:
            copies, strides = partials[name], space.operands[name]
            along = tuple(
                [step if stride else 0 for step, stride in zip(copies.strides[1:], strides.along, strict=False)]
            )
            within = [index - start for index, start in zip(corner, box.origin, strict=True)]
            own = copies.at(split_id if sweep.outputs[name].copies > 1 else 0)
            block = _block(name, own, replace(strides, along=along, feature=1), within)
        elif name not in sweep.outputs or (block := operand(name)) is None:  # type: ignore[assignment]
            return None
        return Added(block) if sweep.outputs[name].adds else block

    table = tensors.get("sequence")
    scoring = {
        **{name: operand(name) for name in ("query", "key", "value", "mask", "bias", "seed")},
        "paging": _paging(tensors),
        "few": _few(space, tensors, dtype),
        "mods": modding.bind(space, corner, split_id, tensors, sums, settings),
        "sequence": table and table.strided((1,), corner[0] * len(Listed)),
        "tiling": sweep.tiling,
        "position": _position(sweep, corner),
        "options": _options(settings, tensors),
    }
    scoring["upcoming"] = {name: scoring[name] for name in ("query", "key", "value")}
    arguments: dict[str, Any] = {"scoring": scoring, "tiles": scratch_shapes(sweep.tiling, space)}
    if "grad_result" in tensors:
        arguments |= {
            name: operand(name) for name in (*FORWARD_RESULTS, "grad_result", "grad_statistics", "sink_delta")
        }
        arguments["gradients"] = {name.removeprefix("grad_"): output(name) for name in GRADIENTS}
        arguments["has_all_keys"] = sweep.tiling.key_span >= space.sizes[KEYS]
        attend_backward.launch(plan, grid, dtype, sweep.program_work, sweep.threads, **arguments)
    else:
        arguments |= {name: output(name) for name in FORWARD_RESULTS} | {"sinks": operand("sinks")}
        attend_forward.launch(plan, grid, dtype, sweep.program_work, sweep.threads, **arguments)
        if partials:
            _merge(plan, partials["result"], partials["statistics"])
            partials = {name: x.narrow(0, 0, 1) for name, x in partials.items() if name in tensors}
    for name, copies in partials.items():
        strides = space.operands[name]
        part = tensors[name].strided(
            (*strides.along, strides.feature), _dot(box.origin, strides.along), copies.shape[1:]
        )
        plan.then(add_partials, part, copies)


def _corner(sweep: Sweep, box: Box, grid: Grid) -> tuple[list[int], int]:
    """Give the grid its axes, and return a program's first index along each of the space's, and its split."""
    programs = list(map(ceil_div, box.sizes, sweep.block))
    if sweep.split_axis is not None:
        programs[sweep.split_axis] = ceil_div(programs[sweep.split_axis], sweep.num_splits)
    numbers = [grid.axis(count, axis in sweep.serial) for axis, count in enumerate(programs, -len(programs))]
    split_id = grid.axis(sweep.num_splits)
    if sweep.split_axis is not None:
        numbers[sweep.split_axis] = numbers[sweep.split_axis] * sweep.num_splits + split_id
    if QUERIES not in sweep.serial:  # Later queries see more keys under causality, and long tasks should go first.
        numbers[QUERIES] = programs[QUERIES] - 1 - numbers[QUERIES]
    return [start + n * block for start, n, block in zip(box.origin, numbers, sweep.block, strict=True)], split_id


def _partials(plan: Plan, sweep: Sweep, box: Box, dtype: torch.dtype) -> dict[str, Buffer]:
    """For each output that needs them, the copies that stand in for its part in the box. They start as zeros."""
    shapes = {name: (x.copies, *sweep.partial_shape(name, box.sizes)) for name, x in sweep.outputs.items() if x.copies}
    if not shapes:
        return {}
    memory = plan.zero(plan.workspace((sum(map(math.prod, shapes.values())),), sweep.partial_type(dtype)))
    partials, start = {}, 0
    for name, shape in shapes.items():
        partials[name], start = memory.strided(dense_strides(shape), start, shape), start + math.prod(shape)
    return partials


def _merge(plan: Plan, results: Buffer, statistics: Buffer) -> None:
    """Merge forward's splits, row by row, into the first."""
    (num_splits, *rows, width), grid = results.shape, Grid()
    row = grid.axis(math.prod(rows))
    results, statistics = (x.strided((x.strides[0], 1), row * x.shape[-1]) for x in (results, statistics))
    arguments = {"outputs": results, "numbers": statistics, "num_splits": num_splits, "width": width}
    merge_splits.launch(plan, grid, results.dtype, num_splits * width, 1, **arguments)


def _dot(a: Sequence[int], b: Shape) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _block(name: str, tensor: Buffer, strides: Strides, corner: Sequence[int]) -> Buffer:
    """The planes, rows and columns of a tensor that a program works on."""
    members, queries, keys = strides.along[MEMBERS:]
    rows = keys if name in ALONG_KEYS else queries
    columns = strides.feature if name in (*ALONG_QUERIES, *ALONG_KEYS) else keys
    return tensor.strided((members, rows, columns), _dot(corner, strides.along))


def _few(space: Space, tensors: Mapping[str, Buffer], dtype: torch.dtype) -> dict[str, int]:
    key, value, backward = tensors["key"], tensors["value"], "grad_result" in tensors

    def routine(used: bool, adds: bool, x: Buffer | None) -> int:
        if not (used and space.few):
            return 0
        return few.address(adds, bool(x and few.is_transposed(x)), x.dtype if x else dtype, dtype, selected())

    return {
        "times_keys": routine(True, False, key),
        "add_values": routine(not backward, True, value),
        "times_values": routine(backward, False, value),
        "add_keys": routine(backward, True, key),
        "times_results": routine(backward, False, None),
    }


def _paging(tensors: Mapping[str, Buffer]) -> dict[str, Any]:
    if "pages" not in tensors:
        return {"table": None, "page_size": 0, "key_stride": 0, "value_stride": 0}
    key, value = tensors["paged_key"], tensors["paged_value"]
    strides = {
        "key_stride": key.strides[0] * key.dtype.itemsize,
        "value_stride": value.strides[0] * value.dtype.itemsize,
    }
    return {"table": tensors["pages"], "page_size": key.shape[1], **strides}


def _position(sweep: Sweep, corner: Sequence[int]) -> dict[str, int]:
    space = sweep.space
    row = space.operands["row"].along if "row" in space.operands else (0,) * len(space.sizes)

    def length(axis: int) -> int:
        return at_most(space.sizes[axis] - corner[axis], sweep.block[axis])

    return {
        "members": length(MEMBERS),
        "queries": length(QUERIES),
        "keys": length(KEYS),
        "along_splits": length(sweep.split_axis or MEMBERS),
        "band_low": space.low + corner[QUERIES] - corner[KEYS],
        "band_high": space.high + corner[QUERIES] - corner[KEYS],
        "shift": space.shift,
        "first_key": corner[KEYS],
        "first_row": _dot(corner, row),
        "rows_per_member": row[MEMBERS],
        "rows_per_query": row[QUERIES],
    }


def _options(settings: Settings, tensors: Mapping[str, Buffer]) -> dict[str, Any]:
    return {
        "scale": settings.scale_for(tensors["query"].shape[-1]),
        "from_end": settings.from_end,
        "mask_rule": Rule[settings.mask_rule(tensors.get("mask")).upper()],
        "penalty": float(settings.penalty or 0),
        "dropout_threshold": dropout.threshold(settings.dropout_p),
        "dropout_gain": dropout.gain(settings.dropout_p),
    }
