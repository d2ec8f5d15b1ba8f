"""Kernels: the functions that threads run.

A kernel describes the work of one program of a grid. Its arguments lie in the call's frame, after a header that the
threads share.
"""

import ctypes
import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anystride.core import allocation
from anystride.core.division import threads_for
from anystride.core.plan import Frame, Native, Plan, Step
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import bounds, compiler
from anystride.jit import threads as pool
from anystride.jit.cache import Code
from anystride.jit.control import Var, loop, repeat, unravel
from anystride.jit.function import POINTER, Function
from anystride.jit.grid import Grid
from anystride.jit.parameters import MAX_AXES, Binding, ProgramId, Record
from anystride.jit.target import Target, selected
from anystride.jit.values import Value, lift, maximum, minimum
from anystride.jit.views import View, local

# Work is counted in multiply-adds. Python answers Ctrl-C only between slices of a launch, so each thread's share of
# one is kept to this many vector instructions: about 0.4 s.
_SLICE = 2e9
_CLAIM = 1_000_000  # the least work worth a visit to the shared task counter

_Header = enum.IntEnum(
    "_Header",
    "NEXT_TASK NEXT_THREAD STOP_TASK FIRST_STEP STOP_STEP SCRATCH "  # which change from slice to slice
    "POSITION THREADS SCRATCH_PER_THREAD PROGRAMS_PER_SLICE STEPS_PER_TASK TASKS_PER_CLAIM SHARES RANK SIZES",
    start=0,
)


def slice_work(dtype: torch.dtype) -> int:
    """The most work that one program should hold."""
    target = selected()
    return int(_SLICE * target.lanes(dtype) / (2 if target.name == "baseline" else 1))


