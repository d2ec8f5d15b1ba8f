"""Kernels: the functions that threads run, and the way that they receive their arguments.

A launch covers a grid of cells. The grid's leading axes number the tasks, which threads claim as they become free;
its other axes number the steps of a task, which one thread takes in order. A kernel describes the work of one cell.

Arguments are named, and reach the kernel in a table of 64-bit words that is prepared once for many calls. What
changes from call to call is in the header, which the addresses of the tensors follow.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from llvmlite import ir

from anystride.jit import compiler
from anystride.jit.cache import Code
from anystride.jit.control import Var, loop, repeat
from anystride.jit.function import INDEX, POINTER, VOID, Function, builder, current
from anystride.jit.routine import flatten
from anystride.jit.target import Target
from anystride.jit.values import Index, Value, lanes_of, lift, minimum
from anystride.jit.views import Region, View, bounds_of, local

MAX_AXES = 64  # of more than one cell each, which no 64-bit count of cells can exceed

_Record = TypeVar("_Record")

# The words of the header, of the start of the table, and of the table's entry for each kind of argument.
# A word called STEPS holds the position in the table of one number for each axis of the grid.
Header = enum.IntEnum("Header", "NEXT_TASK NEXT_THREAD STOP_TASK FIRST_STEP STOP_STEP SCRATCH TABLE", start=0)
Preamble = enum.IntEnum("Preamble", "AXES SIZES STEPS_PER_TASK TASKS_PER_CLAIM SCRATCH_PER_THREAD", start=0)
CounterEntry = enum.IntEnum("CounterEntry", "START STEPS", start=0)
ScratchEntry = enum.IntEnum("ScratchEntry", "OFFSET SIZE PLANE ROW", start=0)
OperandEntry = enum.IntEnum("OperandEntry", "START STEPS TENSOR SIZE MOVER ADD NATIVE PLANE ROW COLUMN", start=0)


@dataclass(frozen=True, eq=False)
class Operand(Region):
    """A cell's planes × rows × columns of a tensor. It brings its loader or storer, so one kernel serves all types."""

    mover: Value
    adds: Value
    """Whether `store` adds to what is there."""
    native: Value
    """Whether it holds the type computed in, as it is."""

    @property
    def present(self) -> Value:
        return self.mover != 0

    def load(self, tiles: View, planes: Index, rows: Index, columns: Index, prefetched: bool = False) -> None:
        """Copy a block into scratch, and fill the rest of each row's last vector with zeros."""
        self._move(tiles, planes, rows, columns, not prefetched)

    def store(self, tiles: View, planes: Index, rows: Index, columns: Index) -> None:
        self._move(tiles, planes, rows, columns, self.adds)

    def as_view(self, dtype: torch.dtype) -> View:
        """Direct access, for an operand whose type is fixed."""
        return View(self.pointer, self.strides, self.bounds, dtype)

    def needs_no_loading(self, dtype: torch.dtype, columns: Value) -> Value:
        """Whether rows of so many columns lie in memory as whole vectors, which `as_view` can read."""
        return self.native & (lift(self.strides[-1]) == dtype.itemsize) & (columns % lanes_of(dtype) == 0)

    def _move(self, tiles: View, *scalars: Index) -> None:
        arguments = flatten([self, tiles, *scalars])
        signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
        builder().call(builder().inttoptr(self.mover.ir, signature.as_pointer()), arguments)


