"""Linear(LayerNorm(source)) for a tile of positions, and its derivatives.

The features are taken a slice at a time. Usually one slice holds them all: the loops then vanish, and the compiler
merges the repeated loads.

A kernel that walks many tiles of positions folds the norm's weight and bias into the layer's, once. Its tiles have a
row for each output, so that the weights stay in shared memory and a tile can be the left factor of the next product.
"""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.core.layouts import Shape
from anystride.gpu.language import exp, gemm, indices, load, offset, on_gpu, sigmoid
from anystride.gpu.views import Slot, View


class Strides(NamedTuple):
    positions: Shape
    output: int
    feature: int


class Branch(NamedTuple):
    source: Slot
    norm_weight: Slot
    norm_bias: Slot
    weight: View
    bias: Slot
    width: int


class Slices(NamedTuple):
    """Constants: the features of one, and of all together."""

    depth: int
    padded: int
    whole: bool
    """Whether the features fill them."""


class Source(NamedTuple):
    """A tile of positions, with their statistics."""

    view: View
    pointers: Any
    inside: Any
    width: Any
    mean: Any
    scale: Any


@on_gpu
def pointers_to(view: View, position: "tuple[tl.tensor, ...]") -> tl.tensor:
    return view.pointer + offset(position, view.strides.positions)


@on_gpu
def measure(
    branch: Branch,
    position: "tuple[tl.tensor, ...]",
    inside: tl.tensor,
    eps: tl.tensor,
    S: tl.constexpr,
    C: tl.constexpr,
) -> "tuple[Any, ...]":
    """The fields of a `Source`, after its view. The variance is taken about the mean, so that nothing cancels."""
    pointers = pointers_to(branch.source, position)
    mean, variance = tl.zeros((C.tile.rows, 1), C.types.accumulator), tl.zeros((C.tile.rows, 1), C.types.accumulator)
    if C.centred:
        for start in range(0, S.padded, S.depth):
            x = _read(branch.source, pointers, inside, indices(start, S.depth, C.types), branch.width, C)[0]
            mean += tl.sum(x, 1)[:, None]
        mean /= branch.width
    for start in range(0, S.padded, S.depth):
        y, present = _read(branch.source, pointers, inside, indices(start, S.depth, C.types), branch.width, C)
        y = y - mean if S.whole else tl.where(present, y - mean, 0)
        variance += tl.sum(y * y, 1)[:, None]
    scale = tl.rsqrt(variance / branch.width + tl.full((), eps, C.types.accumulator))
    return pointers, inside, branch.width, mean, tl.where(inside, scale, 0)


@on_gpu
def unit(source: Source, features: tl.tensor, S: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The source with mean 0 and variance 1, and zeros outside."""
    x, inside = _read(source.view, source.pointers, source.inside, features, source.width, C)
    x = (x - source.mean) * source.scale
    return x if S.whole else tl.where(inside, x, 0)


@on_gpu
def normed(branch: Branch, source: Source, features: tl.tensor, S: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    x = scaled(unit(source, features, S, C), branch, features, C)
    if branch.norm_bias is not None:
        x += vector(branch.norm_bias, features, branch.width, C)[None, :]
    return x.to(C.types.factor)


@on_gpu
def linear(
    branch: Branch,
    source: Source,
    first: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    S: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """A block of the branch's outputs, of which there are `width`. `first` is the first slice of `normed`."""
    total = tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator)
    total = gemm(first, tl.trans(weights(branch, outputs, width, indices(0, S.depth, C.types), C)), total, C.types)
    for start in range(S.depth, S.padded, S.depth):
        features = indices(start, S.depth, C.types)
        right = tl.trans(weights(branch, outputs, width, features, C))
        total = gemm(normed(branch, source, features, S, C), right, total, C.types)
    if branch.bias is not None:
        total += vector(branch.bias, outputs, width, C)[None, :]
    return total


@on_gpu
def fold(
    branch: Branch, outputs: tl.tensor, width: tl.tensor, S: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For a block of outputs: the first slice of the weights that apply to `unit`, and the bias that goes with them."""
    bias = tl.zeros((C.tile.columns,), C.types.accumulator)
    if branch.bias is not None:
        bias = vector(branch.bias, outputs, width, C)
    if branch.norm_bias is not None:
        for start in range(0, S.padded, S.depth):
            features = indices(start, S.depth, C.types)
            shifts = vector(branch.norm_bias, features, branch.width, C)[None, :]
            bias += tl.sum(weights(branch, outputs, width, features, C).to(C.types.accumulator) * shifts, 1)
    return _folded(branch, outputs, width, indices(0, S.depth, C.types), C), bias[:, None]


@on_gpu
def linear_by_output(
    branch: Branch,
    source: Source,
    held: "tuple[tl.tensor, tl.tensor]",
    outputs: tl.tensor,
    width: tl.tensor,
    S: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The transpose of `linear`, from what `fold` gave."""
    total = tl.zeros((C.tile.columns, C.tile.rows), C.types.accumulator)
    total = gemm(held[0], tl.trans(unit(source, indices(0, S.depth, C.types), S, C).to(C.types.factor)), total, C.types)
    for start in range(S.depth, S.padded, S.depth):
        features = indices(start, S.depth, C.types)
        right = tl.trans(unit(source, features, S, C))
        total = gemm(_folded(branch, outputs, width, features, C), right, total, C.types)
    return total + held[1]


@on_gpu
def opening(x: tl.tensor, types: tl.constexpr) -> tl.tensor:
    """A gate's sigmoid. For a half type it does without the division, which takes three times the instructions."""
    if types.factor.primitive_bitwidth == 16:
        root = tl.rsqrt(1 + exp(-x))
        y = root * root
    else:
        y = sigmoid(x)
    return y


@on_gpu
def _folded(branch: Branch, outputs: tl.tensor, width: tl.tensor, features: tl.tensor, C: tl.constexpr) -> tl.tensor:
    found = weights(branch, outputs, width, features, C).to(C.types.accumulator)
    return scaled(found, branch, features, C).to(C.types.factor)


@on_gpu
def _read(
    view: View, pointers: tl.tensor, inside: tl.tensor, features: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inside = inside & (features < width)[None, :]
    return load(view, pointers + features[None, :] * view.strides.feature, inside, C.types.accumulator), inside


@on_gpu
def vector(view: View, index: tl.tensor, width: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load(view, view.pointer + index * view.strides.feature, index < width, C.types.accumulator)


@on_gpu
def scaled(x: tl.tensor, branch: Branch, features: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if branch.norm_weight is not None:
        x *= vector(branch.norm_weight, features, branch.width, C)[None, :]
    return x


@on_gpu
def weights(branch: Branch, outputs: tl.tensor, width: tl.tensor, features: tl.tensor, C: tl.constexpr) -> tl.tensor:
    view = branch.weight
    pointers = view.pointer + outputs[:, None] * view.strides.output + features[None, :] * view.strides.feature
    return load(view, pointers, (outputs < width)[:, None] & (features < branch.width)[None, :], C.types.factor)
