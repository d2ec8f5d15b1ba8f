"""The scans in plain PyTorch, a chunk at a time, in memory that is linear in the length."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anystride.core.operands import compute_type
from anystride.core.operators import Tensors, on_host, pull_back
from anystride.scan.packing import lengths_of, origins
from anystride.scan.problem import NORM_EPS, Convolution, Recurrence

_CHUNK = 32


def _cast(tensors: Tensors, dtype: torch.dtype) -> list[Any]:
    return [x.to(compute_type(dtype)) if x is not None and x.is_floating_point() else x for x in tensors]


def convolution(operands: Tensors, settings: Convolution) -> Tensors:
    x, weight, bias, initial, seq_idx = _cast(operands, settings.dtype)
    kept, length, width = settings.kept, x.shape[2], weight.shape[1]
    padded = functional.pad(x, (kept, 0)) if initial is None else torch.cat([initial, x], 2)
    steps = torch.arange(-kept, length, device=x.device)
    first = None if seq_idx is None or not length else origins(seq_idx)[:, None]

    def seen(start: int, stop: int, origin: Tensor | None) -> Tensor:
        part = padded[..., start:stop]
        return part if origin is None else torch.where((origin == 0) | (steps[start:stop] >= origin), part, 0)

    result: Any = 0 if bias is None else bias[:, None]
    for tap in range(width):
        start = kept - (width - 1 - tap) * settings.dilation
        result = result + weight[:, tap, None] * seen(start, start + length, first)
    final = seen(length, length + kept, None if first is None else first[..., -1:])
    return functional.silu(result) if settings.silu else result, final.to(_state_type(operands, settings))


def _state_type(operands: Tensors, settings: Convolution) -> torch.dtype:
    return settings.dtype if operands[3] is None else operands[3].dtype


def recurrence(operands: Tensors, settings: Recurrence) -> Tensors:
    query, key, value, step, gate, rate, bias, skip, z, initial, offsets, seq_idx = _cast(operands, settings.dtype)
    batch, length, heads, values = value.shape
    if settings.normalises:
        query, key = (x * (x.square().sum(-1, True) + NORM_EPS).rsqrt() for x in (query, key))
    query, key = (x.repeat_interleave(heads // max(x.shape[2], 1), 2) for x in (query, key))
    step = step if bias is None else step + bias
    step = (-functional.logsigmoid(-step) if settings.softplus else step).clamp(settings.low, settings.high)
    if rate is not None and rate.shape[1:] == (1, 1) and step.shape[3] == 1:
        gate, rate = step * rate[..., 0], None
    moving = [x.transpose(1, 2) for x in (query * settings.scale_for(key.shape[3]), key, value, step)]
    moving += [] if gate is None else [gate.transpose(1, 2)]

    def run(rows: slice, start: int, stop: int, state: Tensor | None) -> tuple[Tensor, Tensor]:
        own = [x[rows, :, start:stop] for x in moving]
        state = value.new_zeros(len(own[0]), heads, values, key.shape[3]) if state is None else state
        results = [own[2][:, :, :0]]
        for chunk in zip(*[x.split(_CHUNK if rate is None else 1, 2) for x in own if stop > start], strict=True):
            result, state = _chunk(state, settings.delta_rule, *chunk) if rate is None else _step(state, rate, *chunk)
            results.append(result)
        return torch.cat(results, 2), state

    def row(number: int, ends: list[int], own_states: bool) -> tuple[Tensor, Tensor]:
        states = [None] * len(ends) if initial is None else [*initial[number:].split(1)]
        parts = [
            run(slice(number, number + 1), start, stop, states[n] if own_states or not n else None)
            for n, (start, stop) in enumerate(itertools.pairwise([0, *ends]))
        ]
        return torch.cat([x for x, _ in parts], 2), torch.cat([x for _, x in parts[0 if own_states else -1 :]])

    if offsets is not None and (lengths := lengths_of(offsets, length)):
        result, final = row(0, list(itertools.accumulate(lengths)), True)
    elif seq_idx is not None and batch:
        ends = [[*((x[1:] != x[:-1]).nonzero()[0] + 1).tolist(), length] for x in on_host(seq_idx)]
        result, final = map(torch.cat, zip(*[row(n, x, False) for n, x in enumerate(ends)], strict=True))
    else:
        result, final = run(slice(None), 0, length, initial)
    result = result.transpose(1, 2)
    result = result if skip is None else result + skip * value
    return result if z is None else result * functional.silu(z), final, None


def _step(
    state: Tensor, rate: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """Where each element of the state decays at its own rate, a chunk has no product to offer."""
    state = state * (step.mT * rate).exp() + (step * value).mT * key
    return query @ state.mT, state


def _chunk(
    state: Tensor, delta_rule: bool, query: Tensor, key: Tensor, value: Tensor, step: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    """Decays are sums over the steps between two others. A difference of two running sums would lose its digits."""
    later = torch.ones(key.shape[2], key.shape[2], dtype=torch.bool, device=key.device).tril(-1)[..., None]
    between = torch.where(later.transpose(0, 1), -math.inf, torch.where(later, gate[..., None, :], 0).cumsum(2)).exp()
    since = gate.cumsum(2).exp()

    def against_keys(x: Tensor) -> Tensor:
        if gate.shape[3] == 1:
            return x @ key.mT * between[..., 0]
        return (x[..., None, :] * key[:, :, None] * between).sum(-1)

    written = step * value
    if delta_rule:
        unexplained = written - step * (key * since @ state.mT)
        written = torch.linalg.solve_triangular(step * against_keys(key), unexplained, upper=False, unitriangular=True)
    # A product with zeros would carry an infinity or a NaN back to earlier steps. So those reach later ones apart.
    within = against_keys(query).tril() @ written.nan_to_num(0, 0, 0) + (0 * written.detach()).cumsum(2)
    return query * since @ state.mT + within, state * since[:, :, -1:] + written.mT @ (key * between[:, :, -1])


def gradients(
    formula: Callable[[Tensors, Any], Tensors], tensors: Tensors, grad_result: Tensor, settings: Any
) -> Tensors:
    """The tensors are the operands, and then the final state's gradient."""
    *operands, grad_final = tensors
    needed = [x is not None and x.is_floating_point() for x in operands]
    grad_outputs = grad_result.to(compute_type(settings.dtype)), grad_final
    return pull_back(lambda given: formula(given, settings)[:2], operands, grad_outputs, needed)
