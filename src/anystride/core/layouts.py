"""Shapes and strides. Everything here also accepts the symbolic sizes of `torch.compile`."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

Shape: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """All that a plan may know of a tensor."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    negated: bool = False
    """PyTorch's lazy negative bit: memory holds the values with the opposite sign."""

    @property
    def extent(self) -> int:
        """The number of elements from the first to just past the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def __str__(self) -> str:
        sign = "-" if self.negated else ""
        return f"{sign}{str(self.dtype).removeprefix('torch.')}{list(self.shape)}:{self.strides}"


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_neg())


def signature(tensors: Sequence[torch.Tensor | None]) -> tuple[tuple[Shape, Shape, torch.dtype, bool] | None, ...]:
    """The fields of each tensor's layout, as the cheapest key to a cache of plans."""
    return tuple([None if x is None else (x.shape, x.stride(), x.dtype, x.is_neg()) for x in tensors])


def broadcast(a: Sequence[int], b: Sequence[int]) -> Shape | None:
    """The shape that both broadcast to, if there is one."""
    rank = max(len(a), len(b))
    sizes = []
    for m, n in zip(padded(a, rank), padded(b, rank), strict=True):
        if m != n and m != 1 and n != 1:
            return None
        sizes.append(n if m == 1 else m)
    return tuple(sizes)


def padded(shape: Sequence[int], rank: int, fill: int = 1) -> Shape:
    return (fill,) * (rank - len(shape)) + tuple(shape)


def memory_order(shape: Shape, strides: Shape) -> list[int]:
    """The axes from outermost to innermost. Those of size 1, whose strides mean nothing, keep their places."""
    places = [axis for axis, size in enumerate(shape) if size != 1]
    moved = iter(sorted(places, key=lambda axis: -strides[axis]))
    return [next(moved) if axis in places else axis for axis in range(len(shape))]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps, for axes that lie in `order`, outermost first. The default is contiguous."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False if each axis steps clear over all those inside it, so that no two elements share memory."""
    extent = 1
    for axis in reversed(memory_order(shape, strides)):
        if shape[axis] > 1:
            if strides[axis] < extent:
                return True
            extent += (shape[axis] - 1) * strides[axis]
    return False


def gradient_layout(operand: Layout) -> Layout:
    """The operand's own layout if that is dense, since autograd then keeps the gradient as it is; else contiguous."""
    shape, strides = operand.shape, operand.strides
    dense = dense_strides(shape, memory_order(shape, strides))
    fits = all(size == 1 or given == wanted for size, given, wanted in zip(shape, strides, dense, strict=True))
    return Layout(shape, dense if fits else dense_strides(shape), operand.dtype)
