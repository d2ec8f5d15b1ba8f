"""Each scan beside its recurrence, step by step. Both sides give one vector: the result, and then the final state."""

import itertools
import math
from functools import partial

import torch
from torch.nn.functional import silu

from anystride import scan


def joined(result, final):
    return torch.cat([result.flatten(), final.flatten().to(result.dtype)])


def softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def draw(dtype, **tensors):
    """From shapes, or from tensors."""
    made = {name: torch.randn(x) if isinstance(x, tuple) else x for name, x in tensors.items()}
    return {name: x.to(dtype).requires_grad_() for name, x in made.items()}


def stepwise(step, state, length, seq_idx=None, cu_seqlens=None):
    """`step(t, state)` gives the result and the next state, with the batch first."""
    if cu_seqlens is not None:
        results, finals = [], []
        for n, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            finals.append(state[n : n + 1])
            for t in range(start, stop):
                result, finals[-1] = step(t, finals[-1])
                results.append(result)
        return torch.stack(results, 1), torch.cat(finals)
    results = []
    for t in range(length):
        if t and seq_idx is not None:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1]).view(-1, *[1] * (state.ndim - 1))
        result, state = step(t, state)
        results.append(result)
    return torch.stack(results, 1), state


def convolution(x, weight, bias=None, initial_states=None, seq_idx=None, activation=None, dilation=1):
    reach = (weight.shape[1] - 1) * dilation

    def step(t, state):
        window = torch.cat([state, x[..., t, None]], 2)
        y = (window[..., ::dilation] * weight).sum(2) + (0 if bias is None else bias)
        return silu(y) if activation else y, window[..., 1:]

    state = x.new_zeros(*x.shape[:2], reach) if initial_states is None else initial_states
    result, final = stepwise(step, state, x.shape[2], seq_idx)
    return result.mT, final


def mamba(u, delta, A, B, C, D=None, z=None, delta_bias=None, initial_state=None, seq_idx=None, delta_softplus=False):
    def at(x, t):
        if x.ndim == 2:
            return x
        return x[:, None, :, t] if x.ndim == 3 else x[..., t].repeat_interleave(len(A) // x.shape[1], 1)

    def step(t, h):
        dt = delta[..., t] + (0 if delta_bias is None else delta_bias)
        dt = (softplus(dt) if delta_softplus else dt)[..., None]
        h = (dt * A).exp() * h + dt * at(B, t) * u[..., t, None]
        y = (h * at(C, t)).sum(2) + (0 if D is None else D * u[..., t])
        return y if z is None else y * silu(z[..., t]), h

    state = u.new_zeros(len(u), *A.shape) if initial_state is None else initial_state
    result, final = stepwise(step, state, u.shape[2], seq_idx)
    return result.mT, final


def mamba2(x, dt, A, B, C, D=None, z=None, dt_bias=None, initial_states=None, dt_softplus=False, **options):
    limits = options.pop("dt_limit", (0, math.inf))
    B, C = (y.repeat_interleave(len(A) // y.shape[2], 2)[..., None, :] for y in (B, C))

    def step(t, h):
        d = dt[:, t] + (0 if dt_bias is None else dt_bias)
        d = (softplus(d) if dt_softplus else d).clamp(*limits)[..., None, None]
        h = (d * A[:, None, None]).exp() * h + d * B[:, t] * x[:, t, ..., None]
        y = (h * C[:, t]).sum(3) + (0 if D is None else D.view(len(A), -1) * x[:, t])
        return y if z is None else y * silu(z[:, t]), h

    count = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else len(x)
    state = x.new_zeros(count, *x.shape[2:], B.shape[-1]) if initial_states is None else initial_states
    return stepwise(step, state, x.shape[1], **options)


def delta_rule(q, k, v, g, beta, initial_state=None, scale=None, use_qk_l2norm_in_kernel=False, **packing):
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(3, True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))

    def step(t, S):
        S = S * g[:, t].exp().view(*S.shape[:2], -1, 1)
        S = S + k[:, t] * (beta[:, t, :, None] * (v[:, t] - (S * k[:, t]).sum(2)))[:, :, None]
        return (S * q[:, t]).sum(2) * (scale or k.shape[3] ** -0.5), S

    count = len(packing["cu_seqlens"]) - 1 if "cu_seqlens" in packing else len(v)
    state = v.new_zeros(count, v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
    return stepwise(step, state, v.shape[1], **packing)


def _ours_mamba2(**given):
    each = "cu_seqlens" in given
    return scan.mamba_chunk_scan_combined(**given, return_final_states=not each, return_varlen_states=each)


def _of_convolution(batch, length, heads, rows, keys, dtype):
    """`keys` is the width here."""
    channels, width = heads * rows, min(keys, 7)
    shapes = {"x": (batch, channels, length), "weight": (channels, width), "bias": (channels,)}
    return draw(dtype, **shapes, initial_states=(batch, channels, width - 1))


def _of_mamba(batch, length, heads, rows, keys, dtype):
    channels = heads * rows
    shapes = dict.fromkeys(("u", "delta", "z"), (batch, channels, length)) | dict.fromkeys("BC", (batch, keys, length))
    shapes |= {"D": (channels,), "delta_bias": (channels,), "initial_state": (batch, channels, keys)}
    return draw(dtype, **shapes, A=-torch.rand(channels, keys) / 4)


def _of_mamba2(batch, length, heads, rows, keys, dtype):
    shapes = dict.fromkeys("xz", (batch, length, heads, rows)) | {"dt": (batch, length, heads)}
    shapes |= dict.fromkeys("BC", (batch, length, 2 - heads % 2, keys)) | {"D": (heads,), "dt_bias": (heads,)}
    return draw(dtype, **shapes, A=-torch.rand(heads) / 4, initial_states=(batch, heads, rows, keys))


def _of_delta_rule(per_key, batch, length, heads, rows, keys, dtype):
    steps = batch, length, heads
    shapes = dict.fromkeys("qk", (batch, length, heads // (2 - heads % 2), keys)) | {"v": (*steps, rows)}
    gates = {"g": -torch.rand(*steps, *[keys] * per_key) / 8, "beta": torch.rand(steps)}
    return draw(dtype, **shapes, **gates, initial_state=(batch, heads, keys, rows))


_NORMALISED = {"use_qk_l2norm_in_kernel": True}
SCANS = {
    "convolution": (
        partial(scan.causal_conv1d_fn, return_final_states=True),
        convolution,
        _of_convolution,
        {"activation": "silu"},
    ),
    "mamba": (partial(scan.selective_scan_fn, return_last_state=True), mamba, _of_mamba, {"delta_softplus": True}),
    "mamba2": (_ours_mamba2, mamba2, _of_mamba2, {"dt_softplus": True}),
    "delta rule": (
        partial(scan.chunk_gated_delta_rule, output_final_state=True),
        delta_rule,
        partial(_of_delta_rule, False),
        _NORMALISED,
    ),
    "kda": (partial(scan.chunk_kda, output_final_state=True), delta_rule, partial(_of_delta_rule, True), _NORMALISED),
}
"""Ours, the recurrence, operands from (batch, length, heads, rows, keys, dtype), and the options that models use."""


def initial_name(operands):
    return next(name for name in operands if name.startswith("initial"))


def along_time(name, operands, part):
    """The operands for some of the steps."""
    last = {"convolution": ["x"], "mamba": ["u", "delta", "z", "B", "C"]}.get(name)
    moving = last or ["x", "dt", "B", "C", "z", "q", "k", "v", "g", "beta"]
    return {key: x if key not in moving else x[..., part] if last else x[:, part] for key, x in operands.items()}
