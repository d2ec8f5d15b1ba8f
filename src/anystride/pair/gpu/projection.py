"""What the projection's kernels take and share: result = value · sigmoid(gate) · mask, of two branches.

A tiling's rows are positions, and its columns the result's features. Backward forms both branches anew.
"""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.core.layouts import Shape
from anystride.gpu.language import coordinates, count, indices, load, on_gpu
from anystride.gpu.machine import Types
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import View
from anystride.pair.gpu.branch import Branch, Slices, Source, fold, linear_by_output, measure, opening, pointers_to


class Projection(NamedTuple):
    value: Branch
    gate: Branch | Any
    """With no source of its own, it shares the value's statistics."""
    gate_source: View
    """Its own, or else the value's."""
    mask: View | None
    result: View
    """In backward, its gradient."""
    positions: Shape
    width: int


class Mode(NamedTuple):
    """The constants."""

    types: Types
    tile: Tiling
    value_slices: Slices
    gate_slices: Slices
    centred: bool
    one_norm: bool
    """Whether the gate has the value's source, and its norm's weight and bias."""
    of_value: bool = True
    """Which branches a backward kernel differentiates."""
    of_gate: bool = True
    adds: bool = False


class Positions(NamedTuple):
    index: Any
    inside: Any
    value: Source
    gate: Source


@on_gpu
def tile_count(x: Projection, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(count(x.positions, C.types), C.tile.rows)


@on_gpu
def measured(x: Projection, number: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> "tuple[Any, ...]":
    """For the tile of positions with this number: their index, which are inside, and the two sources' statistics."""
    rows = indices(number * C.tile.rows, C.tile.rows, C.types)[:, None]
    index, inside = coordinates(rows, x.positions), rows < count(x.positions, C.types)
    value = measure(x.value, index, inside, eps, C.value_slices, C)
    gate = value
    if x.gate is not None and x.gate.source is not None:
        gate = measure(x.gate, index, inside, eps, C.gate_slices, C)
    return index, inside, value, gate


@on_gpu
def folded_branches(x: Projection, outputs: tl.tensor, C: tl.constexpr) -> "tuple[Any, Any]":
    value = fold(x.value, outputs, x.width, C.value_slices, C)
    gate = value
    if x.gate is not None:
        gate = fold(x.gate, outputs, x.width, C.gate_slices, C)
    return value, gate


@on_gpu
def by_output(
    x: Projection, number: tl.tensor, at: Positions, held: "tuple[Any, Any]", outputs: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """With a row for each output: the three factors, the pointers into the result, and which of them are inside."""
    positions = indices(number * C.tile.rows, C.tile.rows, C.types)[None, :]
    index, inside = coordinates(positions, x.positions), positions < count(x.positions, C.types)
    gates, mask = tl.full((1, 1), 1, C.types.accumulator), tl.full((1, 1), 1, C.types.accumulator)
    if x.mask is not None:
        mask = load(x.mask, pointers_to(x.mask, index), inside, C.types.accumulator)
    values = linear_by_output(x.value, at.value, held[0], outputs, x.width, C.value_slices, C)
    if x.gate is not None:
        gates = opening(linear_by_output(x.gate, at.gate, held[1], outputs, x.width, C.gate_slices, C), C.types)
    pointers = pointers_to(x.result, index) + outputs[:, None] * x.result.strides.feature
    return values, gates, mask, pointers, inside & (outputs < x.width)[:, None]
