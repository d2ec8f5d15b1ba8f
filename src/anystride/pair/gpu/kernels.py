"""The projection's kernels: result = value · sigmoid(gate) · mask, where value and gate are branches.

A tiling's rows are positions, and its columns the result's features. Backward forms both branches anew.
"""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.core.layouts import Shape
from anystride.gpu.language import (
    carry,
    coordinates,
    count,
    gemm,
    indices,
    load,
    on_gpu,
    program,
    store,
    with_carried,
)
from anystride.gpu.machine import Types
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import View
from anystride.pair.gpu.branch import (
    Branch,
    Slices,
    Source,
    fold,
    linear,
    linear_by_output,
    measure,
    normed,
    opening,
    pointers_to,
    scaled,
    unit,
    vector,
    weights,
)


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
def project(first_program: tl.tensor, x: Projection, num_splits: tl.tensor, eps: tl.float64, C: tl.constexpr) -> None:
    """A program owns a block of the outputs, at every splits-th tile of positions."""
    block, split_id = coordinates(program(first_program, C.types), (tl.cdiv(x.width, C.tile.columns), 1))
    outputs = indices(block * C.tile.columns, C.tile.columns, C.types)
    held = _held(x, outputs, C)
    for number in tl.range(split_id, _tiles(x, C), num_splits, num_stages=C.tile.stages):
        index, inside, value, gate = _measured(x, 0 * split_id + number, eps, C)
        at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
        values, gates, mask, pointers, present = _by_output(x, 0 * split_id + number, at, held, outputs, C)
        store(x.result, pointers, present, values * gates * mask)


