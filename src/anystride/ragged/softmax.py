"""Softmax within each component: the public function, the operator and its formulas."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.layouts import Layout, Shape, dense
from anystride.core.nested import Strided
from anystride.core.operands import compute_type, integer, result_type
from anystride.core.operators import Tensors
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.ragged.backend import backend_named
from anystride.ragged.batches import Batch, packed_first
from anystride.ragged.geometry import UNPACKED, Term, Terms, geometry_of
from anystride.runtime.fused import Definition, register

_OPERANDS = ("source", "table", "result_table", "grad_table")


class _Settings(NamedTuple):
    rank: int
    axis: int
    packed: int
    shape: Shape
    """The result's."""
    dtype: torch.dtype
    backend: str


def softmax(nested: Tensor, dim: int, *, backend: str | None = None) -> Tensor:
    """The softmax of each component along a ragged or a regular axis, in a nested tensor of the same kind.

    >>> import anystride, torch
    >>> nested = torch.nested.nested_tensor([torch.zeros(1), torch.zeros(4)], layout=torch.jagged)
    >>> anystride.ragged.softmax(nested, 1).values().tolist()
    [1.0, 0.25, 0.25, 0.25, 0.25]
    """
    batch, dim = Batch.of("nested", nested), integer("dim", dim)
    if not 0 < abs(dim) <= batch.rank:
        raise ValueError(f"dim is {dim}, but an axis of the components, 1 to {batch.rank} or its negative, is expected")
    dtype = result_type({"nested": batch.tensor.dtype}, None)
    backend = backends.choose(backend, batch.tensor.device)
    axis = dim - 1 if dim > 0 else batch.rank + dim
    if batch.jagged:
        settings = _Settings(batch.rank, axis, batch.jagged.axis, tuple(batch.tensor.shape), dtype, backend)
        return batch.jagged.wrap(_operator((batch.tensor, *[batch.table] * 3), settings)[0])
    buffer = Strided(batch.shape, batch.components)
    settings = _Settings(batch.rank, axis, UNPACKED, buffer.shape, dtype, backend)
    return buffer.wrap(_operator((batch.tensor, batch.table, buffer.table, buffer.grad_table), settings)[0])


def _layouts(_: Sequence[Layout | None], settings: _Settings) -> tuple[Layout, ...]:
    order = None if settings.packed == UNPACKED else packed_first(settings.rank, settings.packed)
    return (dense(settings.shape, settings.dtype, order),)


def _terms(tensors: Mapping[str, Any], operands: Sequence[Any], settings: _Settings) -> Terms:
    tables = dict(zip(("source", "result", "grad_result"), operands[1:], strict=True)) | {"grad_source": operands[1]}
    labels = tuple(range(1, settings.rank + 1))
    return {name: Term(name, x, labels, settings.packed, tables[name]) for name, x in tensors.items()}


def _plan(plan: Plan, operands: Buffers, results: Buffers, settings: _Settings) -> None:
    terms = _terms({"source": operands[0], "result": results[0]}, operands, settings)
    backend_named(settings.backend).softmax(plan, terms, settings.axis + 1)


def _plan_backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, gradients: Buffers, settings: _Settings
) -> None:
    if gradients[0] is not None:
        tensors = {"result": saved[0], "grad_result": grad_result, "grad_source": gradients[0]}
        backend_named(settings.backend).softmax(plan, _terms(tensors, operands, settings), settings.axis + 1)


def _by_component(
    formula: Callable[..., Tensor],
    given: dict[str, Tensor],
    name: str,
    shape: Shape,
    operands: Tensors,
    settings: _Settings,
) -> Tensor:
    """Apply a formula to each component, and give the named tensor. Indexing keeps that differentiable."""
    source = given["source"]
    shapes = {**{key: x.shape for key, x in given.items()}, name: shape}
    places = {key: torch.arange(torch.Size(x).numel(), device=source.device).view(x) for key, x in shapes.items()}
    geometry, dtype = geometry_of(_terms(places, operands, settings)), compute_type(settings.dtype)
    flat = {key: x.to(dtype).flatten() for key, x in given.items()}
    indices, values = [places[name].flatten()[:0]], [flat["source"][:0]]
    for n in range(geometry.count):
        if geometry.sizes[:, n].all():
            values.append(formula(*(x[geometry.view(key, places[key], n)] for key, x in flat.items())).flatten())
            indices.append(geometry.view(name, places[name], n).flatten())
    return flat["source"].new_zeros(places[name].numel()).index_put([torch.cat(indices)], torch.cat(values)).view(shape)


def _formula(operands: Tensors, settings: _Settings) -> Tensors:
    assert operands[0] is not None
    given = {"source": operands[0]}
    return [_by_component(lambda x: x.softmax(settings.axis + 1), given, "result", settings.shape, operands, settings)]


def _gradient_formula(operands: Tensors, grad_output: Tensor, settings: _Settings) -> Tensors:
    def gradient(source: Tensor, grad_output: Tensor) -> Tensor:
        result = source.softmax(settings.axis + 1)
        return result * (grad_output - (grad_output * result).sum(settings.axis + 1, keepdim=True))

    assert operands[0] is not None
    given = {"source": operands[0], "grad_result": grad_output}
    return _by_component(gradient, given, "grad_source", tuple(operands[0].shape), operands, settings), None, None, None


_operator = register(
    Definition(
        name="ragged_softmax",
        operands=_OPERANDS,
        saved=(),
        settings=_Settings,
        schema="int rank, int axis, int packed, SymInt[] shape, ScalarType dtype, str backend",
        layouts=_layouts,
        formula=_formula,
        gradient_formula=_gradient_formula,
        plan=_plan,
        plan_backward=_plan_backward,
        run_time=("shape",),
        keeps_result=True,
        waits=True,
        held=(_OPERANDS.index("grad_table"),),
    )
)
