"""Timing a row. Contestants alternate in one process, and every ratio is the median of the ratios round by round."""

import compileall
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch

import anystride
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close, magnitude
from benchmarks import ceilings
from benchmarks.rows import GOOD_EFFICIENCY, Operands, Operator, Row

Run = Callable[[], Sequence[torch.Tensor]]

_SHORTEST_SAMPLE = 0.02  # seconds; quicker calls are repeated
_LONGEST_SAMPLE = 15  # and slower ones are timed only once
_slow: MutableMapping[Run, float] = weakref.WeakKeyDictionary()
_LARGE = 1 << 20  # bytes, from which an operand's layout is varied


def measure_row(row: Row, rounds: int) -> Iterator[dict[str, Any]]:
    """The figures of forward, and of forward with backward."""
    operands = row.operands()
    with torch.no_grad():
        gradient = torch.randn_like(row.ours(**operands), memory_format=torch.contiguous_format)
    for cost, grad_output in zip(row.costs, (None, gradient), strict=False):
        ours = _runner(row.ours, operands, grad_output)
        peers = {how: _runner(peer, operands, grad_output) for how, peer in row.peers.items()}
        oracle = _runner(row.oracle, operands, grad_output) if row.oracle else None
        peers = _checked(ours, peers, oracle, row.tolerance)
        trial = _alternate(peers, 3) if len(peers) > 1 else {how: [0.0] for how in peers}
        fastest = min(peers, key=lambda how: min(trial[how]))

        runs = {"ours": ours, **{how: peers[how] for how in (fastest, *row.peer_speedups)}}
        if row.limit:
            other = row.limit.row.operands()
            runs["limit"] = _runner(
                row.limit.row.ours, other, None if grad_output is None else grad_output.to(next(iter(other.values())))
            )
        floors: list[float] = []
        times = _alternate(runs, rounds, lambda: floors.append(ceilings.floor(cost, gradient.dtype)))  # noqa: B023
        memory_bound = ceilings.memory_bound(cost, gradient.dtype)
        figures = {
            "row": row.name,
            "averaged": row.efficiency is not None,
            "backward": grad_output is not None,
            "seconds": median(times["ours"]),
            "peer": fastest,
            "peer_seconds": median(times[fastest]),
            "speedup": _ratio(times[fastest], times["ours"]),
            "peer_speedups": {how: _ratio(times[how], times["ours"]) for how in row.peer_speedups},
            "overhead": median(a - b for a, b in zip(times["ours"], times[fastest], strict=True)),
            "against_limit": _ratio(times["ours"], times["limit"]) if row.limit else None,
            "efficiency": _ratio(floors, times["ours"]),
            "layout_tax": _layout_tax(row, operands, grad_output, rounds) if row.taxed else None,
            "peak_bytes": _peak_bytes(ours),
            "peer_peak_bytes": _peak_bytes(peers[fastest]),
        }
        yield figures | {"missed": list(_missed(row, figures, 1.5 if memory_bound else 1.25))}


def measure_tenfold(sizes: tuple[Row, Callable[[], Row]], rounds: int) -> list[dict[str, Any]]:
    """How the time grows with the work. The peers are left out, since some would not fit in memory."""
    rows, figures = (sizes[0], sizes[1]()), []
    operands = [row.operands() for row in rows]
    with torch.no_grad():
        gradients = [torch.randn_like(row.ours(**x)) for row, x in zip(rows, operands, strict=True)]
    for backward, costs in enumerate(zip(rows[0].costs, rows[1].costs, strict=True)):
        runs = {n: _runner(rows[n].ours, operands[n], gradients[n] if backward else None) for n in range(2)}
        times = _alternate(runs, rounds)
        figures.append(
            {
                "row": rows[0].name,
                "backward": bool(backward),
                "work": costs[1].operations / costs[0].operations,
                "seconds": median(times[1]),
                "time": _ratio(times[1], times[0]),
            }
        )
    return figures


def _missed(row: Row, figures: Mapping[str, Any], tax: float) -> Iterator[str]:
    if figures["efficiency"] < GOOD_EFFICIENCY:
        speedup = (figures["backward"] and row.backward_speedup) or row.speedup
        if speedup and figures["speedup"] < speedup:
            yield f"{speedup}×"
        yield from (f"{x}× {how}" for how, x in row.peer_speedups.items() if figures["peer_speedups"][how] < x)
    if row.efficiency and figures["efficiency"] < row.efficiency:
        yield f"efficiency {row.efficiency}"
    if row.overhead and figures["overhead"] > row.overhead:
        yield f"+{row.overhead * 1e6:.0f} µs"
    if row.limit and figures["against_limit"] > row.limit.ratio:
        yield f"{row.limit.ratio}× our {row.limit.row.name.lower()}"
    if (figures["layout_tax"] or 0) > tax:
        yield f"layout tax {tax}"


def _runner(operator: Operator, operands: Operands, gradient: torch.Tensor | None) -> Run:
    if gradient is None:
        return functools.partial(_forward, operator, {name: x.detach() for name, x in operands.items()})
    return functools.partial(_with_backward, operator, operands, gradient)


