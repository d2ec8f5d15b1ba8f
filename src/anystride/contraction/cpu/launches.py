"""Turns plans into launches, keeps them by layout, and runs them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anystride.contraction import library
from anystride.contraction.axes import FIRST, RESULT, SECOND, Run, axes_of, in_chunks
from anystride.contraction.cpu.stage import Problem, Stage
from anystride.contraction.problem import OPERANDS, Settings, accumulation_type
from anystride.core.allocation import allocate
from anystride.core.axes import extent
from anystride.core.layouts import Layout, layouts_from, signature
from anystride.core.operands import check_storage, reaches_of
from anystride.core.operators import Tensors
from anystride.jit import scratch
from anystride.jit.target import Target, selected


def contract(operands: Tensors, settings: Settings) -> Tensor:
    program = _program_for(operands, settings, 0)
    result = allocate(program.layout)
    if program.cleared:
        result.zero_()
    program.run(operands[0], operands[1], result, settings.alpha, 0)
    return result


def contract_into(operands: Tensors, settings: Settings, out: Tensor, beta: complex) -> None:
    program = _program_for((*operands, out), settings, beta)
    if program.cleared:
        out.mul_(beta) if beta else out.zero_()
    program.run(operands[0], operands[1], out, settings.alpha, beta)


def _program_for(tensors: Tensors, settings: Settings, beta: complex) -> "_Program":
    """Alpha is passed to a program when it runs, so that a new value plans nothing."""
    unscaled = settings if settings.alpha == 1 else settings._replace(alpha=1)
    blas = library.takes(settings.alpha, beta)
    program = _program(signature(tensors), unscaled, beta != 0, blas, torch.get_num_threads(), selected())
    check_storage(tensors, program.inputs)
    return program


def route(operands: Sequence[Layout], settings: Settings) -> str:
    """The name of the route that a call would take."""
    problem = _problem([*operands, None][:2], settings.layout, settings, False)
    if problem is None:
        return "zeros"
    return library.NAME if problem.matrices else problem.plan(torch.get_num_threads(), selected()).route.value


def _problem(operands: Sequence[Layout | None], result: Layout, settings: Settings, reads: bool) -> Problem | None:
    """None if there is nothing to sum."""
    tensors = (*operands, result)
    axes = axes_of(tensors, settings, lambda x: x.dtype.itemsize)
    if axes is None:
        return None
    complex_ = any(x and x.dtype.is_complex for x in tensors)
    return Problem(tensors, axes, accumulation_type([x for x in operands if x], result.dtype), complex_, reads)


@dataclass(frozen=True)
class _Program:
    inputs: dict[int, tuple[str, int]]
    layout: Layout
    cleared: bool
    """Whether some of the result lies outside the sum: off a diagonal, or everywhere if the sum is empty."""
    run: Run


@functools.lru_cache(maxsize=1024)
def _program(
    described: Any, settings: Settings, reads_result: bool, blas: bool, threads: int, target: Target
) -> _Program:
    names = (*OPERANDS, "out")[: len(described)]
    layouts = layouts_from(names, described)
    result = layouts.get("out") or settings.layout
    if not (result.dtype.is_floating_point or result.dtype.is_complex):
        raise TypeError(f"the result has type {result.dtype}, but a floating or complex one is expected")
    problem = _problem(list(map(layouts.get, OPERANDS)), result, settings, reads_result)
    if problem is None:
        return _Program({}, result, True, lambda *_: None)
    cleared = extent(axis for axis in problem.axes if not axis.summed) < math.prod(result.shape)
    matrices = problem.matrices if blas else None
    return _Program(
        reaches_of(names, layouts), result, cleared, matrices.run if matrices else _bind(problem, threads, target)
    )


def _bind(problem: Problem, threads: int, target: Target) -> Run:
    plan = problem.plan(threads, target)
    if plan.chunks == 1:
        return Stage(problem, plan, target).run

    # Each chunk sums into its own dense copy of the result, and a second contraction sums over the chunks.
    dtype = problem.dtype.to_complex() if problem.complex else problem.dtype
    axes, gathering, step = in_chunks(plan.axes, plan.chunks, dtype.itemsize)
    count = plan.chunks * step // dtype.itemsize
    partials = Layout((count,), (1,), dtype)
    scatter = replace(problem, tensors=(*problem.tensors[:2], partials), reads_result=False)
    chunked = replace(plan, axes=tuple(axes), itemsizes=(plan.itemsizes[FIRST], plan.itemsizes[SECOND], dtype.itemsize))
    gather = replace(
        problem,
        tensors=(partials, None, problem.tensors[RESULT]),
        axes=gathering,
    )
    stages = (
        Stage(scatter, chunked, target, step),
        Stage(gather, replace(gather.plan(threads, target), chunks=1), target),
    )

    def run(first: Tensor | None, second: Tensor | None, result: Tensor, alpha: complex, beta: complex) -> None:
        memory = scratch.partials.array(count, dtype)
        stages[0].run(first, second, memory, 1, 0)
        stages[1].run(memory, None, result, alpha, beta)

    return run
