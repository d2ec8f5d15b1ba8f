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
from anystride.jit import bounds, compiler, slices
from anystride.jit import threads as pool
from anystride.jit.cache import Code
from anystride.jit.control import Var, repeat, unravel, when
from anystride.jit.function import POINTER, Function
from anystride.jit.grid import Grid
from anystride.jit.parameters import MAX_AXES, Binding, ProgramId, Record
from anystride.jit.routine import call_at
from anystride.jit.slices import BOOKMARK_WORDS, Bookmark
from anystride.jit.target import Target, selected
from anystride.jit.values import Value, lift, maximum, minimum, where
from anystride.jit.views import View, local

# Work is counted in multiply-adds. A slice of a launch can end only between programs, so one is kept to this many
# vector instructions: about 0.4 s.
_SLICE = 2e9
_MISPRICED = 32  # how many times longer than its work suggests a launch may take, and still end soon
_LOOKS = 4096  # at the clock, in that much work
_CLAIM = 1_000_000  # the least work worth a visit to the shared task counter

_Header = enum.IntEnum(
    "_Header",
    "NEXT_TASK NEXT_THREAD SCRATCH BOOKMARKS "  # which change as the launch runs
    "POSITION THREADS SCRATCH_PER_THREAD CLOCK PROGRAMS_PER_LOOK TASKS STEPS TASKS_PER_CLAIM SHARES "
    "RANK SIZES MOVING",
    start=0,
)


def slice_work(dtype: torch.dtype) -> int:
    """The most work that one program should hold."""
    target = selected()
    return int(_SLICE * target.lanes(dtype) / (2 if target.name == "baseline" else 1))


