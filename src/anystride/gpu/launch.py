"""Launching a kernel on the largest tiles that fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from triton.runtime.errors import OutOfResources

from anystride.gpu.machine import INTERPRETED, Machine, entered
from anystride.gpu.tiling import Tiling
from anystride.gpu.versions import Constants, mend_nested_tuples
from anystride.gpu.views import View

Named = Mapping[str, Any]
Bind = Callable[[Tiling], tuple[int, Sequence[Any]]]
"""Gives the number of programs, and the kernel's arguments after the first. The last holds its constants."""

MOST_PROGRAMS = 1 << 22
"""In one grid, which has one axis. ROCm counts a grid's threads in 32 bits."""


mend_nested_tuples()


class Scalar(str):
    """The name of a number that is given with the tensors, so that a new value plans nothing."""


class Launch:
    """A kernel with its arguments, in which a view names its tensor. The first is the number of its first program."""

    def __init__(self, kernel: Any, machine: Machine, tiling: Tiling, bind: Bind) -> None:
        self._kernel, self._machine, self._bind = kernel, machine, bind
        self._bound = self._bound_to(tiling)

    def __call__(self, tensors: Named) -> None:
        while True:
            tiling, programs, fill = self._bound
            try:
                return self._run(tiling, programs, fill(tensors))
            except OutOfResources as error:  # raised before anything runs
                if (smaller := tiling.smaller()) is None:
                    raise RuntimeError(f"no tiling of {self._kernel.__name__} fits {self._machine.device}") from error
                self._bound = self._bound_to(smaller)

    def _bound_to(self, tiling: Tiling) -> tuple[Tiling, int, Callable[[Named], Any]]:
        programs, (*given, mode) = self._bind(tiling)
        arguments = *given, mode if INTERPRETED else Constants(mode)
        return tiling, programs, _filler(arguments) or (lambda _: arguments)

    def _run(self, tiling: Tiling, programs: int, arguments: Sequence[Any]) -> None:
        # A product is fused with a sum only by `tl.fma`. A score must round as it did when its row's maximum was taken.
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}
        if self._machine.nvidia:  # or its library takes a denormal for 0, and the logarithm of one is infinite
            options["enable_reflect_ftz"] = False
        with entered(self._machine.device):
            for first in range(0, programs, MOST_PROGRAMS):
                launch = self._kernel[(min(programs - first, MOST_PROGRAMS),)]
                (_quietly(launch) if INTERPRETED else launch)(first, *arguments, **options)


def _quietly(launch: Callable[..., None]) -> Callable[..., None]:
    """The interpreter computes with NumPy, which would warn of the infinities in lanes that are masked."""
    return numpy.errstate(all="ignore")(launch)


def _filler(argument: Any) -> Callable[[Named], Any] | None:
    """A function that puts tensors in the place of their names, or None if there is none within."""
    if isinstance(argument, Scalar):
        return lambda tensors: tensors[argument]
    if isinstance(argument, View):
        name, *rest = argument
        if argument.complex or argument.negated:
            return lambda tensors: View(_stored(tensors[name]), *rest)
        return lambda tensors: View(tensors[name], *rest)
    fillers = [_filler(x) for x in argument] if isinstance(argument, tuple) else []
    if not any(fillers):
        return None
    make, pairs = getattr(argument, "_make", tuple), list(zip(fillers, argument, strict=True))
    return lambda tensors: make([x if fill is None else fill(tensors) for fill, x in pairs])


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """The real number that lies first in a tensor's memory, with no lazy bit."""
    start = tensor.storage_offset() * (1 + tensor.is_complex())
    return torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device).set_(
        tensor.untyped_storage(), start, (), ()
    )
