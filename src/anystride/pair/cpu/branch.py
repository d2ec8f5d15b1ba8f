"""Linear(LayerNorm(source)) on a tile, forward and backward.

The norm's weight γ and bias β are folded into the linear layer once for each program, and its scale is applied after
the product. So all that is done to the source itself is to centre it::

    result = scale · centred W'ᵀ + b'        W' = W diag(γ)        b' = b + W β
"""

from dataclasses import dataclass

from anystride.jit import (
    Flag,
    Float,
    Index,
    Int,
    Lines,
    MaybeCached,
    MaybeInput,
    MaybeOutput,
    Operand,
    Routine,
    Tile,
    Value,
    View,
    accumulators,
    constant,
    fill,
    first_lanes,
    gemm,
    loop,
    maximum,
    minimum,
    multiply,
    sqrt,
    sum_lanes,
    when,
    where,
)
from anystride.pair.cpu.tiles import Positions

ROWS_TOGETHER = 4
"""Rows whose sums run side by side, to hide their latency. Scratch has this many to spare."""

_GAMMA, _BETA, _D_GAMMA, _D_BETA = range(4)  # the rows of a branch's "norm" scratch
_BIAS, _D_BIAS = range(2)


@dataclass(eq=False, repr=False)
class Side:
    source: MaybeInput
    norm_weight: MaybeInput
    norm_bias: MaybeInput
    weight: MaybeInput
    bias: MaybeInput
    features: Int
    centred: Tile
    scales: Tile
    tile: Tile
    norm: Tile
    biases: Tile
    by_feature: Tile
    by_result: Tile


@dataclass(eq=False, repr=False)
class Projection:
    """The arguments of both kernels."""

    value: Side
    gate: Side
    mask: MaybeInput
    mask_tile: Tile
    width: Int
    block: Int
    """Of the result's features."""
    eps: Float
    centred: Flag


@dataclass(eq=False, repr=False)
class Gradients:
    source: MaybeCached
    norm_weight: MaybeOutput
    norm_bias: MaybeOutput
    weight: MaybeOutput
    bias: MaybeOutput


class Branch:
    """The value's side of a projection, or the gate's. A gate with no source of its own uses the value's tile."""

    def __init__(self, x: Projection, name: str) -> None:
        side = x.value if name == "value" else x.gate
        self._name, self._side = name, side
        self.present, self.has_source = side.weight.present, side.source.present
        self.features, self._width, self._centres, self._eps = side.features, x.width, x.centred, x.eps
        self.tile = side.tile.part(0)
        """A block of the result's features, or of its gradient."""
        self._sources = side.centred.unless(~self.has_source, x.value.centred)
        self._scales = side.scales.unless(~self.has_source, x.value.scales).part(0).part(0)
        self._centred, self._norm, self._biases = self._sources.part(0), side.norm, side.biases
        self._by_feature = side.by_feature

    def pack(self) -> None:
        with when(self.present):
            _load_vector(self._side.norm_weight, self._norm.at(0, _GAMMA), self.features, 1)
            _load_vector(self._side.norm_bias, self._norm.at(0, _BETA), self.features, 0)
            _load_vector(self._side.bias, self._biases.at(0, _BIAS), self._width, 0)
            self._side.weight.T.load(self._by_feature, 1, self.features, self._width)
            _fold(self._by_feature.part(0), self._biases.part(0), self._norm.part(0), self.features, self._width)

    def centre(self, tile: Positions) -> None:
        with when(self.has_source):
            source = tile.read(f"{self._name}_source", self._centred, self.features)
            _centre(self._centred, source, self._scales, tile.count, self.features, self._centres, self._eps)

    def project(self, tile: Positions, first: Value, count: Value, upcoming: Lines | None = None) -> None:
        """Fill `self.tile`."""
        weights, biases = self._by_feature.part(0).at(0, first), self._biases.part(0).part(_BIAS).at(first)
        gemm(self.tile, self._centred, weights, tile.count, count, self.features, prefetch=upcoming)
        _scale_and_shift(self.tile, self._scales, biases, tile.count, count)

    def source_lines(self, tile: Positions, wanted: Value) -> Lines:
        return tile.lines(f"{self._name}_source", 0, where(wanted, self.features, 0))


