"""The attention operators: the plain one, and the one that also has sinks, mods and differentiable statistics."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from anystride.attention import reference
from anystride.attention.backend import backend_named
from anystride.attention.mods import wanted_slots, with_softcap
from anystride.attention.problem import (
    BACKWARD_TENSORS,
    CAPTURED,
    FLEX_OPERANDS,
    FORWARD_OPERANDS,
    FORWARD_RESULTS,
    RUN_TIME,
    SCHEMA,
    Settings,
    outputs_among,
    result_layouts,
)
from anystride.attention.space import space_of
from anystride.attention.statistics import fill_from_sinks, fill_sink_gradient
from anystride.core.layouts import dense
from anystride.core.operators import Operator, Results, Tensors, one_by_one
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.runtime.fused import Definition, register

_SEED = FORWARD_OPERANDS.index("seed")


def plan_attention(plan: Plan, tensors: Mapping[str, Buffer], settings: Settings, attend: Any = None) -> None:
    """Fill the outputs among forward's tensors, or among backward's. `attend` may stand for the back end's."""
    settings = with_softcap(settings)
    space = space_of(tensors, settings)
    if not space.empty:
        (attend or backend_named(settings.backend).attend)(plan, tensors, space, settings)
        return
    for name in (*outputs_among(tensors), *[f"grad_{CAPTURED[slot]}" for slot in wanted_slots(tensors)]):
        plan.zero(tensors[name])
    if "sinks" in tensors and "grad_result" not in tensors:
        plan.then(fill_from_sinks, tensors["statistics"], tensors["sinks"])


def backward_tensors(
    plan: Plan, names: Sequence[str], operands: Buffers, saved: Buffers, grad_result: Buffer, gradients: Buffers
) -> dict[str, Buffer]:
    """By name. If the sinks' gradient is wanted, there is also the "sink_delta" from which `finish_sinks` forms it."""
    tensors = by_name(names, operands) | by_name((*FORWARD_RESULTS, "grad_statistics")[: len(saved)], saved)
    tensors |= by_name([f"grad_{name}" for name in names], gradients) | {"grad_result": grad_result}
    if "grad_sinks" in tensors:
        tensors["sink_delta"] = plan.empty(dense((*tensors["statistics"].shape[:-1], 1), tensors["statistics"].dtype))
    return tensors


def finish_sinks(plan: Plan, tensors: Mapping[str, Buffer]) -> None:
    if "grad_sinks" in tensors:
        plan.then(
            fill_sink_gradient,
            *map(tensors.get, ("grad_sinks", "sinks", "statistics", "grad_statistics", "sink_delta")),
        )


def _plan_forward(names: Sequence[str], plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
    plan_attention(plan, by_name((*names, *FORWARD_RESULTS), (*operands, *results)), settings)


def _plan_backward(
    names: Sequence[str],
    plan: Plan,
    operands: Buffers,
    saved: Buffers,
    grad_result: Buffer,
    gradients: Buffers,
    settings: Settings,
) -> None:
    tensors = backward_tensors(plan, names, operands, saved, grad_result, gradients)
    plan_attention(plan, tensors, settings)
    finish_sinks(plan, tensors)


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


def _register(name: str, operands: Sequence[str]) -> Operator:
    """The plain operator is kept apart, since every operand and every differentiable result costs a call time."""
    plain = operands is FORWARD_OPERANDS
    return register(
        Definition(
            name=name,
            operands=operands,
            saved=("statistics",),
            settings=Settings,
            schema=SCHEMA,
            layouts=result_layouts,
            formula=functools.partial(reference.attention, operands),
            gradient_formula=functools.partial(reference.gradients, operands),
            plan=functools.partial(_plan_forward, operands),
            plan_backward=functools.partial(_plan_backward, operands),
            run_time=RUN_TIME,
            keeps_result=True,
            saves_on_demand=plain,
            saved_gradient=not plain,
            batch=_batch if plain else one_by_one,
            copied=reference.copied_bytes,
            traced_as="attention",
        )
    )


attention, programmable_attention = _register("attention", FORWARD_OPERANDS), _register("flex_attention", FLEX_OPERANDS)
