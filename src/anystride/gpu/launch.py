"""Launching a kernel on the largest tiles that fit, and launching it again cheaply."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
from triton.runtime.errors import OutOfResources

from anystride.core.plan import Frame, Plan, Pointer
from anystride.gpu.machine import INTERPRETED, entered, machine_for
from anystride.gpu.tiling import Tiling
from anystride.gpu.versions import Constants, mend_nested_tuples

Bind = Callable[[Tiling], tuple[int, Sequence[Any]]]
"""Gives the number of programs, and the kernel's arguments after the first. The last holds its constants."""

MOST_PROGRAMS = 1 << 22
"""In one grid, which has one axis. ROCm counts a grid's threads in 32 bits."""

_MOST_REPLAYS = 32
_launching = threading.local()

mend_nested_tuples()


def launch(plan: Plan, kernel: Any, tiling: Tiling, bind: Bind, traced: bool = True) -> None:
    plan.steps.append(Launch(plan, kernel, tiling, bind, traced))


def candidates(kernel: Any, tiling: Tiling) -> list[Tiling]:
    """In the order in which they are tried."""
    tilings = [tiling]
    while smaller := tilings[-1].smaller():
        tilings.append(smaller)
    return tilings


class Launch:
    """A step of a plan. The kernel's first argument is the number of its first program.

    Only the compiler knows whether a tiling fits, and by then a trace has ended. So a plan that is `traced` binds all
    the smaller ones now.
    """

    def __init__(self, plan: Plan, kernel: Any, tiling: Tiling, bind: Bind, traced: bool = True) -> None:
        def bound(tiling: Tiling) -> _Bound:
            return _Bound(plan, kernel, tiling, bind, traced)

        tilings = candidates(kernel, tiling)
        self.name, self._choices = kernel.__name__, iter(list(map(bound, tilings)) if traced else map(bound, tilings))
        self._chosen: _Bound | None = next(self._choices)
        self._lock = threading.Lock()

    def __call__(self, frame: Frame, tensors: list[Any], share: tuple[int, int, int] = (0, 1, 1)) -> None:
        """A `share` of (a, b, n) cuts the programs into n equal runs, and takes those from a up to b."""
        while chosen := self._chosen:
            try:
                return chosen.run(frame, tensors, *share)
            except OutOfResources:  # raised before anything runs
                with self._lock:
                    self._chosen = next(self._choices, None) if chosen is self._chosen else self._chosen
        raise RuntimeError(f"no tiling of {self.name} fits this GPU")


@dataclass(frozen=True, slots=True)
class _Address:
    """Stands for a tensor before Triton's launcher, which asks it for nothing else."""

    word: int
    offset: int

    def data_ptr(self) -> int:
        frame: Frame = _launching.frame
        return frame[self.word] + self.offset


class _Bound:
    """A kernel with one tiling.

    Building its arguments and finding the code that Triton compiled for them takes far longer than a launch. Both
    follow from the plan's numbers and the tensors' alignment, so they are kept for the next call that has the same.
    """

    def __init__(self, plan: Plan, kernel: Any, tiling: Tiling, bind: Bind, traced: bool) -> None:
        programs, (*arguments, mode) = bind(tiling)
        self._kernel, self._machine, start = kernel, machine_for(plan.device), len(plan.words)
        self._fill = plan.filler((programs, *arguments))
        self._words, self._mode = slice(start, len(plan.words)), mode if INTERPRETED else Constants(mode)
        # A product is fused with a sum only by `tl.fma`. A score must round as it did when its row's maximum was taken.
        self._options: dict[str, Any] = {
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            "enable_fp_fusion": False,
        }
        if self._machine.nvidia:
            self._options |= {"enable_reflect_ftz": mode.types.flushes, "maxnreg": tiling.registers or None}
        self._keeps = traced and self._machine.nvidia  # Code for ROCm also depends on the size of a tensor's storage.
        self._addresses = _addresses_in(arguments) if self._keeps else []
        self._replays: dict[Hashable, tuple[Any, int, Sequence[Any]]] = {}

    def run(self, frame: Frame, tensors: list[Any], start: int, stop: int, runs: int) -> None:
        key = frame[self._words].tobytes(), *[frame[word] % 16 for word in self._addresses]
        compiled, programs, arguments = self._replays.get(key) or (None, 0, ())
        if compiled is None:
            programs, *arguments = self._fill(frame, tensors)
        _launching.frame, end = frame, programs // runs * stop
        with entered(self._machine.device):
            for first in range(programs // runs * start, end, MOST_PROGRAMS):
                grid = min(end - first, MOST_PROGRAMS), 1, 1
                if compiled is not None:
                    compiled[grid](first, *arguments, self._mode)
                elif (found := self._through_triton(grid, first, arguments)) and self._keeps and programs < 2**31:
                    if len(self._replays) >= _MOST_REPLAYS:
                        self._replays.clear()
                    self._replays[key] = found, programs, _detached(tuple(arguments), frame, iter(self._addresses))

    def _through_triton(self, grid: tuple[int, ...], first: int, arguments: Sequence[Any]) -> Any:
        run = self._kernel[grid]
        if INTERPRETED:  # It computes with NumPy, which would warn of the infinities in lanes that are masked.
            run = numpy.errstate(all="ignore")(run)
        return run(first, *arguments, self._mode, **self._options)


def _addresses_in(x: Any) -> list[int]:
    """The word that holds each pointer's tensor."""
    if isinstance(x, Pointer):
        return [x.buffer.address]
    return [word for y in x for word in _addresses_in(y)] if isinstance(x, tuple | list) else []


def _detached(x: Any, frame: Frame, words: Iterator[int]) -> Any:
    """Arguments with an `_Address` for each tensor."""
    if isinstance(x, tuple):
        return tuple([_detached(y, frame, words) for y in x])
    if hasattr(x, "data_ptr"):
        word = next(words)
        return _Address(word, x.data_ptr() - frame[word])
    return x
