"""KeOps's symbolic differential operators. Each takes a formula f, and the variable x by which to differentiate it."""

import functools
from collections.abc import Hashable

from anystride.expr import derivatives
from anystride.expr.algebra import concat, embed, extract
from anystride.expr.graph import Node, constant, spread, total


def grad(f: Node, x: Node, cotangent: Node) -> Node:
    return derivatives.gradient(f, _key_of(x), _of_width(cotangent, f.width)) or constant(0, x.width)


def diff(f: Node, x: Node, direction: Node) -> Node:
    return derivatives.tangent(f, {_key_of(x): _of_width(direction, x.width)}) or constant(0, f.width)


def grad_matrix(f: Node, x: Node) -> Node:
    """The gradient of each entry of f, one after another."""
    return concat(*[grad(f, x, _unit(n, f.width)) for n in range(f.width)])


def divergence(f: Node, x: Node) -> Node:
    if f.width != x.width:
        raise ValueError(f"the formula has width {f.width}, but the variable's, {x.width}, is expected")
    terms = [extract(diff(f, x, _unit(n, x.width)), n, 1) for n in range(x.width)]
    return functools.reduce(Node.__add__, terms)


def laplacian(f: Node, x: Node) -> Node:
    if f.width != 1:
        raise ValueError(f"laplacian is given a width of {f.width}, but 1 is expected")
    return divergence(grad(f, x, constant(1)), x)


def trace_operator(f: Node, x: Node) -> Node:
    """The trace of the matrix of an f that is linear in x. For a scalar f it is the sum of the coefficients."""
    return total(grad(f, x, constant(1))) if f.width == 1 else divergence(f, x)


def _unit(place: int, width: int) -> Node:
    return embed(constant(1), place, width)


def _key_of(x: Node) -> Hashable:
    if x.op != "leaf":
        raise ValueError("a derivative is asked with respect to a formula, but a variable is expected")
    key: Hashable = x.detail
    return key


def _of_width(x: Node, width: int) -> Node:
    if x.width not in (1, width):
        raise ValueError(f"a derivative is applied to a width of {x.width}, but {width} is expected")
    return spread(x, width)
