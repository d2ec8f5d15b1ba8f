"""A jagged, strided nested or dense tensor, as one kind of thing: a batch of components."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anystride.core.layouts import Shape
from anystride.core.nested import Jagged, open_jagged, open_strided
from anystride.core.operands import refuse_jit_tracing
from anystride.core.segments import Sizes
from anystride.ragged.geometry import UNPACKED, Term


class Batch(NamedTuple):
    """A nested tensor. Axes are a component's, so the batch's own is not counted."""

    name: str
    tensor: Tensor
    """The values or the buffer."""
    table: Tensor
    jagged: Jagged | None
    shape: Sequence[Sizes]
    """Along a jagged tensor's ragged axis it is the components' total."""

    @staticmethod
    def of(name: str, nested: object) -> "Batch":
        refuse_jit_tracing("operators on nested tensors")
        if not isinstance(nested, Tensor) or not nested.is_nested:
            given = "an ordinary tensor" if isinstance(nested, Tensor) else f"of type {type(nested).__name__}"
            raise TypeError(f"{name} is {given}, but a nested tensor is expected")
        if nested.layout == torch.jagged:
            values, jagged = open_jagged(nested)
            return Batch(name, values, jagged.table, jagged, values.shape)
        if nested.ndim < 2:
            raise ValueError(f"{name} has no components, or ones with no axes, but at least one of each is expected")
        buffer, table, shape = open_strided(nested)
        return Batch(name, buffer, table, None, shape)

    @property
    def components(self) -> int:
        return self.table.shape[0] - (self.table.ndim == 1)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def term(self, labels: Shape) -> Term:
        return Term(self.name, self.tensor, labels, self.jagged.axis if self.jagged else UNPACKED, self.table)


def packed_first(rank: int, axis: int) -> Shape:
    """The order of a jagged result's values in memory. It is contiguous once its ragged axis is moved first."""
    return (axis, *(other for other in range(rank) if other != axis))
