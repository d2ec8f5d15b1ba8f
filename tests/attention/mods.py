"""Score changes and masks as users write them, and the plain formula that they are held to."""

import functools
import math

import torch

import anystride
from tests.attention.cases import qkv, randn
from tests.testing.subjects import Subject

B, H, L, S = 2, 4, 70, 150


def t5_bucket(distance, buckets=8, farthest=32):
    half, size = buckets // 2, distance.abs()
    exact = half // 2
    large = exact + (torch.log(size.float() / exact) / math.log(farthest / exact) * (half - exact)).long()
    return (distance > 0).long() * half + torch.where(size < exact, size, torch.clamp(large, max=half - 1))


def neighbours(i, j, width=13, reach=2):
    return ((i // width - j // width).abs() <= reach) & ((i % width - j % width).abs() <= reach)


def _sorted_ids(*shape):
    return torch.randint(4, shape).sort(-1).values


# Each case has the tensors that it captures, and then functions from those to a score_mod and to a mask_mod.
CASES = {
    "alibi": (lambda: {"t": randn(H)}, lambda t: lambda s, b, h, i, j: s + t[h] * (j - i) / 16, None),
    "alibi from the head": (dict, lambda: lambda s, b, h, i, j: s - torch.exp2(-(h + 1) * 8.0 / H) * abs(i - j), None),
    "relative table": (lambda: {"t": randn(H, 2 * S)}, lambda t: lambda s, b, h, i, j: s + t[h][i - j], None),
    "t5": (lambda: {"t": randn(8, H)}, lambda t: lambda s, b, h, i, j: s + t[t5_bucket(j - i), h], None),
    "softcap": (dict, lambda: lambda s, b, h, i, j: 1.5 * torch.tanh(s / 1.5), None),
    "learned cap": (
        lambda: {"t": (torch.rand(()) + 1).requires_grad_()},
        lambda t: lambda s, *_: t * (s / t).tanh(),
        None,
    ),
    "whole bias": (lambda: {"t": randn(B, H, L, S)}, lambda t: lambda s, b, h, i, j: s + t[b, h, i, j], None),
    "rows and columns": (
        lambda: {"t": randn(B, L), "u": randn(S, H)},
        lambda t, u: lambda s, b, h, i, j: s * t[b, i].sigmoid() + u[j, h] * t[b, -1] + torch.sin(t[0, i] - u[j, 0]),
        None,
    ),
    "table by ids": (
        lambda: {"t": randn(4, 4), "ids": torch.randint(4, (S,), dtype=torch.int32)},
        lambda t, ids: lambda s, b, h, i, j: s + t[ids[i], ids[j]],
        None,
    ),
    "hiding by score": (dict, lambda: lambda s, b, h, i, j: torch.where((i + j) % 3 == b, -math.inf, s), None),
    "undefined where hidden": (
        lambda: {"t": randn(H), "u": randn(L)},
        lambda t, u: (
            lambda s, b, h, i, j: (
                s * (i - j).to(s.dtype).sqrt() / 8 + t[h] * torch.log((i - j + 1).to(s.dtype)) + u[i - j]
            )
        ),
        lambda t, u: lambda b, h, i, j: j <= i,
    ),
    "prefix": (lambda: {"n": torch.tensor([9, 140])}, None, lambda n: lambda b, h, i, j: (j <= i) | (j < n[b])),
    "documents": (lambda: {"d": _sorted_ids(B, S)}, None, lambda d: lambda b, h, i, j: d[b, i] == d[b, j]),
    "neighbourhoods": (dict, None, lambda: lambda b, h, i, j: neighbours(i, j)),
    "window and globals": (dict, None, lambda: lambda b, h, i, j: ((i - j).abs() <= 3 + h) | (j < 2) | (i == 5)),
    "hidden rows": (dict, None, lambda: lambda b, h, i, j: (i % 3 != 0) & (i < 60) & ~(h == 1)),
    "dense mask": (lambda: {"m": torch.rand(L, S) > 0.5}, None, lambda m: lambda b, h, i, j: m[i, j]),
    "blocks": (lambda: {"m": torch.rand(H, 3, 5) > 0.5}, None, lambda m: lambda b, h, i, j: m[h, i // 32, j // 32]),
}


def flex_formula(query, key, value, score_mod=None, mask_mod=None, sinks=None):
    """The result and the log-sum-exp. The score_mod meets only the visible scores."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    visible = (mask_mod or (lambda b, *_: b >= 0))(*indices)
    places = tuple(x[visible] for x in indices)
    changed = (score_mod or (lambda s, *_: s))(scores[places], *places).to(scores.dtype)
    scores = torch.full_like(scores, -math.inf).index_put(places, changed.expand(places[0].shape))
    return softmax_with_lse(scores, value, sinks)


def softmax_with_lse(scores, value, sinks=None):
    column = scores.new_full((), -math.inf) if sinks is None else sinks[..., None]
    scores = torch.cat([scores, column.expand(*scores.shape[:-1], 1)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    return scores.softmax(-1).masked_fill(empty, 0)[..., :-1] @ value, scores.logsumexp(-1).masked_fill(
        empty[..., 0], -math.inf
    )


def joined(result, lse):
    """One tensor, so that one random gradient reaches both. An empty row's -inf becomes a number."""
    return torch.cat([result, lse.clamp(min=-7)[..., None].to(result.dtype)], -1)


class _Rows:
    """Lets `t[h][i]` mean `t[h, i]` for the formula too, whose indices are vectors."""

    def __init__(self, tensor, indices=()):
        self.tensor, self.indices = tensor, indices

    def __getitem__(self, index):
        indices = (*self.indices, *(index if isinstance(index, tuple) else [index]))
        return self.tensor[indices] if len(indices) == self.tensor.ndim else _Rows(self.tensor, indices)


def flex_case(name, backend="cpu", dtype=torch.float32, through=None, **shapes):
    """The subject and its operands. `through` turns the mask_mod into keywords."""
    draw, *makers = CASES[name]

    def run(ours, query, key, value, **captured):
        captured = {name: x if ours or not x.ndim else _Rows(x) for name, x in captured.items()}
        score_mod, mask_mod = (make and make(**captured) for make in makers)
        if not ours:
            return joined(*flex_formula(query, key, value, score_mod, mask_mod))
        masking = through(mask_mod) if through else {"mask_mod": mask_mod}
        return joined(
            *anystride.flex_attention(query, key, value, score_mod, enable_gqa=True, return_lse=True, **masking)
        )

    shapes = {"batch": (B, H), "queries": L, "keys": S, "key_batch": (B, 2)} | shapes
    captured = {name: x.detach().to(dtype).requires_grad_() if x.requires_grad else x for name, x in draw().items()}
    return Subject(functools.partial(run, True), functools.partial(run, False), backend, 10**7), qkv(
        dtype=dtype, **shapes
    ) | captured
