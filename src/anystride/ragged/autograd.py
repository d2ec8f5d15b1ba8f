"""The ragged product and its rules. Every derivative is the operator again, so all orders run on forward's back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.contraction.problem import label_sizes
from anystride.core import tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import Shape, gradient_order, layout_of
from anystride.core.operators import Call, Operator, Results, Rules, Tensors, one_by_one, settings_from
from anystride.core.sharding import Shard, is_sharded, on_shards
from anystride.ragged import reference
from anystride.ragged.backend import backend_named
from anystride.ragged.geometry import COMPONENT, UNPACKED, Role
from anystride.ragged.problem import OPERANDS, TABLES, Settings

_COUNT = len(OPERANDS)


class Term(NamedTuple):
    name: str
    tensor: Tensor | None
    role: Role


class Outcome(NamedTuple):
    """What the result is to be."""

    role: Role
    shape: Shape
    dtype: torch.dtype
    order: Shape | None = None
    padding: float | None = None
    incoming: Tensor | None = None
    """The table of its gradient, if that may differ."""


def product(factors: Sequence[Term], addend: Term | None, outcome: Outcome, backend: str) -> Tensor:
    """Two factors or none, and perhaps an addend."""
    first, second = factors or [Term(name, None, Role(())) for name in OPERANDS[:2]]
    terms = first, second, addend or Term("addend", None, Role(()))
    roles = [*(term.role for term in terms), outcome.role]
    order = tuple(range(len(outcome.shape))) if outcome.order is None else outcome.order
    names = ",".join([*(term.name for term in terms), "the result"])
    described = (
        tuple([role.packed for role in roles]),
        outcome.shape,
        order,
        outcome.padding,
        outcome.dtype,
        backend,
        names,
    )
    tensors = *(term.tensor for term in terms), *(role.table for role in roles), outcome.incoming
    settings = Settings(roles[0].labels, roles[1].labels, roles[2].labels, roles[3].labels, *described)
    return _sharded(tensors, settings) if is_sharded(*tensors) else _operator(tensors, settings)[0]


def _sharded(tensors: Tensors, settings: Settings) -> Tensor:
    """Split by any label but those that the tables cut; and by a summed one only if no part would repeat an addend."""
    roles = settings.roles(tensors)
    whole = [x for role in roles if role.table is not None for x in (COMPONENT, role.labels[role.packed])]
    labels = [
        [None if x in whole or (tensors[2] is not None and x not in settings.result) else x for x in role.labels]
        for role in roles
    ]

    def local(shard: Shard) -> Results:
        sizes = label_sizes([(role.labels, x.shape) for role, x in zip(roles[:2], shard.tensors, strict=False)])
        shape = [n if x is None else sizes[x] for x, n in zip(labels[-1], settings.shape, strict=True)]
        return _operator(shard.tensors, settings._replace(shape=tuple(shape)))

    return on_shards(local, list(zip(tensors, [*labels[:_COUNT], *[()] * len(TABLES)], strict=True)), labels[-1:])[0]


def _device(tensors: Tensors) -> torch.device:
    return next(x.device for x in tensors if x is not None)


def _describe(tensors: Tensors, settings: Sequence[Any]) -> Results:
    return (allocate(settings_from(Settings, settings).layout, _device(tensors)),)


def _compute(tensors: Tensors, given: Sequence[Any]) -> Results:
    settings, copied = settings_from(Settings, given), 0
    if settings.backend != "reference":
        result = backend_named(settings.backend).product(tensors, settings)
    else:
        result, copied = reference.product(tensors, settings, _device(tensors))
    if tracing.active:
        tracing.record("ragged_product", settings.backend, OPERANDS, tensors[:_COUNT], copied)
    return (result,)


def _backward(call: Call, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    settings = settings_from(Settings, call.settings)
    *roles, result = settings.roles(call.tensors)
    if call.tensors[-1] is not None:
        result = result._replace(table=call.tensors[-1])
    incoming = Term("the gradient", gradients[0], result)

    def gradient_of(position: int) -> Tensor | None:
        operand = call.tensors[position]
        if not needed[position] or operand is None or incoming.tensor is None:
            return None
        layout = layout_of(operand)
        outcome = Outcome(roles[position], layout.shape, layout.dtype, gradient_order(layout))
        if OPERANDS[position] != "addend":
            other = Term("the other factor", call.tensors[1 - position], roles[1 - position])
            return product((incoming, other), None, outcome, settings.backend)
        if settings.padding is not None:
            return product((), incoming, outcome._replace(padding=0.0), settings.backend)
        ones = Term("ones", torch.ones((), dtype=settings.dtype, device=operand.device), Role(()))
        return product((ones, incoming), None, outcome, settings.backend)

    return *map(gradient_of, range(_COUNT)), *[None] * len(TABLES)


def _tangents(call: Call, tangents: Tensors) -> Tensors:
    (first, second, _), (first_dot, second_dot, addend_dot) = call.tensors[:_COUNT], tangents[:_COUNT]
    varied = (first_dot, second, None), (first, second_dot, None), (None, None, addend_dot)
    terms = [term for term, dot in zip(varied, tangents, strict=False) if dot is not None]
    settings = settings_from(Settings, call.settings)
    settings = settings if settings.padding is None else settings._replace(padding=0.0)
    parts = [_operator((*term, *call.tensors[_COUNT:]), settings)[0] for term in terms]
    return [sum(parts[1:], parts[0])]


def _batch(size: int, axes: Sequence[int | None], tensors: Tensors, given: Sequence[Any]) -> Results:
    """The batch is one more label, unless the tables vary along it."""
    settings = settings_from(Settings, given)
    flat = any(role.table is not None and role.packed == UNPACKED for role in settings.roles(tensors))
    if flat or any(axis is not None for axis in axes[_COUNT:]):
        return one_by_one(_operator, size, axes, tensors, given)
    new = max(COMPONENT, *settings.first, *settings.second, *settings.addend, *settings.result) + 1
    moved = [axis is not None for axis in (*axes[:_COUNT], 0)]
    operands = [x if x is None or axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)]
    first, second, addend, result = (
        (new, *role.labels) if has else role.labels for role, has in zip(settings.roles(tensors), moved, strict=True)
    )
    packed = tuple([axis + (has and axis != UNPACKED) for axis, has in zip(settings.packed, moved, strict=True)])
    shape, order = (size, *settings.shape), (0, *(axis + 1 for axis in settings.order))
    return _operator(operands, Settings(first, second, addend, result, packed, shape, order, *settings[7:]))


_operator = Operator(
    "ragged_product",
    ", ".join(f"Tensor? {name}" for name in (*OPERANDS, *TABLES)),
    "int[] first_labels, int[] second_labels, int[] addend_labels, int[] labels, int[] packed, SymInt[] shape, "
    "int[] order, Scalar? padding, ScalarType dtype, str backend, str names",
    results=1,
    rules=Rules(_compute, _describe, _batch, _backward, _tangents, held=(_COUNT + TABLES.index("incoming_table"),)),
)
