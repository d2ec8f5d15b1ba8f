"""Comparing a result with a more exact one, for the benchmarks and the tests."""

import torch
from torch import Tensor


def assert_close(found: Tensor, expected: Tensor, tolerance: float, name: str = "result", size: float = 0) -> None:
    """Errors are measured against the largest expected value, however small. Give the `size` of terms that cancel."""
    # Below the smallest normal number, a dtype's steps get no finer.
    underflow = torch.finfo(found.dtype).tiny if found.is_floating_point() or found.is_complex() else 0
    bound = tolerance * max(size or magnitude(expected), underflow)
    torch.testing.assert_close(
        exact_copy(found), exact_copy(expected), rtol=0, atol=bound, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )


def magnitude(x: Tensor) -> float:
    """The largest finite absolute value, or 0."""
    return float(x.detach().abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0


def exact_copy(x: Tensor) -> Tensor:
    """Contiguous, and in double precision unless it holds integers."""
    dtype = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    return torch.empty(x.shape, dtype=dtype, device=x.device).copy_(x.detach()).requires_grad_(x.requires_grad)
