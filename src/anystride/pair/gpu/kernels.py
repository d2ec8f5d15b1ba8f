"""The projection's kernels: result = value · sigmoid(gate) · mask, where value and gate are branches.

A tile's rows are positions, and its columns the result's features. Backward forms both branches anew.
"""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.core.layouts import Shape
from anystride.gpu.language import carry, coordinates, count, gemm, indices, load, on_gpu, program, sigmoid, store
from anystride.gpu.machine import Types
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import View
from anystride.pair.gpu.branch import Branch, Slices, Source, linear, measure, pointers_to, to_unit, unit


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
def project(first: tl.tensor, x: Projection, eps: tl.float64, C: tl.constexpr) -> None:
    """A program owns a tile of the result."""
    block, number = coordinates(program(first, C.types), (tl.cdiv(x.width, C.tile.columns), 1))
    index, inside, value, gate = _measured(x, number, eps, C)
    at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
    outputs = indices(block * C.tile.columns, C.tile.columns, C.types)
    values, gates, mask = _factors(x, at, outputs, C)
    pointers = pointers_to(x.result, index) + outputs[None, :] * x.result.strides.feature
    store(x.result, pointers, inside & (outputs < x.width)[None, :], values * gates * mask)


@on_gpu
def source_gradient(
    first: tl.tensor, x: Projection, gradient: "View | None", grad_mask: "View | None", eps: tl.float64, C: tl.constexpr
) -> None:
    """A program owns some positions of a source's gradient, and of the mask's.

    The norm's derivative needs two means over all features, so features in several slices are passed over twice.
    """
    index, inside, value, gate = _measured(x, program(first, C.types), eps, C)
    at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
    source = at.value if C.of_value else at.gate
    S: tl.constexpr = C.value_slices if C.of_value else C.gate_slices
    mean, along = tl.zeros((C.tile.rows, 1), C.types.accumulator), tl.zeros((C.tile.rows, 1), C.types.accumulator)
    for final in tl.static_range(S.padded == S.depth, 2):
        for start in range(0, S.padded, S.depth):
            features, d_mask = indices(start, S.depth, C.types), tl.zeros((C.tile.rows, 1), C.types.accumulator)
            d_unit = tl.zeros((C.tile.rows, S.depth), C.types.accumulator)
            for block in range(0, x.width, C.tile.columns):
                outputs = indices(block, C.tile.columns, C.types)
                d_value, d_gate, of_mask = _pulled(x, at, outputs, C)
                d_mask += tl.sum(of_mask, 1)[:, None]
                if C.of_value:
                    d_unit += to_unit(x.value, d_value, outputs, x.width, features, C)
                if C.of_gate:
                    d_unit += to_unit(x.gate, d_gate, outputs, x.width, features, C)
            units = unit(source, features, C)
            if not final or S.padded == S.depth:
                along += tl.sum(d_unit * units, 1)[:, None] / source.width
                if C.centred:
                    mean += tl.sum(d_unit, 1)[:, None] / source.width
            if final and gradient is not None:
                pointers = pointers_to(gradient, index) + features[None, :] * gradient.strides.feature
                present = inside & (features < source.width)[None, :]
                found = source.scale * (d_unit - mean - units * along)
                if C.adds:
                    found += load(gradient, pointers, present, C.types.accumulator)
                store(gradient, pointers, present, found)
            if final and grad_mask is not None:
                store(grad_mask, pointers_to(grad_mask, index), inside, d_mask)


@on_gpu
def parameter_sums(
    first: tl.tensor,
    x: Projection,
    moments: View,
    totals: View,
    num_splits: tl.tensor,
    eps: tl.float64,
    C: tl.constexpr,
) -> None:
    """For one branch, with d for its outputs' gradient: moments = Σ dᵀ unit and totals = Σ d, over the positions.

    Every parameter's gradient follows from those two. A program owns a tile of one split's copy of them, and walks
    every splits-th tile of positions.
    """
    S: tl.constexpr = C.value_slices if C.of_value else C.gate_slices
    width = x.value.width if C.of_value else x.gate.width
    piece, block, split_id = coordinates(
        program(first, C.types), (S.padded // S.depth, tl.cdiv(x.width, C.tile.columns), 1)
    )
    outputs = indices(block * C.tile.columns, C.tile.columns, C.types)
    features = indices(piece * S.depth, S.depth, C.types)
    moment, total = (
        tl.zeros((C.tile.columns, S.depth), C.types.accumulator),
        tl.zeros((C.tile.columns,), C.types.accumulator),
    )
    carried_moment, carried_total = tl.zeros_like(moment), tl.zeros_like(total)
    for number in range(split_id, tl.cdiv(count(x.positions, C.types), C.tile.rows), num_splits):
        index, inside, value, gate = _measured(x, 0 * split_id + number, eps, C)
        at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
        d = tl.where(inside, _pulled(x, at, outputs, C)[0 if C.of_value else 1], 0)
        moment = gemm(tl.trans(d), unit(at.value if C.of_value else at.gate, features, C), moment, C.types)
        moment, carried_moment = carry(moment, carried_moment, number // num_splits, C.types)
        total, carried_total = carry(total + tl.sum(d, 0), carried_total, number // num_splits, C.types)
    moment, total = moment + carried_moment, total + carried_total
    rows = split_id * x.width + outputs
    present = (outputs < x.width)[:, None] & (features < width)[None, :]
    store(moments, moments.pointer + rows[:, None] * width + features[None, :], present, moment)
    if piece == 0:
        store(totals, totals.pointer + rows, outputs < x.width, total)


@on_gpu
def _measured(x: Projection, number: tl.tensor, eps: tl.tensor, C: tl.constexpr) -> "tuple[Any, ...]":
    """For the tile of positions with this number: their index, which are inside, and the two sources' statistics."""
    rows = indices(number * C.tile.rows, C.tile.rows, C.types)[:, None]
    index, inside = coordinates(rows, x.positions), rows < count(x.positions, C.types)
    value = measure(x.value, index, inside, eps, C.value_slices, C)
    gate = value
    if x.gate is not None and x.gate.source is not None:
        gate = measure(x.gate, index, inside, eps, C.gate_slices, C)
    return index, inside, value, gate


@on_gpu
def _factors(x: Projection, at: Positions, outputs: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    gates, mask = tl.full((1, 1), 1, C.types.accumulator), tl.full((1, 1), 1, C.types.accumulator)
    if x.gate is not None:
        gates = sigmoid(linear(x.gate, at.gate, outputs, x.width, C.gate_slices, C))
    if x.mask is not None:
        mask = load(x.mask, pointers_to(x.mask, at.index), at.inside, C.types.accumulator)
    return linear(x.value, at.value, outputs, x.width, C.value_slices, C), gates, mask


@on_gpu
def _pulled(x: Projection, at: Positions, outputs: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The gradients of the value and of the gate, and the terms of the mask's."""
    values, gates, mask = _factors(x, at, outputs, C)
    pointers = pointers_to(x.result, at.index) + outputs[None, :] * x.result.strides.feature
    opened = load(x.result, pointers, at.inside & (outputs < x.width)[None, :], C.types.accumulator) * gates
    return opened * mask, opened * mask * values * (1 - gates), opened * values
