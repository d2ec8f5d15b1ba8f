"""Functions and structure that are made of the primitives, and so need no kernel or derivative of their own."""

import functools
import math
from collections.abc import Sequence

from anystride.expr.functions import select
from anystride.expr.graph import Node, Places, apply, constant, gather, iota, scatter, spread, total


def step(x: Node) -> Node:
    return apply("at_most", 0, x)


def relu(x: Node) -> Node:
    return select(apply("less", x, 0), 0, x)


def at_least(x: Node, low: Node) -> Node:
    return select(apply("less", x, low), low, x)


def at_most(x: Node, high: Node) -> Node:
    return select(apply("less", high, x), high, x)


def mod(x: Node, modulus: Node, offset: Node) -> Node:
    return x - modulus * apply("floor", (x - offset) / modulus)


def rounded(x: Node, digits: int) -> Node:
    return apply("round", x * 10.0**digits) / 10.0**digits


def sinxdivx(x: Node) -> Node:
    """Near 0 it is a series, so that no derivative cancels."""
    near = apply("less", apply("abs", x), 0.5)
    small, large = select(near, x, 0), select(near, 1, x)
    series = functools.reduce(
        lambda rest, k: 1 - rest * (small * small) / (2 * k * (2 * k + 1)), range(7, 0, -1), constant(1)
    )
    return select(near, series, apply("sin", large) / large)


def one_hot(x: Node, width: int) -> Node:
    if x.width != 1:
        raise ValueError(f"one_hot is given a width of {x.width}, but 1 is expected")
    return apply("equal", iota(width), apply("round", x))


def bspline(knots: Node, x: Node, order: int) -> Node:
    """The B-splines of this order at x, by the Cox-de Boor recursion. A span between equal knots adds nothing."""
    if x.width != 1 or not 0 <= order <= knots.width - 2:
        raise ValueError(
            f"bspline is given {knots.width} knots, points of width {x.width} and the order {order}, but a width of 1 "
            f"and an order from 0 to {knots.width - 2} are expected"
        )
    count = knots.width - 1
    values = apply("at_most", extract(knots, 0, count), x) * apply("less", x, extract(knots, 1, count))
    for k in range(1, order + 1):
        starts, ends = extract(knots, 0, count), extract(knots, k, count)
        apart = apply("less", starts, ends)
        rising = select(apart, (x - starts) / select(apart, ends - starts, 1), 0) * values
        count -= 1
        values = extract(rising, 0, count) + extract(values - rising, 1, count)
    return values


def extract(x: Node, start: int, count: int, stride: int = 1) -> Node:
    return gather(x, Places(start, ((count, stride),)))


def embed(x: Node, start: int, width: int, stride: int = 1) -> Node:
    return scatter(x, Places(start, ((x.width, stride),)), width)


def concat(*parts: Node) -> Node:
    width, start, result = sum(x.width for x in parts), 0, constant(0)
    for part in parts:
        result, start = result + embed(part, start, width), start + part.width
    return result


def interleave(real: Node, imaginary: Node) -> Node:
    width = max(real.width, imaginary.width)
    return embed(spread(real, width), 0, 2 * width, 2) + embed(spread(imaginary, width), 1, 2 * width, 2)


def deinterleave(x: Node) -> tuple[Node, Node]:
    if x.width % 2:
        raise ValueError(f"a formula has width {x.width}, but an even one is expected for complex numbers")
    return extract(x, 0, x.width // 2, 2), extract(x, 1, x.width // 2, 2)


def tensordot(
    a: Node,
    b: Node,
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    a_summed: Sequence[int],
    b_summed: Sequence[int],
    order: Sequence[int] | None = None,
) -> Node:
    """As NumPy's, on vectors that stand for row-major arrays. The result's axes are then taken in `order`."""
    for x, shape, summed in ((a, a_shape, a_summed), (b, b_shape, b_summed)):
        if math.prod(shape) != x.width or min([1, *shape]) < 1:
            raise ValueError(f"a formula has width {x.width}, but one of shape {tuple(shape)} is expected")
        if len(set(summed)) != len(summed) or not set(summed) <= set(range(len(shape))):
            raise ValueError(f"the summed axes are {tuple(summed)}, but distinct axes of {tuple(shape)} are expected")
    if [a_shape[n] for n in a_summed] != [b_shape[n] for n in b_summed]:
        raise ValueError(f"the summed axes of {tuple(a_shape)} and {tuple(b_shape)} are expected to have equal sizes")
    a_strides, b_strides = ([math.prod(x[n + 1 :]) for n in range(len(x))] for x in (a_shape, b_shape))
    free = [(size, a_strides[n], 0) for n, size in enumerate(a_shape) if n not in a_summed]
    free += [(size, 0, b_strides[n]) for n, size in enumerate(b_shape) if n not in b_summed]
    if order is not None:
        if sorted(order) != list(range(len(free))):
            raise ValueError(f"the order is {tuple(order)}, but a permutation of {len(free)} axes is expected")
        free = [free[n] for n in order]
    axes = [*free, *[(a_shape[m], a_strides[m], b_strides[n]) for m, n in zip(a_summed, b_summed, strict=True)]]
    left, right = (
        gather(x, Places(0, tuple([(axis[0], axis[side]) for axis in axes]))) for side, x in ((1, a), (2, b))
    )
    width = math.prod([size for size, _, _ in free])
    products = left * right
    return (
        products
        if products.width == width
        else scatter(products, Places(0, ((width, 1), (products.width // width, 0))), width)
    )


def matvecmult(matrix: Node, vector: Node) -> Node:
    return tensordot(matrix, vector, (max(matrix.width // vector.width, 1), vector.width), (vector.width,), (1,), (0,))


def vecmatmult(vector: Node, matrix: Node) -> Node:
    return tensordot(vector, matrix, (vector.width,), (vector.width, max(matrix.width // vector.width, 1)), (0,), (0,))


def kron(a: Node, b: Node, a_shape: Sequence[int], b_shape: Sequence[int]) -> Node:
    if len(a_shape) != len(b_shape):
        raise ValueError(
            f"the shapes are {tuple(a_shape)} and {tuple(b_shape)}, but equal numbers of axes are expected"
        )
    return tensordot(a, b, a_shape, b_shape, (), (), [n + k for n in range(len(a_shape)) for k in (0, len(a_shape))])


def weighted_square_norm(weights: Node, x: Node) -> Node:
    """The weights are a number, a diagonal, or a whole matrix."""
    if weights.width in (1, x.width):
        return total(weights * (x * x))
    if weights.width != x.width**2:
        raise ValueError(f"the weights have width {weights.width}, but 1, {x.width} or {x.width**2} is expected")
    return total(x * matvecmult(weights, x))
