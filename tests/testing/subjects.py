"""Holding an operator to the promise: float64's values and gradients, on the back end asked for, with no copy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from anystride.core.backends import use_backend
from anystride.core.tracing import trace
from anystride.testing.calls import GRADIENT
from anystride.testing.comparison import TOLERANCES
from anystride.testing.conditions import accelerators, fresh_memory_is_nan, same_draws
from anystride.testing.memory import allocations
from anystride.testing.storage import Snapshot
from anystride.testing.verify import assert_close, exact_copy, magnitude
from tests.testing.cancellation import sensitivities
from tests.testing.layouts import LAYOUTS, layouts

_LOOSEST = 0.04
"""The most that a tensor may be off by, so that 5% fails in every dtype."""
_USUAL_SENSITIVITY = 4
"""A tensor whose terms don't cancel moves by about this many times its size. The tolerances allow for that."""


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
        self,
        operands: Mapping[str, Tensor],
        gradient: Tensor | None = None,
        *,
        measure: bool = True,
        slack: float = 1,
        may_cancel: bool = False,
    ) -> None:
        """Check one call, forward and backward. The incoming gradient is random unless it is given.

        `assert_matches` gives the tolerance, and says what `slack` and `may_cancel` do to it.
        """
        devices = accelerators(operands.values())
        before = {name: Snapshot(x) for name, x in operands.items()}
        with same_draws(devices), trace() as launches, fresh_memory_is_nan():
            found, gradient = self._run(operands, gradient)
        assert {launch.backend for launch in launches} == {self.backend}, f"launches were {launches}"
        for name, snapshot in before.items():
            assert not any(snapshot.writes()), f"the memory of {name} was written to"

        assert_matches(found, self.oracle, operands, gradient, slack=slack, may_cancel=may_cancel)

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
        return differentiate(result, operands, gradient), gradient


def assert_matches(
    found: Mapping[str, Tensor],
    oracle: Callable[..., Tensor],
    operands: Mapping[str, Tensor],
    gradient: Tensor,
    *,
    slack: float = 1,
    may_cancel: bool = False,
) -> None:
    """Hold what `differentiate` gave to the oracle's in float64, each tensor on a scale of its own.

    A tensor may be off by its dtype's tolerance, times `slack`, of its largest value or of the terms that it is summed
    from. But it may never be off by over 4% of that value, unless all of it is lost in the rounding of those terms.
    `may_cancel` lifts that limit for the terms. It is for random shapes, where a tensor can be one unlucky sum.
    """
    devices = accelerators(operands.values())

    def evaluate(exact: Mapping[str, Tensor], incoming: Tensor) -> dict[str, Tensor]:
        with same_draws(devices):
            return differentiate(oracle(**exact), exact, incoming)

    exact, incoming = {name: exact_copy(x) for name, x in operands.items()}, exact_copy(gradient).detach()
    expected = evaluate(exact, incoming)
    moves = cache(partial(sensitivities, evaluate, exact, incoming))
    # A formula can be far more sensitive than a good kernel is, as a softmax at a low temperature is.
    ceiling = max(map(magnitude, (*expected.values(), incoming)))
    coarsest = max((x.dtype.to_real() for x in found.values()), key=TOLERANCES.__getitem__)
    for name, tensor in found.items():
        # A float32 mask beside float64 operands coarsens only its own gradient.
        precise = found["result"].dtype.to_real() == tensor.dtype.to_real() == torch.float64
        rounding = TOLERANCES[torch.float64 if precise else coarsest]
        tolerance, size = min(slack * rounding, _LOOSEST), magnitude(expected[name])
        if tolerance * size < magnitude(exact_copy(tensor) - expected[name]) <= slack * rounding * ceiling:
            terms = min(moves()[name] / _USUAL_SENSITIVITY, ceiling)
            if size <= rounding * terms:  # It is zero but for rounding, so no share of it means anything.
                tolerance, size = slack * rounding, terms
            else:
                size = max(size, terms if may_cancel else min(terms, size * _LOOSEST / tolerance))
        assert_close(tensor, expected[name], tolerance, name, size)


def assert_opcheck(operator, arguments, backend):
    """A compiler sees the same opaque operator on any back end, so its slow check is not repeated for `reference`."""
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    found = torch.library.opcheck(operator, arguments, test_utils=checks[: 3 if backend == "reference" else 4])
    assert set(found.values()) == {"SUCCESS"}


def _variations(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for name, tensor in tensors.items():
        for layout, arranged in layouts(tensor):
            yield f"{name} {layout}", {name: arranged}
    for layout, arrange in LAYOUTS.items():
        yield f"all {layout}", {name: y for name, x in tensors.items() if (y := arrange(x)) is not None}


def differentiate(result: Tensor, operands: Mapping[str, Tensor], gradient: Tensor) -> dict[str, Tensor]:
    """The result, and the gradient of each operand that requires one, by the names that errors use."""
    wanted = {f"gradient of {name}": x for name, x in operands.items() if x.requires_grad}
    gradients = torch.autograd.grad(result, list(wanted.values()), gradient, materialize_grads=True) if wanted else ()
    return {"result": result.detach(), **dict(zip(wanted, gradients, strict=True))}
