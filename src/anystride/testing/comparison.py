"""Telling a wrong value from rounding."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.testing.conditions import looks_fresh
from anystride.testing.tensors import widened

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_NOISE_FACTOR = 4

Values = Mapping[str, Tensor]


@dataclass(frozen=True)
class Mismatch:
    text: str
    fresh: bool = False
    """Some wrong values are what fresh memory is filled with."""
    bound: float = 0
    """An absolute error that rounding explains, and that this one exceeds."""


def tolerance_of(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return TOLERANCES.get(dtype.to_real(), 2 * torch.finfo(dtype).eps)


def compare(
    found: Values,
    expected: Values,
    noise: Callable[[], Sequence[Values]] = tuple,
    tolerance: float | None = None,
    only_finite: bool = False,
) -> Mismatch | None:
    """The first value that is wrong, if any is.

    `noise` gives other runs that are as good as the expected one. It is called only past the type's tolerance.
    With `only_finite`, nothing is asked of an element that is expected to be infinite, NaN or unwritten.
    """
    for name in (*expected, *(name for name in found if name not in expected)):
        x, y = found.get(name), expected.get(name)
        if name.startswith("gradient"):  # Autograd gives no gradient in place of zeros.
            x = torch.zeros_like(y) if x is None and y is not None else x
            y = torch.zeros_like(x) if y is None and x is not None else y
        if x is None or y is None or (x.shape, x.dtype) != (y.shape, y.dtype):
            return Mismatch(f"{name} is {_kind(x)}, but should be {_kind(y)}")
        if mismatch := _compare_values(name, x, y, noise, tolerance, only_finite):
            return mismatch
    return None


def _compare_values(
    name: str,
    found: Tensor,
    expected: Tensor,
    noise: Callable[[], Sequence[Values]],
    tolerance: float | None,
    only_finite: bool,
) -> Mismatch | None:
    if not expected.numel() or (found.device == expected.device and torch.equal(found, expected)):
        return None
    error, size = distance(found, expected), widened(expected).abs().nan_to_num(0, 0, 0)
    if only_finite:
        error[~widened(expected).isfinite() | looks_fresh(expected).cpu()] = 0
    # An element that cancels to nothing is rounded like its neighbours. A low quantile ignores fills such as -1e9.
    sizes = size[size > 0]
    typical = sizes.kthvalue(1 + len(sizes) // 4).values if len(sizes) else 0
    own = tolerance_of(expected.dtype)
    allowed = (own if tolerance is None or not own else tolerance) * (size + typical)
    excess = (error - allowed).clamp(min=0)
    if not excess.any():
        return None

    greatest = usual = 0.0
    for other in noise():
        if name in other and other[name].shape == expected.shape:
            spread = distance(other[name], expected)
            excess = excess.masked_fill(spread.isinf(), 0)
            spread = _NOISE_FACTOR * spread.nan_to_num(posinf=0)
            greatest, usual = max(greatest, spread.max().item()), max(usual, spread.mean().item())
    # The mean matters where the function has jumps: then a few elements are very noisy, which must not excuse the rest.
    if excess.max() <= greatest and excess.mean() <= usual:
        return None
    wrong = excess > (greatest if excess.max() > greatest else 0)
    index = _index(int(excess.argmax()), expected.shape)
    place = f"{name}{list(index)}" if index else name
    text = f"{place} is {_number(found[index])}, but should be {_number(expected[index])}"
    if index:
        text += f"; {int(wrong.sum())} of {wrong.numel()} elements are wrong"
    return Mismatch(text, bool((looks_fresh(found).cpu() & wrong).any()), allowed[index].item() + usual)


def distance(x: Tensor, y: Tensor) -> Tensor:
    """0 between equals, NaN and NaN included, and infinite between a finite value and another."""
    a, b = widened(x), widened(y)
    if not (x.is_floating_point() or x.is_complex()):  # Large integers may differ and yet be equal as doubles.
        return (a - b).abs().maximum((x.cpu() != y.cpu()).double())
    apart = (a - b).abs().nan_to_num(math.inf, math.inf)
    return apart.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _index(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))


def _kind(x: Tensor | None) -> str:
    return "absent" if x is None else f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}"


def _number(x: Tensor) -> str:
    digits = 15 if x.dtype in (torch.float64, torch.complex128) else 7
    return f"{x.item():.{digits}g}" if x.is_floating_point() or x.is_complex() else str(x.item())
