"""The layout generator: one tensor's shape, laid out in every way that real programs produce."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from anystride.core.layouts import dense_strides

Arrange = Callable[[Tensor], Tensor | None]
"""Makes a new tensor of the same shape and type, or None where the layout doesn't apply."""


def strided(x: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
    """The values of `x` at these strides, with NaN (True, or the greatest integer) in the gaps and on both sides.

    Where elements share memory, one of their values is kept.
    """
    margin = 64
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))
    memory = x.new_full((margin + offset + extent + margin,), _poison(x.dtype))
    places = torch.arange(len(memory), device=x.device).as_strided(x.shape, strides, margin + offset)
    memory[places.flatten()] = x.detach().flatten()
    return memory.as_strided(x.shape, strides, margin + offset)


def _poison(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with the axes in this order in memory, outermost first."""
    return strided(x, dense_strides(tuple(x.shape), order))


def _contiguous_strides(x: Tensor) -> list[int]:
    return list(dense_strides(tuple(x.shape)))


def _exchanged(a: int, b: int) -> Arrange:
    def arrange(x: Tensor) -> Tensor | None:
        order = list(range(x.ndim))
        if x.ndim < -a:
            return None
        order[a], order[b] = order[b], order[a]
        return permuted(x, order)

    return arrange


def _innermost(axis: int) -> Arrange:
    def arrange(x: Tensor) -> Tensor | None:
        return permuted(x, sorted(range(x.ndim), key=lambda other: other == axis % x.ndim)) if x.ndim > 2 else None

    return arrange


def _padded_rows(x: Tensor) -> Tensor | None:
    return strided(x, dense_strides((*x.shape[:-1], x.shape[-1] + 3))) if x.ndim > 1 else None


def _stepped(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    return strided(x, [2 * stride for stride in dense_strides(tuple(x.shape), order)])


def _expanded(axes: slice) -> Arrange:
    def arrange(x: Tensor) -> Tensor | None:
        shared = range(x.ndim)[axes]
        compact = dense_strides(tuple(1 if axis in shared else size for axis, size in enumerate(x.shape)))
        return strided(x, [0 if axis in shared else stride for axis, stride in enumerate(compact)]) if shared else None

    return arrange


def _odd_unit_strides(x: Tensor) -> Tensor | None:
    strides = [1_000_003 if size == 1 else stride for size, stride in zip(x.shape, _contiguous_strides(x), strict=True)]
    return strided(x, strides) if 1 in x.shape else None


def _overlapping(x: Tensor) -> Tensor | None:
    if x.ndim < 2:
        return None
    *outer, _ = dense_strides((*x.shape[:-2], x.shape[-2] + x.shape[-1]))
    return strided(x, [*outer, 1, 1])


def _far_apart(x: Tensor) -> Tensor | None:
    """One axis reaches past element 2³¹, over memory that is reserved and never touched."""
    axes = [axis for axis, size in enumerate(x.shape) if size > 1]
    if not axes or not x.numel() or not x.is_cpu:
        return None
    axis, strides = axes[len(axes) // 2], _contiguous_strides(x)
    strides[axis] = 2**31 // (x.shape[axis] - 1) + x.numel()
    try:
        return x.new_empty_strided(x.shape, strides).copy_(x.detach())
    except RuntimeError:  # this system will not promise that much memory
        return None


def _negative_bit(x: Tensor) -> Tensor | None:
    if x.dtype not in (torch.float32, torch.float64):
        return None
    return torch.complex(torch.full_like(x, math.nan), -x.detach()).conj().imag


LAYOUTS: dict[str, Arrange] = {
    "contiguous": lambda x: strided(x, _contiguous_strides(x)),
    "outer axes exchanged": _exchanged(-3, -2),
    "transposed": _exchanged(-2, -1),
    "axes reversed": lambda x: permuted(x, range(x.ndim)[::-1]) if x.ndim > 2 else None,
    "first axis innermost": _innermost(0),
    "channels last": _innermost(-3),
    "padded rows": _padded_rows,
    "stepped": _stepped,
    "stepped and reversed": lambda x: _stepped(x, range(x.ndim)[::-1]) if x.ndim > 1 else None,
    "unaligned": lambda x: strided(x, _contiguous_strides(x), offset=1),
    "expanded last axis": _expanded(slice(-1, None)),
    "expanded rows": _expanded(slice(-2, -1)),
    "expanded leading axes": _expanded(slice(None, -2)),
    "expanded scalar": _expanded(slice(None)),
    "any stride on size 1": _odd_unit_strides,
    "overlapping": _overlapping,
    "offsets past 2**31": _far_apart,
    "negative bit": _negative_bit,
    "conjugate bit": lambda x: x.detach().conj_physical().conj() if x.is_complex() else None,
}
"""Expanded and overlapping layouts change the values. All others keep them."""


def layouts(x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each layout that applies to `x`, by name."""
    for name, arrange in LAYOUTS.items():
        if (arranged := arrange(x)) is not None:
            yield name, arranged
