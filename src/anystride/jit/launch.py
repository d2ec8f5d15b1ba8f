"""Binding a kernel to its arguments, and running it."""

import copy
import ctypes
import math
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from anystride.jit import bounds, compiler, scratch, threads, transfer
from anystride.jit.kernel import Kernel, OperandEntry, Preamble
from anystride.jit.scratch import Scratch
from anystride.jit.target import Target

# Work is counted in multiply-adds. Python answers Ctrl-C only between slices of a launch, so each thread's share of
# one is kept to this many vector instructions: about 0.4 s.
_SLICE = 2e9
_CLAIM = 1e6  # the least work worth a visit to the shared task counter
STREAMED_BYTES = 48 << 20
"""A result this large would leave the caches before anything read it, so its old lines need not be fetched."""


def slice_work(dtype: torch.dtype, target: Target) -> int:
    """The most work that one cell should hold."""
    return int(_SLICE * target.lanes(dtype) / (2 if target.name == "baseline" else 1))


@dataclass(frozen=True)
class Grid:
    """The cells of a launch. Axes are listed slowest first, those of the tasks before those of the steps."""

    tasks: tuple[int, ...]
    steps: tuple[int, ...]
    threads: int
    cell_work: int


@dataclass(frozen=True)
class Counter:
    """An integer that is `start` in the first cell, and moves by one of `steps` along each axis of the grid."""

    start: int
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """Where the cells' blocks lie in one of the tensors that a launch is called with. All is counted in elements."""

    tensor: int
    """The tensor's position in the call."""
    dtype: torch.dtype
    extent: int
    """From the tensor's first element to just past its last."""
    offset: Counter
    strides: tuple[int, int, int]
    negated: bool = False
    written: bool = False
    adds: bool = False
    moved: bool = True
    """False if the kernel only uses `as_view`, so that no loader need be compiled."""


Argument: TypeAlias = int | float | tuple[int, ...] | Counter | Scratch | Placement | None


class Launch:
    """A kernel bound to everything but the addresses of its tensors. None stands for an absent operand."""

    def __init__(
        self, kernel: Kernel, dtype: torch.dtype, target: Target, grid: Grid, arguments: Mapping[str, Argument]
    ) -> None:
        code = kernel.compile(dtype, target)
        self._name, self._slots, self._checked = kernel.name, code.slots, target.checked
        self._entry = threads.Entry(compiler.link(code.symbol))
        table = _Table(grid, dtype, target)
        self._table = table.fill(code.slots, arguments)
        self._table_address = self._table.buffer_info()[0]
        self._scratch_size = table.scratch_size * grid.threads
        self._threads = grid.threads
        self._slicing = math.prod(grid.tasks), math.prod(grid.steps), slice_work(dtype, target) // grid.cell_work
        self._only_slice = _only(self._slices())

    def with_reals(self, reals: Mapping[str, float]) -> "Launch":
        """The same launch with other values for these arguments."""
        launch = copy.copy(self)
        launch._table = table = self._table[:]
        launch._table_address = table.buffer_info()[0]
        for name, real in reals.items():
            table[self._slots[name]] = _bits(real)
        return launch

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        for first_task, stop_task, first_step, stop_step in self._only_slice or self._slices():
            memory = scratch.tiles.reserve(self._scratch_size)
            if self._checked:  # NaN, so that a result cannot rest on what an earlier launch left behind
                ctypes.memset(memory, 0xFF, self._scratch_size)
            header = array(
                "q", [first_task, 0, stop_task, first_step, stop_step, memory, self._table_address, *addresses]
            )
            threads.run(self._entry, header.buffer_info()[0], self._threads)
        if self._checked:
            bounds.raise_on_strays(self._name)

    def _slices(self) -> Iterator[tuple[int, int, int, int]]:
        """Ranges of tasks and of steps, each giving a thread about as many cells as fit in a slice."""
        tasks, steps, cells = self._slicing
        some_steps = max(1, min(steps, cells))
        some_tasks = self._threads * max(1, cells // some_steps)
        for task in range(0, tasks, some_tasks):
            for step in range(0, steps, some_steps):
                yield task, min(task + some_tasks, tasks), step, min(step + some_steps, steps)


def _bits(real: float) -> int:
    return int.from_bytes(struct.pack("<d", real), "little", signed=True)


def _only(slices: Iterator[tuple[int, int, int, int]]) -> list[tuple[int, int, int, int]]:
    first = next(slices, None)
    return [first] if first and next(slices, None) is None else []


class _Table:
    """Lays arguments out as `kernel.Cell` reads them."""

    def __init__(self, grid: Grid, dtype: torch.dtype, target: Target) -> None:
        self._grid, self._dtype, self._target = grid, dtype, target
        self._sizes = grid.tasks + grid.steps
        self._axes = [axis for axis in reversed(range(len(self._sizes))) if self._sizes[axis] > 1]
        self._words: list[int] = []
        self.scratch_size = 0

    def fill(self, slots: Mapping[str, int], arguments: Mapping[str, Argument]) -> "array[int]":
        self._words = [0] * (max(slots.values(), default=len(Preamble)) + len(OperandEntry))
        for name, slot in slots.items():
            entry = self._entry(arguments[name])
            self._words[slot : slot + len(entry)] = entry
        grid, steps = self._grid, math.prod(self._grid.steps)
        claim = max(1, min(int(_CLAIM) // (grid.cell_work * steps), math.prod(grid.tasks) // grid.threads))
        preamble = [len(self._axes), self._append(self._sizes), steps, claim, self.scratch_size]
        self._words[: len(Preamble)] = preamble
        return array("q", self._words)

    def _append(self, per_axis: Sequence[int], unit: int = 1) -> int:
        position = len(self._words)
        self._words += [per_axis[axis] * unit for axis in self._axes]
        return position

    def _entry(self, argument: Argument) -> Sequence[int]:
        match argument:
            case None:
                return [0, self._append([0] * len(self._sizes))]
            case int():
                return [argument]
            case float():
                return [_bits(argument)]
            case Counter():
                return [argument.start, self._append(argument.steps)]
            case Scratch():
                offset, size = self.scratch_size, argument.size(self._dtype)
                self.scratch_size += size
                return [offset, size, *argument.strides(self._dtype)]
            case tuple():
                self._words += argument
                return [len(self._words) - len(argument)]
            case Placement():
                unit = argument.dtype.itemsize
                if argument.written:
                    streams = not argument.adds and argument.extent * unit >= STREAMED_BYTES
                    mover = transfer.storer(argument.dtype, self._dtype, self._target, streams)
                elif argument.moved:
                    mover = transfer.loader(argument.dtype, argument.negated, self._dtype, self._target)
                else:
                    mover = -1
                offset, steps = argument.offset.start * unit, self._append(argument.offset.steps, unit)
                strides = [stride * unit for stride in argument.strides]
                native = argument.dtype == self._dtype and not argument.negated
                return [offset, steps, argument.tensor, argument.extent * unit, mover, argument.adds, native, *strides]
