"""Holding an operator to the promise: float64's values and gradients, on the back end asked for, with no copy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.core.backends import use_backend
from anystride.core.tracing import trace
from anystride.testing.calls import GRADIENT
from anystride.testing.comparison import TOLERANCES
from anystride.testing.conditions import accelerators, fresh_memory_is_nan, same_draws
from anystride.testing.layouts import LAYOUTS, layouts
from anystride.testing.memory import allocations
from anystride.testing.storage import Snapshot


@dataclass(frozen=True)
class Subject:
    """An operator and its oracle, both taking tensors by keyword. Those that require a gradient get theirs checked."""

    operator: Callable[..., Tensor]
    oracle: Callable[..., Tensor]
    """The plain formula. It is given contiguous float64 operands."""
    backend: str = "cpu"
    workspace: int = 0
    """The bytes that a call may allocate beyond its result and gradients."""

    def verify(
        self, operands: Mapping[str, Tensor], gradient: Tensor | None = None, *, measure: bool = True, slack: float = 1
    ) -> None:
        """Check one call, forward and backward. The incoming gradient is random unless it is given.

        `slack` multiplies the tolerance, for a call that is known to be ill-conditioned.
        """
        devices = accelerators(operands.values())
        before = {name: Snapshot(x) for name, x in operands.items()}
        with same_draws(devices), trace() as launches, fresh_memory_is_nan():
            found, gradient = self._run(operands, gradient)
        assert {launch.backend for launch in launches} == {self.backend}, f"launches were {launches}"
        for name, snapshot in before.items():
            assert not any(snapshot.writes()), f"the memory of {name} was written to"

        exact = {name: _exact(x) for name, x in operands.items()}
        with same_draws(devices):
            expected = _differentiate(self.oracle(**exact), exact, _exact(gradient).detach())
        coarsest = max((x.dtype.to_real() for x in found.values()), key=TOLERANCES.__getitem__)
        # A gradient may cancel to nothing, as the key's does if there is one key. Its rounding doesn't.
        size = max(map(_magnitude, expected.values()))
        for name, tensor in found.items():
            # A float32 mask beside float64 operands coarsens only its own gradient.
            precise = found["result"].dtype.to_real() == tensor.dtype.to_real() == torch.float64
            assert_close(tensor, expected[name], slack * TOLERANCES[torch.float64 if precise else coarsest], name, size)

        if measure and self.backend != "reference":
            assert not any(launch.copied for launch in launches), f"launches were {launches}"
            with same_draws(devices), allocations(found["result"].device) as allocated:
                again, _ = self._run(operands, gradient)
            extra = allocated.total - sum(x.nbytes for x in found.values())
            assert extra <= self.workspace, f"{extra} bytes were allocated beyond the result and gradients"
            for name, tensor in found.items():
                torch.testing.assert_close(again[name], tensor, rtol=0, atol=0, equal_nan=True)

    def verify_layouts(self, operands: Mapping[str, Tensor]) -> None:
        """Check every layout of each operand and of the incoming gradient: one at a time, and then all together."""
        with torch.no_grad():
            tensors = {**operands, GRADIENT: torch.randn_like(self.operator(**operands))}
        for description, changed in _variations(tensors):
            varied = {**tensors, **{name: x.requires_grad_(tensors[name].requires_grad) for name, x in changed.items()}}
            try:
                self.verify({name: varied[name] for name in operands}, varied[GRADIENT])
            except (AssertionError, IndexError) as error:
                raise AssertionError(f"{description}: {error}") from error

    def _run(self, operands: Mapping[str, Tensor], gradient: Tensor | None) -> tuple[dict[str, Tensor], Tensor]:
        with use_backend(self.backend):
            result = self.operator(**operands)
        if gradient is None:
            generator = torch.Generator().manual_seed(1)
            gradient = torch.randn(result.shape, dtype=result.dtype, device="cpu", generator=generator).to(
                result.device
            )
        return _differentiate(result, operands, gradient), gradient


def _magnitude(x: Tensor) -> float:
    return max(1.0, x.detach().abs().nan_to_num(0, 0, 0).max().item() if x.numel() else 0)


def assert_close(found: Tensor, expected: Tensor, tolerance: float, name: str = "result", size: float = 0) -> None:
    """Errors are measured against `size`, or else the largest expected value: rounding follows the terms of a sum."""
    bound = tolerance * (size or _magnitude(expected))
    torch.testing.assert_close(
        _exact(found), _exact(expected), rtol=0, atol=bound, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )


def _variations(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for name, tensor in tensors.items():
        for layout, arranged in layouts(tensor):
            yield f"{name} {layout}", {name: arranged}
    for layout, arrange in LAYOUTS.items():
        yield f"all {layout}", {name: y for name, x in tensors.items() if (y := arrange(x)) is not None}


def _differentiate(result: Tensor, operands: Mapping[str, Tensor], gradient: Tensor) -> dict[str, Tensor]:
    wanted = {f"gradient of {name}": x for name, x in operands.items() if x.requires_grad}
    gradients = torch.autograd.grad(result, list(wanted.values()), gradient, materialize_grads=True) if wanted else ()
    return {"result": result.detach(), **dict(zip(wanted, gradients, strict=True))}


def _exact(x: Tensor) -> Tensor:
    dtype = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
    return torch.empty(x.shape, dtype=dtype, device=x.device).copy_(x.detach()).requires_grad_(x.requires_grad)
