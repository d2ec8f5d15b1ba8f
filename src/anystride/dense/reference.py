"""The operators and their gradients in plain PyTorch: the specification, and the source of higher derivatives."""

from collections.abc import Sequence

from torch import Tensor

from anystride.core.operands import upcast
from anystride.core.operators import Tensors
from anystride.dense.activations import ACTIVATIONS, pulled_back
from anystride.dense.problem import Settings
from anystride.expr.graph import Node, leaf
from anystride.expr.reference import evaluate

_X, _GRADIENT = leaf(0, 1), leaf(1, 1)


def _at(formula: Node, *leaves: Tensor) -> Tensor:
    return evaluate([formula], [x[..., None] for x in leaves], leaves[0].dtype, leaves[0].device)[0][..., 0]


def _activated(name: str, x: Tensor) -> Tensor:
    return _at(ACTIVATIONS[name](_X), x) if name else x


def _through(name: str, x: Tensor, gradient: Tensor) -> Tensor:
    return _at(pulled_back(name, _X, _GRADIENT), x, gradient) if name else gradient


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _outer(gradient: Tensor, x: Tensor) -> Tensor:
    """A weight's gradient."""
    return gradient[None].flatten(0, -2).mT @ x[None].flatten(0, -2)


def _summed(gradient: Tensor, operand: Tensor | None) -> Tensor | None:
    return None if operand is None else gradient.sum_to_size(operand.shape)


def linear(operands: Tensors, settings: Settings) -> Tensors:
    x, weight, bias = upcast(operands, settings.dtype)
    before = _affine(x @ weight.mT, None, bias)
    return _activated(settings.activation, before), before if settings.activation else None


def linear_gradients(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    x, weight, bias, g = upcast([*operands, grad_output], settings.dtype)
    if settings.activation:
        g = _through(settings.activation, _affine(x @ weight.mT, None, bias), g)
    return g @ weight, _outer(g, x), _summed(g, bias)


def _standardised(x: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """And the factor that made it so."""
    x = x - x.mean(-1, keepdim=True) if settings.norm == "layer" else x
    factor = (x.square().mean(-1, keepdim=True) + settings.eps).rsqrt()
    return x * factor, factor


def norm(operands: Tensors, settings: Settings) -> Sequence[Tensor]:
    x, weight, bias = upcast(operands, settings.dtype)
    return [_affine(_standardised(x, settings)[0], weight, bias)]


def norm_gradients(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    x, weight, bias, g = upcast([*operands, grad_output], settings.dtype)
    (unit, factor), d_unit = _standardised(x, settings), _affine(g, weight, None)
    d_x = d_unit - unit * (d_unit * unit).mean(-1, keepdim=True)
    d_x = d_x - d_unit.mean(-1, keepdim=True) if settings.norm == "layer" else d_x
    return d_x * factor, _summed(g * unit, weight), _summed(g, bias)


def gated_mlp(operands: Tensors, settings: Settings) -> Tensors:
    x, gate_weight, up_weight, down_weight, *of_norm = upcast(operands, settings.dtype)
    h = norm([x, *of_norm], settings)[0] if settings.norm else x
    gate, up = h @ gate_weight.mT, h @ up_weight.mT
    result = (_activated(settings.activation, gate) * up) @ down_weight.mT
    return (result, gate, up) if settings.saves else (result, None, None)


def gated_mlp_gradients(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    x, gate_weight, up_weight, down_weight, *of_norm, g = upcast([*operands, grad_output], settings.dtype)
    h = norm([x, *of_norm], settings)[0] if settings.norm else x
    gate, up, d_hidden = h @ gate_weight.mT, h @ up_weight.mT, g @ down_weight
    activated = _activated(settings.activation, gate)
    d_gate, d_up = _through(settings.activation, gate, d_hidden * up), d_hidden * activated
    d_h = d_gate @ gate_weight + d_up @ up_weight
    d_x, *d_norm = norm_gradients([x, *of_norm], d_h, settings) if settings.norm else (d_h, None, None)
    return d_x, _outer(d_gate, h), _outer(d_up, h), _outer(g, activated * up), *d_norm
