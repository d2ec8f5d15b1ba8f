"""The attention operator."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from anystride.attention import reference
from anystride.attention.backend import backend_named
from anystride.attention.problem import (
    BACKWARD_TENSORS,
    FORWARD_OPERANDS,
    FORWARD_RESULTS,
    RUN_TIME,
    SCHEMA,
    Settings,
    outputs_among,
    result_layouts,
)
from anystride.attention.space import space_of
from anystride.core.operators import Operator, Results, Tensors
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.runtime.fused import Definition, register

_SEED = FORWARD_OPERANDS.index("seed")


def plan_attention(plan: Plan, tensors: Buffers, settings: Settings) -> None:
    """Fill the outputs among forward's tensors, or among backward's."""
    named = by_name(BACKWARD_TENSORS[: len(tensors)], tensors)
    space = space_of(named, settings)
    if space.empty:
        for name in outputs_among(named):
            plan.zero(named[name])
    else:
        backend_named(settings.backend).attend(plan, named, space, settings)


def _plan_backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, gradients: Buffers, settings: Settings
) -> None:
    plan_attention(plan, (*operands, *saved, grad_result, *gradients[:_SEED]), settings)


def _batch(
    operator: Operator, size: int, axes: Sequence[int | None], tensors: Tensors, settings: Sequence[object]
) -> Results:
    """The batch is one more leading axis."""
    if len(tensors) == len(FORWARD_OPERANDS):
        return tuple(operator.overload(*_batch_first(size, axes, tensors, expanded={"query"}), *settings))
    # Each sample has gradients of its own, even of an operand that the samples share.
    wanted: Sequence[bool] = settings[-1]  # type: ignore[assignment]
    expanded = {"query", *FORWARD_RESULTS, "grad_result", *itertools.compress(FORWARD_OPERANDS, wanted)}
    gradients = operator.overload(*_batch_first(size, axes, tensors, expanded), *settings)

    def of_each_sample(gradient: Tensor, operand: Tensor | None, axis: int | None, want: bool) -> Tensor:
        if not want or operand is None:
            return gradient.expand(size, 0)
        return gradient.view(size, *[n for place, n in enumerate(operand.shape) if place != axis])

    return tuple(map(of_each_sample, gradients, tensors, axes, wanted))


def _batch_first(size: int, axes: Sequence[int | None], tensors: Tensors, expanded: set[str]) -> Tensors:
    """Views whose first axis is the batch, of size 1 where it is shared and not `expanded`, all of one rank."""
    views = [
        None if x is None else x[None] if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    rank = max(x.ndim for x in views[:3] if x is not None)
    for position, x in enumerate(views):
        if x is not None and position != _SEED:
            x = x[(slice(None), *[None] * (rank - x.ndim))]
            views[position] = x.expand(size, *x.shape[1:]) if BACKWARD_TENSORS[position] in expanded else x
    return views


attention = register(
    Definition(
        name="attention",
        operands=FORWARD_OPERANDS,
        saved=("statistics",),
        settings=Settings,
        schema=SCHEMA,
        layouts=result_layouts,
        formula=reference.attention,
        gradient_formula=reference.gradients,
        plan=lambda plan, operands, results, settings: plan_attention(plan, (*operands, *results), settings),
        plan_backward=_plan_backward,
        run_time=RUN_TIME,
        keeps_result=True,
        saves_on_demand=True,
        batch=_batch,
        copied=reference.copied_bytes,
    )
)
