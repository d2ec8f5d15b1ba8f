"""The operands and settings of the three operators, and the layouts of their results.

linear:     activation(input weightᵀ + bias)
norm:       weight · (input - mean) / √(variance + eps) + bias, along the last axis. An "rms" norm has a mean of 0
gated_mlp:  (activation(h gate_weightᵀ) · (h up_weightᵀ)) down_weightᵀ, where h is the input or its norm
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anystride.core import backends
from anystride.core.layouts import Layout, Shape, broadcast, dense
from anystride.core.operands import FLOATING, HALF, result_type

LINEAR = ("input", "weight", "bias")
GATED_MLP = ("input", "gate_weight", "up_weight", "down_weight", "norm_weight", "norm_bias")


class Settings(NamedTuple):
    dtype: torch.dtype
    """The result's."""
    activation: str = ""
    norm: str = ""
    eps: float = 0.0
    backend: str = "cpu"
    saves: bool = False
    """Whether an MLP keeps its pre-activations. If not, and backward runs after all, that computes them again."""


_ACTIVATION = Settings._fields.index("activation")
SCHEMA = "ScalarType dtype, str activation, str norm, float eps, str backend, bool saves"


def common_type(names: Sequence[str], operands: Sequence[Any], autocast: torch.dtype | None) -> torch.dtype:
    """That of the first operand. The others match it, or are of a half type beside float32."""
    first, *others = dtypes = [(name, x.dtype) for name, x in zip(names, operands, strict=True) if x is not None]
    if first[1] not in FLOATING and all(dtype == first[1] for _, dtype in others):
        same: torch.dtype = first[1]
        return same
    narrow = HALF if first[1] == torch.float32 else ()
    return result_type({name: dtype for name, dtype in dtypes if dtype not in narrow}, autocast)


def backend_for(dtype: torch.dtype, backend: str | None, device: torch.device) -> str:
    if dtype.is_floating_point or dtype.is_complex:
        if dtype not in (*FLOATING, torch.complex64, torch.complex128):
            raise TypeError(f"input has dtype {dtype}, but a 16-, 32- or 64-bit one is expected")
        return backends.choose(backend, device)
    if backends.choose(backends.named(backend) or "reference", device) != "reference":
        raise RuntimeError(f"backend is {backends.named(backend)!r}, which cannot run this call on integers")
    return "reference"


def _shape_of(x: Any) -> Shape | None:
    return None if x is None else tuple(x.shape)


def linear_shape(operands: Sequence[Any]) -> Shape:
    """The result's, after checking that the tensors, or their layouts, fit together."""
    x, weight, bias = map(_shape_of, operands)
    assert x is not None and weight is not None
    if not x or len(weight) != 2 or x[-1] != weight[1]:
        raise ValueError(f"input and weight have shapes {x} and {weight}, but (..., K) and (N, K) are expected")
    shape = (*x[:-1], weight[0])
    if bias is not None and broadcast(bias, shape) != shape:
        raise ValueError(f"bias has shape {bias}, which does not broadcast to the result's {shape}")
    return shape


def check_norm(x: Shape, parameters: dict[str, Any]) -> None:
    if not x:
        raise ValueError("input has no axes, but (..., K) is expected")
    for name, parameter in parameters.items():
        if _shape_of(parameter) not in (None, x[-1:]):
            raise ValueError(f"{name} has shape {_shape_of(parameter)}, but {x[-1:]} is expected")


def norm_shape(operands: Sequence[Any]) -> Shape:
    x, weight, bias = operands
    check_norm(tuple(x.shape), {"weight": weight, "bias": bias})
    return tuple(x.shape)


def mlp_shapes(operands: Sequence[Any]) -> tuple[Shape, Shape]:
    """The result's and the hidden layer's."""
    x, gate, up, down = (tuple(operand.shape) for operand in operands[:4])
    check_norm(x, dict(zip(GATED_MLP[4:], operands[4:], strict=True)))
    if len(gate) != 2 or gate[1] != x[-1]:
        raise ValueError(f"gate_weight has shape {gate}, but (hidden, {x[-1]}) is expected beside an input of {x}")
    if up != gate:
        raise ValueError(f"up_weight has shape {up}, but gate_weight's, {gate}, is expected")
    if len(down) != 2 or down[1] != gate[0]:
        raise ValueError(f"down_weight has shape {down}, but (N, {gate[0]}) is expected")
    return (*x[:-1], down[0]), (*x[:-1], gate[0])


def linear_layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    """The result, and the activation's argument if there is one."""
    shape = linear_shape(operands)
    return dense(shape, settings.dtype), dense(shape if settings.activation else (0,), settings.dtype)


def unread_of_linear(needed: Sequence[bool], settings: Sequence[Any]) -> Sequence[int]:
    """Each factor is read only for the other's gradient. An activation's second derivative reads everything."""
    return () if settings[_ACTIVATION] else [*[1 - n for n in range(2) if not needed[n]], LINEAR.index("bias")]


def mlp_layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    """The result and the two pre-activations."""
    result, hidden = mlp_shapes(operands)
    return dense(result, settings.dtype), *[dense(hidden if settings.saves else (0,), settings.dtype)] * 2
