"""Matrix products of nested tensors."""

from typing import NamedTuple

import numpy
from torch import Tensor

from anystride.core import backends
from anystride.core.operands import autocast_type, check_operands, result_type
from anystride.core.segments import Integers, check_agree
from anystride.ragged.autograd import product
from anystride.ragged.batches import Batch, Flat, packed_first
from anystride.ragged.geometry import COMPONENT, Term
from anystride.ragged.problem import ABSENT

_M, _K, _N, _HEADS = 1, 2, 3, 4  # Head axes are labelled from the innermost outwards.


def bmm(a: Tensor, b: Tensor, *, backend: str | None = None) -> Tensor:
    """The product of each component of `a` with the same component of `b`. Both have 3 axes, and one may be dense.

    >>> import anystride, torch
    >>> rows = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged)
    >>> [x.shape for x in anystride.ragged.bmm(rows, torch.randn(2, 3, 5)).unbind()]
    [torch.Size([2, 5]), torch.Size([4, 5])]
    >>> anystride.ragged.bmm(rows.mT, rows).shape
    torch.Size([2, 3, 3])

    Rows, columns and the summed axis may each be ragged. The result is:

    - a strided nested tensor, if two of its axes are ragged or neither operand is jagged;
    - else jagged, if its ragged axis is a jagged operand's, whose offsets it then shares;
    - and dense, if it has no ragged axis.
    """
    for name, x in (("a", a), ("b", b)):
        if isinstance(x, Tensor) and x.ndim != 3:
            raise ValueError(f"{name} has {x.ndim} axes, but 3 are expected: for others use matmul")
    if isinstance(a, Tensor) and isinstance(b, Tensor) and a.size(0) != b.size(0):
        raise ValueError(f"b has {b.size(0)} components, but a's {a.size(0)} are expected")
    return matmul(a, b, backend=backend)


def matmul(a: Tensor, b: Tensor, *, backend: str | None = None) -> Tensor:
    """As `bmm`, with any number of head axes before the last two. Those broadcast.

    >>> import anystride, torch
    >>> x = torch.nested.nested_tensor([torch.randn(2, 4, 3), torch.randn(5, 4, 3)], layout=torch.jagged)
    >>> [y.shape for y in anystride.ragged.matmul(x.transpose(1, 2), torch.randn(3, 6)).unbind()]
    [torch.Size([4, 2, 6]), torch.Size([4, 5, 6])]

    A dense operand with as many axes as the nested one has an entry for each component, or one for all. One with fewer
    axes, such as a 2-D weight, is shared.
    """
    rank = max([x.ndim - 1 for x in (a, b) if isinstance(x, Tensor) and x.is_nested], default=None)
    left, right = _Side.of("a", a, (_M, _K), rank), _Side.of("b", b, (_K, _N), rank)
    device = check_operands({"a": left.term.tensor, "b": right.term.tensor})
    dtype = result_type({"a": a.dtype, "b": b.dtype}, autocast_type(device.type))
    backend, count = backends.choose(backend, device), _count(left, right)
    assert rank is not None
    if not left.shares(right, _K):
        check_agree(left.sizes(_K), right.sizes(_K), "an inner size of", ("a", "b"))

    labels = (*reversed(range(_HEADS, _HEADS + rank - 2)), _M, _N)
    owners = [_owner(left, right, label) for label in labels]
    ragged = [n for n, (side, label) in enumerate(zip(owners, labels, strict=True)) if side.is_ragged(label)]
    terms = left.broadcasting(), right.broadcasting(), ABSENT
    jagged = owners[ragged[0]].batch if len(ragged) == 1 else None
    if jagged and jagged.jagged:
        (axis,), form = ragged, jagged.jagged
        shape = tuple([side.stored(label) for side, label in zip(owners, labels, strict=True)])
        result = Term("the result", None, labels, axis, jagged.table)
        return form.along(axis).wrap(product((*terms, result), shape, dtype, backend, packed_first(rank, axis)))
    if ragged or not any(side.batch and side.batch.jagged for side in (left, right)):
        buffer = Flat([side.sizes(label) for side, label in zip(owners, labels, strict=True)], count)
        result = Term("the result", None, labels, table=buffer.table)
        return buffer.wrap(product((*terms, result), buffer.shape, dtype, backend, incoming=buffer.incoming))
    shape = (count, *[side.stored(label) for side, label in zip(owners, labels, strict=True)])
    result = Term("the result", None, (COMPONENT, *labels))
    return product((*terms, result), shape, dtype, backend)


