"""Attention and its derivatives in plain PyTorch: the specification.

It serves as the `reference` back end, and gives every back end its forward mode and higher derivatives. With W for
dropout's factors::

    S = mod(scale Q Kᵀ) + bias + mask        P = softmax(S)        result = (P W) V
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.mods import INDICES, Leaf, Mod, raise_on_fault, with_softcap
from anystride.attention.problem import CAPTURED, Settings, scores_shape
from anystride.core.layouts import padded
from anystride.core.operands import INTEGERS, compute_type, deep_sum_type, summing_type
from anystride.core.operators import Tensors, has_memory
from anystride.core.plan import by_name
from anystride.expr.derivatives import pulled_back
from anystride.expr.graph import Node, constant, from_text
from anystride.expr.typed import clamped, evaluate


def attention(names: Sequence[str], operands: Tensors, settings: Settings) -> Tensors:
    at = Formulas(by_name(names, operands), settings)
    return at.result(), at.statistics()


def gradients(names: Sequence[str], operands: Tensors, grad_result: Tensor, settings: Settings) -> Tensors:
    """The statistics' gradient may follow the operands."""
    at = Formulas(by_name(names, operands[: len(names)]), settings)
    return list(map(at.gradients(grad_result, *operands[len(names) :]).get, names))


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

    def __init__(self, operands: Mapping[str, Tensor], settings: Settings) -> None:
        query, key, value = (operands[name] for name in ("query", "key", "value"))
        mask, bias, sinks, self._seed = map(operands.get, ("mask", "bias", "sinks", "seed"))
        self._operands, self._settings = operands, (settings := with_softcap(settings))
        self._shape = scores_shape(tuple(query.shape), tuple(key.shape), tuple(value.shape))
        self._dtype = deep_sum_type(compute_type(settings.dtype), max(self._shape[-2:]), query.device)
        self._scale = settings.scale_for(query.shape[-1])
        self._heads = padded(self._shape, 3)[-3]
        self._q, self._k, self._v = self._cast(query), self._spread(key), self._spread(value)

        scores = (self._scale * self._q @ self._k.mT).expand(self._shape)
        self._hidden = self._outside_band(query.device)
        self._products, faults = scores, []
        if settings.mask_mod:
            visible, *fault = self._evaluate(from_text(settings.mask_mod))
            self._hidden, faults = self._hidden | ~visible, [x & ~self._hidden for x in fault]
        if settings.score_mod:
            scores, *fault = self._evaluate(from_text(settings.score_mod))
            faults += [x & ~self._hidden for x in fault]
            self._hidden, scores = self._hidden | (scores == -math.inf), self._cast(scores).expand(self._shape)
        for found in faults if query.is_cpu and has_memory(query) else ():
            raise_on_fault(found.expand(self._shape))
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

        sink = scores.new_full((), -math.inf) if sinks is None else self._cast(sinks)
        scores = torch.cat([scores, sink.expand(*self._shape[:-1], 1)], -1)
        self._row_max = scores.detach().amax(-1, keepdim=True)
        self._exponentials = torch.exp(scores - self._row_max.masked_fill(self._row_max == -math.inf, 0))
        self._row_sum = self._exponentials.sum(-1, keepdim=True)
        self._p = self._exponentials[..., :-1] / self._row_sum.masked_fill(self._row_sum == 0, 1)

    def result(self) -> Tensor:
        return (self._drop(self._p) @ self._v).masked_fill(self._row_sum == 0, 0)

    def statistics(self) -> Tensor:
        return torch.cat([self._row_max, self._row_sum], -1)

    def gradients(self, grad_result: Tensor, grad_statistics: Tensor | None = None) -> dict[str, Tensor]:
        """By the operands' names."""
        # An empty row takes no gradient, not even the NaN that a norm sends back to its zeros.
        g = torch.where(self._row_sum == 0, 0, self._cast(grad_result))
        d_weights = self._drop(torch.where(self._p == 0, 0, g @ self._v.mT))  # A hidden value's may overflow.
        delta = (self._p * d_weights).sum(-1, keepdim=True)
        if grad_statistics is not None:
            delta = delta - self._row_sum * self._cast(grad_statistics[..., 1:])
        d_products = d_scores = self._p * (d_weights - delta)
        d_sinks = -delta * self._exponentials[..., -1:] / self._row_sum.masked_fill(self._row_sum == 0, 1)
        d_mask = d_scores if self._settings.penalty is None else d_scores * self._settings.penalty
        found = {"value": self._drop(self._p).mT @ g, "mask": d_mask, "bias": d_scores, "sinks": d_sinks}
        if self._settings.score_mod:
            d_products, of_captured = self._through_mod(d_scores)
            found |= of_captured
        found |= {"query": self._scale * d_products @ self._k, "key": self._scale * d_products.mT @ self._q}
        return {name: self._reduce(x, name) for name, x in found.items() if name in self._operands}

    def _through_mod(self, d_scores: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The gradients of the products, and of the captured tensors."""
        mod = Mod.of(self._settings.score_mod)
        real = [
            n for n, name in enumerate(CAPTURED) if name in self._operands and self._operands[name].is_floating_point()
        ]
        found = {CAPTURED[n]: torch.zeros_like(self._operands[CAPTURED[n]], dtype=summing_type(d_scores)) for n in real}
        for node, partial in pulled_back(mod.value, constant(1), mod.loads(real)).items():
            name, (factor, *indices) = CAPTURED[node.detail], self._evaluate([partial, *node.arguments])
            places = torch.broadcast_tensors(found[name].new_zeros(()), *clamped(found[name], indices))
            terms = self._times(d_scores, factor).to(found[name].dtype).sum_to_size(places[0].shape)
            found[name] = found[name].index_put(places[1:], terms, accumulate=True) if indices else found[name] + terms
        return self._cast(self._times(d_scores, self._evaluate([mod.slope])[0])), found

    def _times(self, d_scores: Tensor, factor: Tensor) -> Tensor:
        """The factor may be NaN where a score is hidden."""
        return torch.where(self._hidden, 0, d_scores * torch.where(self._hidden, 0, factor))

    def _evaluate(self, roots: Sequence[Node]) -> list[Tensor]:
        device, rank = self._products.device, len(self._shape)
        leaves = {
            Leaf.SCORE: self._products,
            Leaf.SHIFT: torch.tensor(self._shape[-1] - self._shape[-2], device=device).int(),
        }
        for index, axis in zip(INDICES, range(-4, 0), strict=True):
            numbers = torch.arange(padded(self._shape, 4)[axis], dtype=torch.int32, device=device)
            leaves[index] = numbers.view(len(numbers), *[1] * (-1 - axis)) if -axis <= rank else numbers[0]
        tensors = list(map(self._operands.get, CAPTURED))
        values = evaluate(roots, leaves, self._settings.numbers, tensors, self._dtype, device, self._hidden)  # type: ignore[arg-type]
        return [values[root] for root in roots]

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

    def _reduce(self, gradient: Tensor, name: str) -> Tensor:
        """Summed over the axes along which the operand is shared."""
        operand = self._operands[name]
        if name in ("key", "value") and (group := _group_size(self._heads, operand)) != 1:
            gradient = gradient.reshape(*gradient.shape[:-3], operand.shape[-3], group, *gradient.shape[-2:]).sum(-3)
        return gradient.sum_to_size(operand.shape)
