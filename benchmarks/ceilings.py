"""The two limits of the machine, against which every row's efficiency is measured."""

import functools
import time
from collections.abc import Callable

import torch

from anystride.core.allocation import allocate
from anystride.core.layouts import Layout
from anystride.core.operands import compute_type
from anystride.jit import Float, Grid, Int, Kernel, Tile, Var, loop
from anystride.jit.scratch import Scratch
from anystride.jit.target import selected
from anystride.runtime import Program
from benchmarks.rows import Cost

_SUMS, _ROUNDS = 12, 200_000
_COPIED_BYTES = 256 << 20


@Kernel
def _multiply_add(sink: Tile, factor: Float, rounds: Int) -> None:
    """Independent multiply-adds on registers, with no memory traffic."""
    memory = sink.part(0)
    factor = factor.splat(memory.lanes)
    sums = [Var(factor * (n + 1)) for n in range(_SUMS)]
    for _ in loop(0, rounds):
        for total in sums:
            total.value = total.value * factor + factor
    for n, total in enumerate(sums):
        memory[n, 0] = total.value


def _shortest(run: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(repeats))


def peak(dtype: torch.dtype, repeats: int = 5) -> float:
    """Floating-point operations a second, on all of PyTorch's threads."""
    threads, target = torch.get_num_threads(), selected()
    tasks, work = 16 * threads, _SUMS * _ROUNDS * target.lanes(dtype)
    arguments = {"sink": Scratch(1, _SUMS, target.lanes(dtype)), "factor": 0.5, "rounds": _ROUNDS}
    grid = Grid()
    grid.axis(tasks)
    program = Program(lambda plan, *_: _multiply_add.launch(plan, grid, dtype, work, **arguments))
    program([])
    return 2 * tasks * work / _shortest(lambda: program([]), repeats)


@functools.cache
def _buffers() -> list[torch.Tensor]:
    return [allocate(Layout((_COPIED_BYTES // 4,), (1,), torch.float32)).fill_(1) for _ in range(2)]


def bandwidth(repeats: int = 3) -> float:
    """Bytes read plus bytes written a second, copying between buffers far larger than the caches."""
    source, target = _buffers()
    return 2 * _COPIED_BYTES / _shortest(lambda: target.copy_(source), repeats)


def _limits(cost: Cost, dtype: torch.dtype) -> tuple[float, float]:
    return cost.operations / peak(compute_type(dtype.to_real()), repeats=3), cost.bytes / bandwidth(repeats=1)


def floor(cost: Cost, dtype: torch.dtype) -> float:
    """The least seconds that this work could take just now. Half types count at float32's peak, where they run."""
    return max(_limits(cost, dtype))


def memory_bound(cost: Cost, dtype: torch.dtype) -> bool:
    arithmetic, memory = _limits(cost, dtype)
    return memory > arithmetic
