"""What a back end provides for lazy reductions."""

from collections.abc import Sequence
from typing import Protocol

from anystride.core.backends import imported_once
from anystride.core.plan import Buffer, Plan
from anystride.lazy.problem import Settings
from anystride.lazy.ranges import Blocks


class Backend(Protocol):
    def reduce(self, plan: Plan, tensors: Sequence[Buffer], blocks: Blocks | None, settings: Settings) -> None:
        """Plan one launch over a space that isn't empty. The tensors are the leaves, and then the two results.

        With blocks, the results hold an empty reduction's already.
        """

    def split(self, plan: Plan, settings: Settings, elements: int) -> tuple[int, int] | None:
        """If so many results cannot keep the machine busy: a reduced axis, and into how many parts to cut it."""


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.lazy import cpu

        return cpu
    from anystride.lazy import gpu

    return gpu
