"""Launching a kernel on the largest tiles that fit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from triton.runtime.errors import OutOfResources

from anystride.core.plan import Frame, Plan
from anystride.gpu.machine import INTERPRETED, Machine, entered, machine_for
from anystride.gpu.tiling import Tiling
from anystride.gpu.versions import Constants, mend_nested_tuples

Bind = Callable[[Tiling], tuple[int, Sequence[Any]]]
"""Gives the number of programs, and the kernel's arguments after the first. The last holds its constants."""

MOST_PROGRAMS = 1 << 22
"""In one grid, which has one axis. ROCm counts a grid's threads in 32 bits."""


mend_nested_tuples()


def launch(plan: Plan, kernel: Any, tiling: Tiling, bind: Bind, traced: bool = True) -> None:
    """Add a launch to the plan. The kernel's first argument is the number of its first program.

    Only the compiler knows whether a tiling fits, and by then a trace has ended. So a plan that is `traced` binds all
    the smaller ones now.
    """
    machine, tilings = machine_for(plan.device), candidates(kernel, tiling)

    def bound(tiling: Tiling) -> Any:
        programs, (*arguments, mode) = bind(tiling)
        return plan.filler((programs, *arguments)), mode if INTERPRETED else Constants(mode)

    choices, too_large = dict(zip(tilings, map(bound, tilings * traced), strict=False)), set()

    def run(frame: Frame, tensors: list[Any]) -> None:
        for tiling in tilings:
            if tiling not in too_large:
                fill, mode = choices.get(tiling) or bound(tiling)
                try:
                    return _run(kernel, machine, tiling, *fill(frame, tensors), mode)
                except OutOfResources:  # raised before anything runs
                    too_large.add(tiling)
        raise RuntimeError(f"no tiling of {kernel.__name__} fits {machine.device}")

    plan.steps.append(run)


def candidates(kernel: Any, tiling: Tiling) -> list[Tiling]:
    """In the order in which they are tried."""
    tilings = [tiling]
    while smaller := tilings[-1].smaller():
        tilings.append(smaller)
    return tilings


def _run(kernel: Any, machine: Machine, tiling: Tiling, programs: int, *arguments: Any) -> None:
    # A product is fused with a sum only by `tl.fma`. A score must round as it did when its row's maximum was taken.
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}
    if machine.nvidia:  # or its library takes a denormal for 0, and the logarithm of one is infinite
        options["enable_reflect_ftz"] = False
    with entered(machine.device):
        for first in range(0, programs, MOST_PROGRAMS):
            launch = kernel[(min(programs - first, MOST_PROGRAMS),)]
            (_quietly(launch) if INTERPRETED else launch)(first, *arguments, **options)


def _quietly(launch: Callable[..., None]) -> Callable[..., None]:
    """The interpreter computes with NumPy, which would warn of the infinities in lanes that are masked."""
    return numpy.errstate(all="ignore")(launch)
