"""Attention and its derivatives in plain PyTorch: the specification.

It serves as the `reference` back end, and gives every back end its forward mode and higher derivatives. With W for
dropout's factors::

    S = cap(scale Q Kᵀ) + bias + mask        P = softmax(S)        result = (P W) V
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.problem import Settings, scores_shape
from anystride.core.layouts import padded
from anystride.core.operands import INTEGERS, compute_type, deep_sum_type
from anystride.core.operators import Tensors


def attention(operands: Tensors, settings: Settings) -> Tensors:
    at = Formulas(operands, settings)
    return at.result(), at.statistics()


def gradients(operands: Tensors, grad_result: Tensor, settings: Settings) -> Tensors:
    return *Formulas(operands, settings).gradients(grad_result), None


def copied_bytes(operands: Tensors, settings: Settings) -> int:
    """Of keys and values that are repeated for each of the query's heads."""
    query, *shared = (x for x in operands[:3] if x is not None)
    heads = max(padded(x.shape, 3)[-3] for x in (query, *shared))
    repeated = [x.numel() * _group_size(heads, x) for x in shared if _group_size(heads, x) > 1]
    return sum(repeated) * compute_type(settings.dtype).itemsize


def _group_size(query_heads: int, x: Tensor) -> int:
    """How many query heads share each head of a key or value, where broadcasting doesn't cover it."""
    heads = padded(x.shape, 3)[-3]
    return query_heads // heads if heads > 1 else 1


class Formulas:
    """All is differentiable, and is computed in the accumulation type with the scores whole in memory."""

    def __init__(self, operands: Tensors, settings: Settings) -> None:
        query, key, value, mask, bias, self._seed = operands
        assert query is not None and key is not None and value is not None
        self._operands, self._settings = operands[:5], settings
        self._shape = scores_shape(tuple(query.shape), tuple(key.shape), tuple(value.shape))
        self._dtype = deep_sum_type(compute_type(settings.dtype), max(self._shape[-2:]), query.device)
        self._scale = settings.scale_for(query.shape[-1])
        self._heads = padded(self._shape, 3)[-3]
        self._q, self._k, self._v = self._cast(query), self._spread(key), self._spread(value)

        scores = (self._scale * self._q @ self._k.mT).expand(self._shape)
        self._hidden = self._outside_band(query.device)
        self._tanh = None
        if settings.softcap is not None:
            self._tanh = torch.tanh(scores / settings.softcap)
            scores = settings.softcap * self._tanh
        if mask is not None and settings.penalty is not None:
            mask = (self._cast(mask) - 1) * settings.penalty
        elif mask is not None and mask.dtype in INTEGERS:
            mask = torch.arange(self._shape[-1], device=mask.device) < mask
        for bias_like in (bias, mask):
            if bias_like is not None and bias_like.dtype == torch.bool:
                self._hidden = self._hidden | ~bias_like
            elif bias_like is not None:
                self._hidden = self._hidden | (bias_like == -math.inf)
                scores = scores + self._cast(bias_like)
        scores = scores.masked_fill(self._hidden, -math.inf)

        self._row_max = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(-1, keepdim=True)
        exponentials = torch.exp(scores - self._row_max.masked_fill(self._row_max == -math.inf, 0))
        self._row_sum = exponentials.sum(-1, keepdim=True)
        self._p = exponentials / self._row_sum.masked_fill(self._row_sum == 0, 1)

    def result(self) -> Tensor:
        return (self._drop(self._p) @ self._v).masked_fill(self._row_sum == 0, 0)

    def statistics(self) -> Tensor:
        return torch.cat([self._row_max, self._row_sum], -1)

    def gradients(self, grad_result: Tensor) -> Tensors:
        """Of query, key, value, mask and bias."""
        # An empty row takes no gradient, not even the NaN that a norm sends back to its zeros.
        g = torch.where(self._row_sum == 0, 0, self._cast(grad_result))
        d_weights = self._drop(g @ self._v.mT)
        d_scores = self._p * (d_weights - (self._p * d_weights).sum(-1, keepdim=True))
        d_capped = d_scores if self._tanh is None else torch.where(self._hidden, 0, d_scores * (1 - self._tanh**2))
        d_products, d_value = self._scale * d_capped, self._drop(self._p).mT @ g
        d_mask = d_scores if self._settings.penalty is None else d_scores * self._settings.penalty
        return self._reduce([d_products @ self._k, d_products.mT @ self._q, d_value, d_mask, d_scores])

    def _drop(self, x: Tensor) -> Tensor:
        return x if self._seed is None else x * self._dropout_factors

    @cached_property
    def _dropout_factors(self) -> Tensor:
        assert self._seed is not None
        seed, probability = self._seed, self._settings.dropout_p
        *row_shape, keys = self._shape[seed.ndim :]
        rows = torch.arange(math.prod(row_shape), device=seed.device).view(*row_shape, 1)
        row_keys = dropout.row_keys(seed[(..., *[None] * rows.ndim)], rows)
        bits = dropout.bits(row_keys, torch.arange(keys, dtype=torch.int32, device=seed.device))
        return (bits >= dropout.threshold(probability)).to(self._dtype) * dropout.gain(probability)

    def _outside_band(self, device: torch.device) -> Tensor:
        queries, keys = self._shape[-2:]
        ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
        left, right = self._settings.left, self._settings.right
        return (ahead < -(queries if left is None else left)) | (ahead > (keys if right is None else right))

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self._dtype)

    def _spread(self, x: Tensor) -> Tensor:
        """A key or value with a head for each query head."""
        x, group = self._cast(x), _group_size(self._heads, x)
        return x if group == 1 else x.repeat_interleave(group, -3)

    def _reduce(self, gradients: Sequence[Tensor]) -> Tensors:
        """Each operand's gradient, summed over the axes along which it is shared."""

        def reduce(gradient: Tensor, operand: Tensor, grouped: bool) -> Tensor:
            if grouped and (group := _group_size(self._heads, operand)) != 1:
                gradient = gradient.reshape(*gradient.shape[:-3], operand.shape[-3], group, *gradient.shape[-2:])
                gradient = gradient.sum(-3)
            return gradient.sum_to_size(operand.shape)

        rows = zip(gradients, self._operands, (False, True, True, False, False), strict=True)
        return [None if x is None else reduce(g, x, grouped) for g, x, grouped in rows]
