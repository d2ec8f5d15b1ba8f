"""Conjugate gradients for a symmetric, positive definite operator, differentiated implicitly."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anystride.core.operators import Tensors, pull_back, push_forward, samples


@dataclass(frozen=True)
class System:
    """(alpha + A) x = b, for each entry of a batch. x and b are (..., N, D), in float32 or float64."""

    apply: Callable[[Tensor, Sequence[Tensor]], Tensor]
    """A x, from x and the tensors on which A depends."""
    alpha: float
    eps: float
    """The root mean square of the residual at which to stop, times that of b if that is less than 1."""
    max_iterations: int
    by_column: bool
    """Whether A acts on each column alone. Each is then a system of its own, however small beside the others."""

    def solve(self, b: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        solution: Tensor = _Solve.apply(self, b, *tensors)  # type: ignore[no-untyped-call]
        return solution

    def iterate(self, b: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        """Each system's b is scaled to a greatest magnitude of 1, so that no square overflows or underflows."""
        axes = (-2,) if self.by_column else (-2, -1)

        def dot(x: Tensor, y: Tensor) -> Tensor:
            return (x * y).sum(axes, keepdim=True)

        if not b.numel():
            return b.new_empty(b.shape)
        count, scale = math.prod([b.shape[axis] for axis in axes]), b.abs().amax(axes, keepdim=True)
        finite = scale.isfinite()
        residual = direction = torch.where(finite & (scale > 0), b / scale, 0).contiguous()
        x, size = torch.zeros_like(residual), dot(residual, residual)
        magnitude = (size / count).sqrt() * torch.where(finite, scale, 0)
        # The residual of a large b cannot fall to eps, and iterating far below b's rounding error gains nothing.
        relative = (self.eps / magnitude.clamp(min=1)).clamp(min=torch.finfo(b.dtype).eps / 16)
        small = size * relative**2
        for _ in range(self.max_iterations):
            if not (going := size > small).any():
                break
            image = self.apply(direction, tensors) + self.alpha * direction
            step = torch.where(going, size / dot(direction, image), 0)
            x, residual = x + step * direction, residual - step * image
            before, size = size, dot(residual, residual)
            direction = torch.where(going, residual + size / before * direction, 0)
        if not (size <= small).all():
            reached = ((size / count).sqrt() * scale)[~(size <= small)].max()
            warnings.warn(
                f"solve did not converge within {self.max_iterations} iterations: the residual is {reached:.3g}, but "
                f"eps is {self.eps:.3g}. Is the operator positive definite? A greater alpha makes it so.",
                RuntimeWarning,
                stacklevel=2,
            )
        return torch.where(finite, x * scale, math.nan)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(system: System, b: Tensor, *tensors: Tensor) -> Tensor:
        return system.iterate(b, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.system, _, *tensors = inputs
        ctx.save_for_backward(output, *tensors)
        ctx.save_for_forward(output, *tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensors:
        x, *tensors = ctx.saved_tensors
        adjoint = ctx.system.solve(gradient, tensors)
        return (
            None,
            adjoint,
            *pull_back(lambda varied: [ctx.system.apply(x, varied)], tensors, [-adjoint], ctx.needs_input_grad[2:]),
        )

    @staticmethod
    def jvp(ctx: Any, _: None, b_dot: Tensor, *tangents: Tensor | None) -> Any:
        x, *tensors = ctx.saved_tensors
        (moved,) = push_forward(lambda varied: [ctx.system.apply(x, varied)], tensors, tangents)
        return ctx.system.solve(b_dot if moved is None else b_dot - moved, tensors)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], system: System, *tensors: Tensor) -> tuple[Tensor, int]:
        solutions = [system.solve(b, rest) for b, *rest in samples(info.batch_size, axes[1:], tensors)]
        return torch.stack(solutions)[: info.batch_size], 0
