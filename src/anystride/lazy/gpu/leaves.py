"""What the code of a formula stands on."""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.core.layouts import Shape
from anystride.gpu.language import dot_factor, load, on_gpu
from anystride.gpu.views import View


class Axes(NamedTuple):
    """The sizes of the axes in each role, or a tensor's strides: None where it doesn't vary."""

    kept: Shape
    summed: Shape
    lanes: int | Any
    inner: int | Any
    rows: int | Any
    entry: int


class Tile(NamedTuple):
    """What a program owns. Lanes run down a tile, and so do the rows and entries of a product's second factor."""

    kept: Any
    lanes: Any
    inside: Any
    rows: Any
    entry: Any
    """The first of the result's, or in a product each one."""
    zero: Any
    """In the dtype of indices."""


class Inner(NamedTuple):
    """A tile's points along the inner axis."""

    j: Any
    seen: Any
    step: Any
    """The tile's number in its loop."""


@on_gpu
def read(
    view: View, origin: tl.tensor, at: Tile, j: tl.tensor, seen: tl.tensor, entry: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """A leaf's entry, as a tile with size 1 along what it doesn't depend on. Rows and entries are always inside."""
    pointers = origin + (at.zero + entry) * view.strides.entry + tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), 1, tl.int1)
    if view.strides.lanes is not None:
        pointers, inside = pointers + at.lanes * view.strides.lanes, inside & at.inside
    if view.strides.inner is not None:
        pointers, inside = pointers + j * view.strides.inner, inside & seen
    if view.strides.rows is not None:
        pointers += at.rows * view.strides.rows
    return load(view, pointers, inside, C.types.accumulator)


@on_gpu
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """In full precision, like the same sum in a plan that takes it entry by entry."""
    return tl.dot(dot_factor(a), dot_factor(b), total, input_precision="ieee", out_dtype=total.dtype)
