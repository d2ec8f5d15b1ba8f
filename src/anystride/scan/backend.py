"""What the scans need of a back end. Only the CPU has one."""

from typing import Any, Protocol

from torch import Tensor

from anystride.core.backends import imported_once
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.scan.problem import Convolution, Recurrence


class Backend(Protocol):
    """The first four are planning functions, as `Definition` takes them."""

    def recur(self, plan: Plan, operands: Buffers, results: Buffers, settings: Recurrence) -> None: ...

    def recur_backward(
        self, plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, wanted: Buffers, settings: Recurrence
    ) -> None: ...

    def convolve(self, plan: Plan, operands: Buffers, results: Buffers, settings: Convolution) -> None: ...

    def convolve_backward(
        self, plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, wanted: Buffers, settings: Convolution
    ) -> None: ...

    def update(self, tensors: list[Any], backend: object, softplus: object) -> Tensor | None:
        """`selective_state_update`, if it can be taken a short way."""


@imported_once
def backend_named(name: str) -> Backend:
    from anystride.scan import cpu

    return cpu
