"""Gathering the rows of a variable that a top-k chose.

It is an operator of its own because the gradient of PyTorch's `gather` adds a row's picks one after another in their
own dtype. That loses digits when, say, a million points have the same nearest centre.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core.operands import summing_type
from anystride.core.operators import Call, Operator, Results, Rules, Tensors

_TILE, _GPU_TILE = 1 << 16, 1 << 22  # elements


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
    (x, indices), (grad_output,) = call.tensors, gradients
    if x is None or indices is None or grad_output is None:
        return None, None
    return _TRANSPOSE((grad_output, indices), (x.shape[:-1], *call.settings))[0], None


def _tangents(call: Call, tangents: Tensors) -> Tensors:
    return _OPERATOR((tangents[0], call.tensors[1]), call.settings)


# The transpose, from terms of (..., K, D) and the indices to the sums of each row's terms. Its settings are the sums'
# shape without D, and the dtype to add in.


def _sum_rows(tensors: Sequence[Any], settings: Sequence[Any]) -> Results:
    """The sums in the wider dtype never take more room than the picks do, and only a tile of terms is cast at once."""
    (terms, indices), ((*leading, length), dtype) = tensors, settings
    starts = length * torch.arange(math.prod(leading), device=terms.device).view(*leading, 1)
    rows, count, width = starts + indices, math.prod(leading) * length, terms.shape[-1]
    picked = None
    if count > rows.numel():  # A row's sum is formed at its first place among the sorted picks.
        picked = rows.flatten().sort().values
        rows = torch.searchsorted(picked, rows.contiguous())
    sums = terms.new_zeros(min(count, rows.numel()), width, dtype=dtype)
    for own_rows, own_terms in _tiles(rows, terms):
        sums.index_put_((own_rows,), own_terms.to(dtype), accumulate=True)
    if picked is None:
        return (sums.to(terms.dtype).view(*leading, length, width),)
    result = terms.new_zeros(count, width)
    for own_rows, own_sums in _tiles(picked, sums):  # `scatter_add` would keep a float32 copy of a half dtype.
        result.index_put_((own_rows,), own_sums.to(terms.dtype), accumulate=True)
    return (result.view(*leading, length, width),)


def _tiles(rows: Tensor, terms: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of both, cut along the axes that they share."""
    most = _TILE if terms.is_cpu else _GPU_TILE
    if terms.numel() <= most or rows.numel() == 1:
        yield rows, terms
        return
    axis = next(n for n, size in enumerate(rows.shape) if size > 1)
    step = max(1, most * rows.shape[axis] // terms.numel())
    for parts in zip(rows.split(step, axis), terms.split(step, axis), strict=True):
        yield from _tiles(*parts)


def _fake_sums(tensors: Sequence[Any], settings: Sequence[Any]) -> Results:
    return (tensors[0].new_empty(*settings[0], tensors[0].shape[-1]),)


def _batch_sums(size: int, axes: Sequence[int | None], tensors: Sequence[Any], settings: Sequence[Any]) -> Results:
    pairs = zip(tensors, axes, strict=True)
    batched = [y.expand(size, *y.shape) if axis is None else y.movedim(axis, 0) for y, axis in pairs]
    return _TRANSPOSE(batched, ((size, *settings[0]), settings[1]))


def _backward_of_sums(call: Call, gradients: Tensors, _: Sequence[bool]) -> Tensors:
    if gradients[0] is None:
        return None, None
    return _OPERATOR((gradients[0], call.tensors[1]), call.settings[1:])[0], None


def _tangents_of_sums(call: Call, tangents: Tensors) -> Tensors:
    return _TRANSPOSE((tangents[0], call.tensors[1]), call.settings)


_RULES = Rules(_gather, _fake, _batch, _backward, _tangents)
_OPERATOR = Operator("lazy_pick", "Tensor x, Tensor indices", "ScalarType summing_dtype", results=1, rules=_RULES)
_TRANSPOSE = Operator(
    "lazy_pick_backward",
    "Tensor terms, Tensor indices",
    "SymInt[] shape, ScalarType summing_dtype",
    results=1,
    rules=Rules(_sum_rows, _fake_sums, _batch_sums, _backward_of_sums, _tangents_of_sums),
)
