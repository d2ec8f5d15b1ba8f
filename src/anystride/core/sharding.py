"""Running an operator on the shards of DTensors.

The caller labels its tensors' axes, as in a contraction, with None for one that must stay whole. Along each axis of the
device mesh the work is split by one label: of those by which an operand is sharded already, the one that moves the
fewest bytes. An operand that lacks the label is whole everywhere, and its gradient is a partial sum. So is a result
that lacks it.
"""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from anystride.core.layouts import Shape

Labels: TypeAlias = Sequence[Hashable | None]
"""For a tensor's last axes. Any before them stay whole."""
Labelled: TypeAlias = tuple[Tensor | None, Labels]


def is_sharded(*tensors: object) -> bool:
    # Until its module has been imported, which another thread may be in the middle of, there are no such objects.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and any([isinstance(x, kind) for x in tensors])  # noqa: C419


def spelled(letters: str) -> Labels:
    """A letter for each label, and a dot for None."""
    return [None if letter == "." else letter for letter in letters]


class Shard(NamedTuple):
    """This process's part of a call."""

    tensors: list[Any]
    mesh: Any
    labels: Labels
    """For each axis of the mesh. With None, all processes along it do the same work."""

    def seed(self, drawn: Tensor) -> tuple[Tensor, int]:
        """A seed that is common to all processes that do the same work, and the number of their part."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        number, agreeing = 0, []
        for axis, (label, place) in enumerate(zip(self.labels, self.mesh.get_coordinate(), strict=True)):
            number = number if label is None else number * self.mesh.size(axis) + place
            agreeing.append(Partial("max") if label is None else Replicate())
        return DTensor.from_local(drawn, self.mesh, agreeing).full_tensor(), number


def on_shards(
    function: Callable[[Shard], Sequence[Any]], operands: Sequence[Labelled], results: Sequence[Labels]
) -> list[Tensor]:
    """`results` has each result's labels. Along one, it is as long as the first operand that has it.

    An ordinary tensor among the operands counts as replicated.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate
    from torch.distributed.tensor import Shard as Along

    meshes = [x.device_mesh for x, _ in operands if isinstance(x, DTensor)]
    if any(mesh != meshes[0] for mesh in meshes):
        raise ValueError(f"the operands are on the device meshes {meshes}, but one mesh is expected")
    mesh = meshes[0]
    present = [
        _Operand(x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, run_check=False), labels)
        for x, labels in operands
        if x is not None
    ]
    chosen: list[Hashable | None] = []
    for axis in range(mesh.ndim):
        chosen.append(_cheapest(present, mesh, axis, chosen))

    def placements(axes: Sequence[int | None], otherwise: Any) -> list[Any]:
        pairs = zip(chosen, axes, strict=True)
        return [Replicate() if label is None else otherwise if n is None else Along(n) for label, n in pairs]

    def local(operand: _Operand) -> Tensor:
        axes, tensor = list(map(operand.axis_of, chosen)), operand.tensor
        if list(tensor.placements) != placements(axes, Replicate()):  # or its backward would sum a partial gradient
            tensor = tensor.redistribute(mesh, placements(axes, Replicate()))
        part: Tensor = tensor.to_local(grad_placements=placements(axes, Partial()))
        return part

    def whole(part: Tensor, labels: Labels) -> Tensor:
        labels = [*[None] * (part.ndim - len(labels)), *labels]
        axes = [labels.index(label) if label is not None and label in labels else None for label in chosen]
        shape = tuple(
            [sizes[x] if x is not None and x in chosen else n for x, n in zip(labels, part.shape, strict=True)]
        )
        strides = _strides_like(part.stride(), shape)
        return DTensor.from_local(part, mesh, placements(axes, Partial()), shape=torch.Size(shape), stride=strides)

    sizes = {
        label: next(x.size_of(label) for x in present if x.size_of(label)) for label in chosen if label is not None
    }
    parts = iter(list(map(local, present)))
    found = function(Shard([None if x is None else next(parts) for x, _ in operands], mesh, chosen))
    return [whole(x, labels) for x, labels in zip(found, results, strict=True)]


def _strides_like(strides: Shape, shape: Shape) -> Shape:
    """Dense ones, in the same order. It does not sort, which the compiler cannot do with dynamic sizes."""

    def is_inside(m: int, n: int) -> bool:
        return strides[m] <= strides[n] if m > n else strides[m] < strides[n]

    axes = range(len(shape))
    return tuple([math.prod([shape[m] for m in axes if is_inside(m, n)]) for n in axes])


class _Operand:
    def __init__(self, tensor: Any, labels: Labels) -> None:
        self.tensor = tensor
        padded = [*[None] * tensor.ndim, *labels][len(labels) :]
        self.labels = [label if size > 1 else None for label, size in zip(padded, tensor.shape, strict=True)]

    def axis_of(self, label: Hashable | None) -> int | None:
        return self.labels.index(label) if label is not None and label in self.labels else None

    def size_of(self, label: Hashable) -> int:
        return 0 if (axis := self.axis_of(label)) is None else int(self.tensor.shape[axis])

    def sharded_by(self, mesh_axis: int) -> Hashable | None:
        placement = self.tensor.placements[mesh_axis]
        return self.labels[placement.dim] if placement.is_shard() else None


def _cheapest(operands: Sequence[_Operand], mesh: Any, axis: int, earlier: Labels) -> Hashable | None:
    def fits(label: Hashable) -> bool:
        """Grouped heads, for one, have different sizes in different operands. Then they must be cut evenly."""
        parts = mesh.size(axis) * math.prod([mesh.size(n) for n, other in enumerate(earlier) if other == label])
        sizes = {x.size_of(label) for x in operands} - {0}
        even = len(sizes) == 1 or all(size % parts == 0 for size in sizes)
        return even and all(x.labels.count(label) < 2 for x in operands)

    def moved(label: Hashable) -> int:
        wrong = [x.tensor for x in operands if x.tensor.placements[axis].is_shard() and x.sharded_by(axis) != label]
        return sum([x.numel() * x.dtype.itemsize for x in wrong])

    best = None
    for label in [x.sharded_by(axis) for x in operands]:
        if label is not None and fits(label) and (best is None or (label != best and moved(label) < moved(best))):
            best = label
    return best
