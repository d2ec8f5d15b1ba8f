"""Where the components of a call's tensors lie: their sizes, starts and strides, as arrays with an entry for each.

A tensor's axes carry labels, as in a contraction. It holds its components in one of three ways:

======  ===================  ===================================================
Form    Its table            Component b is
======  ===================  ===================================================
dense   none                 entry b of the axis labelled COMPONENT, or all of it
packed  (B, 2)               a segment of one axis, by its start and length
flat    (B, 1 + 2 · labels)  a view of a 1-D buffer, by its start, sizes and strides
======  ===================  ===================================================
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from torch import Tensor

from anystride.core.layouts import Layout, Shape
from anystride.core.operators import on_host
from anystride.core.segments import Integers, check_agree, read_segments

COMPONENT = 0
UNPACKED = -1


class Role(NamedTuple):
    """How a tensor takes part in a call."""

    labels: Shape
    packed: int = UNPACKED
    """The axis along which its components are packed."""
    table: Tensor | None = None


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

    def view(self, name: str, tensor: Tensor, component: int, own: bool = False) -> Tensor:
        """A component with an axis for each label. If `own`, those along which it doesn't move have size 1."""
        starts, strides = self.tensors[name]
        steps, sizes = strides[:, component].tolist(), self.sizes[:, component].tolist()
        sizes = [size if step or not own else 1 for size, step in zip(sizes, steps, strict=True)]
        return tensor.as_strided(sizes, steps, tensor.storage_offset() + int(starts[component]))


def geometry_of(tensors: Mapping[str, tuple[Layout, Role]], pads: bool = False) -> Geometry:
    """Tables and sizes that don't fit raise, so that nothing here can lead outside a tensor.

    Sizes must agree or be 1, which broadcasts. If it `pads` they need not: a component is what the tensors all have.
    """
    counts = {len(role.table) for _, role in tensors.values() if role.table is not None}
    stacked = {x.shape[role.labels.index(COMPONENT)] for x, role in tensors.values() if COMPONENT in role.labels}
    count = max(counts or stacked - {1}, default=1)
    if len(counts) > 1 or any(size < count if pads else size not in (1, count) for size in stacked):
        raise ValueError(f"the tensors have {sorted(counts | stacked)} components, but one number of them is expected")
    shape = 1 + max(max(role.labels, default=0) for _, role in tensors.values()), count
    read = {name: _read(name, layout, role, shape) for name, (layout, role) in tensors.items()}

    sizes = numpy.ones(shape, numpy.int64)
    for label in range(COMPONENT + 1, shape[0]):
        holders = {name: own[label] for name, (own, _) in read.items() if label in tensors[name][1].labels}
        packed = [name for name in holders if (role := tensors[name][1]).packed == role.labels.index(label)]
        if holders:
            sizes[label] = numpy.min(list(holders.values()), 0) if pads else _broadcast(holders, packed)
    for own, placed in () if pads else read.values():
        placed.strides[own == 1] = 0
    return Geometry(sizes, {name: placed for name, (_, placed) in read.items()})


def _broadcast(holders: Mapping[str, Integers], packed: Sequence[str]) -> Integers:
    """The sizes along a label. A packed axis does not broadcast."""
    leader = packed[0] if packed else next(iter(holders))
    sizes = holders[leader]
    for name, own in holders.items():
        if name != leader and (own != sizes).any():
            sizes = sizes if packed else numpy.where(sizes == 1, own, sizes)
            check_agree(
                sizes, own if name in packed else numpy.where(own == 1, sizes, own), "a size of", (leader, name)
            )
    return sizes


def _read(name: str, layout: Layout, role: Role, shape: Shape) -> tuple[Integers, Placed]:
    """A tensor's own sizes, and where it lies."""
    sizes, strides = numpy.ones(shape, numpy.int64), numpy.zeros(shape, numpy.int64)
    labels, starts = list(role.labels), numpy.zeros(shape[1], numpy.int64)
    if role.table is not None and role.packed == UNPACKED:
        table = on_host(role.table).T
        starts, sizes[labels], strides[labels] = table[0], table[1 : 1 + len(labels)], table[1 + len(labels) :]
        ends = starts + ((sizes - 1.0) * strides).sum(0)
        if len(layout.shape) != 1 or (table < 0).any() or ((ends >= layout.shape[0]) & sizes.all(0)).any():
            raise ValueError(f"the components of {name} reach outside its buffer, of shape {layout.shape}")
        return sizes, Placed(starts * layout.strides[0], strides * layout.strides[0])

    for label, size, stride in zip(labels, layout.shape, layout.strides, strict=True):
        if label != COMPONENT:
            sizes[label], strides[label] = size, stride
        elif size != 1:
            starts = numpy.arange(shape[1]) * stride
    if role.table is None:
        return sizes, Placed(starts, strides)
    first, sizes[labels[role.packed]] = read_segments(name, role.table, layout.shape[role.packed])
    return sizes, Placed(starts + first * layout.strides[role.packed], strides)