class _Side(NamedTuple):
    term: Term
    batch: Batch | None
    """None for a dense operand."""

    @staticmethod
    def of(name: str, x: Tensor, matrix: tuple[int, int], rank: int | None) -> "_Side":
        """`rank` is that of the nested operands' components."""
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is of type {type(x).__name__}, but a tensor is expected")
        if rank is None:
            raise TypeError("a and b are ordinary tensors, but at least one nested tensor is expected")
        if rank < 2 or (x.ndim != rank + 1 if x.is_nested else not 2 <= x.ndim <= rank + 1):
            expected = "at least 3" if rank < 2 else str(rank + 1) if x.is_nested else f"2 to {rank + 1}"
            raise ValueError(f"{name} has {x.ndim} axes, but {expected} are expected")
        labels = (COMPONENT, *reversed(range(_HEADS, _HEADS + rank - 2)), *matrix)
        if not x.is_nested:
            return _Side(Term(name, x, labels[-x.ndim :]), None)
        batch = Batch.of(name, x)
        return _Side(batch.term(labels[1:]), batch)

    def broadcasting(self) -> Term:
        """The term, with a flat tensor's head axes of size 1 marked."""
        term = self.term
        if not term.is_flat or len(term.labels) == 2:
            return term
        return term._replace(labels=tuple([COMPONENT if x >= _HEADS and self.is_single(x) else x for x in term.labels]))

    def is_single(self, label: int) -> bool:
        return not self.is_ragged(label) and self.sizes(label) == 1

    def is_ragged(self, label: int) -> bool:
        return self.term.is_packed(label) or isinstance(self.sizes(label), numpy.ndarray)

    def sizes(self, label: int) -> Integers | int:
        labels, tensor = self.term.labels, self.term.tensor
        if label not in labels:
            return 1
        return self.batch.sizes(labels.index(label)) if self.batch else tensor.shape[labels.index(label)]

    def stored(self, label: int) -> int:
        """The size of a packed axis as a whole, or of a regular one."""
        size = self.term.tensor.shape[self.term.packed] if self.term.is_packed(label) else self.sizes(label)
        assert not isinstance(size, numpy.ndarray)
        return size

    def shares(self, other: "_Side", label: int) -> bool:
        """Whether both are packed along a label. The operator then compares their lengths, with no wait here."""
        return self.term.is_packed(label) and other.term.is_packed(label)


def _count(left: _Side, right: _Side) -> int:
    counts = [side.batch.components if side.batch else side.sizes(COMPONENT) for side in (left, right)]
    count = counts[0] if left.batch else counts[1]
    for side, own in zip((left, right), counts, strict=True):
        if own != count and (side.batch or own != 1):
            raise ValueError(f"a and b have {counts[0]} and {counts[1]} components, but equal numbers are expected")
    assert not isinstance(count, numpy.ndarray)
    return count


def _owner(left: _Side, right: _Side, label: int) -> _Side:
    """The operand that gives the result its size along a label."""
    if label < _HEADS:
        return left if label == _M else right
    if left.shares(right, label):
        return left
    for one, other in ((right, left), (left, right)):
        if one.is_single(label):
            return other
    check_agree(left.sizes(label), right.sizes(label), "a head axis of", ("a", "b"))
    return right if right.term.is_packed(label) else left
