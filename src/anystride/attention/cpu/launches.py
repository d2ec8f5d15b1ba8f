"""Turns plans into launches, keeps them by layout, and runs them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anystride.attention.cpu.plan import Machine, Sweep, plan_backward, plan_forward
from anystride.attention.cpu.stage import Stage
from anystride.attention.problem import (
    BACKWARD_OPERANDS,
    BACKWARD_TENSORS,
    FORWARD_OPERANDS,
    FORWARD_RESULTS,
    FORWARD_TENSORS,
    GRADIENTS,
    Settings,
    add_gradients,
    result_layouts,
    scores_shape,
)
from anystride.attention.space import TERMS, space_of
from anystride.core.allocation import allocate
from anystride.core.layouts import Layout, layouts_from, signature
from anystride.core.operands import check_storage, compute_type, reaches_of
from anystride.core.operators import Results, Tensors
from anystride.jit.launch import slice_work
from anystride.jit.target import Target, selected


def run_forward(operands: Tensors, settings: Settings, with_statistics: bool) -> Results:
    program = _prepare_forward(signature(operands), settings, with_statistics, torch.get_num_threads(), selected())
    return program.run(operands)


def run_backward(operands: Tensors, settings: Settings, wanted: tuple[bool, ...]) -> Results:
    program = _prepare_backward(signature(operands), settings, wanted, torch.get_num_threads(), selected())
    gradients = program.run(operands)
    if settings.penalty is not None:
        gradients[GRADIENTS.index("grad_mask")].mul_(settings.penalty)
    return gradients


def run_into(tensors: Tensors, settings: Settings) -> None:
    """Forward or backward, on operands whose storage has been checked, and into outputs that exist."""
    cleared, stages = _prepare_into(signature(tensors), settings, torch.get_num_threads(), selected())
    for position in cleared:
        output = tensors[position]
        assert output is not None
        output.zero_()
    for stage in stages:
        stage.run(tensors)


@dataclass(frozen=True)
class _Program:
    """All that a call does, decided from its layouts."""

    inputs: Mapping[int, tuple[str, int]]
    """The name of the operand at each position, and the bytes that it reaches over."""
    outputs: Sequence[Layout]
    cleared: Sequence[int]
    """The outputs that start as zeros."""
    stages: Sequence[Stage]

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
    gradients = add_gradients(layouts, wanted)
    space = space_of(layouts, settings)
    if space.empty:
        return _Program(inputs, gradients, range(len(gradients)), [])
    sweeps = plan_backward(space, _dtypes(layouts), _machine(settings, threads, target))
    cleared = list(map(GRADIENTS.index, _cleared(sweeps)))
    return _Program(inputs, gradients, cleared, _stages(sweeps, layouts, settings, target))


@functools.lru_cache(maxsize=256)
def _prepare_into(described: Any, settings: Settings, threads: int, target: Target) -> tuple[list[int], list[Stage]]:
    backward = len(described) == len(BACKWARD_TENSORS)
    names = BACKWARD_TENSORS if backward else FORWARD_TENSORS
    layouts = layouts_from(names, described)
    space = space_of(layouts, settings)
    if space.empty:
        return [names.index(name) for name in (GRADIENTS if backward else FORWARD_RESULTS) if name in layouts], []
    problem = space, _dtypes(layouts), _machine(settings, threads, target)
    sweeps = plan_backward(*problem) if backward else [plan_forward(*problem)]
    return list(map(names.index, _cleared(sweeps))), _stages(sweeps, layouts, settings, target)


def _cleared(sweeps: Sequence[Sweep]) -> list[str]:
    """The outputs that must start as zeros."""
    return [
        name
        for sweep in sweeps
        for name, output in sweep.outputs.items()
        if not output.copies and (output.adds or (name in TERMS and sweep.space.banded))
    ]


def _dtypes(layouts: Mapping[str, Layout]) -> dict[str, torch.dtype]:
    return {name: layout.dtype for name, layout in layouts.items()}


def _machine(settings: Settings, threads: int, target: Target) -> Machine:
    dtype = compute_type(settings.dtype)
    return Machine(dtype, threads, slice_work(dtype, target))


def _stages(sweeps: Sequence[Sweep], layouts: Mapping[str, Layout], settings: Settings, target: Target) -> list[Stage]:
    dtype = compute_type(settings.dtype)
    return [Stage(sweep, box, layouts, settings, target) for sweep in sweeps for box in sweep.boxes(dtype)]
