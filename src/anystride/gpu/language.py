"""The functions that kernels are written with: indices, the one loader and storer, the product, and softmax's step.

Triton 3.6 cannot return a structure that holds None, so a view never changes. Pointers into it travel beside it.
The interpreter spreads a scalar comparison as integers, so one is never combined with a mask: it is an `if`.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import triton
import triton.language as tl

from anystride.gpu.views import View

_Function = TypeVar("_Function", bound=Callable[..., object])

INFINITY, LOG2E = tl.constexpr(math.inf), tl.constexpr(math.log2(math.e))


def on_gpu(function: _Function) -> _Function:
    """Triton evaluates annotations, so all but its own types and named tuples are given as strings.

    A kernel is not compiled again for another value of its `first_program`.
    """
    return triton.jit(function, do_not_specialize=["first_program"])  # type: ignore[no-any-return]


@on_gpu
def program(first: tl.tensor, types: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(types.index) + first


@on_gpu
def indices(start: tl.tensor, count: tl.constexpr, types: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, count).to(types.index)


@on_gpu
def coordinates(number: tl.tensor, sizes: "tuple[tl.tensor, ...]") -> tuple[tl.tensor, ...]:
    """The index along each axis of a group. `number` may be a vector."""
    found: "tuple[tl.tensor, ...]" = ()
    for axis in tl.static_range(len(sizes) - 1):
        found = found + (number % sizes[axis],)
        number = number // sizes[axis]
    return found + (number,)


@on_gpu
def offset(index: "tuple[tl.tensor, ...]", strides: "tuple[tl.tensor, ...]") -> tl.tensor:
    total = index[0] * strides[0]
    for axis in tl.static_range(1, len(index)):
        total += index[axis] * strides[axis]
    return total


@on_gpu
def count(sizes: "tuple[tl.tensor, ...]", types: tl.constexpr) -> tl.tensor:
    total = tl.full((), 1, types.index)
    for axis in tl.static_range(len(sizes)):
        total *= sizes[axis]
    return total


@on_gpu
def converted(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype != dtype and (x.dtype.primitive_bitwidth == 16 or dtype.primitive_bitwidth == 16):
        x = x.to(tl.float32)  # Not every target converts between a half type and any other.
    return x.to(dtype)


@on_gpu
def load(view: View, pointers: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values, or real parts, with zeros outside."""
    return value_of(view, tl.load(pointers, inside, 0), dtype)


@on_gpu
def value_of(view: View, stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    x = converted(stored, dtype)
    if view.negated is not None:
        x = -x
    return x


@on_gpu
def load_imaginary(view: View, pointers: tl.tensor, inside: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    x = load(view, pointers + 1, inside, dtype)
    if view.conjugated is not None:
        x = -x
    return x


@on_gpu
def store(view: View, pointers: tl.tensor, inside: tl.tensor, x: tl.tensor) -> None:
    if view.negated is not None:
        x = -x
    tl.store(pointers, converted(x, view.pointer.dtype.element_ty), inside)


@on_gpu
def store_imaginary(view: View, pointers: tl.tensor, inside: tl.tensor, x: tl.tensor) -> None:
    if view.conjugated is not None:
        x = -x
    store(view, pointers + 1, inside, x)


@on_gpu
def dot_factor(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:  # Triton fails on a factor that it can trace to a narrower load, but not past a sum.
        x = tl.sum(x[:, :, None], 2)
    return x


@on_gpu
def gemm(a: tl.tensor, b: tl.tensor, total: tl.tensor, types: tl.constexpr, swapped: tl.constexpr = False) -> tl.tensor:
    """total + a b, on the matrix unit where the types allow. If `swapped`, it rounds as bᵀ aᵀ does when not."""
    a, b = dot_factor(a.to(types.factor)), dot_factor(b.to(types.factor))
    if types.precision == "tf32x3":
        a_high, b_high = _tf32(a), _tf32(b)
        left, right = ((a_high, a - a_high), (b - b_high, b_high))
        rest = tl.dot(left[0 + swapped], right[0 + swapped], input_precision="tf32")
        rest = tl.dot(left[1 - swapped], right[1 - swapped], rest, input_precision="tf32")
        # An infinite factor makes the small terms NaN. And the matrix unit's own sums are not rounded to nearest.
        total += tl.dot(a_high, b_high, tl.where(tl.abs(rest) < INFINITY, rest, 0), input_precision="tf32")
    else:
        total = tl.dot(a, b, total, input_precision=types.precision, out_dtype=types.accumulator)
    return total


@on_gpu
def _tf32(x: tl.tensor) -> tl.tensor:
    """Rounded to the digits that the matrix unit reads, unless it is NaN or could become infinite."""
    rounded = ((x.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(x) < 3.4e38, rounded, x)


@on_gpu
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a b + c, in the shape of a."""
    return tl.fma(a, tl.broadcast(a, b)[1], tl.broadcast(a, c)[1])


@on_gpu
def exp(x: tl.tensor) -> tl.tensor:
    """Unlike `tl.exp`, it gains from `Types.flushes`."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * LOG2E)


@on_gpu
def carry(sums: tl.tensor, total: tl.tensor, step: tl.tensor, types: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Every eight steps of a long loop, from step 0 on: move the sums into the total, but for what that rounds away.

    The error then does not grow with the loop's length. The whole sum is sums + total.
    """
    if types.long:  # noqa: SIM102
        if step % 8 == 0:
            rounded = total + sums
            taken = rounded - total
            error = (total - (rounded - taken)) + (sums - taken)
            sums, total = tl.where(error == error, error, 0), rounded
    return sums, total


@on_gpu
def with_carried(sums: tl.tensor, total: tl.tensor, types: tl.constexpr) -> tl.tensor:
    if types.long:
        sums += total
    return sums


@on_gpu
def rescaled(total: tl.tensor, factor: tl.tensor, types: tl.constexpr) -> tl.tensor:
    """A total that `carry` never uses stays a constant, which takes no registers."""
    if types.long:
        total *= factor
    return total


@on_gpu
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores, so that a row of -inf has weights of 0."""
    return tl.where(row_max == -INFINITY, 0, row_max)


@on_gpu
def softmax_step(scores: tl.tensor, row_max: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one more block of each row: its weights, the factor on all that was summed before, and the new maximum.

    NaN never becomes the maximum. It reaches the sums through its own weight.
    """
    higher = tl.max(scores, 1).to(row_max.dtype)
    higher = tl.where(higher > row_max, higher, row_max)
    shift = finite_max(higher)
    return exp(scores - shift[:, None]), exp(row_max - shift), higher


@on_gpu
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))
