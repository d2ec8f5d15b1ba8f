"""Turns plans into launches, keeps them by layout, and runs them."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anystride.attention import dropout
from anystride.attention.cpu.backward_kernel import attend_backward
from anystride.attention.cpu.forward_kernel import attend, merge_chunks
from anystride.attention.cpu.plan import Box, Machine, Sweep, plan_backward, plan_forward
from anystride.attention.cpu.scores import Rule
from anystride.attention.cpu.tiling import MEMBERS, scratch_shapes
from anystride.attention.problem import (
    BACKWARD_OPERANDS,
    FORWARD_OPERANDS,
    FORWARD_RESULTS,
    GRADIENTS,
    Settings,
    result_layouts,
    scores_shape,
)
from anystride.attention.space import ALONG_KEYS, ALONG_QUERIES, KEYS, QUERIES, TERMS, Strides, space_of
from anystride.core.allocation import allocate
from anystride.core.layouts import Layout, Shape, dense_strides, gradient_layouts, layouts_from, signature
from anystride.core.operands import check_storage, compute_type, reaches_of
from anystride.core.operators import Results, Tensors
from anystride.jit import scratch
from anystride.jit.division import ceil_div
from anystride.jit.launch import Argument, Counter, Grid, Launch, Placement, slice_work
from anystride.jit.target import Target, selected

_FORWARD_TENSORS = (*FORWARD_OPERANDS, *FORWARD_RESULTS)
_BACKWARD_TENSORS = (*BACKWARD_OPERANDS, *GRADIENTS)


def run_forward(operands: Tensors, settings: Settings, with_statistics: bool) -> Results:
    program = _prepare_forward(signature(operands), settings, with_statistics, torch.get_num_threads(), selected())
    return program.run(operands)


def run_backward(operands: Tensors, settings: Settings, wanted: tuple[bool, ...]) -> Results:
    program = _prepare_backward(signature(operands), settings, wanted, torch.get_num_threads(), selected())
    gradients = program.run(operands)
    if settings.penalty is not None:
        gradients[GRADIENTS.index("grad_mask")].mul_(settings.penalty)
    return gradients


@dataclass(frozen=True)
class _Program:
    """All that a call does, decided from its layouts."""

    inputs: Mapping[int, tuple[str, int]]
    """The name of the operand at each position, and the bytes that it reaches over."""
    outputs: Sequence[Layout]
    cleared: Sequence[int]
    """The outputs that start as zeros."""
    stages: Sequence["_Stage"]

    def run(self, operands: Tensors) -> Results:
        check_storage(operands, self.inputs)
        outputs = tuple(map(allocate, self.outputs))
        for position in self.cleared:
            outputs[position].zero_()
        tensors = (*operands, *outputs)
        for stage in self.stages:
            stage.run(tensors)
        return outputs


@functools.lru_cache(maxsize=256)
def _prepare_forward(
    operands: Any, settings: Settings, with_statistics: bool, threads: int, target: Target
) -> _Program:
    layouts = layouts_from(FORWARD_OPERANDS, operands)
    inputs = reaches_of(FORWARD_OPERANDS, layouts)
    query, key, value = layouts["query"], layouts["key"], layouts["value"]
    results = result_layouts(query, value, scores_shape(query.shape, key.shape, value.shape), settings.dtype)
    layouts.update(zip(FORWARD_RESULTS, results, strict=True))
    space = space_of(layouts, settings)
    if space.empty:
        return _Program(inputs, results, range(len(results)), [])
    sweep = plan_forward(space, _dtypes(layouts), _machine(settings, threads, target))
    if not with_statistics and sweep.chunks == 1:  # chunks are merged by their statistics
        del layouts["statistics"]
    outputs = [layouts[name] for name in FORWARD_RESULTS if name in layouts]
    return _Program(inputs, outputs, [], _stages([sweep], layouts, settings, target))


@functools.lru_cache(maxsize=256)
def _prepare_backward(
    operands: Any, settings: Settings, wanted: tuple[bool, ...], threads: int, target: Target
) -> _Program:
    layouts = layouts_from(BACKWARD_OPERANDS, operands)
    inputs = reaches_of(BACKWARD_OPERANDS, layouts)
    differentiable = [layouts.get(name.removeprefix("grad_")) for name in GRADIENTS]
    gradients = gradient_layouts(differentiable, wanted)
    layouts.update(
        (name, x) for name, x, want, of in zip(GRADIENTS, gradients, wanted, differentiable, strict=True) if want and of
    )
    space = space_of(layouts, settings)
    if space.empty:
        return _Program(inputs, gradients, range(len(gradients)), [])
    sweeps = plan_backward(space, _dtypes(layouts), _machine(settings, threads, target))
    cleared = [
        GRADIENTS.index(name)
        for sweep in sweeps
        for name, output in sweep.outputs.items()
        if not output.copies and (output.adds or (name in TERMS and space.banded))
    ]
    return _Program(inputs, gradients, cleared, _stages(sweeps, layouts, settings, target))


def _dtypes(layouts: Mapping[str, Layout]) -> dict[str, torch.dtype]:
    return {name: layout.dtype for name, layout in layouts.items()}


def _machine(settings: Settings, threads: int, target: Target) -> Machine:
    dtype = compute_type(settings.dtype)
    return Machine(dtype, threads, slice_work(dtype, target))


def _stages(
    sweeps: Sequence[Sweep], layouts: Mapping[str, Layout], settings: Settings, target: Target
) -> list["_Stage"]:
    dtype = compute_type(settings.dtype)
    return [_Stage(sweep, box, layouts, settings, target) for sweep in sweeps for box in sweep.boxes(dtype)]


@dataclass(frozen=True)
class _Partial:
    """The copies that stand in for a box's part of an output."""

    tensor: int
    """The output's position in the call."""
    start: int
    """Where the copies start among all partial results."""
    shape: Shape
    """Their number, and then the shape of each."""
    strides: Shape
    offset: int
    """The strides and offset of that part in the output itself."""


