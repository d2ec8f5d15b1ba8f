"""The elementwise functions. A row gives one its reference, CPU and Triton forms, its cost and its derivatives.

Each rounds its own result, and is never fused with its neighbours. So an expression has the same bits at a point in
every kernel that evaluates it, and f - max f is exactly 0 there, however large f is.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride import jit
from anystride.expr.graph import Node, Operand, apply
from anystride.jit import Value, transcendental
from anystride.jit.values import rounded_add, rounded_mul, rounded_sub


class Function(NamedTuple):
    reference: Callable[..., Tensor]
    cpu: Callable[..., Value]
    triton: str
    """An expression, with a numbered field for each argument's name."""
    cost: int
    """In vector instructions."""
    derivatives: tuple[Callable[..., Node] | None, ...] = ()
    """For each argument: from a factor g, the function's value and the arguments, g times the partial derivative."""


def select(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return apply("select", condition, chosen, otherwise)


def _comparison(compare: Callable[..., Any], symbol: str) -> Function:
    def reference(a: Tensor, b: Tensor) -> Tensor:
        truth: Tensor = compare(a, b)
        return truth.to(a.dtype)

    def cpu(a: Value, b: Value) -> Value:
        return jit.where(compare(a, b), jit.constant(1, a.dtype), 0)

    return Function(reference, cpu, f"({{0}} {symbol} {{1}}).to({{0}}.dtype)", 2)


def _inverse_root_of_one_less_square(x: Node) -> Node:
    return 1 / apply("sqrt", (1 - x) * (1 + x))


def _inverse_binade(x: Tensor) -> Tensor:
    tiny = torch.finfo(x.dtype).tiny
    return x.clamp(tiny, 1 / tiny).log2().floor().neg().exp2()


def sign(x: Node) -> Node:
    return apply("less", 0, x) - apply("less", x, 0)


FUNCTIONS: dict[str, Function] = {
    "add": Function(torch.add, rounded_add, "{0} + {1}", 1, (lambda g, *_: g, lambda g, *_: g)),
    "sub": Function(torch.sub, rounded_sub, "{0} - {1}", 1, (lambda g, *_: g, lambda g, *_: -g)),
    "mul": Function(torch.mul, rounded_mul, "{0} * {1}", 1, (lambda g, _, a, b: g * b, lambda g, _, a, b: g * a)),
    "div": Function(
        torch.div, operator.truediv, "divide({0}, {1})", 8, (lambda g, _, a, b: g / b, lambda g, y, a, b: -(g / b) * y)
    ),
    "neg": Function(torch.neg, operator.neg, "{0} * -1", 1, (lambda g, *_: -g,)),
    "square": Function(torch.square, lambda x: rounded_mul(x, x), "{0} * {0}", 1, (lambda g, _, x: (g * 2) * x,)),
    "abs": Function(torch.abs, transcendental.absolute, "tl.abs({0})", 1, (lambda g, _, x: g * sign(x),)),
    "sqrt": Function(torch.sqrt, jit.sqrt, "root({0})", 10, (lambda g, _, x: g * 0.5 * apply("rsqrt", x),)),
    "rsqrt": Function(  # It is 0 at 0, as in KeOps, so that a norm has a gradient there.
        lambda x: torch.where(x == 0, 0, x.rsqrt()),
        lambda x: jit.where(x == 0, 0, 1 / jit.sqrt(x)),
        "tl.where({0} == 0, 0, 1 / root({0}))",
        20,
        (lambda g, y, x: g * -0.5 * y * y * y,),
    ),
    "exp": Function(torch.exp, transcendental.exp, "tl.exp({0})", 13, (lambda g, y, x: g * y,)),
    "log": Function(torch.log, transcendental.log, "tl.log({0})", 32, (lambda g, _, x: g / x,)),
    "xlogx": Function(
        lambda x: torch.xlogy(x, x),
        lambda x: jit.where(x == 0, 0, x * transcendental.log(x)),
        "tl.where({0} == 0, 0, {0} * tl.log({0}))",
        35,
        (lambda g, _, x: g * (apply("log", x) + 1),),
    ),
    "pow": Function(
        torch.pow,
        transcendental.power,
        "libdevice.pow({0}, {1})",
        130,
        (
            lambda g, _, x, n: g * select(n, n * apply("pow", x, n - 1), 0),
            lambda g, y, x, n: g * y * apply("log", select(x, x, 1)),
        ),
    ),
    "sin": Function(torch.sin, transcendental.sin, "tl.sin({0})", 35, (lambda g, _, x: g * apply("cos", x),)),
    "cos": Function(torch.cos, transcendental.cos, "tl.cos({0})", 35, (lambda g, _, x: -g * apply("sin", x),)),
    "asin": Function(
        torch.asin,
        transcendental.asin,
        "libdevice.asin({0})",
        60,
        (lambda g, _, x: g * _inverse_root_of_one_less_square(x),),
    ),
    "acos": Function(
        torch.acos,
        transcendental.acos,
        "libdevice.acos({0})",
        60,
        (lambda g, _, x: -g * _inverse_root_of_one_less_square(x),),
    ),
    "atan2": Function(
        torch.atan2,
        transcendental.atan2,
        "libdevice.atan2({0}, {1})",
        50,
        (lambda g, _, y, x: g * x / (x * x + y * y), lambda g, _, y, x: -g * y / (x * x + y * y)),
    ),
    "tanh": Function(torch.tanh, jit.tanh, "libdevice.tanh({0})", 26, (lambda g, y, x: g * (1 - y * y),)),
    "sigmoid": Function(
        torch.sigmoid,
        lambda x: 1 / (1 + transcendental.exp(-x)),
        "sigmoid({0})",
        23,
        (lambda g, y, x: g * y * (1 - y),),
    ),
    "erf": Function(
        torch.erf,
        transcendental.erf,
        "tl.erf({0})",
        45,
        (lambda g, _, x: g * (2 / math.sqrt(math.pi)) * apply("exp", -(x * x)),),
    ),
    "normal_cdf": Function(
        torch.special.ndtr,
        transcendental.normal_cdf,
        "0.5 * tl.erf({0} * 0.7071067811865476) + 0.5",
        25,
        (lambda g, _, x: g * (1 / math.sqrt(2 * math.pi)) * apply("exp", x * x * -0.5),),
    ),
    "floor": Function(torch.floor, transcendental.floor, "tl.floor({0})", 8),
    "round": Function(torch.round, transcendental.rint, "libdevice.nearbyint({0})", 6),
    "inverse_binade": Function(_inverse_binade, transcendental.inverse_binade, "inverse_binade({0})", 5),
    "less": _comparison(operator.lt, "<"),
    "at_most": _comparison(operator.le, "<="),
    "equal": _comparison(operator.eq, "=="),
    "select": Function(
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda c, a, b: jit.where(c != 0, a, b),
        "tl.where({0} != 0, {1}, {2})",
        2,
        (None, lambda g, _, c, a, b: select(c, g, 0), lambda g, _, c, a, b: select(c, 0, g)),
    ),
}