def _load_vector(operand: Operand, row: View, count: Value, default: float) -> None:
    fill(row.part(0), 1, count, constant(default, row.dtype))
    with when(operand.present):
        operand.load(row, 1, 1, count)


class DifferentiatedBranch(Branch):
    """With G the gradient of the result, and S = scale · G::

    dW' = Sᵀ centred        db' = Σ G        E = S W'
    d_source = E - mean(E) - centred · scale² · mean(E · centred)
    """

    def __init__(self, x: Projection, name: str, gradients: Gradients, of_value: Gradients) -> None:
        super().__init__(x, name)
        self._by_result, self._gradients = self._side.by_result, gradients
        self._d_weights, self._d_source = self._by_result.at(1), self._sources.part(1)
        self._weights_wanted = gradients.weight.present | gradients.norm_weight.present
        self._stores_source = gradients.source.present
        self._source_wanted = where(self.has_source, self._stores_source, of_value.source.present)

    def pack(self) -> None:
        super().pack()
        with when(self.present):
            self._load_weights()
            weights, gamma = self._by_result.part(0), self._norm.part(0).part(_GAMMA)
            multiply(weights, weights, gamma.as_rows(0), self._width, self.features)
            fill(self._d_weights.part(0), self._width, self.features, constant(0, self.tile.dtype))
            fill(self._biases.part(0).at(_D_BIAS), 1, self._width, constant(0, self.tile.dtype))

    def pull_back(self, tile: Positions, first: Value, count: Value, upcoming: tuple[Lines, Lines]) -> None:
        """Add what follows from the block of G in `self.tile`. The value's side comes first."""
        positions, features = tile.count, self.features
        _sum_and_scale(self.tile, self._scales, self._biases.part(0).part(_D_BIAS).at(first), positions, count)
        with when(self._weights_wanted):
            sums = self._d_weights.part(0).at(first)
            gemm(sums, self.tile.T, self._centred, count, features, positions, add=True, prefetch=upcoming[0])
        with when(self._source_wanted):
            weights, started = self._by_result.part(0).at(first), (first > 0) | ~self.has_source
            gemm(self._d_source, self.tile, weights, positions, features, count, add=started, prefetch=upcoming[1])

    def finish_tile(self, tile: Positions) -> None:
        with when(self._stores_source):
            _through_norm(self._d_source, self._centred, self._scales, tile.count, self.features, self._centres)
            tile.store(f"grad_{self._name}_source", self._d_source, 0, self.features)

    def finish(self) -> None:
        """Turn the program's dW' and db' into the parameters' own gradients, and add those to its split's."""
        with when(self.present):
            self._load_weights()
            sums, norm, d_bias = self._d_weights.part(0), self._norm.part(0), self._biases.part(0).part(_D_BIAS)
            _unfold(sums, d_bias, self._by_result.part(0), norm, self._width, self.features)
            parts: list[tuple[Operand, View, Index, Index]] = [
                (self._gradients.norm_weight, self._norm.at(0, _D_GAMMA), 1, self.features),
                (self._gradients.norm_bias, self._norm.at(0, _D_BETA), 1, self.features),
                (self._gradients.weight, self._d_weights, self._width, self.features),
                (self._gradients.bias, self._biases.at(0, _D_BIAS), 1, self._width),
            ]
            for gradient, part, rows, columns in parts:
                with when(gradient.present):
                    gradient.store(part, 1, rows, columns)

    def _load_weights(self) -> None:
        self._side.weight.load(self._by_result, 1, self._width, self.features)


@Routine
def _fold(weights: View, biases: View, norm: View, features: Value, width: Value) -> None:
    for r in loop(0, features):
        for c in loop(0, width, weights.lanes):
            biases[_BIAS, c] += weights[r, c] * norm.broadcast(_BETA, r)
            weights[r, c] *= norm.broadcast(_GAMMA, r)