def _forward(operator: Operator, operands: Operands) -> Sequence[torch.Tensor]:
    return [operator(**operands)]


def _with_backward(operator: Operator, operands: Operands, gradient: torch.Tensor) -> Sequence[torch.Tensor]:
    result = operator(**operands)
    return result, *torch.autograd.grad(result, [x for x in operands.values() if x.requires_grad], gradient)


def _checked(ours: Run, peers: Mapping[str, Run], oracle: Run | None, tolerance: float | None) -> dict[str, Run]:
    """The peers that run here, after checking ours against them or the oracle. Some need a C++ compiler."""

    def seeded(run: Run) -> Sequence[torch.Tensor]:
        torch.manual_seed(0)
        return run()

    found, working = seeded(ours), {}
    expected = seeded(oracle) if oracle else None
    for how, run in peers.items():
        try:
            theirs = seeded(run)
        except RuntimeError as error:
            print(f"The peer '{how}' is left out: {str(error).splitlines()[0]}", file=sys.stderr)
            continue
        working[how] = run
        for a, b in zip(found, expected or theirs, strict=True):
            size = max(1.0, magnitude(b))  # The gradients of the pair bias's two shifts are sums that cancel.
            assert_close(a, b, tolerance or max(1e-4, 4 * torch.finfo(a.dtype).eps), size=size)
    return working


def _seconds(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def _alternate(
    runs: Mapping[Any, Run], rounds: int, each_round: Callable[[], None] = lambda: None
) -> dict[Any, list[float]]:
    repeats = dict.fromkeys(runs, 1)
    for name, run in runs.items():
        if run not in _slow and (once := _seconds(run, 1)) > _LONGEST_SAMPLE:
            _slow[run] = once
        elif run not in _slow and once < 10 * _SHORTEST_SAMPLE:
            repeats[name] = max(1, int(_SHORTEST_SAMPLE / min(once, _seconds(run, 1))))
    times: dict[Any, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        each_round()
        for name in list(runs)[:: -1 if number % 2 else 1]:
            times[name].append(_slow.get(runs[name]) or _seconds(runs[name], repeats[name]))
    return times


def _ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return median(a / b for a, b in zip(numerators, denominators, strict=True))


def _orders(x: torch.Tensor) -> list[list[int]]:
    """Every order of up to three axes, not counting those of size 1; of more, every rotation and the reversal."""
    units, others = ([axis for axis, size in enumerate(x.shape) if (size == 1) == unit] for unit in (True, False))
    rotations = [others[n:] + others[:n] for n in range(len(others))]
    return [
        [*units, *order]
        for order in (itertools.permutations(others) if len(others) <= 3 else (*rotations, others[::-1]))
    ]


def _layout_tax(row: Row, operands: Operands, gradient: torch.Tensor | None, rounds: int) -> float | None:
    """The time in the worst dense permutation of the large operands and the gradient, over the time in the best."""
    counts = [len(_orders(x)) for x in operands.values() if x.nbytes >= _LARGE]
    if max(counts, default=0) < 2:
        return None

    def arranged(x: torch.Tensor, number: int) -> torch.Tensor:
        if x.nbytes < _LARGE:
            return x
        order = _orders(x)[number % len(_orders(x))]
        return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x.detach()).requires_grad_(x.requires_grad)

    runs = {}
    for number in range(max(counts)):
        moved = {name: arranged(x, number) for name, x in operands.items()}
        runs[number] = _runner(row.ours, moved, None if gradient is None else arranged(gradient, number))
    times = list(_alternate(runs, rounds).values())
    return max(_ratio(a, b) for a in times for b in times)


def _peak_bytes(run: Run) -> int:
    with allocations() as measured:
        run()
    return measured.peak


_FIRST_CALL = """
import json, time, torch
begun = time.perf_counter()
import anystride
imported = time.perf_counter() - begun
x = torch.randn(2, 64, 64, requires_grad=True)
start = time.perf_counter()
{statement}
forward = time.perf_counter()
result.sum().backward()
print(json.dumps([forward - start, time.perf_counter() - start, imported]))
"""


def measure_first_call(statement: str, trials: int = 3) -> dict[str, list[float]]:
    """Seconds of a new process's first forward, and with its backward, and of importing anystride: with an empty cache,
    and with that filled."""
    compileall.compile_dir(Path(anystride.__file__).parent, quiet=1)  # as installing does
    times: dict[str, list[list[float]]] = {"empty": [], "warm": []}
    for _ in range(trials):
        with tempfile.TemporaryDirectory() as folder:
            for samples in times.values():
                command = [sys.executable, "-c", _FIRST_CALL.format(statement=statement)]
                samples.append(
                    json.loads(subprocess.check_output(command, env=os.environ | {"ANYSTRIDE_CACHE_DIR": folder}))
                )
    return {cache: [median(column) for column in zip(*samples, strict=True)] for cache, samples in times.items()}
