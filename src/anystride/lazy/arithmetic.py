"""Arithmetic on formulas that may be complex. The graph itself knows only real numbers."""

from anystride.expr.graph import Node, apply, constant

Parts = tuple[Node, ...]
"""A real formula, or a complex one's real and imaginary parts."""
ZERO = constant(0)


def both(x: Parts) -> tuple[Node, Node]:
    return x[0], x[1] if len(x) > 1 else ZERO


def add(a: Parts, b: Parts) -> Parts:
    return (a[0] + b[0],) if len(a) == len(b) == 1 else tuple(map(Node.__add__, both(a), both(b)))


def subtract(a: Parts, b: Parts) -> Parts:
    return (a[0] - b[0],) if len(a) == len(b) == 1 else tuple(map(Node.__sub__, both(a), both(b)))


def multiply(a: Parts, b: Parts) -> Parts:
    if len(a) == len(b) == 1:
        return (a[0] * b[0],)
    if len(a) + len(b) < 4:
        return tuple([x * y for x in a for y in b])
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def power(x: Parts, exponent: int) -> Parts:
    """By repeated squaring."""
    if exponent <= 0:
        return divide((constant(1),), power(x, -exponent)) if exponent else (constant(1, x[0].width),)
    result = x
    for bit in f"{exponent:b}"[1:]:
        result = multiply(result, result)
        result = multiply(result, x) if bit == "1" else result
    return result


def exp(z: Parts) -> Parts:
    magnitude = (apply("exp", z[0]),)
    return magnitude if len(z) == 1 else multiply(magnitude, turn(z[1]))


def divide(a: Parts, b: Parts) -> Parts:
    if len(b) > 1:
        scale, (x, y) = _near_one(b)
        return tuple([part * scale for part in divide(multiply(a, (x, -y)), (x * x + y * y,))])
    return tuple([x / b[0] for x in a])


def modulus(z: Parts) -> Node:
    if len(z) == 1:
        return apply("abs", z[0])
    scale, (x, y) = _near_one(z)
    return apply("sqrt", x * x + y * y) / scale


def _near_one(z: Parts) -> tuple[Node, Parts]:
    """A power of two, and a complex number times that, whose square neither overflows nor vanishes."""
    scale = apply("inverse_binade", apply("abs", z[0]) + apply("abs", z[1]))
    return scale, (z[0] * scale, z[1] * scale)


def turn(angle: Node) -> Parts:
    return apply("cos", angle), apply("sin", angle)
