"""The ragged product and its rules. Every derivative is the operator again, so all orders run on forward's back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.contraction.problem import label_sizes
from anystride.core import tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import Shape, dense, gradient_order, gradient_order_of
from anystride.core.nested import first_derivatives_only
from anystride.core.operators import Call, Operator, Results, Rules, Tensors, one_by_one, settings_from, unwatched
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.sharding import Shard, is_sharded, on_shards
from anystride.ragged import reference
from anystride.ragged.backend import backend_named
from anystride.ragged.geometry import COMPONENT, UNPACKED, Term
from anystride.ragged.problem import ABSENT, OPERANDS, TABLES, Settings, present
from anystride.runtime import Program
from anystride.runtime.program import device_of

_COUNT = len(OPERANDS)
_RUN_TIME = ("shape", "padding")


def product(
    terms: Sequence[Term],
    shape: Shape,
    dtype: torch.dtype,
    backend: str,
    order: Shape | None = None,
    padding: float | None = None,
    grad_table: Tensor | None = None,
) -> Tensor:
    """The terms are the three operands and the result. `grad_table` is its gradient's table, if that may differ."""
    names, operands, labels, packed, tables = zip(*terms, strict=True)
    tensors, order = (*operands[:_COUNT], *tables, grad_table), order or tuple(range(len(shape)))
    settings = Settings(*labels, packed, shape, order, padding, dtype, backend, ",".join(names))  # type: ignore[call-arg]
    return _sharded(tensors, settings) if is_sharded(*tensors) else _operator(tensors, settings)[0]


def plan_product(
    plan: Plan,
    terms: Sequence[Term],
    shape: Shape,
    dtype: torch.dtype,
    backend: str,
    order: Shape | None = None,
    padding: float | None = None,
) -> Buffer:
    """`product`, within a plan."""
    result = plan.empty(dense(shape, dtype, order))
    backend_named(backend).product(plan, present(terms, result), padding)
    plan.record("ragged_product", backend, OPERANDS, tuple([term.tensor for term in terms[:_COUNT]]))
    return result


def _plan(plan: Plan, tensors: Buffers, settings: Settings) -> Buffer:
    terms = settings.terms(tensors)
    return plan_product(plan, terms, settings.shape, settings.dtype, settings.backend, settings.order, settings.padding)


_forward = Program(_plan, _RUN_TIME, OPERANDS)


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


def _fake(tensors: Tensors, settings: Sequence[Any]) -> Results:
    return (allocate(settings_from(Settings, settings).layout, device_of(tensors)),)


def _compute(tensors: Tensors, given: Sequence[Any]) -> Results:
    settings = settings_from(Settings, given)
    if settings.backend != "reference":
        return (_forward(tensors[:-1], settings),)
    result, copied = reference.product(tensors, settings, device_of(tensors))
    if tracing.active:
        tracing.record("ragged_product", settings.backend, OPERANDS, tensors[:_COUNT], copied)
    return (result,)


def _gradients(tensors: Sequence[Any], settings: Settings, needed: Sequence[bool], plan: Plan | None = None) -> Any:
    """Each is a product. The tensors end with the result's gradient. They are buffers if there is a plan."""
    *operands, result = settings.terms(tensors)
    grad_output = result._replace(name="grad_output", tensor=tensors[-1])
    run: Callable[..., Any] = functools.partial(plan_product, plan) if plan else product

    def gradient(position: int) -> Any:
        operand, padding = operands[position], None if settings.padding is None else 0.0
        if not needed[position] or (x := operand.tensor) is None:
            return None
        if OPERANDS[position] != "addend":
            terms = grad_output, operands[1 - position], ABSENT
        elif padding is not None:
            terms = ABSENT, ABSENT, grad_output
        else:
            one = plan.full(1, settings.dtype) if plan else torch.ones((), dtype=settings.dtype, device=x.device)
            terms = Term("ones", one, ()), grad_output, ABSENT
        order = gradient_order(x) if plan else gradient_order_of(x)
        return run((*terms, operand), tuple(x.shape), x.dtype, settings.backend, order, padding)

    return *map(gradient, range(_COUNT)), *[None] * len(TABLES)


@functools.cache
def _gradients_program(needed: Sequence[bool]) -> Program[Settings]:
    """All the gradients in one call, for a backward pass that nothing is recording."""
    return Program(lambda plan, tensors, settings: _gradients(tensors, settings, needed, plan), _RUN_TIME)


def _backward(call: Call, gradients: Tensors, needed: Sequence[bool]) -> Any:
    if gradients[0] is None:
        return [None] * len(needed)
    settings, (*others, table, grad_table) = settings_from(Settings, call.settings), call.tensors
    tensors = *others, table if grad_table is None else grad_table, gradients[0]
    if settings.backend != "reference" and unwatched(tensors):
        return _gradients_program(tuple(needed))(tensors, settings)
    for operand in settings.terms(tensors)[:_COUNT]:
        if operand.is_flat and operand.tensor is not None and torch.is_grad_enabled():
            first_derivatives_only(operand.tensor)
    return _gradients(tensors, settings, needed)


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
    rules=Rules(_compute, _fake, _batch, _backward, _tangents, held=(_COUNT + TABLES.index("grad_table"),), waits=True),
)
