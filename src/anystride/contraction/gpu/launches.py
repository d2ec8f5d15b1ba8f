"""Binding a plan to the kernel, or to PyTorch's matrix product."""

from collections.abc import Sequence
from typing import Any

import torch

from anystride.contraction import library
from anystride.contraction.axes import RESULT, Axis, Problem
from anystride.contraction.gpu import kernel
from anystride.contraction.gpu.plan import Groups, Mode, Schedule, crossed, plan_contraction, tiles_of
from anystride.core.axes import extent, typical
from anystride.core.operands import HALF
from anystride.core.plan import Plan
from anystride.core.symbolic import sym_min
from anystride.gpu.launch import launch
from anystride.gpu.machine import Types, machine_for, types_for
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import sizes_of, strides_of, view_of

_FEWEST_STEPS, _PARTIAL_BYTES = 8, 16_000_000  # of a split, and of all splits' results together


def contract(plan: Plan, problem: Problem) -> None:
    update, machine, axes = problem.update, machine_for(plan.device), problem.axes
    if update.input_precision is None and (matrices := library.as_matrices(problem)):
        return plan.then(library.gemm, *matrices, update.factors)
    coarse = next((dtype for dtype in (update.precision, problem.result.dtype) if dtype in HALF), problem.dtype)
    needed = problem.dtype if problem.dtype == torch.float64 else coarse
    factors, depth = [x.dtype.to_real() for x in problem.tensors[:RESULT] if x], extent(x for x in axes if x.summed)
    types = types_for(machine, needed, factors, filter(None, problem.tensors), [depth], update.input_precision)

    def scheduled(problem: Problem) -> Schedule:
        return plan_contraction(typical(problem.axes, 0), types, problem.complex, machine)

    schedule = scheduled(problem)
    sizes = Groups(*(extent(axes[n] for n in group) for group in schedule.groups))
    result_bytes = sizes.batch * sizes.rows * sizes.columns * problem.dtype.itemsize * (1 + problem.complex)
    num_splits = sym_min(
        2 * machine.processors // tiles_of(sizes, schedule.tiling),
        sizes.depth // (_FEWEST_STEPS * schedule.tiling.depth),
        _PARTIAL_BYTES // result_bytes,
    )
    if schedule.route == "map" or num_splits < 2:
        return _launch(plan, problem, schedule, types)
    scatter, gather, stride = problem.split_k(plan, num_splits)
    _launch(plan, scatter, schedule, types, num_splits, stride)
    _launch(plan, gather, scheduled(gather), types)


def _launch(
    plan: Plan, problem: Problem, schedule: Schedule, types: Types, num_splits: int = 1, stride: int = 0
) -> None:
    """`stride` is that between the splits' results. A kernel counts a complex tensor's strides in its parts."""
    parts, update = [1 + bool(x and x.dtype.is_complex) for x in problem.tensors], problem.update
    axes = [Axis(x.size, tuple([n * unit for n, unit in zip(x.strides, parts, strict=True)])) for x in problem.axes]
    given = [[axes[n] for n in group] for group in schedule.groups]
    plain = schedule.route == "product" and not problem.complex and not update.beta

    def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
        cuts = [
            crossed(name, group, length * plain)
            for name, group, length in zip(Groups._fields[1:], given[1:], tiling[:3], strict=True)
        ]
        groups, (rows, columns, depth) = [given[0], *[group for _, group in cuts]], [x for x, _ in cuts]
        views = [
            x and view_of(x, Groups(*(strides_of(group, position) for group in groups)))
            for position, x in enumerate(problem.tensors)
        ]
        terms = extent(groups[-1]) // num_splits // (tiling.depth if schedule.route == "sum" else 1)
        crossings = rows if rows.group else columns, depth
        mode = Mode(types.summing(terms), tiling, schedule.route, update.alpha, update.beta, *crossings)
        programs = tiles_of(Groups(*map(extent, groups)), tiling) * num_splits
        sizes = Groups(*map(sizes_of, groups))
        return programs, (*views, sizes, num_splits, stride * parts[RESULT], *update.factors, mode)

    launch(plan, kernel.contract, schedule.tiling, bind)
