"""What a back end provides for contractions."""

from typing import Protocol

from anystride.contraction.axes import Problem
from anystride.core.backends import imported_once
from anystride.core.plan import Plan


class Backend(Protocol):
    def contract(self, plan: Plan, problem: Problem) -> None:
        """Plan a contraction whose sum isn't empty."""


@imported_once
def backend_named(name: str) -> Backend:
    if name == "cpu":
        from anystride.contraction import cpu

        return cpu
    from anystride.contraction import gpu

    return gpu
