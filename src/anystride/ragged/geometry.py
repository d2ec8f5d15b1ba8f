"""Where the components of a call's tensors lie: their sizes, starts and strides, as arrays with an entry for each.

A tensor's axes carry labels, as in a contraction. It holds its components in one of three ways:

======  ===================  ======================================================
Form    Its table            Component b is
======  ===================  ======================================================
dense   none                 entry b of the axis labelled COMPONENT, or all of it
packed  as `core.segments`   a segment of one axis
flat    (B, 1 + 2 · labels)  a view of a 1-D buffer, by its start, sizes and strides
======  ===================  ======================================================

An axis of size 1 broadcasts, unless it is packed. A flat tensor shows that by labelling the axis COMPONENT.
The CPU kernels work all this out for themselves, and come here only for the words of an error.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy
from torch import Tensor

from anystride.core.layouts import Shape
from anystride.core.operators import on_host
from anystride.core.segments import Integers, check_agree, count_segments, read_segments

COMPONENT = 0
UNPACKED = -1


class Term(NamedTuple):
    """A tensor, and how it takes part in a call. In a plan, it and its table are `Buffer`s."""

    name: str
    """What errors call it."""
    tensor: Any
    labels: Shape
    packed: int = UNPACKED
    """The axis along which its components are packed."""
    table: Any = None

    @property
    def is_flat(self) -> bool:
        return self.table is not None and self.packed == UNPACKED

    def is_packed(self, label: int) -> bool:
        return self.packed != UNPACKED and self.labels[self.packed] == label

    def stride(self, label: int) -> int:
        """Of a buffer that is not flat."""
        stride: int = self.tensor.strides[self.labels.index(label)]
        return stride


Terms: TypeAlias = Mapping[str, Term]


class Placed(NamedTuple):
    """In elements from the tensor's first. The stride is 0 along a label that it lacks, or that it broadcasts."""

    starts: Integers
    strides: Integers
    """For each label, and each component."""


@dataclass(frozen=True)
class Geometry:
    sizes: Integers
    """For each label, and each component. That of COMPONENT is 1."""
    tensors: Mapping[str, Placed]

    @property
    def count(self) -> int:
        return int(self.sizes.shape[1])

    def volumes(self) -> Integers:
        """How many of a product's results each component has. With nothing to sum, it still has its addend."""
        kept = (self.tensors["result"].strides != 0) | ("first" not in self.tensors)
        volumes: Integers = numpy.where(kept, self.sizes, 1).prod(0)
        return volumes

    def view(self, name: str, tensor: Tensor, component: int, own: bool = False) -> Tensor:
        """A component with an axis for each label. If `own`, those along which it doesn't move have size 1."""
        starts, strides = self.tensors[name]
        steps, sizes = strides[:, component].tolist(), self.sizes[:, component].tolist()
        sizes = [size if step or not own else 1 for size, step in zip(sizes, steps, strict=True)]
        return tensor.as_strided(sizes, steps, tensor.storage_offset() + int(starts[component]))


def count_components(terms: Collection[Term], pads: bool) -> int:
    """The tensors must agree, but a dense one may have one component for all; or, if this `pads`, more than needed."""
    counts = [_count_rows(x) for x in terms if x.table is not None]
    stacked = [x.tensor.shape[x.labels.index(COMPONENT)] for x in terms if x.table is None and COMPONENT in x.labels]
    count = counts[0] if counts else next((size for size in stacked if size != 1), 1)
    if any(own != count for own in counts) or any(n < count if pads else n not in (count, 1) for n in stacked):
        raise ValueError(f"the tensors have {sorted({*counts, *stacked})} components, but one number is expected")
    return count


def _count_rows(term: Term) -> int:
    if not term.is_flat:
        return count_segments(term.name, term.table)
    shape: Shape = tuple(term.table.shape)
    if len(term.tensor.shape) != 1 or shape[1:] != (1 + 2 * len(term.labels),):
        raise ValueError(f"the table of {term.name} has shape {shape}, which does not describe views of a 1-D buffer")
    return shape[0]


def geometry_of(terms: Terms, pads: bool = False) -> Geometry:
    """Tables and sizes that don't fit raise, so that nothing here can lead outside a tensor.

    Sizes must agree or broadcast. If it `pads` they need not: a component is what the tensors all have.
    """
    shape = 1 + max(max(x.labels, default=0) for x in terms.values()), count_components(terms.values(), pads)
    read = {key: _read(term, shape) for key, term in terms.items()}
    sizes = numpy.ones(shape, numpy.int64)
    for label in range(COMPONENT + 1, shape[0]):
        holders = [(x, read[key][0][label]) for key, x in terms.items() if label in x.labels]
        if holders:
            sizes[label] = numpy.min([own for _, own in holders], 0) if pads else _broadcast(holders, label)
    for own, placed in () if pads else read.values():
        placed.strides[own == 1] = 0
    return Geometry(sizes, {key: placed for key, (_, placed) in read.items()})


def _broadcast(holders: Sequence[tuple[Term, Integers]], label: int) -> Integers:
    """The sizes along a label. A packed axis does not broadcast."""
    packed = [holder for holder in holders if holder[0].is_packed(label)]
    leader, sizes = (packed or holders)[0]
    for term, own in holders:
        if (own != sizes).any():
            sizes = sizes if packed else numpy.where(sizes == 1, own, sizes)
            spread = own if term.is_packed(label) else numpy.where(own == 1, sizes, own)
            check_agree(sizes.tolist(), spread.tolist(), "a size of", (leader.name, term.name))
    return sizes


def _read(term: Term, shape: Shape) -> tuple[Integers, Placed]:
    """A tensor's own sizes, and where it lies."""
    sizes, strides = numpy.ones(shape, numpy.int64), numpy.zeros(shape, numpy.int64)
    tensor, labels, starts = term.tensor, list(term.labels), numpy.zeros(shape[1], numpy.int64)
    if term.is_flat:
        table = on_host(term.table).T
        starts, sizes[labels], strides[labels] = table[0], table[1 : 1 + len(labels)], table[1 + len(labels) :]
        ends = starts + ((sizes - 1.0) * strides).sum(0)
        if (table < 0).any() or ((ends >= len(tensor)) & sizes.all(0)).any():
            raise ValueError(f"the components of {term.name} reach outside its buffer, of shape {tuple(tensor.shape)}")
        return sizes, Placed(starts * tensor.stride(0), strides * tensor.stride(0))

    for label, size, stride in zip(labels, tensor.shape, tensor.stride(), strict=True):
        if label != COMPONENT:
            sizes[label], strides[label] = size, stride
        elif size != 1:
            starts = numpy.arange(shape[1]) * stride
    if term.table is None:
        return sizes, Placed(starts, strides)
    first, sizes[labels[term.packed]] = read_segments(term.name, term.table, tensor.shape[term.packed])
    return sizes, Placed(starts + first * tensor.stride(term.packed), strides)