@on_gpu
def source_gradient(
    first_program: tl.tensor,
    x: Projection,
    gradient: "View | None",
    grad_mask: "View | None",
    eps: tl.float64,
    C: tl.constexpr,
) -> None:
    """A program owns some positions of a source's gradient, and of the mask's.

    The norm's derivative needs two means over all features, so features in several slices are passed over twice.
    """
    index, inside, value, gate = _measured(x, program(first_program, C.types), eps, C)
    at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
    source = at.value if C.of_value else at.gate
    S: tl.constexpr = C.value_slices if C.of_value else C.gate_slices
    mean, along = tl.zeros((C.tile.rows, 1), C.types.accumulator), tl.zeros((C.tile.rows, 1), C.types.accumulator)
    for final in tl.static_range(S.padded == S.depth, 2):
        for start in range(0, S.padded, S.depth):
            features = indices(start, S.depth, C.types)
            d_unit, d_mask = _to_unit(x, at, features, C)
            units = unit(source, features, S, C)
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
def _to_unit(x: Projection, at: Positions, features: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of a slice of `unit`, and the mask's."""
    of_value = normed(x.value, at.value, indices(0, C.value_slices.depth, C.types), C.value_slices, C)
    of_gate, mask = of_value, tl.full((1, 1), 1, C.types.accumulator)
    if x.gate is not None and not C.one_norm:
        of_gate = normed(x.gate, at.gate, indices(0, C.gate_slices.depth, C.types), C.gate_slices, C)
    if x.mask is not None:
        mask = load(x.mask, pointers_to(x.mask, at.index), at.inside, C.types.accumulator)
    through_value = tl.zeros((C.tile.rows, features.shape[0]), C.types.accumulator)
    through_gate, d_mask = through_value, tl.zeros((C.tile.rows, 1), C.types.accumulator)
    for block in tl.range(0, x.width, C.tile.columns, num_stages=C.tile.stages):
        outputs = indices(block, C.tile.columns, C.types)
        pointers = pointers_to(x.result, at.index) + outputs[None, :] * x.result.strides.feature
        opened = load(x.result, pointers, at.inside & (outputs < x.width)[None, :], C.types.accumulator)
        values = linear(x.value, at.value, of_value, outputs, x.width, C.value_slices, C)
        if x.gate is not None:
            sigmoids = opening(linear(x.gate, at.gate, of_gate, outputs, x.width, C.gate_slices, C), C.types)
            opened *= sigmoids
        d_mask += tl.sum(opened * values, 1)[:, None]
        opened *= mask
        if C.of_value:
            through_value = gemm(opened, weights(x.value, outputs, x.width, features, C), through_value, C.types)
        if C.of_gate:
            d_gate, right = opened * values * (1 - sigmoids), weights(x.gate, outputs, x.width, features, C)
            if C.one_norm:
                through_value = gemm(d_gate, right, through_value, C.types)
            else:
                through_gate = gemm(d_gate, right, through_gate, C.types)
    d_unit = scaled(through_value, x.value, features, C) if C.of_value else scaled(through_gate, x.gate, features, C)
    if C.of_value and C.of_gate and not C.one_norm:
        d_unit += scaled(through_gate, x.gate, features, C)
    return d_unit, d_mask


@on_gpu
def parameter_sums(
    first_program: tl.tensor, x: Projection, sums: View, num_splits: tl.tensor, eps: tl.float64, C: tl.constexpr
) -> None:
    """With d for the gradient of a branch's outputs: Σ dᵀ unit, and in a last column Σ d, over the positions.

    A program owns a tile of one split's copy of them, and walks every splits-th tile of positions. It takes both
    branches if their features are cut alike. The sums are (splits, branches, outputs, features + 1).
    """
    S: tl.constexpr = C.value_slices if C.of_value else C.gate_slices
    piece, block, split_id = coordinates(
        program(first_program, C.types), (S.padded // S.depth, tl.cdiv(x.width, C.tile.columns), 1)
    )
    outputs = indices(block * C.tile.columns, C.tile.columns, C.types)
    features = indices(0 if S.padded == S.depth else piece * S.depth, S.depth, C.types)
    moment, total = (
        tl.zeros((C.tile.columns, S.depth), C.types.accumulator),
        tl.zeros_like(outputs).to(C.types.accumulator),
    )
    of_value, of_gate, held = (moment, moment, total, total), (moment, moment, total, total), _held(x, outputs, C)
    for number in tl.range(split_id, _tiles(x, C), num_splits, num_stages=C.tile.stages):
        index, inside, value, gate = _measured(x, 0 * split_id + number, eps, C)
        at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
        values, gates, mask, pointers, present = _by_output(x, 0 * split_id + number, at, held, outputs, C)
        d_value = load(x.result, pointers, present, C.types.accumulator) * gates * mask
        if C.of_value:
            of_value = _add(of_value, d_value, unit(at.value, features, S, C), number // num_splits, C)
        if C.of_gate:
            of_gate = _add(
                of_gate, d_value * values * (1 - gates), unit(at.gate, features, S, C), number // num_splits, C
            )
    rows = sums.pointer + split_id * sums.strides[0] + outputs * sums.strides[2]
    if C.of_value:
        _put(sums, rows, outputs < x.width, features, x.value.width, piece, of_value, C)
    if C.of_gate:
        _put(sums, rows + C.of_value * sums.strides[1], outputs < x.width, features, x.gate.width, piece, of_gate, C)


@on_gpu
def _add(sums: "tuple[tl.tensor, ...]", d: tl.tensor, units: tl.tensor, step: tl.tensor, C: tl.constexpr) -> "Any":
    moments = carry(gemm(d, units, sums[0], C.types), sums[1], step, C.types)
    return moments + carry(sums[2] + tl.sum(d, 1), sums[3], step, C.types)


@on_gpu
def _put(
    view: View,
    rows: tl.tensor,
    inside: tl.tensor,
    features: tl.tensor,
    width: tl.tensor,
    piece: tl.tensor,
    sums: "tuple[tl.tensor, ...]",
    C: tl.constexpr,
) -> None:
    present = inside[:, None] & (features < width)[None, :]
    store(view, rows[:, None] + features[None, :], present, with_carried(sums[0], sums[1], C.types))
    if piece == 0:
        store(view, rows + width, inside, with_carried(sums[2], sums[3], C.types))


@on_gpu
def parameter_gradients(
    first_program: tl.tensor, branch: Branch, gradients: Branch, sums: View, width: tl.tensor, C: tl.constexpr
) -> None:
    """Add to a branch's gradients, from its sums over all splits. A program owns a slice of the features.

    The norm's weight and bias came between the unit source and the product, so they are applied to the sums.
    """
    piece = program(first_program, C.types)
    features = indices(piece * C.tile.depth, C.tile.depth, C.types)
    inside, d_scale = features < branch.width, tl.zeros((C.tile.depth,), C.types.accumulator)
    d_shift = d_scale
    for block in range(0, width, C.tile.columns):
        outputs = indices(block, C.tile.columns, C.types)
        rows, present = sums.pointer + outputs * sums.strides[0], (outputs < width)[:, None] & inside[None, :]
        moments = tl.load(rows[:, None] + features[None, :], present, 0)
        totals = tl.load(rows + branch.width, outputs < width, 0)
        layer = weights(branch, outputs, width, features, C).to(C.types.accumulator)
        d_scale, d_shift = d_scale + tl.sum(layer * moments, 0), d_shift + tl.sum(layer * totals[:, None], 0)
        if gradients.weight is not None:
            moments = scaled(moments, branch, features, C)
            if branch.norm_bias is not None:
                moments += totals[:, None] * vector(branch.norm_bias, features, branch.width, C)[None, :]
            strides = gradients.weight.strides
            _increase(
                gradients.weight, outputs[:, None] * strides.output + features * strides.feature, present, moments
            )
        if gradients.bias is not None and piece == 0:
            _increase(gradients.bias, outputs * gradients.bias.strides.feature, outputs < width, totals)
    if gradients.norm_weight is not None:
        _increase(gradients.norm_weight, features * gradients.norm_weight.strides.feature, inside, d_scale)
    if gradients.norm_bias is not None:
        _increase(gradients.norm_bias, features * gradients.norm_bias.strides.feature, inside, d_shift)


@on_gpu
def _increase(view: View, offsets: tl.tensor, inside: tl.tensor, terms: tl.tensor) -> None:
    before = load(view, view.pointer + offsets, inside, terms.dtype)
    tl.debug_barrier()  # Several threads may hold one element, and all must read it before one writes it.
    store(view, view.pointer + offsets, inside, before + terms)


@on_gpu
def _tiles(x: Projection, C: tl.constexpr) -> tl.tensor:
    return tl.cdiv(count(x.positions, C.types), C.tile.rows)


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
def _held(x: Projection, outputs: tl.tensor, C: tl.constexpr) -> "tuple[Any, Any]":
    value = fold(x.value, outputs, x.width, C.value_slices, C)
    gate = value
    if x.gate is not None:
        gate = fold(x.gate, outputs, x.width, C.gate_slices, C)
    return value, gate


@on_gpu
def _by_output(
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
