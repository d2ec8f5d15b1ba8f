"""What a call does, as a list of steps: allocate, launch a kernel, call a function.

A planning function is handed a `Plan` and a `Buffer` for each tensor. It touches no memory, and its sizes may be
symbols. The numbers that the steps need are the plan's words. Each call gets their values in an array, its frame.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from anystride.core import allocation, arrays, tracing
from anystride.core.layouts import Layout, Shape, dense, layout_of
from anystride.core.symbolic import Real, Symbol

_Tensor = TypeVar("_Tensor")
Frame: TypeAlias = "array[int]"
Step: TypeAlias = Callable[[Frame, list[Any]], Any]
"""A function of a call's frame and of its tensors, to which a step that allocates appends."""
Buffers: TypeAlias = Sequence["Buffer | None"]


@dataclass(frozen=True, kw_only=True)
class Buffer(Layout):
    """A tensor of the call, or a view of one."""

    slot: int
    """The tensor's place among the call's."""
    address: int
    """The word that holds the tensor's address."""
    nbytes: int
    """From that address to just past the tensor's last element."""
    offset: int = 0
    """In elements. For a kernel's argument it may be a coordinate of the grid."""
    whole: bool = True

    def strided(self, strides: Sequence[int], offset: int = 0, shape: Sequence[int] = ()) -> Buffer:
        """Any view of the same memory. A kernel is told its sizes apart, and needs no shape."""
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + offset, whole=False)

    def narrow(self, axis: int, start: int, length: int) -> Buffer:
        shape = list(self.shape)
        shape[axis] = length
        return self.strided(self.strides, start * self.strides[axis], shape)

    def at(self, *index: int) -> Buffer:
        """The same axes, starting at this element. Its entries may be coordinates of a grid."""
        if len(index) > len(self.strides):
            raise IndexError(f"at is given {len(index)} indices, but the buffer has {len(self.strides)} axes")
        offset = sum(start * stride for start, stride in zip(index, self.strides, strict=False))
        rest = [size - start for size, start in zip(self.shape, index, strict=False)]
        return self.strided(self.strides, offset, (*rest, *self.shape[len(index) :]))

    def flip(self, axes: Sequence[int]) -> Buffer:
        """With these axes running backwards, at negative strides. A kernel can take that, but no tensor can view it."""
        strides = [-stride if axis in axes else stride for axis, stride in enumerate(self.strides)]
        return self.strided(strides, sum((self.shape[axis] - 1) * self.strides[axis] for axis in axes), self.shape)

    def movedim(self, source: int, destination: int) -> Buffer:
        order = list(range(len(self.shape)))
        order.insert(destination % len(order), order.pop(source))
        return self.strided([self.strides[n] for n in order], 0, [self.shape[n] for n in order])


@dataclass(frozen=True)
class Pointer:
    """Stands for a tensor that starts where a buffer does, with a real dtype and no lazy bit."""

    buffer: Buffer


class Native(NamedTuple):
    """A step in the form in which `runtime.native` takes it: an allocation if it has a slot, and else a launch."""

    words: Sequence[int]
    slot: int | None = None
    scratch: int = 0
    """In bytes."""


