"""Matrix products of nested tensors."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from anystride.core import backends
from anystride.core.layouts import Shape
from anystride.core.nested import Jagged, Strided
from anystride.core.operands import autocast_type, check_operands, result_type
from anystride.core.segments import Sizes, check_agree, starts_and_lengths
from anystride.ragged.autograd import product
from anystride.ragged.batches import Batch, packed_first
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
    ranks = [x.ndim - 1 for x in (a, b) if isinstance(x, Tensor) and x.is_nested]
    if not ranks:
        check_operands({"a": a, "b": b})
        raise TypeError("a and b are ordinary tensors, but at least one nested tensor is expected")
    rank = max(ranks)
    heads = tuple(range(_HEADS + rank - 3, _HEADS - 1, -1))
    left, right = _side("a", a, rank, heads, (_M, _K)), _side("b", b, rank, heads, (_K, _N))
    device = check_operands({"a": left.term.tensor, "b": right.term.tensor})
    dtype = result_type({"a": a.dtype, "b": b.dtype}, autocast_type(device.type))
    backend, count = backends.choose(backend, device), _count(left, right)
    _check_agree(left, right, _K, "an inner size of")

    operands, labels = (left.term, right.term, ABSENT), (*heads, _M, _N)
    owners = {label: _owner(left, right, label) for label in heads} | {_M: left, _N: right}
    if left.jagged or right.jagged:
        shape = tuple([owner.shape.get(label, 1) for label, owner in owners.items()])
        ragged = [label for label, owner in owners.items() if owner.is_ragged(label)]
        if not ragged:
            result = Term("the result", None, (COMPONENT, *labels))
            return product((*operands, result), (count, *shape), dtype, backend)
        if len(ragged) == 1 and (jagged := owners[ragged[0]].jagged):
            axis = labels.index(ragged[0])
            result = Term("the result", None, labels, axis, owners[ragged[0]].term.table)
            values = product((*operands, result), shape, dtype, backend, packed_first(rank, axis))
            return replace(jagged, axis=axis).wrap(values)
    flat = Strided([owner.sizes(label) for label, owner in owners.items()], count)
    result = Term("the result", None, labels, table=flat.table)
    return flat.wrap(product((*operands, result), flat.shape, dtype, backend, grad_table=flat.grad_table))


class _Side(NamedTuple):
    term: Term
    jagged: Jagged | None
    shape: dict[int, Any]
    """By label, as `Batch.shape`."""

    def is_ragged(self, label: int) -> bool:
        return self.term.is_packed(label) or isinstance(self.shape.get(label), list)

    def sizes(self, label: int) -> Sizes:
        packed = self.jagged and self.term.is_packed(label)
        sizes: Sizes = starts_and_lengths(self.term.table)[1].tolist() if packed else self.shape.get(label, 1)
        return sizes

    def broadcasts(self, label: int) -> bool:
        return not self.is_ragged(label) and self.sizes(label) == 1


def _side(name: str, x: Tensor, rank: int, heads: Shape, matrix: Shape) -> _Side:
    """`rank` is that of the nested operands' components."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is of type {type(x).__name__}, but a tensor is expected")
    if rank < 2 or (x.ndim != rank + 1 if x.is_nested else not 2 <= x.ndim <= rank + 1):
        expected = "at least 3" if rank < 2 else str(rank + 1) if x.is_nested else f"2 to {rank + 1}"
        raise ValueError(f"{name} has {x.ndim} axes, but {expected} are expected")
    labels = (COMPONENT, *heads, *matrix)[-x.ndim :]
    if not x.is_nested:
        return _Side(Term(name, x, labels), None, dict(zip(labels, x.shape, strict=True)))
    batch = Batch.of(name, x)
    side = _Side(batch.term(labels[1:]), batch.jagged, dict(zip(labels, (batch.components, *batch.shape), strict=True)))
    if batch.jagged or not heads:
        return side
    marked = [COMPONENT if side.broadcasts(label) else label for label in heads]  # as `geometry` asks of a flat tensor
    return side._replace(term=batch.term((*marked, *matrix)))


def _count(left: _Side, right: _Side) -> int:
    counts: list[int] = [left.shape.get(COMPONENT, 1), right.shape.get(COMPONENT, 1)]
    for side, own, other in zip((left, right), counts, counts[::-1], strict=True):
        if own == other or (own == 1 and side.term.table is None):
            return other
    raise ValueError(f"a and b have {counts[0]} and {counts[1]} components, but equal numbers are expected")


def _check_agree(left: _Side, right: _Side, label: int, what: str) -> None:
    """If both are packed along the label, the operator compares their lengths, with no wait for the device here."""
    if not (left.term.is_packed(label) and right.term.is_packed(label)):
        check_agree(left.sizes(label), right.sizes(label), what, ("a", "b"))


def _owner(left: _Side, right: _Side, label: int) -> _Side:
    """The operand that gives the result its size along a head axis."""
    if left.broadcasts(label) or right.broadcasts(label):
        return left if right.broadcasts(label) else right
    _check_agree(left, right, label, "a head axis of")
    return right if right.term.is_packed(label) and not left.term.is_packed(label) else left
