"""Telling a wrong value from rounding."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from anystride.testing.conditions import looks_fresh
from anystride.testing.tensors import widened

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_NOISE_FACTOR = 4
_RETRIES = 12

Values = Mapping[str, Tensor]

Retry = Callable[[int], tuple[Values, Values]]
"""The found and the expected values once more, on the nth of a series of slightly different inputs."""


@dataclass(frozen=True)
class Mismatch:
    text: str
    fresh: bool = False
    """Some wrong values are what fresh memory is filled with."""
    bound: float | None = 0
    """An absolute error that rounding explains, and that this one exceeds. None if larger elements round by more."""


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
    retry: Retry | None = None,
) -> Mismatch | None:
    """The first value that is wrong, if any is.

    `noise` gives other runs that are as good as the expected one. It is called only past the dtype's tolerance.
    With `only_finite`, nothing is asked of an element that is expected to be infinite, NaN or unwritten.
    Without `retry`, an error passes if rounding would explain it in the tensor's larger elements.
    """
    for name in (*expected, *(name for name in found if name not in expected)):
        x, y = _pair(name, found, expected)
        if x is None or y is None or (x.shape, x.dtype) != (y.shape, y.dtype):
            return Mismatch(f"{name} is {_kind(x)}, but should be {_kind(y)}")
        if not y.numel() or (x.device == y.device and torch.equal(x, y)):
            continue
        own = tolerance_of(y.dtype)
        difference = _Difference(name, x, y, noise, own if tolerance is None or not own else tolerance, only_finite)
        if mismatch := difference.beyond_all_rounding() or (retry and difference.steady_in_small_elements(retry)):
            return mismatch
    return None


def _pair(name: str, found: Values, expected: Values) -> tuple[Tensor | None, Tensor | None]:
    x, y = found.get(name), expected.get(name)
    if name.startswith("gradient"):  # Autograd gives no gradient in place of zeros.
        x = torch.zeros_like(y) if x is None and y is not None else x
        y = torch.zeros_like(x) if y is None and x is not None else y
    return x, y


@dataclass
class _Difference:
    """Two tensors of one shape and dtype that are not equal, and the two tests of whether one is wrong."""

    name: str
    found: Tensor
    expected: Tensor
    noise: Callable[[], Sequence[Values]]
    tolerance: float
    only_finite: bool

    def beyond_all_rounding(self) -> Mismatch | None:
        """An error that is too large for the tensor as a whole."""
        # An element that cancels to nothing is rounded like its neighbours. A low quantile ignores fills such as -1e9.
        sizes = self._size[self._size > 0]
        typical = sizes.kthvalue(1 + len(sizes) // 4).values if len(sizes) else 0
        allowed = self.tolerance * (self._size + typical)
        excess = (self._error - allowed).clamp(min=0)
        if not excess.any():
            return None

        greatest = usual = 0.0
        for spread in self._spreads:
            excess = excess.masked_fill(spread.isinf(), 0)
            finite = spread.nan_to_num(posinf=0)
            greatest, usual = max(greatest, finite.max().item()), max(usual, finite.mean().item())
        # The mean matters where the function has jumps: a few very noisy elements must not excuse the rest.
        if excess.max() <= greatest and excess.mean() <= usual:
            return None
        wrong = excess > (greatest if excess.max() > greatest else 0)
        worst = _greatest(excess)
        return self._mismatch(wrong, worst, allowed[worst].item() + usual)

    def steady_in_small_elements(self, retry: Retry) -> Mismatch | None:
        """An error that is too large for its own element, and that stays when the inputs move.

        One pair of runs cannot tell a small element that is wrong from one that is left when large terms cancel.
        But on other values rounding falls another way, while a fault makes much the same error in the same place.
        """
        suspects = self._error > self.tolerance * self._size
        for spread in self._spreads if suspects.any() else ():
            suspects &= self._error > spread
        if not suspects.any():
            return None

        first = widened(self.found) - widened(self.expected)
        moved = False  # If the retries change nothing, as with integer inputs, they show nothing.
        # Rounding repeats itself at most about every other time, so each doubling of the suspects takes one more try.
        for attempt in range(_RETRIES + int(suspects.sum()).bit_length()):
            x, y = _pair(self.name, *retry(attempt))
            if x is None or y is None or not x.shape == y.shape == first.shape:
                return None
            suspects &= (widened(x) - widened(y) - first).abs() < first.abs() / 2
            if not suspects.any():
                return None
            moved = moved or bool(distance(y, self.expected).any())
        worst = _greatest(self._error.masked_fill(~suspects, 0))
        return self._mismatch(suspects, worst, None) if moved else None

    @cached_property
    def _size(self) -> Tensor:
        return widened(self.expected).abs().nan_to_num(0, 0, 0)

    @cached_property
    def _error(self) -> Tensor:
        error = distance(self.found, self.expected)
        if self.only_finite:
            error[~widened(self.expected).isfinite() | looks_fresh(self.expected).cpu()] = 0
        return error

    @cached_property
    def _spreads(self) -> list[Tensor]:
        """For each noisy run, the error that it excuses in each element."""
        others = [run[self.name] for run in self.noise() if self.name in run]
        return [_NOISE_FACTOR * distance(x, self.expected) for x in others if x.shape == self.expected.shape]

    def _mismatch(self, wrong: Tensor, worst: tuple[int, ...], bound: float | None) -> Mismatch:
        place = f"{self.name}{list(worst)}" if worst else self.name
        text = f"{place} is {_number(self.found[worst])}, but should be {_number(self.expected[worst])}"
        if worst:
            text += f"; {int(wrong.sum())} of {wrong.numel()} elements are wrong"
        return Mismatch(text, bool((looks_fresh(self.found).cpu() & wrong).any()), bound)


def distance(x: Tensor, y: Tensor) -> Tensor:
    """0 between equals, NaN and NaN included, and infinite between a finite value and another."""
    a, b = widened(x), widened(y)
    if not (x.is_floating_point() or x.is_complex()):  # Large integers may differ and yet be equal as doubles.
        return (a - b).abs().maximum((x.cpu() != y.cpu()).double())
    apart = (a - b).abs().nan_to_num(math.inf, math.inf)
    return apart.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _greatest(x: Tensor) -> tuple[int, ...]:
    position = int(x.argmax())
    return tuple(position // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape))


def _kind(x: Tensor | None) -> str:
    return "absent" if x is None else f"{str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}"


def _number(x: Tensor) -> str:
    digits = 15 if x.dtype in (torch.float64, torch.complex128) else 7
    return f"{x.item():.{digits}g}" if x.is_floating_point() or x.is_complex() else str(x.item())
