"""What a back end provides for lazy reductions."""

from collections.abc import Sequence
from typing import Protocol

from anystride.core.backends import imported_once
from anystride.core.layouts import Shape
from anystride.core.plan import Buffer, Plan
from anystride.lazy.problem import Settings
from anystride.lazy.ranges import Blocks


class Backend(Protocol):
    def reduce(
        self, plan: Plan, leaves: Sequence[Buffer], results: Sequence[Buffer], blocks: Blocks | None, settings: Settings
    ) -> None:
        """Plan one launch over a space that isn't empty. With blocks, the results have been cleared."""

    def splits(self, plan: Plan, kept: Shape, terms: int, keep: int, most: int, elements: int) -> int:
        """Into how many pieces, up to `most`, split-K should cut a reduction of so many terms for each result.

        `kept` has the sizes of the kept axes, and `elements` counts the numbers in the first result.
        """


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.lazy import cpu

        return cpu
    from anystride.lazy import gpu

    return gpu