def brief_work(dtype: torch.dtype) -> int:
    """So much work ends soon even if its data make it far slower than usual, so nothing needs to time it."""
    return max(1, slice_work(dtype) // _MISPRICED)


class Kernel:
    """A decorator for a function whose parameters have the types in `parameters`.

    There is one compiled version for each dtype computed in. The function is also given the `constants`, whose `repr`
    must spell out all that they mean.
    """

    def __init__(self, source: Callable[..., None], **constants: object) -> None:
        self._source, self._constants = source, constants
        self.name, self.__doc__ = source.__name__, source.__doc__
        self._codes: dict[tuple[torch.dtype, Target], Code] = {}
        self._loaded: dict[tuple[torch.dtype, Target], compiler.Loaded] = {}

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
        brief = bool(sym_max(tasks // threads, 1) * steps <= brief_work(dtype) // work)
        timing = (0, 0) if brief else (slices.clock(), slice_work(dtype) // _LOOKS // work)
        shares = 2 * threads if grid.even else tasks + 1  # A thread claims one share of what is left, or the least.
        sizes = plan.place(*[grid.sizes[axis] for axis in grid.order])  # The coordinates' steps follow them.
        plan.place(*[x.steps.get(axis, 0) for x in binding.moving for axis in grid.order])
        division = tasks * sym_min(steps, 1), steps, claim, shares, len(grid.sizes), sizes, len(binding.moving)
        position = plan.place(0, 0, 0, 0, len(plan.words), threads, binding.scratch_bytes, *timing, *division, *words)
        if (dtype, binding.target) not in self._loaded:
            self._loaded[dtype, binding.target] = compiler.load(self.compile(dtype, binding.target))
        code = self._loaded[dtype, binding.target]
        run = (_whole if brief else _in_slices)(code, position)
        plan.steps.append(_checked(run, position, self.name) if binding.target.checked else run)
        if brief and not binding.target.checked:  # The step is kept beside this, and keeps the code loaded.
            native = position, code.address, pool.openmp() or 0
            plan.natives.append(Native(native, scratch=threads * binding.scratch_bytes))


def launch_natively(header: View, entry: Value, parallel: Value, scratch: Value) -> None:
    """A launch's step, from generated code."""
    header.set(_Header.SCRATCH, scratch)
    pool.run_natively(entry, header.address, header.get(_Header.THREADS), parallel)


def _whole(code: compiler.Loaded, position: int) -> Step:
    arena = allocation.tiles
    at_threads, at_scratch = position + _Header.THREADS, position + _Header.SCRATCH
    at_bytes = position + _Header.SCRATCH_PER_THREAD

    def run(frame: Frame, _: object) -> None:
        count = frame[at_threads]
        frame[at_scratch] = arena.reserve(count * frame[at_bytes])
        pool.run(code.address, frame.buffer_info()[0] + 8 * position, count)

    return run


def _checked(run: Step, position: int, name: str) -> Step:
    """Scratch starts as NaN, so that a result cannot rest on what an earlier launch left behind."""

    def checked(frame: Frame, tensors: list[Any]) -> None:
        size = frame[position + _Header.THREADS] * frame[position + _Header.SCRATCH_PER_THREAD]
        ctypes.memset(allocation.tiles.reserve(size), 0xFF, size)
        run(frame, tensors)
        bounds.raise_on_strays(name)

    return checked


def _in_slices(code: compiler.Loaded, position: int) -> Step:
    def in_slices(frame: Frame, _: object) -> None:
        count = frame[position + _Header.THREADS]

        def run_slice(bookmarks: int) -> None:
            frame[position + _Header.NEXT_THREAD], frame[position + _Header.BOOKMARKS] = 0, bookmarks
            pool.run(code.address, frame.buffer_info()[0] + 8 * position, count)

        with allocation.tiles.lent(count * frame[position + _Header.SCRATCH_PER_THREAD]) as scratch:
            frame[position + _Header.SCRATCH] = scratch
            slices.run(count, run_slice)

    return in_slices


def _programs(header: View) -> Iterator[ProgramId]:
    """Loop over the programs that this thread wins, until there are none left or it pauses."""
    frame, coordinates = header.at(-header.get(_Header.POSITION)), local(torch.int64, MAX_AXES)
    sizes = frame.at(header.get(_Header.SIZES))
    for thread, bookmark in _threads(header):
        scratch = header.get(_Header.SCRATCH) + thread * header.get(_Header.SCRATCH_PER_THREAD)
        with repeat(functools.partial(_has_program, header, bookmark)):
            task, step, rank = bookmark.get(Bookmark.TASK), bookmark.get(Bookmark.STEP), header.get(_Header.RANK)
            for axis, index in unravel(task * header.get(_Header.STEPS) + step, rank, sizes.get):
                coordinates.set(axis, index)
            continues, steps = task + 1 < bookmark.get(Bookmark.STOP_TASK), sizes.at(rank).as_rows(8 * rank)
            program = ProgramId(frame, scratch, coordinates, rank, sizes, continues, steps)
            yield program.with_distances(header.get(_Header.MOVING))
            _advance(header, bookmark)


def _threads(header: View) -> Iterator[tuple[Value, View]]:
    """This thread's number and bookmark.

    The pool may give fewer threads than were asked for. So in a slice, one that has finished takes up any bookmark that
    is still waiting.
    """
    fresh, thread, looks = local(torch.int64, len(Bookmark)), Var(0), Var(True)
    for word in Bookmark:
        fresh.set(word, 0)

    def takes_one() -> Value:
        with when(looks.value):
            thread.value = header.at(_Header.NEXT_THREAD).fetch_add(lift(1))
        return looks.value & (thread.value < header.get(_Header.THREADS))

    with repeat(takes_one):
        bookmarks = header.get(_Header.BOOKMARKS)
        looks.value = bookmarks != 0
        kept = bookmarks + thread.value * (8 * BOOKMARK_WORDS)
        yield thread.value, fresh.elsewhere(where(looks.value, kept, fresh.address))


def _has_program(header: View, bookmark: View) -> Value:
    """Whether the thread goes on. It claims more tasks if it has none."""
    running = bookmark.get(Bookmark.PAUSED) == 0
    with when(running & (bookmark.get(Bookmark.TASK) >= bookmark.get(Bookmark.STOP_TASK))):
        counter, tasks = header.at(_Header.NEXT_TASK), header.get(_Header.TASKS)
        share = (tasks - counter.fetch_add(lift(0))) // header.get(_Header.SHARES)
        count = maximum(header.get(_Header.TASKS_PER_CLAIM), share)
        first = counter.fetch_add(count)
        bookmark.set(Bookmark.TASK, first)
        bookmark.set(Bookmark.STOP_TASK, minimum(first + count, tasks))
    return running & (bookmark.get(Bookmark.TASK) < bookmark.get(Bookmark.STOP_TASK))


def _advance(header: View, bookmark: View) -> None:
    step = bookmark.get(Bookmark.STEP) + 1
    ends_task = step == header.get(_Header.STEPS)
    bookmark.set(Bookmark.STEP, where(ends_task, 0, step))
    bookmark.set(Bookmark.TASK, bookmark.get(Bookmark.TASK) + ends_task.to(torch.int64))
    with when(header.get(_Header.CLOCK) != 0):
        bookmark.set(Bookmark.UNTIL_LOOK, bookmark.get(Bookmark.UNTIL_LOOK) - 1)
        with when(bookmark.get(Bookmark.UNTIL_LOOK) <= 0):
            bookmark.set(Bookmark.UNTIL_LOOK, header.get(_Header.PROGRAMS_PER_LOOK))
            call_at(header.get(_Header.CLOCK), bookmark.address)
