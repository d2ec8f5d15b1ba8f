"""Checks of the options that dense and packed attention share."""

from typing import NamedTuple

import torch
from torch import Tensor

from anystride.attention.mods import ALIBI
from anystride.attention.problem import Mods
from anystride.core.layouts import Shape, broadcast
from anystride.core.operands import FLOATING, flag, integer, is_integer, real_number, refuse_jit_tracing

_FAR = 1 << 61  # a window side beyond every length, whose sums still fit in 64 bits


class Options(NamedTuple):
    """As a caller gave them."""

    is_causal: bool
    dropout_p: float
    scale: float | None
    enable_gqa: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    backend: str | None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    return_lse: bool = False
    from_end: bool = False
    """As in `Settings`."""


def band(window: object, is_causal: object) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right."""
    left, right = (None, None) if window is None else _window_sides(window)
    return left, narrower(right, 0) if flag("is_causal", is_causal) else right


def checked_numbers(scale: object, softcap: object, dropout_p: object) -> tuple[float | None, float | None, float]:
    probability, cap = real_number("dropout_p", dropout_p), None
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p is {probability}, but a probability from 0 to 1 is expected")
    if softcap is not None:
        cap = real_number("softcap", softcap)
        if not 1e-30 <= cap <= 1e30:  # so that it and its inverse exist in float32
            raise ValueError(f"softcap is {cap}, but a positive number from 1e-30 to 1e30, or None, is expected")
    return None if scale is None else real_number("scale", scale), cap, probability


def _window_sides(window: object) -> tuple[int | None, int | None]:
    if not isinstance(window, tuple | list) or len(window) != 2 or not all(map(_is_side, window)):
        raise TypeError(f"window is {window!r}, but a pair (left, right) of integers or None is expected")
    if any(isinstance(side, torch.Tensor) for side in window):
        refuse_jit_tracing("window when it is computed from sizes")
    left, right = [side if side is None else int(max(-_FAR, min(integer("a side", side), _FAR))) for side in window]
    if left is not None and right is not None and left + right < 0:
        raise ValueError(f"window is {window!r}, which holds no key: left + right >= 0 is expected (None is unbounded)")
    return left, right


def _is_side(side: object) -> bool:
    return side is None or is_integer(side)


def narrower(side: int | None, limit: int) -> int:
    return limit if side is None else min(side, limit)


def sink_column(sinks: Tensor, rows: Shape) -> Tensor:
    """For rows of scores of shape (..., H, L): the sinks as one more column, which broadcasts to (..., H, L, 1)."""
    _check_floating("sinks", sinks)
    if sinks.ndim == 1 and len(rows) > 1 and sinks.shape[0] == rows[-2]:
        return sinks[:, None, None]
    if broadcast(tuple(sinks.shape), rows) != rows:
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}, but (H,) or one that broadcasts to {rows} is expected")
    return sinks[..., None]


def alibi(slopes: Tensor | None, batch: int, heads: int) -> Mods:
    if slopes is None:
        return Mods()
    _check_floating("alibi_slopes", slopes)
    if (
        slopes.ndim not in (1, 2)
        or slopes.shape[-1] != heads
        or (slopes.ndim == 2 and slopes.shape[0] not in (1, batch))
    ):
        raise ValueError(
            f"alibi_slopes has shape {tuple(slopes.shape)}, but {(heads,)} or {(batch, heads)} is expected"
        )
    return Mods(ALIBI, "", (), [slopes if slopes.ndim == 2 else slopes[None]])


def _check_floating(name: str, x: Tensor) -> None:
    if x.dtype not in FLOATING:
        raise TypeError(f"{name} has dtype {x.dtype}, but a floating one is expected")


def with_some_width(value: Tensor) -> Tensor:
    """A value with no features leaves the kernels nothing to do, but the rows' statistics still have to be found."""
    return value if value.shape[-1] else value.sum(-1, keepdim=True)
