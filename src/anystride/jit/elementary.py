"""Elementary functions of float32 and float64 values, with no branches and no calls."""

import functools
import math
from typing import NamedTuple

import torch
from numpy.polynomial import Chebyshev, Polynomial

from anystride.jit.values import Value, intrinsic, lift, maximum, minimum, multiply_add, where


class _Format(NamedTuple):
    integer: torch.dtype
    mantissa_bits: int
    exponent_bias: int
    terms: int
    """How many terms of a polynomial give 2**f to about two units in the last place, for |f| <= 1/2."""


FORMATS = {torch.float32: _Format(torch.int32, 23, 127, 5), torch.float64: _Format(torch.int64, 52, 1023, 11)}


@functools.cache
def coefficients_of_exp2(terms: int) -> list[float]:
    """A near-minimax polynomial for (2**f - 1) / f on [-1/2, 1/2]: its Taylor series, economised."""
    taylor = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, terms + 6)])
    economised = taylor.convert(kind=Chebyshev, domain=[-0.5, 0.5]).truncate(terms)
    return [float(coefficient) for coefficient in economised.convert(kind=Polynomial).coef]


def _split_exp(x: Value, extra_terms: int = 0) -> tuple[Value, Value]:
    """`power` and `excess` with exp(x) = power * (1 + excess), for x <= 0. `power` is 0 on underflow."""
    form = FORMATS[x.dtype]
    x, log2_e = maximum(-form.exponent_bias * math.log(2), x), lift(math.log2(math.e), x.dtype, x.lanes)
    # Adding this leaves the nearest integer, biased, in the low bits of the mantissa.
    rounder = 1.5 * 2**form.mantissa_bits + form.exponent_bias
    rounded = multiply_add(x, log2_e, lift(rounder, x.dtype, x.lanes))
    fraction = multiply_add(x, log2_e, rounder - rounded)
    *lower, highest = coefficients_of_exp2(form.terms + extra_terms)
    excess = fraction * highest
    for coefficient in reversed(lower):
        excess = (excess + coefficient) * fraction
    return (rounded.bits_as(form.integer) << form.mantissa_bits).bits_as(x.dtype), excess


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0, as a softmax needs it: exactly 1 at 0, exactly 0 where it would be subnormal, NaN for NaN.

    The error is that of rounding x once, plus two units in the last place.
    """
    power, excess = _split_exp(x)
    return power * (excess + 1)


def finite_max(row_max: Value) -> Value:
    """What to subtract from a row's scores. For a row with nothing visible it is 0, since -inf less -inf is NaN."""
    return where(row_max == -math.inf, 0, row_max)


def softmax_step(before: Value, row_max: Value) -> tuple[Value, Value]:
    """When a row's maximum has risen: what to subtract from its new scores, and the factor on its earlier sums."""
    shift = finite_max(row_max)
    return shift, exp_nonpositive(before - shift)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def sigmoid(x: Value) -> Value:
    small = exp_nonpositive(minimum(-x, x))
    return where(x < 0, small, 1) / (small + 1)


def tanh(x: Value) -> Value:
    """Within four units in the last place everywhere, near zero too."""
    negative = x < 0
    power, excess = _split_exp(where(negative, x, -x) * 2, extra_terms=1)
    less_one = power * excess + (power - 1)
    return where(negative, less_one, -less_one) / (less_one + 2)
