"""The plain formula, and the helpers that hold the operator to it."""

import functools
import math

import torch

from anystride import scaled_dot_product_attention as attention
from tests.testing.subjects import Subject


def randn(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def qkv(batch=(2, 3), queries=21, keys=43, width=10, value_width=13, dtype=torch.float32, key_batch=None):
    key_batch = batch if key_batch is None else key_batch
    return {
        "query": randn(*batch, queries, width, dtype=dtype),
        "key": randn(*key_batch, keys, width, dtype=dtype),
        "value": randn(*key_batch, keys, value_width, dtype=dtype),
    }


def kept_weights(shape, dropout_p):
    """Which weights the next call will keep, read off a call whose values are the identity."""
    *batch, queries, keys = shape
    query, key = torch.zeros(*batch, queries, 1), torch.zeros(keys, 1)
    return attention(query, key, torch.eye(keys), dropout_p=dropout_p, backend="reference") != 0


def formula(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    if options.get("enable_gqa"):
        key, value = (x.repeat_interleave(max(1, query.shape[-3] // x.shape[-3]), -3) for x in (key, value))
    scale = options.get("scale")
    scores = query @ key.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = scores.expand(*torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2]), -1, -1)
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if options.get("bias") is not None:
        scores = scores + options["bias"]
    if attn_mask is not None:
        scores = torch.where(attn_mask, scores, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask

    i, j = torch.arange(query.shape[-2])[:, None], torch.arange(key.shape[-2])
    left, right = options.get("window") or (None, None)
    for applies, hidden in (
        (is_causal, j > i),
        (left is not None, j < i - (left or 0)),
        (right is not None, j > i + (right or 0)),
    ):
        if applies:
            scores = scores.masked_fill(hidden, -math.inf)

    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    if dropout_p:
        weights = weights * kept_weights(scores.shape, dropout_p) / (1 - dropout_p or 1)
    return weights @ value


def subject(operands, backend="cpu", **options):
    """Beyond its result and gradients, a call may allocate two numbers for each query, and dropout's seed. On a
    GPU backward needs a third."""
    with torch.no_grad():
        result = attention(**{name: x.to("meta") for name, x in operands.items()}, **options)
    workspace = math.prod(result.shape[:-1]) * (2 + (backend == "triton")) * max(result.itemsize, 4)
    workspace += 8 * bool(options.get("dropout_p"))
    return Subject(functools.partial(attention, **options), functools.partial(formula, **options), backend, workspace)


def check(operands, backend="cpu", **options):
    subject(operands, backend, **options).verify(operands)


def check_vast_hidden(backend, queries, keys, hide, dtype=torch.float32):
    """The keys from 30 on are hidden. A finite fill hides only ordinary scores, so it leaves the keys alone."""
    seen, gradient, found = torch.arange(keys) < 30, 4 * torch.randn(queries, 16, dtype=dtype), []
    options = {
        "band": {"window": (None, 30 - queries)},
        "mask": {"attn_mask": seen},
        "bias": {"bias": seen.to(dtype).log()},
        "fill": {"attn_mask": ~seen * torch.tensor(-1e9, dtype=dtype)},
    }[hide]
    ordinary = qkv((), queries, keys, 16, 16, dtype)
    vast = {name: x.detach().clone().requires_grad_() for name, x in ordinary.items()}
    for name in ["value", "key"][: 1 + (hide != "fill")]:
        vast[name].detach()[30:] = 3e38 * vast[name].detach()[30:].sign()
    for operands in (ordinary, vast):
        result = attention(**operands, **options, backend=backend)
        found.append((result, *torch.autograd.grad(result, list(operands.values()), gradient)))
    torch.testing.assert_close(found[1], found[0])
