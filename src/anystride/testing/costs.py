"""The time and memory that a layout costs, which is how hidden copies and fallbacks show."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from anystride.testing.cases import Case
from anystride.testing.conditions import synchronize
from anystride.testing.findings import Cost
from anystride.testing.memory import MEASURABLE, Allocations, allocations
from anystride.testing.running import Around, Prepare

Runner = Callable[[Prepare, Around], object]

_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 3, 25, 0.05
_NEAR = 2**13
_PYTHON_BYTES = 4096  # by which Python's own objects may differ between two runs


def cost_of(case: Case, runner: Runner, device: torch.device, has_arrays: bool) -> Cost:
    """The best of several runs. The two layouts take turns, so that a busy spell of the machine slows both."""
    pairs: list[tuple[float, float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(pairs) < _FEWEST_RUNS or (len(pairs) < _MOST_RUNS and time.perf_counter() < deadline):
        in_layout = _seconds(runner, case.preparation(), device)
        pairs.append((in_layout, _seconds(runner, case.contiguous_preparation(), device)))
    seconds, contiguous = map(min, zip(*pairs, strict=True))
    extra = None
    if device.type in MEASURABLE:
        extra = _bytes(runner, case.preparation(), device) - _bytes(runner, case.contiguous_preparation(), device)
        if has_arrays:
            more = _peak_of_numpy(runner, case.preparation()) - _peak_of_numpy(runner, case.contiguous_preparation())
            extra += more if abs(more) > _PYTHON_BYTES else 0
    return Cost(
        operand=case.operand,
        name=case.name,
        layout=case.layout,
        seconds=seconds,
        slowdown=seconds / contiguous,
        extra_bytes=extra,
    )


def allocates_the_gaps(case: Case, runner: Runner) -> bool:
    """Whether the function's CPU memory grows with the distance between its operands' elements.

    The derivative of `as_strided` does that, for one. Two small distances are tried: 2³¹ would take gigabytes.
    """
    near = max(_NEAR, *(x.elements for x in case.members))
    first, second = (_bytes(runner, case.spread(n).preparation(), torch.device("cpu")) for n in (near, 3 * near))
    return second - first >= near


def _seconds(runner: Runner, prepare: Prepare, device: torch.device) -> float:
    spans = []

    @contextmanager
    def timed() -> Iterator[None]:
        synchronize([device] * (device.type != "cpu"))
        start = time.perf_counter()
        yield
        spans.append(time.perf_counter() - start)

    runner(prepare, timed)
    return sum(spans)


def _bytes(runner: Runner, prepare: Prepare, device: torch.device) -> int:
    phases: list[Allocations] = []

    @contextmanager
    def counted() -> Iterator[None]:
        with allocations(device) as allocated:
            phases.append(allocated)
            yield

    runner(prepare, counted)
    return sum(x.total for x in phases)


def _peak_of_numpy(runner: Runner, prepare: Prepare) -> int:
    """NumPy reports its memory to `tracemalloc`, which keeps a peak but no total."""
    peaks = []

    @contextmanager
    def counted() -> Iterator[None]:
        ours = not tracemalloc.is_tracing()
        tracemalloc.start()
        tracemalloc.reset_peak()
        held, _ = tracemalloc.get_traced_memory()
        try:
            yield
            peaks.append(tracemalloc.get_traced_memory()[1] - held)
        finally:
            if ours:
                tracemalloc.stop()

    runner(prepare, counted)
    return sum(peaks)
