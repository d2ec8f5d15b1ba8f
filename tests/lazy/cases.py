"""Holding a reduction to dense float64 PyTorch."""

import torch

from anystride import LazyTensor
from tests.testing.subjects import Subject


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else None).to(dtype).requires_grad_()


def points(M=37, N=53, D=3, C=2, batch=(), dtype=torch.float32):
    shapes = {"x": (*batch, M, 1, D), "y": (*batch, 1, N, D), "b": (*batch, 1, N, C), "p": (1,)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}


def distance(x, y):
    squares = (x - y) ** 2
    return squares.sum(-1) if isinstance(squares, LazyTensor) else squares.sum(-1, keepdim=True)


def gaussian(x, y, b, p):
    return (-distance(x, y) * (p * p + 0.1) / x.shape[-1]).exp() * b


def subject(formula, lazily=lambda f: f.sum(-2), densely=None, backend="cpu", workspace=200):
    """The formula and the reduction are written once, for both kinds of tensor, unless `densely` is given."""
    return Subject(
        lambda **x: lazily(formula(**{name: LazyTensor(y) for name, y in x.items()})),
        lambda **x: (densely or lazily)(formula(**x)),
        backend,
        workspace,
    )


def check(formula, operands, *reductions, backend="cpu", slack=1):
    subject(formula, *reductions, backend=backend).verify(operands, measure=False, slack=slack)
