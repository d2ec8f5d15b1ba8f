"""The operator and its rules. Every derivative is the operator again, so all orders run on forward's back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.contraction import programs, reference
from anystride.contraction.problem import OPERANDS, Settings, label_sizes
from anystride.core import tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import gradient_order_of
from anystride.core.operators import (
    Call,
    Operator,
    Results,
    Rules,
    Tensors,
    composite,
    is_jit_tracing,
    settings_from,
    unwatched,
)
from anystride.core.sharding import is_sharded, on_shards


def _fake(tensors: Tensors, settings: Sequence[Any]) -> Results:
    assert tensors[0] is not None
    return (allocate(settings_from(Settings, settings).layout, tensors[0].device),)


def _compute(tensors: Tensors, given: Sequence[Any]) -> Results:
    settings = settings_from(Settings, given)
    if settings.backend != "reference":
        result, copied = programs.contract(tensors, settings), 0
    else:
        result, copied = reference.contract([x for x in tensors if x is not None], settings)
    if tracing.active:
        tracing.record("contraction", settings.backend, OPERANDS, tensors, copied)
    return (result,)


def accumulate(tensors: Tensors, settings: Settings, out: Tensor, beta: complex) -> None:
    """out = beta · out + the contraction, by a kernel, for a caller that has made sure that nothing is watching."""
    programs.contract_into(tensors, settings, out, beta)
    if tracing.active:
        tracing.record("contraction", settings.backend, (*OPERANDS, "out"), (*tensors, out), 0)


def step(tensors: Tensors, settings: Settings) -> Tensor:
    """The operator, also for DTensors. A sharded label that is summed leaves a partial sum."""
    if is_jit_tracing():
        traced: Tensor = _traceable(*tensors, *settings._replace(shape=()))
        return traced
    if not is_sharded(*tensors):
        return contraction(tensors, settings)[0]
    labelled = list(zip(tensors, (settings.first, settings.second), strict=True))
    return on_shards(lambda shard: [_of_any_shape(shard.tensors, settings)], labelled, [settings.result])[0]


def _of_any_shape(tensors: Tensors, settings: Settings) -> Tensor:
    """The result takes its shape from the operands, and not from the settings."""
    labelled = zip((settings.first, settings.second), tensors, strict=True)
    sizes = label_sizes([(labels, x.shape) for labels, x in labelled if x is not None])
    return contraction(tensors, settings._replace(shape=tuple([sizes[label] for label in settings.result])))[0]


def contract(
    equation: str,
    first: Tensor,
    second: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    precision: torch.dtype | None = None,
) -> Tensor:
    """For other families, whose equations are plain ones like "ij,jk->ik" and whose operands are checked."""
    *terms, result = (tuple(map(ord, term)) for term in equation.replace("->", ",").split(","))
    sizes = label_sizes([(term, x.shape) for term, x in zip(terms, (first, second), strict=False) if x is not None])
    shape, order = tuple([sizes[label] for label in result]), tuple(range(len(result)))
    settings = Settings(
        terms[0], () if second is None else terms[1], result, shape, order, 1, dtype, backend, precision
    )
    return step((first, second), settings)


def _backward(call: Call, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    settings = settings_from(Settings, call.settings)
    tensors = *call.tensors, gradients[0]
    plain = settings.backend != "reference" and settings.alpha == 1 and not settings.dtype.is_complex
    if gradients[0] is not None and plain and unwatched(tensors):
        found: Tensors = programs.gradients(tuple(needed))(tensors, settings)
        return found

    def gradient_of(position: int) -> Tensor | None:
        operand, other = call.tensors[position], call.tensors[1 - position]
        if not needed[position] or operand is None or gradients[0] is None:
            return None
        exchanged = settings.for_gradient(position, tuple(operand.shape), gradient_order_of(operand), operand.dtype)
        conjugate = other.conj() if other is not None and other.is_complex() else other
        return contraction((gradients[0], conjugate), exchanged)[0]

    return gradient_of(0), gradient_of(1)


def _unread(needed: Sequence[bool], _: object) -> Sequence[int]:
    return [1 - position for position in range(2) if not needed[position]]


def _tangents(call: Call, tangents: Tensors) -> Tensors:
    (first, second), (first_dot, second_dot) = call.tensors, tangents
    pairs = [(first_dot, second)] * (first_dot is not None) + [(first, second_dot)] * (second_dot is not None)
    terms = [contraction(pair, call.settings)[0] for pair in pairs]
    return [sum(terms[1:], terms[0])]


def _batch(size: int, axes: Sequence[int | None], tensors: Tensors, given: Sequence[Any]) -> Results:
    settings = settings_from(Settings, given)
    new = max((*settings.first, *settings.second, *settings.result), default=0) + 1
    first, second = (
        labels if axis is None else (*labels[:axis], new, *labels[axis:])
        for labels, axis in zip((settings.first, settings.second), axes, strict=True)
    )
    shape, order = (size, *settings.shape), (0, *(axis + 1 for axis in settings.order))
    batched = settings._replace(first=first, second=second, result=(new, *settings.result), shape=shape, order=order)
    return contraction(tensors, batched)


_TENSORS = "Tensor first, Tensor? second"
_SETTINGS = (
    "int[] first_labels, int[] second_labels, int[] labels, SymInt[] shape, int[] order, Scalar alpha, "
    "ScalarType dtype, str backend, ScalarType? precision"
)
contraction = Operator(
    "contraction",
    _TENSORS,
    _SETTINGS,
    results=1,
    rules=Rules(_compute, _fake, _batch, _backward, _tangents, unread=_unread),
)
_traceable = composite(
    "contraction_of_any_shape",
    f"({_TENSORS}, {_SETTINGS}) -> Tensor",
    lambda first, second, *settings: _of_any_shape((first, second), settings_from(Settings, settings)),
)
