"""What a back end provides for attention."""

from collections.abc import Mapping
from typing import Protocol

from anystride.attention.problem import Settings
from anystride.attention.space import Space
from anystride.core.backends import imported_once
from anystride.core.plan import Buffer, Plan


class Backend(Protocol):
    def attend(self, plan: Plan, tensors: Mapping[str, Buffer], space: Space, settings: Settings) -> None:
        """Plan forward, or backward if there is a "grad_result", over a space that isn't empty."""

    def attend_packed(self, plan: Plan, tensors: Mapping[str, Buffer], settings: Settings) -> None:
        """The same for packed sequences, whose offsets and pages it checks."""


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.attention import cpu

        return cpu
    from anystride.attention import gpu

    return gpu