class Kernel:
    """A decorator for a function whose parameters have the types in `parameters`.

    There is one compiled version for each dtype computed in. The function is also given the `constants`, whose `repr`
    must spell out all that they mean.
    """

    def __init__(self, source: Callable[..., None], **constants: object) -> None:
        self._source, self._constants = source, constants
        self.name, self.__doc__ = source.__name__, source.__doc__
        self._codes: dict[tuple[torch.dtype, Target], Code] = {}

    @functools.cached_property
    def _parameters(self) -> Record:
        parameters = inspect.signature(self._source).parameters
        return Record(self._source, [name for name in parameters if name not in self._constants])

    def compile(self, dtype: torch.dtype, target: Target) -> Code:
        def write(function: Function) -> None:
            header, function.dtype = View(function.definition.args[0], (8,), None, torch.int64), dtype
            for program in _programs(header):
                self._parameters.read(program, header.at(len(_Header)), **self._constants)

        if (dtype, target) not in self._codes:
            symbol = compiler.symbol_for(self._source, (dtype, self._constants), target)
            self._codes[dtype, target] = compiler.obtain(symbol, [POINTER], write, target)
        return self._codes[dtype, target]

    def launch(
        self, plan: Plan, grid: Grid, dtype: torch.dtype, work: int, threads: int | None = None, /, **arguments: Any
    ) -> None:
        """Add a launch to the plan. `work` is about how many multiply-adds a program takes."""
        self._parameters.check(self.name, arguments)
        binding = Binding(plan, grid, dtype, selected())
        words = self._parameters.write(binding, arguments)
        tasks, steps, work = grid.tasks, grid.steps, sym_max(work, 1)
        threads = sym_max(1, sym_min(threads or threads_for(tasks * steps * work, plan.threads), tasks))
        claim = sym_max(1, sym_min(_CLAIM // work // sym_max(steps, 1), tasks // threads))
        programs, sizes = slice_work(dtype) // work, plan.place(*[grid.sizes[axis] for axis in grid.order])
        shares = 2 * threads if grid.even else tasks + 1  # A thread claims one share of what is left, or the least.
        fixed = len(plan.words), threads, binding.scratch_bytes, programs, steps, claim, shares, len(grid.sizes), sizes
        position = plan.place(0, 0, tasks, 0, steps, 0, *fixed, *words)
        entry = compiler.link(self.compile(dtype, binding.target).symbol)
        run = _whole(entry, position)
        if binding.target.checked:
            run = _checked(run, position, self.name)
        fits = tasks * steps <= programs * threads and steps <= programs
        plan.steps.append(run if fits else _in_slices(run, position))
        if fits and not binding.target.checked:
            plan.natives.append(Native((position, entry, pool.openmp() or 0), scratch=threads * binding.scratch_bytes))


def launch_natively(header: View, entry: Value, parallel: Value, scratch: Value) -> None:
    """A launch's step, from generated code."""
    header.set(_Header.SCRATCH, scratch)
    pool.run_natively(entry, header.address, header.get(_Header.THREADS), parallel)


def _whole(entry: int, position: int) -> Step:
    arena = allocation.tiles
    at_threads, at_scratch = position + _Header.THREADS, position + _Header.SCRATCH
    at_bytes = position + _Header.SCRATCH_PER_THREAD

    def run(frame: Frame, _: object) -> None:
        count = frame[at_threads]
        frame[at_scratch] = arena.reserve(count * frame[at_bytes])
        pool.run(entry, frame.buffer_info()[0] + 8 * position, count)

    return run


def _checked(run: Step, position: int, name: str) -> Step:
    """Scratch starts as NaN, so that a result cannot rest on what an earlier launch left behind."""

    def checked(frame: Frame, tensors: list[Any]) -> None:
        size = frame[position + _Header.THREADS] * frame[position + _Header.SCRATCH_PER_THREAD]
        ctypes.memset(allocation.tiles.reserve(size), 0xFF, size)
        run(frame, tensors)
        bounds.raise_on_strays(name)

    return checked


def _in_slices(run: Step, position: int) -> Step:
    """Ranges of tasks and of steps, each giving a thread about as many programs as fit in a slice."""

    def in_slices(frame: Frame, tensors: list[Any]) -> None:
        header = frame[position : position + len(_Header)]
        tasks, steps, programs = (
            header[_Header.STOP_TASK],
            header[_Header.STOP_STEP],
            header[_Header.PROGRAMS_PER_SLICE],
        )
        some_steps = max(1, min(steps, programs))
        some_tasks = header[_Header.THREADS] * max(1, programs // some_steps)
        for task in range(0, tasks, some_tasks):
            for step in range(0, steps, some_steps):
                ranges = task, 0, min(task + some_tasks, tasks), step, min(step + some_steps, steps)
                for word, number in enumerate(ranges, position):
                    frame[word] = number
                run(frame, tensors)

    return in_slices


def _programs(header: View) -> Iterator[ProgramId]:
    """Loop over the programs that this thread wins."""
    frame, coordinates = header.at(-header.get(_Header.POSITION)), local(torch.int64, MAX_AXES)
    thread = header.at(_Header.NEXT_THREAD).fetch_add(lift(1))
    scratch = header.get(_Header.SCRATCH) + thread * header.get(_Header.SCRATCH_PER_THREAD)
    stop, fewest, shares, rank = map(
        header.get, (_Header.STOP_TASK, _Header.TASKS_PER_CLAIM, _Header.SHARES, _Header.RANK)
    )
    first, count, sizes = Var(0), Var(0), frame.at(header.get(_Header.SIZES))

    def claims() -> Value:
        count.value = maximum(fewest, (stop - header.at(_Header.NEXT_TASK).fetch_add(lift(0))) // shares)
        first.value = header.at(_Header.NEXT_TASK).fetch_add(count.value)
        return first.value < stop

    with repeat(claims):
        last = minimum(first.value + count.value, stop)
        for task in loop(first.value, last):
            for step in loop(header.get(_Header.FIRST_STEP), header.get(_Header.STOP_STEP)):
                for axis, index in unravel(task * header.get(_Header.STEPS_PER_TASK) + step, rank, sizes.get):
                    coordinates.set(axis, index)
                yield ProgramId(frame, scratch, coordinates, rank, sizes, task + 1 < last)
