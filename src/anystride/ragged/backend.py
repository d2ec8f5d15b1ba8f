"""What a back end provides for ragged batches."""

from typing import Protocol

from anystride.core.backends import imported_once
from anystride.core.plan import Plan
from anystride.ragged.geometry import Terms


class Backend(Protocol):
    def product(self, plan: Plan, terms: Terms, padding: float | None) -> None:
        """Plan the filling of the result. The terms go by the names in `problem.TENSORS`."""

    def softmax(self, plan: Plan, terms: Terms, label: int) -> None:
        """Plan that of the last term: the result from the source, or the source's gradient from the two before it."""


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.ragged import cpu

        return cpu
    from anystride.ragged import gpu

    return gpu