class Cell:
    """The arguments of one cell of the grid, by name."""

    def __init__(self, header: View, scratch: Value, coordinates: View, dtype: torch.dtype) -> None:
        self.dtype = dtype
        """The type computed in."""
        self._header, self._scratch, self._coordinates = header, scratch, coordinates
        self._table = _table_of(header)
        self._words = len(Preamble)

    def integer(self, name: str) -> Value:
        return self._entry(name, 1).get(0)

    def real(self, name: str) -> Value:
        return self.integer(name).bits_as(torch.float64).to(self.dtype)

    def record(self, kind: Callable[..., _Record]) -> _Record:
        """A dataclass of integers, each named after its field."""
        fields = dataclasses.fields(kind)  # type: ignore[arg-type]
        return kind(**{field.name: self.integer(field.name) for field in fields})

    def table(self, name: str, columns: int) -> View:
        """Rows of so many integers each."""
        return replace(self._table.at(self.integer(name)), strides=(8 * columns, 8))

    def counter(self, name: str) -> Value:
        """An integer that moves by a fixed step along each axis of the grid."""
        entry = self._entry(name, len(CounterEntry))
        return self._advance(entry.get(CounterEntry.START), entry.get(CounterEntry.STEPS))

    def scratch(self, name: str) -> View:
        """Planes × rows × columns that belong to this thread, with rows padded to whole cache lines."""
        entry = self._entry(name, len(ScratchEntry))
        pointer = _pointer(self._scratch + entry.get(ScratchEntry.OFFSET))
        strides = entry.get(ScratchEntry.PLANE), entry.get(ScratchEntry.ROW), self.dtype.itemsize
        return View(pointer, strides, bounds_of(pointer, entry.get(ScratchEntry.SIZE)), self.dtype)

    def operand(self, name: str) -> Operand:
        entry = self._entry(name, len(OperandEntry))
        tensor = self._header.get(entry.get(OperandEntry.TENSOR) + len(Header))
        offset = self._advance(entry.get(OperandEntry.START), entry.get(OperandEntry.STEPS))
        strides = tuple(map(entry.get, (OperandEntry.PLANE, OperandEntry.ROW, OperandEntry.COLUMN)))
        bounds = bounds_of(_pointer(tensor), entry.get(OperandEntry.SIZE))
        mover, adds = entry.get(OperandEntry.MOVER), entry.get(OperandEntry.ADD) != 0
        return Operand(_pointer(tensor + offset), strides, bounds, mover, adds, entry.get(OperandEntry.NATIVE) != 0)

    def _entry(self, name: str, words: int) -> View:
        slots = current().slots
        if name not in slots:
            slots[name] = self._words
            self._words += words
        return self._table.at(slots[name])

    def _advance(self, start: Value, steps: Value) -> Value:
        total = Var(start)
        for axis in loop(0, self._table.get(Preamble.AXES)):
            total.value += self._coordinates.get(axis) * self._table.get(steps + axis)
        return total.value


class Kernel:
    """A decorator for a function of one `Cell`. There is one compiled version for each type computed in.

    The function is also given the `constants`, whose `repr` must spell out all that they mean.
    """

    def __init__(self, source: Callable[..., None], **constants: object) -> None:
        self._source, self._constants = source, constants
        self.name = f"{source.__module__}.{source.__name__}"
        self.__doc__ = source.__doc__
        self._codes: dict[tuple[torch.dtype, Target], Code] = {}

    def compile(self, dtype: torch.dtype, target: Target) -> Code:
        def write(function: Function) -> None:
            for cell in _cells(_words(function.definition.args[0]), dtype):
                self._source(cell, **self._constants)

        if (dtype, target) not in self._codes:
            symbol = compiler.symbol_for(self._source, (dtype, self._constants), target)
            self._codes[dtype, target] = compiler.obtain(symbol, [POINTER], write, target)
        return self._codes[dtype, target]


def _pointer(address: Value) -> Any:
    return builder().inttoptr(address.ir, POINTER)


def _words(pointer: ir.Value) -> View:
    return View(pointer, (8,), None, torch.int64)


def _table_of(header: View) -> View:
    return _words(_pointer(header.get(Header.TABLE)))


def _claim(header: View, word: int, count: Value) -> Value:
    counter = builder().bitcast(header.at(word).pointer, INDEX.as_pointer())
    return Value(builder().atomic_rmw("add", counter, count.ir, "monotonic"))


def _cells(header: View, dtype: torch.dtype) -> Iterator[Cell]:
    """Loop over the cells that this thread wins."""
    table, coordinates = _table_of(header), local(torch.int64, MAX_AXES)
    thread = _claim(header, Header.NEXT_THREAD, Value(INDEX(1)))
    scratch = header.get(Header.SCRATCH) + thread * table.get(Preamble.SCRATCH_PER_THREAD)
    stop, batch = header.get(Header.STOP_TASK), table.get(Preamble.TASKS_PER_CLAIM)
    first = Var(_claim(header, Header.NEXT_TASK, batch))
    with repeat(lambda: first.value < stop):
        for task in loop(first.value, minimum(first.value + batch, stop)):
            for step in loop(header.get(Header.FIRST_STEP), header.get(Header.STOP_STEP)):
                rest = Var(task * table.get(Preamble.STEPS_PER_TASK) + step)
                for axis in loop(0, table.get(Preamble.AXES)):  # the table lists the fastest axis first
                    size = table.get(table.get(Preamble.SIZES) + axis)
                    coordinates.set(axis, rest.value % size)
                    rest.value //= size
                yield Cell(header, scratch, coordinates, dtype)
        first.value = _claim(header, Header.NEXT_TASK, batch)
