"""Linear(LayerNorm(source)) for a tile of positions, and its derivatives.

The features are taken a slice at a time. Usually one slice holds them all: the loops then vanish, and the compiler
merges the repeated loads.
"""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.core.layouts import Shape
from anystride.gpu.language import gemm, indices, load, offset, on_gpu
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
        y = tl.where(present, y - mean, 0)
        variance += tl.sum(y * y, 1)[:, None]
    return (
        pointers,
        inside,
        branch.width,
        mean,
        1 / tl.sqrt(variance / branch.width + tl.full((), eps, C.types.accumulator)),
    )


@on_gpu
def unit(source: Source, features: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The source with mean 0 and variance 1, and zeros outside."""
    x, inside = _read(source.view, source.pointers, source.inside, features, source.width, C)
    return tl.where(inside, (x - source.mean) * source.scale, 0)


@on_gpu
def linear(
    branch: Branch, source: Source, outputs: tl.tensor, width: tl.tensor, S: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """A block of the branch's outputs, of which there are `width`."""
    total = tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator)
    for start in range(0, S.padded, S.depth):
        features = indices(start, S.depth, C.types)
        normed = _scaled(unit(source, features, C), branch, features, C)
        if branch.norm_bias is not None:
            normed += _vector(branch.norm_bias, features, branch.width, C)
        total = gemm(normed, tl.trans(_weights(branch, outputs, width, features, C)), total, C.types)
    if branch.bias is not None:
        total += _vector(branch.bias, outputs, width, C)
    return total


@on_gpu
def to_unit(
    branch: Branch, grad_output: tl.tensor, outputs: tl.tensor, width: tl.tensor, features: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """What the gradient of a block of outputs adds to that of a slice of `unit`."""
    zeros = tl.zeros((C.tile.rows, features.shape[0]), C.types.accumulator)
    return _scaled(
        gemm(grad_output, _weights(branch, outputs, width, features, C), zeros, C.types), branch, features, C
    )


@on_gpu
def _read(
    view: View, pointers: tl.tensor, inside: tl.tensor, features: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    inside = inside & (features < width)[None, :]
    return load(view, pointers + features[None, :] * view.strides.feature, inside, C.types.accumulator), inside


@on_gpu
def _vector(view: View, index: tl.tensor, width: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return load(view, view.pointer + index * view.strides.feature, index < width, C.types.accumulator)[None, :]


@on_gpu
def _scaled(x: tl.tensor, branch: Branch, features: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if branch.norm_weight is not None:
        x *= _vector(branch.norm_weight, features, branch.width, C)
    return x


@on_gpu
def _weights(branch: Branch, outputs: tl.tensor, width: tl.tensor, features: tl.tensor, C: tl.constexpr) -> tl.tensor:
    view = branch.weight
    pointers = view.pointer + outputs[:, None] * view.strides.output + features[None, :] * view.strides.feature
    return load(view, pointers, (outputs < width)[:, None] & (features < branch.width)[None, :], C.types.factor)
