"""What a back end provides for ragged batches."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from anystride.core.backends import imported_once
from anystride.core.operators import Tensors
from anystride.ragged.geometry import Geometry
from anystride.ragged.problem import Settings


class Backend(Protocol):
    def product(self, tensors: Tensors, settings: Settings) -> Tensor:
        """From the operands and their tables."""

    def run_softmax(self, tensors: Mapping[str, Tensor], geometry: Geometry, label: int) -> None:
        """Fill the last tensor: the result from the source, or the source's gradient from the result and its own."""


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.ragged import cpu

        return cpu
    from anystride.ragged import gpu

    return gpu
