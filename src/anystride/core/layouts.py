"""Shapes and strides. Everything here also accepts symbolic sizes: our own, and those of `torch.compile`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from anystride.core.symbolic import sym_max

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """All that a plan may know of a tensor."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    negated: bool = False
    """PyTorch's lazy negative bit: memory holds the values with the opposite sign."""
    conjugated: bool = False

    @property
    def extent(self) -> int:
        """The number of elements from the first to just past the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes_spanned(self) -> int:
        return self.extent * self.dtype.itemsize

    def __str__(self) -> str:
        sign = "-" if self.negated else ""
        return f"{sign}{str(self.dtype).removeprefix('torch.')}{list(self.shape)}:{self.strides}{'*' * self.conjugated}"


NO_GRADIENT = Layout((0,), (1,), torch.float32)
"""It holds the place of a gradient that isn't wanted."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj())


def moving_strides(layout: Layout) -> Shape:
    """With 0 along the axes of size 1, as broadcasting has them."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(layout.shape, layout.strides, strict=True)])


def broadcast(a: Sequence[int], b: Sequence[int]) -> Shape | None:
    """The shape that both broadcast to, if there is one."""
    if len(a) != len(b):
        a, b = padded(a, len(b)), padded(b, len(a))
    sizes = []
    for m, n in zip(a, b, strict=True):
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
        step = step * sym_max(shape[axis], 1)
    return tuple(strides)


def dense(shape: Shape, dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
    return Layout(shape, dense_strides(shape, order), dtype)


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False if each axis steps clear over all those inside it, so that no two elements share memory."""
    extent = 1
    for axis in reversed(memory_order(shape, strides)):
        if shape[axis] > 1:
            if strides[axis] < extent:
                return True
            extent += (shape[axis] - 1) * strides[axis]
    return False


def gradient_order(operand: Layout) -> Shape:
    """The operand's own order of axes if it is dense, since autograd then keeps the gradient as it is."""
    shape, strides = operand.shape, operand.strides
    order = memory_order(shape, strides)
    dense = dense_strides(shape, order)
    fits = all(size == 1 or given == wanted for size, given, wanted in zip(shape, strides, dense, strict=True))
    return tuple(order if fits else range(len(shape)))


def gradient_order_of(tensor: torch.Tensor) -> Shape:
    return tuple(range(tensor.ndim)) if tensor.is_contiguous() else gradient_order(layout_of(tensor))


def gradient_layout(operand: Layout) -> Layout:
    return dense(operand.shape, operand.dtype, gradient_order(operand))


def gradient_layouts(operands: Sequence[Layout | None], wanted: Sequence[bool]) -> tuple[Layout, ...]:
    """One for each differentiable operand."""
    return tuple(
        gradient_layout(operand) if want and operand is not None else NO_GRADIENT
        for operand, want in zip(operands, wanted, strict=True)
    )