class Plan:
    def __init__(self, device: torch.device, threads: int) -> None:
        self.device, self.threads = device, threads
        self.words: list[int | float] = []
        self.steps: list[Step] = []
        self.natives: list[Native] = []
        self.records: list[Step] = []
        """Further steps, which are taken only within `anystride.trace`."""
        self._slots = 0

    def place(self, *numbers: int | float) -> int:
        """Append words, and return the position of the first."""
        self.words += numbers
        return len(self.words) - len(numbers)

    def given(self, layout: Layout | None, address: int = 0) -> Buffer | None:
        """The call's next tensor."""
        if layout is not None:
            return self._next(layout, address)
        self._slots += 1
        return None

    def _next(self, layout: Layout, address: int = 0) -> Buffer:
        self._slots += 1
        fields = layout.shape, layout.strides, layout.dtype, layout.negated, layout.conjugated
        return Buffer(*fields, slot=self._slots - 1, address=self.place(address), nbytes=layout.nbytes_spanned)

    def empty(self, layout: Layout) -> Buffer:
        """A new tensor of a dense layout."""
        device, dtype, rank = self.device, layout.dtype, len(layout.shape)
        buffer = self._next(Layout(layout.shape, layout.strides, dtype))
        first, address = self.place(*layout.shape, *layout.strides), buffer.address
        shape, strides = slice(first, first + rank), slice(first + rank, first + 2 * rank)
        new, huge = allocation.allocator(dtype, device), allocation.wants_huge_pages(layout, device)

        def allocate(frame: Frame, tensors: list[Any]) -> None:
            tensors.append(tensor := new(tuple(frame[shape]), tuple(frame[strides]), dtype))
            frame[address] = (allocation.with_huge_pages(tensor) if huge else tensor).data_ptr()

        self.steps.append(allocate)
        self.natives.append(Native((first, rank, address, id(dtype), buffer.nbytes if huge else 0), buffer.slot))
        return buffer

    def workspace(self, shape: Shape, dtype: torch.dtype) -> Buffer:
        """A contiguous tensor that lasts until the next is asked for. On the CPU, its memory is kept between calls."""
        layout = dense(shape, dtype)
        if self.device.type != "cpu":
            return self.empty(layout)
        count = self.place(math.prod(shape))
        return replace(self._made(layout, lambda frame: allocation.partials.array(frame[count], dtype)), whole=False)

    def constant(self, tensor: Tensor) -> Buffer:
        """A tensor that the plan keeps."""
        return self._made(layout_of(tensor), lambda _: tensor)

    def full(self, number: float, dtype: torch.dtype) -> Buffer:
        """A scalar. On a GPU it is filled in each call, since a graph that is being captured would put off the fill."""
        if self.device.type == "cpu":
            return self.constant(torch.full((), number, dtype=dtype, device=self.device))
        self.then(Tensor.fill_, scalar := self.empty(dense((), dtype)), number)
        return scalar

    def zero(self, buffer: Buffer) -> Buffer:
        self.then(Tensor.zero_, buffer)
        return buffer

    def then(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a function, with tensors for the buffers in its arguments and numbers for the symbols."""
        fill = self.filler(arguments)
        self.steps.append(lambda frame, tensors: function(*fill(frame, tensors)))

    def record(self, op: str, backend: str, names: Sequence[str], buffers: Buffers) -> None:
        """Note a launch in `anystride.trace`."""
        fill = self.filler(buffers)
        self.records.append(lambda frame, tensors: tracing.record(op, backend, names, fill(frame, tensors), 0))

    def filler(self, structure: Any) -> Step:
        """A function that gives some nested tuples, lists and dicts, with a call's tensors and numbers in them."""
        return self._filler(structure) or (lambda frame, tensors: structure)

    def _made(self, layout: Layout, make: Callable[[Frame], Tensor]) -> Buffer:
        buffer = self._next(layout)
        address = buffer.address

        def step(frame: Frame, tensors: list[Any]) -> None:
            tensors.append(tensor := make(frame))
            frame[address] = tensor.data_ptr()

        self.steps.append(step)
        return buffer

    def _filler(self, x: Any) -> Step | None:
        """None for a constant."""
        if isinstance(x, Symbol | Real):
            position: int = self.place(x)  # type: ignore[arg-type]
            if isinstance(x, Real):
                return lambda frame, tensors: array("d", frame[position : position + 1].tobytes())[0]
            return lambda frame, tensors: frame[position]
        if isinstance(x, Pointer):
            slot, start = x.buffer.slot, self.filler(x.buffer.offset)
            return lambda frame, tensors: _first_number(tensors[slot], start(frame, tensors))
        if isinstance(x, Buffer):
            slot, view = x.slot, None if x.whole else self.filler((x.shape, x.strides, x.offset))
            if view is None:
                return lambda frame, tensors: tensors[slot]
            return lambda frame, tensors: _view(tensors[slot], *view(frame, tensors))
        if isinstance(x, dict):
            names, values = tuple(x), self.filler(tuple(x.values()))
            return lambda frame, tensors: dict(zip(names, values(frame, tensors), strict=True))
        if not isinstance(x, tuple | list):
            return None
        if (
            type(x) is tuple
            and Buffer in map(type, x)
            and all(y is None or (isinstance(y, Buffer) and y.whole) for y in x)
        ):
            slots = [y and y.slot for y in x]
            return lambda frame, tensors: tuple([None if slot is None else tensors[slot] for slot in slots])
        varying = [(n, fill) for n, fill in enumerate(map(self._filler, x)) if fill is not None]
        constants, make = list(x), getattr(x, "_make", type(x))
        for n, _ in varying:
            constants[n] = None  # or the symbols would keep their trace alive

        def filled(frame: Frame, tensors: list[Any]) -> Any:
            items = constants.copy()
            for n, fill in varying:
                items[n] = fill(frame, tensors)
            return make(items)

        return filled if varying else None


def by_name(names: Sequence[str], tensors: Sequence[_Tensor | None]) -> dict[str, _Tensor]:
    return {name: x for name, x in zip(names, tensors, strict=True) if x is not None}


def _view(tensor: Tensor | arrays.Array, shape: Shape, strides: Shape, offset: int) -> Tensor:
    if not isinstance(tensor, Tensor):
        viewed = arrays.view(tensor)
        assert viewed is not None
        tensor = viewed.tensor
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)


def _first_number(tensor: Tensor, offset: int) -> Tensor:
    if not (offset or tensor.is_complex() or tensor.is_neg()):
        return tensor
    start = (tensor.storage_offset() + offset) * (1 + tensor.is_complex())
    real = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device)
    return real.set_(tensor.untyped_storage(), start, (), ())
