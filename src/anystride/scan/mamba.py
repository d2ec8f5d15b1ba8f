"""The selective scans of Mamba and Mamba-2."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from anystride.core.operands import flag, integer
from anystride.scan.autograd import recurrence
from anystride.scan.backend import backend_named
from anystride.scan.checks import before_update, check, check_groups, check_packing
from anystride.scan.problem import Recurrence


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba's scan. For each step: h = exp(Δ·A) h + Δ·B u; y = (C·h + D u) · silu(z).

    Args:
        u: (batch, channels, length).
        delta: The same. Δ is delta + delta_bias, or the softplus of that.
        A: (channels, state).
        B: (batch, state, length); or (batch, groups, state, length), for groups of consecutive channels; or
            (channels, state), if it is the same at every step.
        C: Likewise. If one of the two has groups, the other has as many, or is (batch, state, length).
        D: (channels,).
        z: (batch, channels, length).
        delta_bias: (channels,).
        delta_softplus: See `delta`.
        return_last_state: Whether to return the last h too, in float32 or float64.
        initial_state: (batch, channels, state).
        seq_idx: (batch, length) integers. A new sequence begins wherever they change, with a state of zeros.
        backend: "cpu" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        y, contiguous and with the shape and dtype of u.
    """
    steps, shared = "batch channels length", "channels state|batch state length|batch groups state length"
    backend, sizes = check(
        backend,
        5,
        u=(u, steps),
        delta=(delta, steps),
        A=(A, "channels state"),
        B=(B, shared),
        C=(C, shared),
        D=(D, "channels"),
        z=(z, steps),
        delta_bias=(delta_bias, "channels"),
        initial_state=(initial_state, "batch channels state"),
        seq_idx=(seq_idx, "batch length"),
    )
    batch, channels, length = u.shape
    check_groups(channels, sizes.get("groups", 1), "B or C", "channels")
    groups = channels if 2 in (B.ndim, C.ndim) else sizes.get("groups", 1)
    split, returns = (groups, channels // max(groups, 1)), flag("return_last_state", return_last_state)

    def of_keys(x: Tensor) -> Tensor:
        x = x if x.ndim == 2 else (x if x.ndim == 4 else x.unsqueeze(1)).permute(0, 3, 1, 2)
        if x.shape[-2] not in (1, groups):
            raise ValueError("one of B and C has groups, so the other is expected to vary with the step too")
        return x.expand(batch, length, groups, -1)

    value, step, gating = (None if x is None else x.mT.unflatten(2, split) for x in (u, delta, z))
    rate, bias, skip = (None if x is None else x.unflatten(0, split) for x in (A, delta_bias, D))
    initial = None if initial_state is None else initial_state.unflatten(1, split)
    settings = Recurrence(u.dtype, backend, softplus=flag("delta_softplus", delta_softplus), time_last=True)
    operands = of_keys(C), of_keys(B), value, step, None, rate, bias, skip, gating, initial, None, seq_idx
    results = recurrence(operands, settings)
    result = results[0].flatten(2).mT
    return (result, results[1].flatten(1, 2)) if returns else result


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 256,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    *,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Mamba-2's scan: `selective_scan_fn` with one A and one Δ for each head.

    Args:
        x: (batch, length, heads, head_dim).
        dt: (batch, length, heads). Δ is dt + dt_bias, or the softplus of that, clamped to `dt_limit`.
        A: (heads,).
        B: (batch, length, groups, state), for groups of consecutive heads.
        C: The same.
        chunk_size: Accepted, and ignored.
        D: (heads,) or (heads, head_dim).
        z: (batch, length, heads, head_dim).
        dt_bias: (heads,).
        initial_states: (batch, heads, head_dim, state), or with `cu_seqlens` one state for each sequence.
        seq_idx: (batch, length) integers. A new sequence begins wherever they change, with a state of zeros.
        cu_seqlens: (sequences + 1,) offsets from 0 to length, of sequences that are packed in a batch of 1. They take
            the place of `seq_idx`.
        dt_softplus: See `dt`.
        dt_limit: See `dt`.
        return_final_states: Whether to return the last state of each entry of the batch, in float32 or float64.
        return_varlen_states: Whether to return, after that, the last state of each sequence in `cu_seqlens`.
        backend: "cpu" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        y, contiguous and with the shape and dtype of x.
    """
    backend, sizes = check(
        backend,
        5,
        x=(x, "batch length heads head_dim"),
        dt=(dt, "batch length heads"),
        A=(A, "heads"),
        B=(B, "batch length groups state"),
        C=(C, "batch length groups state"),
        D=(D, "heads|heads head_dim"),
        z=(z, "batch length heads head_dim"),
        dt_bias=(dt_bias, "heads"),
        initial_states=(initial_states, "sequences heads head_dim state"),
        seq_idx=(seq_idx, "batch length"),
        cu_seqlens=(cu_seqlens, "offsets"),
    )
    check_groups(sizes["heads"], sizes["groups"], "B", "heads")
    check_packing(sizes, "initial_states")
    integer("chunk_size", chunk_size)
    last, each = flag("return_final_states", return_final_states), flag("return_varlen_states", return_varlen_states)
    if each and cu_seqlens is None:
        raise ValueError("return_varlen_states is True, so cu_seqlens is expected")
    low, high = _limits(dt_limit)
    settings = Recurrence(x.dtype, backend, softplus=flag("dt_softplus", dt_softplus), low=low, high=high)
    bias, skip = (y if y is None or y.ndim == 2 else y.unsqueeze(1) for y in (dt_bias, D))
    operands = C, B, x, dt.unsqueeze(3), None, A[:, None, None], bias, skip, z, initial_states, cu_seqlens, seq_idx
    result, final = recurrence(operands, settings)[:2]
    states = [final if cu_seqlens is None else final[-1:]] * last + [final] * each
    return (result, *states) if states else result


def _limits(pair: Any) -> tuple[float, float]:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(x, numbers.Real) for x in pair)
    if not is_pair or not pair[0] <= pair[1]:
        raise ValueError(f"dt_limit is {pair!r}, but a least and a greatest number are expected")
    return float(pair[0]), float(pair[1])


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    *,
    backend: str | None = None,
) -> Tensor:
    """One step of either scan. It updates `state` in place, and returns y, which has the shape and dtype of x.

    For Mamba, `state` is (batch, channels, state). x, dt and z are (batch, channels), A is (channels, state), B and C
    are (batch, state), and D and dt_bias are (channels,). For Mamba-2, "heads, head_dim" stands for "channels" in all
    of those, and B and C are (batch, groups, state).
    """
    if not torch.compiler.is_compiling() and type(state) is Tensor and state.is_cpu:
        result = backend_named("cpu").update([state, x, dt, A, B, C, D, z, dt_bias], backend, dt_softplus)
        if result is not None:
            return result
    headed = getattr(state, "ndim", 0) == 4
    channels, shared = ("heads head_dim", "batch groups state") if headed else ("channels", "batch state")
    steps = f"batch {channels}"
    backend, sizes = check(
        backend,
        6,
        state=(state, f"batch {channels} state"),
        x=(x, steps),
        dt=(dt, steps),
        A=(A, f"{channels} state"),
        B=(B, shared),
        C=(C, shared),
        D=(D, channels),
        z=(z, steps),
        dt_bias=(dt_bias, channels),
    )
    check_groups(sizes.get("heads", 1), sizes.get("groups", 1), "B", "heads")
    settings = Recurrence(x.dtype, backend, softplus=flag("dt_softplus", dt_softplus))
    before = before_update(
        "state", state, {"x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": dt_bias}
    )
    query, key, value, step, gating = (
        None if y is None else y.unsqueeze(1) if headed else y[:, None, None] for y in (C, B, x, dt, z)
    )
    rate, bias, skip = (y if y is None or headed else y.unsqueeze(0) for y in (A, dt_bias, D))
    initial = before if headed else before.unsqueeze(1)
    results = recurrence((query, key, value, step, None, rate, bias, skip, gating, initial, None, None), settings)
    state.copy_(results[1] if headed else results[1].squeeze(1))
    return results[0].view(x.shape)
