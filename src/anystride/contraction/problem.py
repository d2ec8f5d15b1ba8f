"""The one operator of this family, as every back end sees it.

    result[labels] = alpha · Σ first[labels] · second[labels]

The sum is over the labels along which the result doesn't vary. Any of the three may lack a label, have it with size
1, or repeat it; a result is zero off such a diagonal. That makes the three symmetric, so each gradient is this same
operator with their roles exchanged. `second` may be absent. A real result takes the real part.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from anystride.core.layouts import Layout, Shape, dense
from anystride.core.operands import HALF

Labels: TypeAlias = tuple[int, ...]
OPERANDS = ("first", "second")


class Settings(NamedTuple):
    first: Labels
    second: Labels
    result: Labels
    shape: Shape
    order: Shape
    """The result's axes as they lie in memory, outermost first."""
    alpha: complex
    dtype: torch.dtype
    backend: str
    precision: torch.dtype | None = None
    """A half type whose digits are enough, though the result is wider. Only a matrix unit gains by it."""

    @property
    def layout(self) -> Layout:
        if sorted(self.order) != list(range(len(self.shape))):
            raise ValueError(f"order is {self.order}, but a permutation of {len(self.shape)} axes is expected")
        return dense(self.shape, self.dtype, self.order)

    def for_gradient(self, position: int, shape: Shape, order: Shape, dtype: torch.dtype) -> "Settings":
        """For the contraction of the result's gradient with the other operand's conjugate."""
        labels, precision = (self.first, self.second), self.dtype if self.dtype in HALF else self.precision
        roles = self.result, labels[1 - position], labels[position]
        return Settings(*roles, shape, order, self.alpha.conjugate(), dtype, self.backend, precision)


def label_sizes(labelled: Sequence[tuple[Labels, Sequence[int]]]) -> dict[int, int]:
    """The size of each label, from tensors' labels and shapes."""
    sizes: dict[int, int] = {}
    for labels, shape in labelled:
        for label, size in zip(labels, shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ValueError(f"label {label} has the sizes {sizes[label]} and {size}")
    return sizes


def label_strides(labels: Labels, shape: Sequence[int], strides: Sequence[int]) -> dict[int, int]:
    """The stride of each label along which a tensor varies. That of a diagonal is the sum of its axes'."""
    found: dict[int, int] = {}
    for label, size, stride in zip(labels, shape, strides, strict=True):
        if size != 1:
            found[label] = found.get(label, 0) + stride
    return found


def accumulation_type(operands: Sequence[Layout], result: torch.dtype) -> torch.dtype:
    """The real type computed in. As in PyTorch's promotion, a 0-dimensional operand doesn't widen it."""
    dtypes = [result, *(x.dtype for x in operands if x.shape)]
    return torch.float64 if torch.float64 in dtypes or torch.complex128 in dtypes else torch.float32
