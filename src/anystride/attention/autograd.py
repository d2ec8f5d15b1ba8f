"""The two operators, attention and its backward, and their rules for derivatives and batching."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.attention.problem import (
    BACKWARD_OPERANDS,
    DIFFERENTIABLE,
    FORWARD_OPERANDS,
    FORWARD_RESULTS,
    Settings,
    result_layouts,
    scores_shape,
)
from anystride.attention.reference import formulas
from anystride.core import backends, tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import gradient_layouts, layout_of
from anystride.core.operators import Call, Operator, Results, Rules, Tensors, settings_from

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bias, Tensor? seed"
SETTINGS_SCHEMA = (
    "float? scale, float? softcap, SymInt? left, SymInt? right, float dropout_p, ScalarType dtype, str backend, "
    "float? penalty"
)
_SEED = FORWARD_OPERANDS.index("seed")


def _present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor


def _split(settings: Sequence[Any]) -> tuple[Settings, tuple[bool, ...]]:
    """The backward operator's last setting says which of the five gradients are wanted."""
    return Settings(*settings[:-1]), tuple(settings[-1])


# Forward


def _describe(tensors: Tensors, settings: Sequence[Any]) -> Results:
    query, key, value = (layout_of(_present(x)) for x in tensors[:3])
    scores = scores_shape(query.shape, key.shape, value.shape)
    layouts = result_layouts(query, value, scores, Settings(*settings).dtype)
    return tuple(allocate(layout, _present(tensors[0]).device) for layout in layouts)


def _compute(tensors: Tensors, given: Sequence[Any], with_statistics: bool = True) -> Results:
    settings, copied = settings_from(Settings, given), 0
    if settings.backend != "reference":
        results: Results = backends.kernels("attention", settings.backend).forward(tensors, settings, with_statistics)
    else:
        result, statistics = _describe(tensors, settings)
        with formulas(tensors, settings) as at:
            results, copied = (result.copy_(at.result()), statistics.copy_(at.statistics())), at.copied
    if tracing.active:
        tracing.record("attention", settings.backend, FORWARD_OPERANDS, tensors, copied)
    return results