class _Stage:
    """One launch over one box, and the combining of its partial results."""

    def __init__(
        self, sweep: Sweep, box: Box, layouts: Mapping[str, Layout], settings: Settings, target: Target
    ) -> None:
        self._sweep, self._box, self._dtype = sweep, box, compute_type(settings.dtype)
        backward = "grad_result" in layouts
        self._names = _BACKWARD_TENSORS if backward else _FORWARD_TENSORS
        self._partials: list[_Partial] = []
        self._partial_elements = 0
        self._block = sweep.block
        self._cells = list(map(ceil_div, box.sizes, self._block))
        if sweep.chunked is not None:
            self._cells[sweep.chunked] = ceil_div(self._cells[sweep.chunked], sweep.chunks)

        tasks = (*(self._cells[axis] for axis in sweep.owned), sweep.chunks)
        steps = tuple(self._cells[axis] for axis in sweep.serial)
        grid = Grid(tasks, steps, min(sweep.threads, math.prod(tasks)), sweep.cell_work)
        arguments: dict[str, Argument] = {
            **vars(sweep.tiling),
            **scratch_shapes(sweep.tiling, sweep.space),
            **_options(settings, layouts),
            **self._positions(),
            **{name: self._place(name, layouts.get(name)) for name in self._names},
        }
        self._launch = Launch(attend_backward if backward else attend, self._dtype, target, grid, arguments)
        self._merge = self._merging(target) if self._partials and not backward else None

    def run(self, tensors: Tensors) -> None:
        if not self._partials:
            self._launch(*tensors)
            return
        memory = scratch.partials.array(self._partial_elements, self._dtype).zero_()
        self._launch(*tensors, memory)
        if self._merge:
            self._merge(memory)
        for partial in self._partials:
            total, *others = memory.as_strided(partial.shape, dense_strides(partial.shape), partial.start)
            for other in () if self._merge else others:
                total += other
            output = tensors[partial.tensor]
            assert output is not None
            output.as_strided(total.shape, partial.strides, partial.offset).copy_(total)

    def _counter(self, start: int, along: Sequence[int], per_chunk: int = 0) -> Counter:
        """A number that is `start` at the space's origin, and moves by `along` with each score along each axis."""
        sweep = self._sweep
        start += sum(map(math.prod, zip(self._box.origin, along, strict=True)))
        steps = [stride * size for stride, size in zip(along, self._block, strict=True)]
        if sweep.chunked is not None:
            per_chunk += steps[sweep.chunked]
            steps[sweep.chunked] *= sweep.chunks
        if QUERIES not in sweep.serial:  # Later queries see more keys under causality, and long tasks should go first.
            start += steps[QUERIES] * (self._cells[QUERIES] - 1)
            steps[QUERIES] *= -1
        return Counter(start, (*(steps[a] for a in sweep.owned), per_chunk, *(steps[a] for a in sweep.serial)))

    def _positions(self) -> dict[str, Argument]:
        """Where a cell lies in the space."""
        space, chunked = self._sweep.space, self._sweep.chunked or MEMBERS

        def counter(start: int, moves: Mapping[int, int]) -> Counter:
            return self._counter(start, [moves.get(axis, 0) for axis in range(-len(space.sizes), 0)])

        ahead = {"members_ahead": MEMBERS, "queries_ahead": QUERIES, "keys_ahead": KEYS, "chunked_ahead": chunked}
        row = space.operands["row"].along if "row" in space.operands else (0,) * len(space.sizes)
        return {
            **{name: counter(space.sizes[axis], {axis: -1}) for name, axis in ahead.items()},
            "band_low": counter(space.low, {QUERIES: 1, KEYS: -1}),
            "band_high": counter(space.high, {QUERIES: 1, KEYS: -1}),
            "first_key": counter(0, {KEYS: 1}),
            "first_row": self._counter(0, row),
            "rows_per_member": row[MEMBERS],
            "rows_per_query": row[QUERIES],
        }

    def _place(self, name: str, layout: Layout | None) -> Placement | None:
        """Where the kernel finds a tensor. An output that needs partial results is allotted them here, in order."""
        output = self._sweep.outputs.get(name)
        if layout is None or (name in GRADIENTS and output is None):
            return None
        tensor, strides = self._names.index(name), self._sweep.space.operands[name]
        if output is None or not output.copies:
            offset, written, adds = self._counter(0, strides.along), output is not None, bool(output and output.adds)
            block = _block_strides(name, strides)
            return Placement(
                tensor, layout.dtype, layout.extent, offset, block, layout.negated, written, adds, name != "seed"
            )

        shape = (output.copies, *self._sweep.partial_shape(name, self._box.sizes))
        per_copy, *dense, _ = dense_strides(shape)
        along = tuple(step if stride else 0 for step, stride in zip(dense, strides.along, strict=True))
        origin = self._box.origin
        start, self._partial_elements = self._partial_elements, self._partial_elements + math.prod(shape)
        self._partials.append(
            _Partial(tensor, start, shape, (*strides.along, strides.feature), _dot(origin, strides.along))
        )
        offset = self._counter(start - _dot(origin, along), along, per_copy if output.copies > 1 else 0)
        block = _block_strides(name, dataclasses.replace(strides, along=along, feature=1))
        return Placement(len(self._names), self._dtype, self._partial_elements, offset, block, False, True, output.adds)

    def _merging(self, target: Target) -> Launch:
        """The launch that merges forward's chunks, row by row, into the first."""
        chunks, *rows, width = self._partials[0].shape
        count = math.prod(rows)
        arguments: dict[str, Argument] = {"chunks": chunks, "value_width": width}
        for name, partial in zip(FORWARD_RESULTS, self._partials, strict=True):
            columns = partial.shape[-1]
            offset, strides = Counter(partial.start, (columns,)), (0, count * columns, 1)
            arguments[name] = Placement(0, self._dtype, self._partial_elements, offset, strides)
        return Launch(merge_chunks, self._dtype, target, Grid((count,), (), 1, chunks * width), arguments)


def _dot(a: Shape, b: Shape) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _block_strides(name: str, strides: Strides) -> tuple[int, int, int]:
    """An operand's strides along the planes, rows and columns of its block in a cell."""
    members, queries, keys = strides.along[MEMBERS:]
    if name in ALONG_QUERIES:
        return members, queries, strides.feature
    if name in ALONG_KEYS:
        return members, keys, strides.feature
    return members, queries, keys


def _mask_rule(mask: Layout | None, settings: Settings) -> Rule:
    if settings.penalty is not None:
        return Rule.PENALTY
    if mask is None or mask.dtype.is_floating_point:
        return Rule.ADDITIVE
    return Rule.BOOLEAN if mask.dtype == torch.bool else Rule.LENGTHS


def _options(settings: Settings, layouts: Mapping[str, Layout]) -> dict[str, Argument]:
    return {
        "scale": float(settings.scale_for(layouts["query"].shape[-1])),
        "softcap": float(settings.softcap or 0),
        "mask_rule": _mask_rule(layouts.get("mask"), settings),
        "penalty": float(settings.penalty or 0),
        "dropout_threshold": dropout.threshold(settings.dropout_p),
        "dropout_gain": dropout.gain(settings.dropout_p),
    }
