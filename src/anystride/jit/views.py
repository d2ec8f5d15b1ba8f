"""Memory as a kernel sees it: a pointer and its strides, travelling as one value."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from llvmlite import ir

from anystride.jit.bounds import Bounds, guard
from anystride.jit.function import INDEX, INT32, POINTER, VOID, builder, current
from anystride.jit.values import (
    TYPES,
    Index,
    Number,
    Value,
    clamp,
    first_lanes,
    lanes_of,
    lift,
    llvm_type,
    pinned,
    where,
)

CACHE_LINE = 64

_Self = TypeVar("_Self", bound="Region")


@dataclass(frozen=True, eq=False)
class Region:
    """Strided memory of any type. Strides are in bytes, and a Python int among them is known when compiling."""

    pointer: ir.Value
    strides: tuple[Index, ...]
    bounds: Bounds | None

    def at(self: _Self, *index: Index) -> _Self:
        """The same axes, starting at this element."""
        return replace(self, pointer=self._address(index))

    def moved(self: _Self, distance: Index) -> _Self:
        """The same axes, starting so many bytes further on."""
        return replace(self, pointer=builder().gep(self.pointer, [lift(distance).ir]))

    def part(self: _Self, index: Index) -> _Self:
        """One entry of the first axis, without that axis."""
        return replace(self, pointer=self._address((index,)), strides=self.strides[1:])

    @property
    def T(self: _Self) -> _Self:
        """The last two axes exchanged."""
        return replace(self, strides=(*self.strides[:-2], self.strides[-1], self.strides[-2]))

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.pointer, INDEX))

    def elsewhere(self: _Self, address: Value) -> _Self:
        """The same axes at another address, with no bounds."""
        return replace(self, pointer=builder().inttoptr(address.ir, POINTER), bounds=None)

    def pinned(self: _Self) -> _Self:
        """The same memory, with the pointer in a register of its own: LLVM cannot see how it was computed."""
        return replace(self, pointer=builder().inttoptr(pinned(self.address).ir, POINTER))

    def prefetch(self, *index: Index, near: bool = False) -> None:
        """Start fetching this element's line, into the second-level cache or the `near` one. Any address will do."""
        reading, locality, data = INT32(0), INT32(3 if near else 2), INT32(1)
        current().call("llvm.prefetch.p0i8", VOID, [self._address(index), reading, locality, data])

    def _address(self, index: tuple[Index, ...]) -> ir.Value:
        pointer = self.pointer
        for i, stride in zip(index, self.strides, strict=False):
            if isinstance(i, Value) or i:
                pointer = builder().gep(pointer, [lift(i * stride).ir])
        return pointer


