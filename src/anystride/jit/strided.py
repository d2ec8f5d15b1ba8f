"""Tensors of any rank whose elements a kernel reads or adds to one by one, at offsets that it computes."""

import enum

import torch

from anystride.core.plan import Buffer
from anystride.jit.control import Var, cases, loop, when
from anystride.jit.conversion import decode, raw_type
from anystride.jit.values import Value, any_lane, join, lane_numbers
from anystride.jit.views import View, bounds_of, local

_Word = enum.IntEnum("_Word", "ADDRESS BYTES OFFSET AXES", start=0)
"""A tensor's row of the table. ADDRESS is how many words away its address is. Each axis has a size and a stride."""


def row_length(rank: int) -> int:
    return _Word.AXES + 2 * rank


def row_of(x: Buffer | None, position: int, length: int) -> list[int]:
    """For a row that starts at this position of the frame."""
    words = [] if x is None else [x.address - position, x.nbytes, x.offset * x.dtype.itemsize]
    words += [] if x is None else [word for axis in zip(x.shape, x.strides, strict=True) for word in axis]
    return words + [0] * (length - len(words))


class Strided:
    def __init__(self, table: View, number: int, stored: torch.dtype, negated: bool = False) -> None:
        self._row, self.stored, self._negated = table.part(number), stored, negated
        start = self._row.elsewhere(self._row.get(self._row.get(_Word.ADDRESS)))
        pointer, bounds = (
            start.moved(self._row.get(_Word.OFFSET)).pointer,
            bounds_of(start.pointer, self._row.get(_Word.BYTES)),
        )
        self.elements = View(pointer, (stored.itemsize,), bounds, raw_type(stored))

    def size(self, axis: int) -> Value:
        return self._row.get(_Word.AXES + 2 * axis)

    def stride(self, axis: int) -> Value:
        return self._row.get(_Word.AXES + 2 * axis + 1)

    def gather(self, offsets: Value, real: torch.dtype) -> Value:
        """Truth values, 64-bit integers or reals. Neighbours, and one element for all lanes, take one load."""
        lanes, first = offsets.lanes, self.elements.at(offsets[0])
        raw, steps = Var(first.get().splat(lanes)), offsets - offsets[0]
        with when(any_lane(steps != 0)), cases() as case:
            with case(any_lane(steps != lane_numbers(lanes).to(torch.int64))):
                raw.value = join([self.elements.get(offsets[lane]) for lane in range(lanes)])
            with case():
                raw.value = first.read(lanes)
        if self.stored == torch.bool:
            return raw.value != 0
        return self.decoded(
            raw.value, torch.promote_types(self.stored, real) if self.stored.is_floating_point else torch.int64
        )

    def decoded(self, raw: Value, dtype: torch.dtype) -> Value:
        value = decode(raw, self.stored, dtype)
        return -value if self._negated else value

    def add(self, offsets: Value, terms: Value) -> None:
        """Lane by lane, since offsets may repeat. An element whose term is 0 is not touched."""
        with when(any_lane(terms != 0)):
            places, values = (local(x.dtype, x.lanes) for x in (offsets, terms))
            places.write(offsets)
            values.write(terms)
            for lane in loop(0, terms.lanes):
                with when(values.get(lane) != 0):
                    element = self.elements.at(places.get(lane))
                    element.set(0, element.get() + values.get(lane).to(self.stored))
