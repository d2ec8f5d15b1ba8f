"""The weights of linear layers and of norms, and the fused steps that use them."""

from typing import NamedTuple

import torch
from torch import Tensor

from anystride.core.operands import autocast_type
from anystride.dense import api as dense
from anystride.pair import autograd as fused
from anystride.pair.checks import check_tensors
from anystride.pair.problem import Settings, product_type


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        return dense.linear(x, *self, activation=activation)


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        """Parameters that are wider than x, as they are under autocast, widen it."""
        wide = x if self.weight is None else x.to(torch.promote_types(x.dtype, self.weight.dtype))
        return dense.NORM.run([wide, self.weight, self.bias], None, "layer", self.eps)


def stacked(*layers: Linear) -> Linear:
    """One layer whose result is theirs, side by side."""
    weight = torch.cat([x.weight for x in layers])
    if all(x.bias is None for x in layers):
        return Linear(weight)
    return Linear(weight, torch.cat([x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]))


def _settings(x: Tensor, norm: Norm, linear: Linear) -> Settings:
    given = {"norm_weight": norm.weight, "norm_bias": norm.bias, **linear._asdict()}
    dtype, backend = check_tensors({"x": x}, given, ("weight",), None)
    # Under autocast the next linear layer narrows the result again.
    return Settings(norm.eps, product_type(dtype, backend) if autocast_type(x.device.type) else dtype, backend)


def projected(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """linear(norm(x)), without the normalised tensor."""
    return fused.projection((x, norm.weight, norm.bias, *linear, *[None] * 6), _settings(x, norm, linear))[0]


def pair_bias(z: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """The same from (..., U, V, C) to (..., H, U, V)."""
    return fused.pair_bias((z, norm.weight, norm.bias, *linear), _settings(z, norm, linear))[0]
