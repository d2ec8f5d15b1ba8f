"""The activations, as expressions. Kernels, formulas and derivatives all come from this table."""

import math
from collections.abc import Callable

from anystride.expr.derivatives import gradient
from anystride.expr.functions import select
from anystride.expr.graph import Node, apply


def _gelu_tanh(x: Node) -> Node:
    """1 + tanh(y) is twice sigmoid(2y), which does not cancel. Beyond ±20 that is 0 or 1, and x³ must not overflow."""
    near = select(apply("less", apply("abs", x), 20), x, 0)
    gate = apply("sigmoid", near * (near * near * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * select(apply("less", apply("abs", x), 20), gate, apply("less", 0, x))


ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "relu": lambda x: select(apply("at_most", x, 0), 0, x),
    "gelu": lambda x: x * apply("normal_cdf", x),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: x * apply("sigmoid", x),
    "sigmoid": lambda x: apply("sigmoid", x),
}


def pulled_back(name: str, x: Node, grad_output: Node) -> Node:
    """The gradient of the activation's argument, which is a leaf."""
    found = gradient(ACTIVATIONS[name](x), x.detail, grad_output)
    assert found is not None
    return found
