"""Elementary functions over their whole range, to a few units in the last place, with IEEE's infinities and NaN.

Polynomials are Taylor series, economised where that pays, and worked out on first use. The C library is called, lane
by lane, only for sines of angles past a million, for powers in float64, and for remainders.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy
import torch
from numpy.polynomial import Chebyshev, Polynomial

from anystride.jit.control import Var, loop, when
from anystride.jit.elementary import FORMATS, coefficients_of_exp2, exp_nonpositive, sqrt, tanh
from anystride.jit.foreign import call
from anystride.jit.function import current
from anystride.jit.values import Number, Value, any_lane, clamp, constant, lift, maximum, minimum, where
from anystride.jit.views import local

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525")
_REDUCIBLE = 1e6


def _parts(number: Fraction, *bits: int) -> list[float]:
    """A number as a sum of floats with so many bits after the point, and a last one for the rest."""
    parts = []
    for places in bits:
        parts.append(Fraction(math.floor(number * 2**places), 2**places))
        number -= parts[-1]
    return [*map(float, parts), float(number)]


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = lift(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@functools.cache
def _economised(taylor: tuple[float, ...], reach: float, terms: int) -> list[float]:
    fitted = Polynomial(taylor).convert(kind=Chebyshev, domain=[0, reach]).truncate(terms)
    return [float(x) for x in fitted.convert(kind=Polynomial).coef]


def _by_type(x: Value, single: int, double: int) -> int:
    return single if x.dtype == torch.float32 else double


def _sign_bit(x: Value) -> Value:
    return x.bits_as(FORMATS[x.dtype].integer) & -(1 << (8 * x.dtype.itemsize - 1))


def _flipped(x: Value, sign_bit: Value) -> Value:
    return (x.bits_as(sign_bit.dtype) ^ sign_bit).bits_as(x.dtype)


def absolute(x: Value) -> Value:
    return _flipped(x, _sign_bit(x))


def inverse_binade(x: Value) -> Value:
    """The normal power of two that brings a positive number nearest to [1, 2)."""
    form, tiny = FORMATS[x.dtype], torch.finfo(x.dtype).tiny
    exponent = clamp(x, tiny, 1 / tiny).bits_as(form.integer) >> form.mantissa_bits
    return (2 * form.exponent_bias - exponent << form.mantissa_bits).bits_as(x.dtype)


def rint(x: Value) -> Value:
    """To the nearest integer, ties to even. Baseline x86-64 has no instruction for it."""
    whole, size = 2.0 ** FORMATS[x.dtype].mantissa_bits, absolute(x)
    return _flipped(where(size < whole, (size + whole) - whole, size), _sign_bit(x))


def floor(x: Value) -> Value:
    nearest = rint(x)
    return where(nearest > x, nearest - 1, nearest)


def exp(x: Value) -> Value:
    """Results under 1.5 times the least normal number are 0: many processors are slow on subnormal ones."""
    form, ln2 = FORMATS[x.dtype], math.log(2)
    x = clamp(x, (1 - form.exponent_bias) * ln2, (form.exponent_bias + 1.4) * ln2)
    # The power is half of 2**n, which lets n reach one past the greatest exponent.
    rounder = 1.5 * 2.0**form.mantissa_bits + form.exponent_bias - 1
    rounded = x * (1 / ln2) + rounder
    n, (high, low) = rounded - rounder, _parts(_LN2, _by_type(x, 15, 40))
    # Float32's ln 2 happens to be close enough, at 2 units in the last place, if its product is not rounded.
    in_one_step = x.dtype == torch.float32 and current().target.name != "baseline"
    rest = x - n * ln2 if in_one_step else x - n * high - n * low
    doubled: list[float] = [2.0, *(2 * c / ln2 ** (k + 1) for k, c in enumerate(coefficients_of_exp2(form.terms)))]
    return _horner(rest, doubled) * (rounded.bits_as(form.integer) << form.mantissa_bits).bits_as(x.dtype)


def log(x: Value) -> Value:
    """x = 2**n · (1 + f) with |f| small, and log(1 + f) = 2 atanh(f / (2 + f))."""
    form = FORMATS[x.dtype]
    subnormal, one = x < torch.finfo(x.dtype).tiny, form.exponent_bias << form.mantissa_bits
    root_of_half = one - round((2 - math.sqrt(2)) * 2**form.mantissa_bits)
    bits = where(subnormal, x * 2.0**form.mantissa_bits, x).bits_as(form.integer) + (one - root_of_half)
    n = (bits >> form.mantissa_bits).to(torch.int32).to(x.dtype, signed=True) - form.exponent_bias
    n = where(subnormal, n - form.mantissa_bits, n)
    f = ((bits & (2**form.mantissa_bits - 1)) + root_of_half).bits_as(x.dtype) - 1
    s, (high, low) = f / (f + 2), _parts(_LN2, _by_type(x, 15, 40))
    rest = s * s * _horner(s * s, [2 / (2 * k + 3) for k in range(_by_type(x, 4, 10))])
    ordinary = n * high + (f - (s * (f - rest) - n * low))
    return where(x > 0, where(x < math.inf, ordinary, x), where(x == 0, constant(-math.inf, x.dtype), math.nan))


def log1p(x: Value) -> Value:
    """The factor undoes the rounding of 1 + x."""
    near = x + 1
    return where(near == 1, x, log(near) * where(near == math.inf, 1, x / (near - 1)))


def log1p_of_fraction(x: Value) -> Value:
    """For x from 0 to 1, or NaN. It is 2 atanh(x / (2 + x)), which needs no reduction there."""
    s, series = x / (x + 2), _economised(tuple(2 / (2 * k + 3) for k in range(24)), 1 / 9, _by_type(x, 4, 10))
    return s * (2 + s * s * _horner(s * s, series))


def expm1(x: Value) -> Value:
    """Near 0 it is 2 t / (1 - t), with t = tanh(x / 2)."""
    t = tanh(x * 0.5)
    return where(absolute(x) < 1, (t + t) / (1 - t), exp(x) - 1)


def fmod(x: Value, y: Value) -> Value:
    return _from_library("fmod", x, y)


def sin(x: Value) -> Value:
    return _sine(x, 0, "sin")


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def _sine(x: Value, quarter_turns: int, name: str) -> Value:
    """The angle is reduced in float64, by parts of π/2 whose multiples are exact."""
    rounder, r = 1.5 * 2**52, x.to(torch.float64)
    rounded = r * (2 / math.pi) + rounder
    for part in _parts(_PI / 2, *(32, 65)[: _by_type(x, 1, 2)]):
        r = r - (rounded - rounder) * part
    r, quadrant = r.to(x.dtype), rounded.bits_as(torch.int64).to(FORMATS[x.dtype].integer) + quarter_turns
    z, terms = r * r, range(1, _by_type(x, 5, 9))
    sine = r + r * z * _horner(z, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    cosine = 1 + z * _horner(z, [(-1) ** k / math.factorial(2 * k) for k in (*terms, terms.stop)])
    result = Var(_flipped(where((quadrant & 1) != 0, cosine, sine), quadrant >> 1 << (8 * x.dtype.itemsize - 1)))
    with when(any_lane(absolute(x) > _REDUCIBLE)):
        result.value = where(absolute(x) > _REDUCIBLE, _from_library(name, x), result.value)
    return result.value


def _from_library(name: str, *arguments: Value) -> Value:
    lanes, dtype = arguments[0].lanes, arguments[0].dtype
    numbers = local(torch.float64, len(arguments), lanes)
    for n, argument in enumerate(arguments):
        numbers.at(n).write(argument.to(torch.float64))
    for lane in loop(0, lanes):
        scalars = [numbers.get(n, lane) for n in range(len(arguments))]
        numbers.set((0, lane), call(name, *scalars, returns=torch.float64))
    return numbers.read(lanes).to(dtype)


def atan2(y: Value, x: Value) -> Value:
    across, up = absolute(x), absolute(y)
    small, large = minimum(across, up), maximum(across, up)
    t = where(large == 0, 0, where(small == large, 1, small / large))
    far = t > math.tan(math.pi / 8)
    t = where(far, (t - 1) / (t + 1), t)
    series = _economised(tuple((-1) ** (k + 1) / (2 * k + 3) for k in range(24)), 0.172, _by_type(x, 5, 11))
    angle = t + t * t * t * _horner(t * t, series)
    angle = where(far, angle + math.pi / 4, angle)
    angle = where(up > across, math.pi / 2 - angle, angle)
    angle = _flipped(where(_sign_bit(x) != 0, math.pi - angle, angle), _sign_bit(y))
    return where(x == x, where(y == y, angle, y), x)


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@functools.cache
def _scaled_erfc(degree: int) -> list[float]:
    """exp(x²) erfc(x) for x from 1 to 6, as a polynomial in (12 / x - 7) / 5."""

    def exact(u: float) -> float:
        x = 12 / (5 * u + 7)
        return math.exp(x * x) * math.erfc(x)

    fitted = Chebyshev.interpolate(numpy.vectorize(exact), degree)
    return [float(x) for x in fitted.convert(kind=Polynomial).coef]


def erf(x: Value) -> Value:
    taylor = tuple(2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(22))
    near, size = x * _horner(x * x, _economised(taylor, 1.0, _by_type(x, 7, 13))), minimum(6, absolute(x))
    far = 1 - exp(-size * size) * _horner(2.4 / size - 1.4, _scaled_erfc(_by_type(x, 8, 24)))
    return where(size < 1, near, _flipped(far, _sign_bit(x)))


@functools.cache
def _log_scaled_tail() -> list[float]:
    """log Φ(-t) + t² / 2 for t from 0 to 6, fitted most closely where Φ(-t) is large."""
    t = numpy.linspace(0, 6, 400)
    tail = numpy.vectorize(math.erfc)(t * math.sqrt(0.5)) / 2
    return [float(x) for x in Polynomial.fit(t, numpy.log(tail) + t * t / 2, 9, w=tail**0.75).convert().coef]


def normal_cdf(x: Value) -> Value:
    """Φ(x), to a few units in the last place of 1. In float32 it is cheaper than `erf`, and keeps five digits to -4."""
    if x.dtype == torch.float64:
        return 0.5 * erf(x * math.sqrt(0.5)) + 0.5
    tail = exp_nonpositive(_horner(minimum(6, absolute(x)), _log_scaled_tail()) - 0.5 * x * x)
    return where(x < 0, tail, 1 - tail)


def power(x: Value, y: Value) -> Value:
    if x.dtype == torch.float64:
        return _from_library("pow", x, y)
    size: Number = exp(log(absolute(x).to(torch.float64)) * y.to(torch.float64)).to(x.dtype)
    size = where(y == 0, 1, where(absolute(x) == 1, 1, size))
    signed = where(rint(y * 0.5) * 2 == y, size, _flipped(size, _sign_bit(x)))
    fractional = where(x < 0, where(x == -math.inf, size, math.nan), size)
    return where(rint(y) == y, signed, fractional)
