"""A jagged, strided nested or dense tensor, as one kind of thing: a batch of components."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from anystride.core.layouts import Shape
from anystride.core.nested import Jagged, open_jagged, open_strided, wrap_strided
from anystride.core.operands import check_operands, refuse_jit_tracing
from anystride.core.segments import Integers, starts_and_lengths
from anystride.ragged.geometry import UNPACKED, Term


class Batch(NamedTuple):
    """A nested tensor. Axes are a component's, so the batch's own is not counted."""

    name: str
    tensor: Tensor
    """The values or the buffer."""
    table: Tensor
    jagged: Jagged | None
    shape: Sequence[Integers | int]
    """Along each axis, a number if the components agree. Along a jagged tensor's ragged axis it is their total."""

    @staticmethod
    def of(name: str, nested: object) -> "Batch":
        refuse_jit_tracing("operators on nested tensors")
        if not isinstance(nested, Tensor) or not nested.is_nested:
            given = "an ordinary tensor" if isinstance(nested, Tensor) else f"of type {type(nested).__name__}"
            raise TypeError(f"{name} is {given}, but a nested tensor is expected")
        if nested.layout == torch.jagged:
            values, jagged = open_jagged(nested)
            batch = Batch(name, values, jagged.table, jagged, values.shape)
        elif nested.ndim < 2:
            raise ValueError(f"{name} has no components, or ones with no axes, but at least one of each is expected")
        else:
            buffer, table = open_strided(nested)
            sizes = table[:, 1 : nested.ndim]
            first, agree = sizes[0].tolist(), (sizes == sizes[0]).all(0).tolist()
            shape = [first[axis] if same else sizes[:, axis] for axis, same in enumerate(agree)]
            batch = Batch(name, buffer, torch.from_numpy(table), None, shape)
        check_operands({name: batch.tensor})
        return batch

    @property
    def components(self) -> int:
        return self.table.shape[0] - (self.table.ndim == 1)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def sizes(self, axis: int) -> Integers | int:
        """A number where all components agree, unless it is a jagged tensor's ragged axis."""
        return starts_and_lengths(self.table)[1] if self.jagged and axis == self.jagged.axis else self.shape[axis]

    def term(self, labels: Shape) -> Term:
        return Term(self.name, self.tensor, labels, self.jagged.axis if self.jagged else UNPACKED, self.table)


class Flat:
    """The making of a strided nested tensor, with contiguous components one after another."""

    def __init__(self, sizes: Sequence[Integers | int], count: int) -> None:
        rank, elements = len(sizes), numpy.ones(count, numpy.int64)
        table = numpy.empty((count, 1 + 2 * rank), numpy.int64)
        for axis in reversed(range(rank)):
            table[:, 1 + axis], table[:, 1 + rank + axis] = sizes[axis], elements
            elements *= sizes[axis]
        ends = elements.cumsum()
        table[:, 0] = ends - elements
        self.table, self.grad_table = torch.from_numpy(table), torch.from_numpy(table.copy())
        self.shape: Shape = (int(ends[-1]) if count else 0,)

    def wrap(self, buffer: Tensor) -> Tensor:
        return wrap_strided(buffer, self.table, self.grad_table)


def packed_first(rank: int, axis: int) -> Shape:
    """The order of a jagged result's values in memory. It is contiguous once its ragged axis is moved first."""
    return (axis, *(other for other in range(rank) if other != axis))