@Routine
def _unfold(sums: View, d_bias: View, weights: View, norm: View, width: Value, features: Value) -> None:
    for c in loop(0, features, sums.lanes):
        d_gamma, d_beta = accumulators(sums, 2)
        for r in loop(0, width):
            d_gamma.value += sums[r, c] * weights[r, c]
            d_beta.value += d_bias.broadcast(r) * weights[r, c]
            sums[r, c] = sums[r, c] * norm[_GAMMA, c] + d_bias.broadcast(r) * norm[_BETA, c]
        norm[_D_GAMMA, c], norm[_D_BETA, c] = d_gamma.value, d_beta.value


@Routine
def _centre(out: View, source: View, scales: View, rows: Value, features: Value, centres: Value, eps: Value) -> None:
    """Subtract each row's mean, and note 1 / sqrt(variance + eps). Rows are padded with zeros, and stay so."""
    lanes, share = source.lanes, 1 / maximum(features, 1).to(source.dtype)
    whole, inside = features & -lanes, first_lanes(features % lanes, lanes)
    for top in loop(0, rows, ROWS_TOGETHER):
        group = [source.part(minimum(top + r, rows - 1)).pinned() for r in range(ROWS_TOGETHER)]
        outs = [out.part(top + r).pinned() for r in range(ROWS_TOGETHER)]
        sums = accumulators(source, ROWS_TOGETHER)
        squares = accumulators(source, ROWS_TOGETHER)
        for c in loop(0, features, lanes):
            for row, total in zip(group, sums, strict=True):
                total.value += row[c]
        means = [where(centres, sum_lanes(total.value) * share, 0).splat(lanes) for total in sums]
        for c in loop(0, whole, lanes):
            for row, into, mean, total in zip(group, outs, means, squares, strict=True):
                into[c] = centred = row[c] - mean
                total.value += centred * centred
        with when(whole < features):
            for row, into, mean, total in zip(group, outs, means, squares, strict=True):
                into[whole] = centred = where(inside, row[whole] - mean, 0)
                total.value += centred * centred
        for r, total in enumerate(squares):
            scales.set(top + r, sum_lanes(total.value))
    for top in loop(0, rows, lanes):
        scales[top] = 1 / sqrt(scales[top] * share + eps)


@Routine
def _through_norm(gradient: View, centred: View, scales: View, rows: Value, features: Value, centres: Value) -> None:
    lanes, share = gradient.lanes, 1 / features.to(gradient.dtype)
    for top in loop(0, rows, ROWS_TOGETHER):
        group = [(gradient.part(top + r), centred.part(top + r)) for r in range(ROWS_TOGETHER)]
        sums, products = accumulators(gradient, ROWS_TOGETHER), accumulators(gradient, ROWS_TOGETHER)
        for c in loop(0, features, lanes):
            for (row, source), total, product in zip(group, sums, products, strict=True):
                total.value += row[c]
                product.value += row[c] * source[c]
        means = [where(centres, sum_lanes(total.value) * share, 0).splat(lanes) for total in sums]
        slopes = [
            sum_lanes(x.value) * share * scales.get(top + r) * scales.get(top + r) for r, x in enumerate(products)
        ]
        slopes = [slope.splat(lanes) for slope in slopes]
        for c in loop(0, features, lanes):
            for (row, source), mean, slope in zip(group, means, slopes, strict=True):
                row[c] = row[c] - mean - source[c] * slope


@Routine
def _scale_and_shift(tile: View, scales: View, biases: View, rows: Value, columns: Value) -> None:
    for c in loop(0, columns, tile.lanes):
        bias = biases[c]
        for r in loop(0, rows):
            tile[r, c] = tile[r, c] * scales.broadcast(r) + bias


@Routine
def _sum_and_scale(tile: View, scales: View, sums: View, rows: Value, columns: Value) -> None:
    for c in loop(0, columns, tile.lanes):
        (total,) = accumulators(tile, 1)
        for r in loop(0, rows):
            total.value += tile[r, c]
            tile[r, c] *= scales.broadcast(r)
        sums[c] += total.value
