"""The kernels of the parameters' gradients, which are sums over all positions."""

from typing import Any

import triton.language as tl

from anystride.gpu.language import carry, coordinates, gemm, indices, load, on_gpu, program, store, with_carried
from anystride.gpu.views import View
from anystride.pair.gpu.branch import Branch, Source, scaled, unit, vector, weights
from anystride.pair.gpu.projection import Positions, Projection, by_output, folded_branches, measured, tile_count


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
    moment = tl.zeros((C.tile.columns, S.depth), C.types.accumulator)
    total = tl.zeros_like(outputs).to(C.types.accumulator)
    of_value = (moment, moment, total, total)
    of_gate = (moment, moment, total, total)
    held = folded_branches(x, outputs, C)
    for number in tl.range(split_id, tile_count(x, C), num_splits, num_stages=C.tile.stages):
        index, inside, value, gate = measured(x, 0 * split_id + number, eps, C)
        at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
        values, gates, mask, pointers, present = by_output(x, 0 * split_id + number, at, held, outputs, C)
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
