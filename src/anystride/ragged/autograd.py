"""The ragged product and its rules. Every derivative is the operator again, so all orders run on forward's back end."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.contraction.problem import label_sizes
from anystride.core import tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import Shape, gradient_order_of
from anystride.core.operators import Call, Operator, Results, Rules, Tensors, one_by_one, settings_from
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.sharding import Shard, is_sharded, on_shards
from anystride.ragged import reference
from anystride.ragged.backend import backend_named
from anystride.ragged.geometry import COMPONENT, UNPACKED, Term
from anystride.ragged.problem import OPERANDS, TABLES, Settings
from anystride.runtime import Program

_COUNT = len(OPERANDS)
ABSENT = Term("", None, ())


def product(
    first: Term,
    second: Term,
    addend: Term,
    result: Term,
    shape: Shape,
    dtype: torch.dtype,
    backend: str,
    order: Shape | None = None,
    padding: float | None = None,
    incoming: Tensor | None = None,
) -> Tensor:
    """The tensor of `result` is ignored. `incoming` is the table of its gradient, if that may differ."""
    names, operands, labels, packed, tables = zip(first, second, addend, result, strict=True)
    tensors, order = (*operands[:_COUNT], *tables, incoming), order or tuple(range(len(shape)))
    settings = Settings(*labels, packed, shape, order, padding, dtype, backend, ",".join(names))  # type: ignore[call-arg]
    return _sharded(tensors, settings) if is_sharded(*tensors) else _operator(tensors, settings)[0]


def _sharded(tensors: Tensors, settings: Settings) -> Tensor:
    """Split by any label but those that the tables cut; and by a summed one only if no part would repeat an addend."""
    terms = settings.terms(tensors)
    whole = [x for term in terms if term.table is not None for x in (COMPONENT, term.labels[term.packed])]
    labels = [
        [None if x in whole or (tensors[2] is not None and x not in settings.result) else x for x in term.labels]
        for term in terms
    ]

    def local(shard: Shard) -> Results:
        sizes = label_sizes([(term.labels, x.shape) for term, x in zip(terms[:2], shard.tensors, strict=False)])
        shape = [n if x is None else sizes[x] for x, n in zip(labels[-1], settings.shape, strict=True)]
        return _operator(shard.tensors, settings._replace(shape=tuple(shape)))

    return on_shards(local, list(zip(tensors, [*labels[:_COUNT], *[()] * len(TABLES)], strict=True)), labels[-1:])[0]


def _device(tensors: Tensors) -> torch.device:
    return next(x.device for x in tensors if x is not None)


def _describe(tensors: Tensors, settings: Sequence[Any]) -> Results:
    return (allocate(settings_from(Settings, settings).layout, _device(tensors)),)


def _plan(plan: Plan, tensors: Buffers, settings: Settings) -> Buffer:
    result = plan.empty(settings.layout)
    backend_named(settings.backend).product(plan, settings.present(tensors, result), settings.padding)
    return result


_program = Program(_plan, ("shape", "padding"), OPERANDS)


def _compute(tensors: Tensors, given: Sequence[Any]) -> Results:
    settings, copied = settings_from(Settings, given), 0
    if settings.backend != "reference":
        result = _program(tensors[:-1], settings)
    else:
        result, copied = reference.product(tensors, settings, _device(tensors))
    if tracing.active:
        tracing.record("ragged_product", settings.backend, OPERANDS, tensors[:_COUNT], copied)
    return (result,)


def _backward(call: Call, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    settings = settings_from(Settings, call.settings)
    *terms, result = settings.terms(call.tensors)
    table = result.table if call.tensors[-1] is None else call.tensors[-1]
    grad_output = Term("grad_output", gradients[0], result.labels, result.packed, table)

    def gradient_of(position: int) -> Tensor | None:
        term, operand = terms[position], call.tensors[position]
        if not needed[position] or operand is None or grad_output.tensor is None:
            return None
        like = term, tuple(operand.shape), operand.dtype, settings.backend, gradient_order_of(operand)
        if OPERANDS[position] != "addend":
            return product(grad_output, terms[1 - position], ABSENT, *like)
        if settings.padding is not None:
            return product(ABSENT, ABSENT, grad_output, *like, padding=0.0)
        ones = Term("ones", torch.ones((), dtype=settings.dtype, device=operand.device), ())
        return product(ones, grad_output, ABSENT, *like)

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
    terms = settings.terms(tensors)
    if any(term.is_flat for term in terms) or any(axis is not None for axis in axes[_COUNT:]):
        return one_by_one(_operator, size, axes, tensors, given)
    new = max(COMPONENT, *settings.first, *settings.second, *settings.addend, *settings.result) + 1
    moved = [axis is not None for axis in (*axes[:_COUNT], 0)]
    operands = [x if x is None or axis is None else x.movedim(axis, 0) for x, axis in zip(tensors, axes, strict=True)]
    first, second, addend, result = (
        (new, *term.labels) if has else term.labels for term, has in zip(terms, moved, strict=True)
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
