"""Axes of an iteration space, each with its stride in several tensors."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from anystride.core.layouts import Shape
from anystride.core.symbolic import bucket


@dataclass(frozen=True)
class Axis:
    size: int
    strides: Shape
    """0 in a tensor that doesn't vary along it. Only a contraction of NumPy arrays has negative ones."""


_Axis = TypeVar("_Axis", bound=Axis)
_FAR = 256  # a stride beyond which it doesn't matter how far


def merged(axes: Iterable[_Axis]) -> list[_Axis]:
    """Those longer than 1, innermost first, with any joined that step over one another alike in every tensor."""
    found: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: sum(map(abs, axis.strides))):
        inner = next((x for x in found if axis.strides == tuple(x.size * stride for stride in x.strides)), None)
        if inner is None:
            found.append(axis)
        else:
            found[found.index(inner)] = replace(inner, size=inner.size * axis.size)
    return found


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def typical(axes: Sequence[_Axis], work: int) -> list[_Axis]:
    """Axes of plain ints that stand for these and for all like them, so that a plan's choices are made once for all.

    Each tensor's axes keep their order in memory, and whether each follows on from the one inside it. Strides
    lose their signs.
    """
    sizes = typical_sizes([axis.size for axis in axes], work)
    strides = [_typical_strides(axes, sizes, tensor) for tensor in range(len(axes[0].strides) if axes else 0)]
    return [replace(axis, size=sizes[n], strides=tuple([x[n] for x in strides])) for n, axis in enumerate(axes)]


def typical_sizes(sizes: Sequence[int], work: int) -> Shape:
    """Rounded up, the less the more multiply-adds there are."""
    bits = 1 + sum(work > limit for limit in (1 << 16, 1 << 26, 1 << 29, 1 << 31))
    return tuple([bucket(size, bits) for size in sizes])


def _typical_strides(axes: Sequence[Axis], sizes: Sequence[int], tensor: int) -> list[int]:
    strides, inner = [0] * len(axes), None
    distances = {n: abs(axis.strides[tensor]) for n, axis in enumerate(axes) if axis.strides[tensor]}
    for n, stride in sorted(distances.items(), key=lambda entry: entry[1]):
        if inner is None:
            strides[n] = _FAR if stride >= _FAR else bucket(stride)
        else:
            follows = stride == axes[inner].size * distances[inner]
            strides[n] = sizes[inner] * strides[inner] * (1 if follows else 2)
        inner = n
    return strides
