"""The kernels of the result and of the sources' gradients."""

import triton.language as tl

from anystride.gpu.language import coordinates, gemm, indices, load, on_gpu, program, store
from anystride.gpu.views import View
from anystride.pair.gpu.branch import Source, linear, normed, opening, pointers_to, scaled, unit, weights
from anystride.pair.gpu.projection import Positions, Projection, by_output, folded_branches, measured, tile_count


@on_gpu
def project(first_program: tl.tensor, x: Projection, num_splits: tl.tensor, eps: tl.float64, C: tl.constexpr) -> None:
    """A program owns a block of the outputs, at every splits-th tile of positions."""
    block, split_id = coordinates(program(first_program, C.types), (tl.cdiv(x.width, C.tile.columns), 1))
    outputs = indices(block * C.tile.columns, C.tile.columns, C.types)
    held = folded_branches(x, outputs, C)
    for number in tl.range(split_id, tile_count(x, C), num_splits, num_stages=C.tile.stages):
        index, inside, value, gate = measured(x, 0 * split_id + number, eps, C)
        at = Positions(index, inside, Source(x.value.source, *value), Source(x.gate_source, *gate))
        values, gates, mask, pointers, present = by_output(x, 0 * split_id + number, at, held, outputs, C)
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
    index, inside, value, gate = measured(x, program(first_program, C.types), eps, C)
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
