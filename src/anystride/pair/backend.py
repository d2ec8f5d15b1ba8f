"""What a back end provides for the pair operators."""

from collections.abc import Mapping
from typing import Protocol

from anystride.core.backends import imported_once
from anystride.core.plan import Buffer, Plan
from anystride.pair.problem import Settings


class Backend(Protocol):
    def project(self, plan: Plan, tensors: Mapping[str, Buffer], settings: Settings, adds: bool) -> None:
        """Plan a projection that isn't empty, or its backward if there is a "grad_result".

        Backward adds to the parameters' gradients, and fills the mask's. It fills the sources' too, or adds to them.
        Forward's result, if it was kept, may save it a product.
        """


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.pair import cpu

        return cpu
    from anystride.pair import gpu

    return gpu