def _backward(call: Call, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    if gradients[0] is None:
        return [None] * len(needed)
    wanted = needed[:_SEED]
    # The backward operator's own derivatives work from the operands alone, so the results pass as constants.
    result, statistics = call.results
    found = attention_backward((*call.tensors, result.detach(), statistics, gradients[0]), (*call.settings, wanted))
    return *(gradient if want else None for gradient, want in zip(found, wanted, strict=True)), None


def _tangents(call: Call, tangents: Tensors) -> Tensors:
    with formulas(call.tensors, Settings(*call.settings)) as at:
        tangent = at.result_tangent(tangents[:_SEED])
    _trace_slow_route("attention_tangent", call, at.copied)
    return tangent, None


def _batch(size: int, axes: Sequence[int | None], tensors: Tensors, settings: Sequence[Any]) -> Results:
    return tuple(attention.overload(*_batch_first(size, axes, tensors, expanded={"query"}), *settings))


# Backward


def _describe_gradients(tensors: Tensors, settings: Sequence[Any]) -> Results:
    operands = [None if x is None else layout_of(x) for x in tensors[:_SEED]]
    layouts = gradient_layouts(operands, settings[-1])
    return tuple(allocate(layout, _present(tensors[0]).device) for layout in layouts)


def _compute_gradients(tensors: Tensors, given: Sequence[Any]) -> Results:
    (settings, wanted), copied = _split(given), 0
    if settings.backend != "reference":
        gradients: Results = backends.kernels("attention", settings.backend).backward(tensors, settings, wanted)
    else:
        gradients = _describe_gradients(tensors, given)
        with formulas(tensors[: _SEED + 1], settings) as at:
            for gradient, found in zip(gradients, at.gradients(_present(tensors[-1]), wanted), strict=True):
                if found is not None:
                    gradient.copy_(found)
        copied = at.copied
    if tracing.active:
        tracing.record("attention_backward", settings.backend, BACKWARD_OPERANDS, tensors, copied)
    return gradients


def _second_backward(call: Call, cotangents: Tensors, needed: Sequence[bool]) -> Tensors:
    """Backward is Jᵀg. Its gradient is J u with respect to g and, a Hessian being symmetric, its own derivative
    along u with respect to the operands."""
    (settings, wanted), grad_result = _split(call.settings), _present(call.tensors[-1])
    directions = [x if want else None for x, want in zip(cotangents, wanted, strict=True)]
    with formulas(call.tensors[: _SEED + 1], settings) as at:
        of_operands = at.gradient_tangents(grad_result, directions, None, needed[:_SEED])
        of_grad_result = at.result_tangent(directions) if needed[-1] else None
    _trace_slow_route("attention_double_backward", call, at.copied)
    return *of_operands, None, None, None, of_grad_result


def _gradient_tangents(call: Call, tangents: Tensors) -> Tensors:
    (settings, wanted), grad_result = _split(call.settings), _present(call.tensors[-1])
    with formulas(call.tensors[: _SEED + 1], settings) as at:
        found = at.gradient_tangents(grad_result, tangents[:_SEED], tangents[-1], wanted)
    _trace_slow_route("attention_backward_tangent", call, at.copied)
    return [grad_result.new_zeros(0, dtype=torch.float32) if x is None else x for x in found]


def _batch_gradients(size: int, axes: Sequence[int | None], tensors: Tensors, settings: Sequence[Any]) -> Results:
    wanted = settings[-1]
    # Each sample has gradients of its own, even of an operand that the samples share.
    expanded = {"query", *FORWARD_RESULTS, "grad_result", *itertools.compress(DIFFERENTIABLE, wanted)}
    batched = _batch_first(size, axes, tensors, expanded)
    gradients = list(attention_backward(batched, settings))
    for position, (operand, axis, want) in enumerate(zip(tensors, axes, wanted, strict=False)):
        if want:
            shape = [n for place, n in enumerate(_present(operand).shape) if place != axis]
            gradients[position] = gradients[position].view(size, *shape)
        else:
            gradients[position] = gradients[position].expand(size, 0)
    return tuple(gradients)


# Shared


def _batch_first(size: int, axes: Sequence[int | None], tensors: Tensors, expanded: set[str]) -> Tensors:
    """Views whose first axis is the batch, of size 1 where it is shared and not `expanded`, all of one rank."""
    views = [
        None if x is None else x[None] if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    rank = max(_present(x).ndim for x in views[:3])
    for position, x in enumerate(views):
        if x is not None and position != _SEED:
            x = x[(slice(None), *[None] * (rank - x.ndim))]
            views[position] = x.expand(size, *x.shape[1:]) if BACKWARD_OPERANDS[position] in expanded else x
    return views


def _trace_slow_route(op: str, call: Call, copied: int) -> None:
    if tracing.active:
        tracing.record(op, "reference", DIFFERENTIABLE, call.tensors[:_SEED], copied)


attention = Operator(
    "attention",
    _OPERANDS,
    SETTINGS_SCHEMA,
    results=2,
    rules=Rules(
        _compute,
        _describe,
        _batch,
        _backward,
        _tangents,
        kept_results=(0, 1),
        alone=functools.partial(_compute, with_statistics=False),
        constant_results=(1,),
    ),
)
attention_backward = Operator(
    "attention_backward",
    f"{_OPERANDS}, Tensor result, Tensor statistics, Tensor grad_result",
    f"{SETTINGS_SCHEMA}, bool[] wanted",
    results=len(DIFFERENTIABLE),
    rules=Rules(_compute_gradients, _describe_gradients, _batch_gradients, _second_backward, _gradient_tangents),
)
