"""Choosing which kernel takes a contraction."""

import torch

from anystride.contraction import library
from anystride.contraction.axes import RESULT, SECOND, Axis, Problem
from anystride.contraction.cpu.binding import Stage, fitted, typical_tiling
from anystride.contraction.cpu.gemm_plan import LONGEST_UNSPLIT, Matrices, needs_split, plan_product, sides_of
from anystride.contraction.epilogue import SUM, Epilogue, given
from anystride.core.axes import extent
from anystride.core.division import ceil_div
from anystride.core.plan import Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit.target import selected

_SHORTEST_SIDE = 5  # Smaller matrices are better taken a lane for each.
_MANY_POINTS, _FEW_TERMS, _SMALL_MATRIX = 1 << 14, 16, 48  # Many short vectors move faster in boxes than in strips.
_FEW_AXES, _BRIEF_WORK = 6, 1 << 20
_SHORTEST_FOR_BLAS = 256  # below this, along any side, our GEMM is at least as fast


def contract(plan: Plan, problem: Problem) -> None:
    if matrices := _for_blas(problem):
        return plan.then(library.gemm, *matrices, problem.update.factors)
    if _is_matrix_product(problem, plan.threads):
        return _plan_matrix_product(plan, problem)
    model = typical_tiling(problem, plan.threads)
    if model.num_splits == 1:
        return Stage(problem, model).launch(plan)
    steps = fitted(model, problem).steps
    num_splits = ceil_div(steps, ceil_div(steps, model.num_splits))  # none is left empty
    scatter, gather, stride = problem.split_k(plan, num_splits)
    Stage(scatter, model).launch(plan, num_splits, stride)
    Stage(gather, typical_tiling(gather, plan.threads)).launch(plan)


def route(problem: Problem) -> str:
    """The name of the route that a call would take."""
    if _for_blas(problem):
        return library.NAME
    threads = torch.get_num_threads()
    if _is_matrix_product(problem, threads):
        return "matrix product"
    return typical_tiling(problem, threads).roles.route.value


def _is_matrix_product(problem: Problem, threads: int) -> bool:
    """Whether it is one, or a batch of them, that needs no split-K and has no batch axis innermost; or a brief one."""
    if problem.complex or problem.tensors[SECOND] is None or problem.result.negated:
        return False
    (rows, columns), depth = sides_of(problem.axes), [axis for axis in problem.axes if axis.summed]
    if len(depth) not in (1, 2) or not ((rows and columns) or ((rows or columns) and all(depth[0].strides[:RESULT]))):
        return False
    if max(len(rows), len(columns), len(depth)) > 1:  # Loops over its further axes cost less than planning tiles would.
        brief = len(problem.axes) <= _FEW_AXES and extent(problem.axes) <= _BRIEF_WORK
        expanded = not all(any(axis.strides[:RESULT]) for axis in (*rows, *columns))  # which no GEMM takes
        return bool(rows and columns) and (brief or (expanded and extent(depth) <= LONGEST_UNSPLIT))
    sides, (k,) = (extent(rows), extent(columns)), depth
    if sym_max(*sides) >= _MANY_POINTS and k.size <= _FEW_TERMS and sym_min(*sides) * k.size <= _SMALL_MATRIX:
        return False
    batch = [axis for axis in problem.axes if not any(axis is x for x in (*rows, *columns, k))]
    for tensor in range(3):
        own = [x.strides[tensor] for x in (*rows, *columns, k) if x.strides[tensor]]
        if own and any(0 < x.strides[tensor] < sym_min(*own) for x in batch):
            return False
    return sym_max(*sides) >= _SHORTEST_SIDE and not needs_split(extent(batch) * sides[0] * sides[1], k.size, threads)


def _plan_matrix_product(plan: Plan, problem: Problem) -> None:
    update, tensors, axes, epilogue = problem.update, list(filter(None, problem.tensors)), problem.axes, None
    alpha, _, beta, _ = update.factors
    if update.beta:
        tensors, axes = [*tensors, problem.result], [Axis(x.size, (*x.strides, x.strides[RESULT])) for x in axes]
        epilogue = Epilogue([SUM * given(1) + given(0) * given(2)], [problem.result], scalars=(alpha, beta))
    elif update.alpha:
        epilogue = Epilogue([SUM * given(0)], scalars=(alpha,))
    plan_product(plan, Matrices.of(tensors, axes), problem.dtype, update.precision == torch.bfloat16, epilogue)


def _for_blas(problem: Problem) -> library.Matrices | None:
    """It has complex microkernels, and on Arm, where ours are not tuned, it may have a matrix unit."""
    if not problem.complex and selected().name != "neon":
        return None
    large = len(problem.axes) == 3 and all(axis.size >= _SHORTEST_FOR_BLAS for axis in problem.axes)
    return library.as_matrices(problem) if large and problem.result.dtype.itemsize >= 4 else None
