"""Axes of an iteration space, each with its stride in several tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from anystride.core.layouts import Shape


@dataclass(frozen=True)
class Axis:
    size: int
    strides: Shape
    """0 in a tensor that doesn't vary along it."""


_Axis = TypeVar("_Axis", bound=Axis)


def merged(axes: Iterable[_Axis]) -> list[_Axis]:
    """Those longer than 1, innermost first, with any joined that step over one another alike in every tensor."""
    found: list[_Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: sum(axis.strides)):
        inner = next((x for x in found if axis.strides == tuple(x.size * stride for stride in x.strides)), None)
        if inner is None:
            found.append(axis)
        else:
            found[found.index(inner)] = replace(inner, size=inner.size * axis.size)
    return found


def extent(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)
