"""Planning a contraction on either back end."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from anystride.contraction import library
from anystride.contraction.axes import FIRST, RESULT, SECOND, Problem, Update, axes_of
from anystride.contraction.backend import backend_named
from anystride.contraction.problem import OPERANDS, Settings
from anystride.core.allocation import allocate
from anystride.core.axes import extent
from anystride.core.layouts import gradient_order
from anystride.core.operators import Tensors
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.runtime import Program


def contract(operands: Tensors, settings: Settings) -> Tensor:
    if settings.alpha == 1:
        result: Tensor = _fresh(operands, settings)
        return result
    assert operands[0] is not None
    return contract_into(operands, settings, allocate(settings.layout, operands[0].device), 0)


def contract_into(
    operands: Tensors, settings: Settings, out: Tensor, beta: complex, backwards: tuple[tuple[int, ...], ...] = ()
) -> Tensor:
    """out = beta · out + the contraction. `backwards` is the update's `reversed`, which only the CPU takes."""
    alpha = settings.alpha
    kinds = ["" if x == plain else "complex" if x.imag else "real" for x, plain in ((alpha, 1), (beta, 0))]
    factors = float(alpha.real), float(alpha.imag), float(beta.real), float(beta.imag)
    update = Update.of(settings)._replace(
        alpha=kinds[0], beta=kinds[1], blas=library.takes(alpha, beta), factors=factors, reversed=backwards
    )
    _updated((*operands, out), update)
    return out


def plan_contraction(plan: Plan, tensors: Buffers, update: Update) -> None:
    """The tensors are the two operands and the result."""
    result = tensors[RESULT]
    assert result is not None
    if not (result.dtype.is_floating_point or result.dtype.is_complex):
        raise TypeError(f"the result has dtype {result.dtype}, but a floating or complex one is expected")
    if update.reversed:
        tensors = [x and x.flip(backwards) for x, backwards in zip(tensors, update.reversed, strict=True)]
    axes = axes_of(tensors, update.labels)
    # Some of the result may lie outside the sum: off a diagonal, or everywhere if the sum is empty.
    if axes is None or extent(axis for axis in axes if not axis.summed) < math.prod(result.shape):
        plan.then(_scale, result, update.factors[2:]) if update.beta else plan.zero(result)
    if axes is not None:
        problem = Problem(tuple(tensors), axes, update)
        descends = update.backend == "cpu" and any(stride < 0 for axis in axes for stride in axis.strides)
        backend_named(update.backend).contract(plan, problem.forwards() if descends else problem)


def _scale(tensor: Tensor, factor: Sequence[float]) -> None:
    tensor.mul_(complex(*factor) if factor[1] else factor[0])


def plan_fresh(plan: Plan, operands: Buffers, settings: Settings) -> Buffer:
    result = plan.empty(settings.layout)
    plan_contraction(plan, (*operands, result), Update.of(settings))
    return result


@functools.cache
def gradients(needed: Sequence[bool]) -> Program[Settings]:
    """Both of a real contraction in one call, from the operands and the result's gradient."""

    def plan_gradient(plan: Plan, tensors: Buffers, settings: Settings, position: int) -> Buffer | None:
        operand, other = tensors[position], tensors[1 - position]
        if not needed[position] or operand is None:
            return None
        factors = tensors[RESULT], other
        plan.record("contraction", settings.backend, OPERANDS, factors)
        return plan_fresh(
            plan, factors, settings.for_gradient(position, operand.shape, gradient_order(operand), operand.dtype)
        )

    def plan_both(plan: Plan, tensors: Buffers, settings: Settings) -> Buffers:
        return plan_gradient(plan, tensors, settings, FIRST), plan_gradient(plan, tensors, settings, SECOND)

    return Program(plan_both, ("shape",), (*OPERANDS, "grad_output"))


_fresh = Program(plan_fresh, ("shape",), OPERANDS)
_updated = Program(plan_contraction, ("factors",), (*OPERANDS, "out"))
