"""The plain formula, and the helper that holds `einsum` to it."""

import torch

import anystride
from tests.testing.subjects import Subject


def randn(*shape, dtype=torch.float32):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide).to(dtype).requires_grad_()


def operands_for(equation, sizes, dtype=torch.float32):
    terms = equation.partition("->")[0].split(",")
    return {f"x{n}": randn(*(sizes[label] for label in term), dtype=dtype) for n, term in enumerate(terms)}


def formula(equation, *operands):
    dtype = torch.complex128 if any(x.is_complex() for x in operands) else torch.float64
    return torch.einsum(equation, *(x.to(dtype) for x in operands))


def subject(equation, backend="cpu", workspace=0):
    return Subject(
        lambda **operands: anystride.einsum(equation, *operands.values()),
        lambda **operands: formula(equation, *operands.values()),
        backend,
        workspace,
    )
