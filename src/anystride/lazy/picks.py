"""Gathering the rows of a variable that a top-k chose.

It is an operator of its own because the gradient of PyTorch's `gather` adds a row's picks one after another in their
own dtype. That loses digits when, say, a million points have the same nearest centre.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core.operands import summing_type
from anystride.core.operators import Call, Operator, Results, Rules, Tensors
from anystride.core.versions import size_hint


def pick(x: Tensor, indices: Tensor) -> Tensor:
    """From (..., N, D) and indices of (..., K), the rows as (..., K, D). The leading axes of `x` may have size 1."""
    return _OPERATOR((x, indices), (summing_type(x),))[0]


def _gather(tensors: Sequence[Any], _: Sequence[Any]) -> Results:
    x, indices = tensors
    if x.is_neg():  # PyTorch would first negate a copy of the whole.
        stored = torch.empty(0, dtype=x.dtype, device=x.device)
        stored.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return (pick(stored, indices).neg_(),)
    return (x.expand(*indices.shape[:-1], -1, -1).gather(-2, indices[..., None].expand(*indices.shape, x.shape[-1])),)


def _fake(tensors: Sequence[Any], _: Sequence[Any]) -> Results:
    x, indices = tensors
    return (x.new_empty(*indices.shape, x.shape[-1]),)


def _batch(size: int, axes: Sequence[int | None], tensors: Sequence[Any], _: Sequence[Any]) -> Results:
    x, indices = (y[None] if axis is None else y.movedim(axis, 0) for y, axis in zip(tensors, axes, strict=True))
    return (pick(x, indices.expand(size, *indices.shape[1:])),)


def _backward(call: Call, gradients: Tensors, _: Sequence[bool]) -> Tensors:
    """The sums in the wider dtype never take more room than the picks do."""
    (x, indices), (grad_output,), (dtype,) = call.tensors, gradients, call.settings
    if x is None or indices is None or grad_output is None:
        return None, None
    *leading, length, width = x.shape
    starts = length * torch.arange(math.prod(leading), device=x.device).view(*leading, 1)
    rows, count = (starts + indices).flatten(), math.prod(leading) * length
    terms = grad_output.reshape(-1, width).to(dtype)
    if size_hint(count) > size_hint(rows.shape[0]):  # A row's sum is formed at its first place among the sorted picks.
        in_order = rows.sort().values
        terms = _summed(terms, torch.searchsorted(in_order, rows), rows.shape[0]).to(x.dtype)
        rows = in_order
    return _summed(terms, rows, count).to(x.dtype).view(x.shape), None


def _summed(terms: Tensor, rows: Tensor, count: int) -> Tensor:
    """`scatter_add` would keep a float32 copy of a result that has a half dtype."""
    like = terms[:0] + rows[:0, None]  # Under `vmap`, the zeros must be batched if either of these is.
    return like.new_zeros(count, terms.shape[1]).index_put_((rows,), terms, accumulate=True)


def _tangents(call: Call, tangents: Tensors) -> Tensors:
    return _OPERATOR((tangents[0], call.tensors[1]), call.settings)


_RULES = Rules(_gather, _fake, _batch, _backward, _tangents)
_OPERATOR = Operator("lazy_pick", "Tensor x, Tensor indices", "ScalarType summing_dtype", results=1, rules=_RULES)
