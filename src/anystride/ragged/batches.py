"""A jagged, strided nested or dense tensor, as one kind of thing: a batch of components."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from anystride.core.layouts import Shape
from anystride.core.nested import Jagged, open_jagged, open_strided, wrap_strided
from anystride.core.operands import check_operands, refuse_jit_tracing
from anystride.core.operators import on_host
from anystride.core.segments import Integers, starts_and_lengths
from anystride.ragged.geometry import UNPACKED, Term


@dataclass(frozen=True, eq=False)
class Batch:
    """A nested tensor. Axes are a component's, so the batch's own is not counted."""

    name: str
    tensor: Tensor
    """The values or the buffer."""
    table: Tensor
    jagged: Jagged | None

    @staticmethod
    def of(name: str, nested: object) -> "Batch":
        refuse_jit_tracing("operators on nested tensors")
        if not isinstance(nested, Tensor) or not nested.is_nested:
            given = "an ordinary tensor" if isinstance(nested, Tensor) else f"of type {type(nested).__name__}"
            raise TypeError(f"{name} is {given}, but a nested tensor is expected")
        if nested.layout == torch.jagged:
            values, jagged = open_jagged(nested)
            batch = Batch(name, values, jagged.table, jagged)
        elif nested.ndim < 2:
            raise ValueError(f"{name} has no components, or ones with no axes, but at least one of each is expected")
        else:
            batch = Batch(name, *open_strided(nested), None)
        check_operands({name: batch.tensor})
        return batch

    @property
    def count(self) -> int:
        return self.table.shape[0] - (self.table.ndim == 1)

    @property
    def rank(self) -> int:
        return self.tensor.ndim if self.jagged else self.table.shape[1] // 2

    def sizes(self, axis: int) -> Integers | int:
        """A number where all components agree, unless it is a jagged tensor's ragged axis."""
        if self.jagged:
            return starts_and_lengths(self.table)[1] if axis == self.jagged.axis else self.tensor.shape[axis]
        sizes = on_host(self.table)[:, 1 + axis]
        return int(sizes[0]) if (sizes == sizes[0]).all() else sizes

    def term(self, labels: Shape) -> Term:
        return Term(self.name, self.tensor, labels, self.jagged.axis if self.jagged else UNPACKED, self.table)


class Flat:
    """The making of a strided nested tensor, with contiguous components one after another."""

    def __init__(self, sizes: Sequence[Integers | int], count: int) -> None:
        shapes = numpy.stack([numpy.broadcast_to(size, count) for size in sizes], 1).astype(numpy.int64)
        inner = numpy.cumprod(shapes[:, ::-1], 1)[:, ::-1]
        strides, elements = numpy.append(inner[:, 1:], numpy.ones((count, 1), numpy.int64), 1), inner[:, :1]
        self.table = torch.from_numpy(numpy.concatenate([numpy.cumsum(elements, 0) - elements, shapes, strides], 1))
        self.incoming = self.table.clone()
        self.shape: Shape = (int(elements.sum()),)

    def wrap(self, buffer: Tensor) -> Tensor:
        return wrap_strided(buffer, self.table, self.incoming)


def packed_first(rank: int, axis: int) -> Shape:
    """The order of a jagged result's values in memory. It is contiguous once its ragged axis is moved first."""
    return (axis, *(other for other in range(rank) if other != axis))
