"""The Triton functions that an expression's source may call."""

import triton.language as tl

from anystride.gpu.language import INFINITY, on_gpu, sigmoid
from anystride.gpu.library import libdevice

__all__ = ["INFINITY", "divide", "inverse_binade", "lesser", "libdevice", "root", "sigmoid", "tl"]


@on_gpu
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, as Triton's own is not in float32. A floor could make much of that."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@on_gpu
def root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@on_gpu
def inverse_binade(x: tl.tensor) -> tl.tensor:
    places: tl.constexpr = x.dtype.fp_mantissa_width
    exponent = x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True) >> places
    inverse = tl.minimum(tl.maximum(2 * x.dtype.exponent_bias - exponent, 1), 2 * x.dtype.exponent_bias - 1)
    return tl.where(x == x, (inverse << places).to(x.dtype, bitcast=True), x)


@on_gpu
def lesser(best: tl.tensor, place: tl.tensor, x: tl.tensor, entry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """NaN is least, and the first of equals wins."""
    better = (x < best) | ((x != x) & (best == best))
    return tl.where(better, x, best), tl.where(better, (tl.zeros_like(place) + entry).to(place.dtype), place)