@dataclass(frozen=True, eq=False)
class View(Region):
    """Strided memory of a known type. `view[i, j]` is the vector of neighbours that starts at that element."""

    dtype: torch.dtype

    @property
    def lanes(self) -> int:
        return lanes_of(self.dtype)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        return self._element(index).read(self.lanes)

    def __setitem__(self, index: Index | tuple[Index, ...], vector: Number) -> None:
        self._element(index).write(lift(vector, self.dtype, self.lanes))

    def _element(self, index: Index | tuple[Index, ...]) -> View:
        if (count := len(_as_tuple(index))) != len(self.strides):
            raise IndexError(f"a view has {len(self.strides)} axes, but is given {count} indices: `part` drops an axis")
        return self.at(*_as_tuple(index))

    def get(self, *index: Index) -> Value:
        """One element, through any strides."""
        return self.at(*index).read(0)

    def set(self, index: Index | tuple[Index, ...], element: Number) -> None:
        self.at(*_as_tuple(index)).write(lift(element, self.dtype))

    def broadcast(self, *index: Index) -> Value:
        """One element in every lane."""
        return self.get(*index).splat(self.lanes)

    def read(self, lanes: int, count: Index | None = None) -> Value:
        """The vector that starts here. Lanes from `count` on are zero, and their memory is not touched."""
        pointer = self._typed_pointer(lanes, count)
        if count is None:
            return Value(builder().load(pointer, align=1))
        kind = llvm_type(self.dtype, lanes)
        arguments = [pointer, INT32(1), first_lanes(count, lanes).ir, kind(None)]
        return Value(current().call(self._masked("load", lanes), kind, arguments))

    def write(self, value: Value, count: Index | None = None) -> None:
        """Store `value` here, or only its first `count` lanes."""
        pointer = self._typed_pointer(value.lanes, count)
        if count is None:
            builder().store(value.ir, pointer, align=1)
        else:
            arguments = [value.ir, pointer, INT32(1), first_lanes(count, value.lanes).ir]
            current().call(self._masked("store", value.lanes), VOID, arguments)

    def fetch_add(self, value: Value) -> Value:
        """Add to the integer here, atomically, and give what it was."""
        return Value(builder().atomic_rmw("add", self._typed_pointer(0, None), value.ir, "monotonic"))

    def stream(self, value: Value) -> None:
        """Store a vector here, which is aligned to its size, past the caches. The old line is then never read."""
        store = builder().store(
            value.ir, self._typed_pointer(value.lanes, None), align=value.lanes * self.dtype.itemsize
        )
        store.set_metadata("nontemporal", builder().module.add_metadata([INT32(1)]))

    def _masked(self, access: str, lanes: int) -> str:
        vector = f"v{lanes}{TYPES[self.dtype].intrinsic_name}"
        return f"llvm.masked.{access}.{vector}.p0{vector}"

    def _typed_pointer(self, lanes: int, count: Index | None) -> ir.Value:
        last = self.strides[-1]
        if lanes and (isinstance(last, Value) or last != self.dtype.itemsize):
            raise TypeError("a vector access needs a last axis that is known to be dense")
        pointer = self.pointer
        if self.bounds is not None:
            elements = max(lanes, 1) if count is None else clamp(count, 0, lanes)
            pointer = guard(pointer, elements * self.dtype.itemsize, self.bounds)
        return builder().bitcast(pointer, llvm_type(self.dtype, lanes).as_pointer())

    def unless(self, condition: Value, other: View) -> View:
        """This view; or the other, if the condition holds. A stride that is known here must be the other's too."""
        bounds = self.bounds and other.bounds and Bounds(*map(partial(where, condition), other.bounds, self.bounds))
        pairs = zip(self.strides, other.strides, strict=True)
        strides = tuple(where(condition, b, a) if isinstance(a, Value) else a for a, b in pairs)
        return View(builder().select(condition.ir, other.pointer, self.pointer), strides, bounds, self.dtype)

    def with_any_strides(self) -> View:
        """With only the last stride known when compiling, so that one routine serves every such view."""
        return replace(self, strides=(*map(lift, self.strides[:-1]), self.strides[-1]))

    def as_rows(self, step: Index) -> View:
        """With a further axis outside the others, whose entries are so many bytes apart."""
        return replace(self, strides=(step, *self.strides))

    def dense(self) -> View:
        """This view, in a branch that has found the elements of its last axis to be neighbours."""
        return replace(self, strides=(*self.strides[:-1], self.dtype.itemsize))


def _as_tuple(index: Index | tuple[Index, ...]) -> tuple[Index, ...]:
    return index if isinstance(index, tuple) else (index,)


def bounds_of(pointer: ir.Value, size: Index) -> Bounds | None:
    """The bounds of `size` bytes at `pointer`, if the target checks them."""
    if not current().target.checked:
        return None
    start = Value(builder().ptrtoint(pointer, INDEX))
    return Bounds(start, start + size)


def fence() -> None:
    """Order the streamed stores before all that follow."""
    builder().fence("seq_cst")


def local(dtype: torch.dtype, *shape: int) -> View:
    """A small array of a fixed size on the stack. It lasts for the whole function, wherever it is asked for."""
    prologue, strides = current().prologue, [math.prod(shape[axis:]) * dtype.itemsize for axis in range(len(shape) + 1)]
    memory = prologue.alloca(ir.ArrayType(TYPES[dtype], math.prod(shape)))
    memory.align = CACHE_LINE
    pointer, bounds = prologue.bitcast(memory, POINTER), None
    if current().target.checked:
        start = prologue.ptrtoint(pointer, INDEX)
        bounds = Bounds(Value(start), Value(prologue.add(start, INDEX(strides[0]))))
    return View(pointer, tuple(strides[1:]), bounds, dtype)
