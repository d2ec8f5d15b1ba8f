"""Measuring one contestant on one row."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import anystride
from anystride.gpu import launch
from anystride.runtime import program
from benchmarks.gpu.rows import OURS, ROWS, Problem

_SAMPLES, _ROUNDS, _ROUND_SECONDS = 1000, 5, 0.015
_HEAD_START = 15_000_000  # cycles for which the device waits, so that the host has queued a whole step


@dataclass(frozen=True)
class Entry:
    row: str
    contestant: str = OURS
    tiles: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """For some of our kernels, the fields of the tiling that replace the planned ones."""
    device: str = "cuda"
    shrink: int = 1

    def prepare(self) -> Callable[[], dict[str, Any]]:
        """Compile and run it. The function that is returned times it, and needs the device to itself."""
        operands, contestants = _problem(self.row, self.device, self.shrink)
        operator, wanted = contestants[self.contestant], [x for x in operands.values() if x.requires_grad]
        with self._tiled():
            result = operator(**operands)
            generator = torch.Generator(self.device).manual_seed(1)
            gradient = torch.randn(result.shape, generator=generator, device=self.device).to(result.dtype)

            def step() -> list[Tensor]:
                result = operator(**operands)
                return [result, *(torch.autograd.grad(result, wanted, gradient) if wanted else ())]

            del result
            samples = list(map(_sample, step()))
        torch.cuda.empty_cache()

        def measure() -> dict[str, Any]:
            with self._tiled():
                step()
                first, rounds = _seconds(step, 1), 1 if self.tiles or self.device == "cpu" else _ROUNDS
                times = [_seconds(step, int(_ROUND_SECONDS / first[0]) + 1) for _ in range(rounds)]
                kernels = _kernel_seconds(step) if self.contestant == OURS and self.device == "cuda" else {}
            torch.cuda.empty_cache()
            return {"seconds": median(x[0] for x in times), "host": first[1], "kernels": kernels, "samples": samples}

        return measure

    @contextlib.contextmanager
    def _tiled(self) -> Iterator[None]:
        planned = launch.candidates

        def forced(kernel: Any, tiling: Any) -> Any:
            fields = self.tiles.get(kernel.__name__)
            return planned(kernel, tiling._replace(**fields) if fields else tiling)

        program.forget()
        with mock.patch.object(launch, "candidates", forced), anystride.use_backend("triton"):
            yield


@functools.cache
def _problem(row: str, device: str, shrink: int) -> Problem:
    torch.manual_seed(0)
    with torch.device(device):  # a function mode, which would slow the calls that are timed
        return ROWS[row].build(shrink)


def _sample(x: Tensor) -> list[float]:
    """The same entries in every process, whatever the layout."""
    places = torch.randint(x.numel(), (_SAMPLES,), generator=torch.Generator().manual_seed(2))
    return x.detach()[tuple(y.to(x.device) for y in torch.unravel_index(places, x.shape))].float().tolist()


def _seconds(run: Callable[[], object], repeats: int) -> tuple[float, float]:
    """For each call: until the device has finished, and until the host has."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    queued = time.perf_counter()
    wait()
    return (time.perf_counter() - start) / repeats, (queued - start) / repeats


def _kernel_seconds(run: Callable[[], object]) -> dict[str, list[float]]:
    """Of each of our launches, by its kernel's name; and of the whole step if the host were infinitely fast."""
    events, original = defaultdict(list), launch.Launch.__call__

    def timed(name: str, function: Callable[..., object], *arguments: Any) -> None:
        events[name].append(pair := [torch.cuda.Event(enable_timing=True) for _ in range(2)])
        pair[0].record()
        function(*arguments)
        pair[1].record()

    torch.cuda._sleep(_HEAD_START)
    with mock.patch.object(launch.Launch, "__call__", lambda *call: timed(call[0].name, original, *call)):
        timed("device", run)
    torch.cuda.synchronize()
    return {name: [start.elapsed_time(stop) / 1e3 for start, stop in pairs] for name, pairs in events.items()}
