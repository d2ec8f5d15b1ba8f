"""The operators as contractions and PyTorch's elementwise functions: for GPUs, the reference, and DTensors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anystride.contraction.api import einsum
from anystride.core.operators import Tensors, unwatched
from anystride.dense import reference
from anystride.dense.pieces import pieces, rows_at_once
from anystride.dense.problem import Settings

_ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}


def linear(operands: Tensors, settings: Settings) -> Tensor:
    x, weight, bias = operands
    integers = not (settings.dtype.is_floating_point or settings.dtype.is_complex)
    y = einsum("...k,nk->...n", x, weight, backend="reference" if integers else settings.backend)
    activated: Tensor = _ACTIVATIONS[settings.activation](y if bias is None else y + bias)
    return activated.to(settings.dtype)


def norm(operands: Tensors, settings: Settings) -> Tensor:
    return reference.norm(operands, settings)[0].to(settings.dtype)


def gated_mlp(operands: Any, settings: Settings) -> Tensor:
    x, gate_weight, up_weight, down_weight, *of_norm = operands
    plain = settings._replace(activation="")

    def whole(rows: Tensor) -> Tensor:
        h = norm((rows, *of_norm), settings) if settings.norm else rows
        hidden = linear((h, gate_weight, None), settings) * linear((h, up_weight, None), plain)
        return linear((hidden, down_weight, None), plain)

    rows = rows_at_once(gate_weight.shape[0], settings.dtype) * (1 if x.is_cpu else 8)  # A GPU needs more to fill it.
    if not unwatched(operands) or math.prod(x.shape[:-1]) <= rows:
        return whole(x)
    result: Tensor = x.new_empty((*x.shape[:-1], down_weight.shape[0]), dtype=settings.dtype)
    for piece, out in zip(pieces(x, rows), pieces(result, rows), strict=True):
        out.copy_(whole(piece))
    return result
