"""The plain formulas, and the helpers that hold the dense products to them."""

import functools

import torch
import torch.nn.functional as F

import anystride
from tests.testing.subjects import Subject

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}


def randn(*shape, dtype=torch.float32, scale=1):
    return (torch.randn(shape, dtype=torch.float64) * scale).to(dtype).requires_grad_()


def matmul(backend="cpu"):
    return Subject(anystride.matmul, torch.matmul, backend)


def linear(activation=None, backend="cpu", workspace=0):
    def formula(input, weight, bias=None):
        product = input @ (weight.mT if weight.ndim == 2 else weight)
        return ACTIVATIONS[activation](product if bias is None else product + bias)

    return Subject(functools.partial(anystride.linear, activation=activation), formula, backend, workspace)


def linear_operands(rows, n, k, dtype=torch.float32):
    weight = randn(n, k, dtype=dtype, scale=max(k, 1) ** -0.5)
    return {"input": randn(*rows, k, dtype=dtype), "weight": weight, "bias": randn(n, dtype=dtype)}


def gated_mlp(activation="silu", norm=None, backend="cpu"):
    def formula(input, gate_weight, up_weight, down_weight, norm_weight=1, norm_bias=0):
        h = input - input.mean(-1, keepdim=True) if norm == "layer" else input
        h = h / (h.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm_weight + norm_bias if norm else h
        return (ACTIVATIONS[activation](h @ gate_weight.T) * (h @ up_weight.T)) @ down_weight.T

    return Subject(functools.partial(anystride.gated_mlp, activation=activation, norm=norm), formula, backend, 2**20)


def mlp_operands(rows, k=19, hidden=37, n=11, dtype=torch.float32, norm=False):
    shapes = {"gate_weight": (hidden, k), "up_weight": (hidden, k), "down_weight": (n, hidden)}
    weights = {name: randn(*shape, dtype=dtype, scale=max(shape[1], 1) ** -0.5) for name, shape in shapes.items()}
    of_norm = {name: randn(k, dtype=dtype) for name in ("norm_weight", "norm_bias") if norm}
    return {"input": randn(*rows, k, dtype=dtype), **weights, **of_norm}
