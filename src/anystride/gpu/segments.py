"""Finding a program's segment in a table that stays on the device. `core.segments` describes its forms.

Segment b has the slots from start // unit + b on, one for each `unit` of its length. So the host can size a grid with
no sum over the lengths, and a program finds its segment by a search. At most one slot for each segment is idle.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from anystride.core.plan import Buffer, Pointer
from anystride.core.segments import count_segments
from anystride.gpu.language import indices, on_gpu

_WAYS = tl.constexpr(128)  # of the search


class Segments(NamedTuple):
    pointer: Any
    size: int
    """Their number."""
    stride: int
    ends: int | None
    """1 if the table lacks the first offset, which is 0."""
    beside: int | None
    """From a start to its length, if it holds those."""


def segments_of(table: Buffer) -> Segments:
    columns = table.shape[1] if len(table.shape) > 1 else 0
    form = 1 if columns == 1 else None, table.strides[1] if columns == 2 else None
    return Segments(Pointer(table), count_segments("", table), table.strides[0], *form)


def is_capturing(tensor: Tensor) -> bool:
    """Whether a graph is being recorded, so that the host cannot read a table."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def check_on_device(table: Tensor, size: int) -> Tensor:
    """Give the lengths, and stop the device unless the segments lie in order and apart within an axis of this size."""
    table = table.long()
    if table.shape[1:] == (2,):
        starts, lengths = table.unbind(1)
    else:
        offsets = table if table.ndim == 1 else torch.nn.functional.pad(table[:, 0], (1, 0))
        starts, lengths = offsets[:-1], offsets.diff()
    limits = torch.nn.functional.pad(starts[1:], (0, 1), value=size)
    assert_on_device((starts >= 0) & (starts <= limits) & (lengths >= 0) & (lengths <= limits - starts), "offsets")
    return lengths


def assert_on_device(valid: Tensor, what: str) -> None:
    torch.ops.aten._assert_async.msg(valid.all(), f"anystride was given {what} that are out of range or out of order")


@on_gpu
def _starts(table: Segments, number: tl.tensor, types: tl.constexpr) -> tl.tensor:
    if table.ends is not None:
        number -= 1
    return tl.load(table.pointer + number.to(tl.int64) * table.stride, number >= 0, 0).to(types.index)


@on_gpu
def segment(table: Segments, number: tl.tensor, types: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its start and length."""
    start = _starts(table, number, types)
    if table.beside is None:
        length = _starts(table, number + 1, types) - start
    else:
        length = tl.load(table.pointer + number.to(tl.int64) * table.stride + table.beside).to(types.index)
    return start, length


@on_gpu
def owner(table: Segments, slot: tl.tensor, unit: tl.constexpr, types: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A slot's segment, and its number among that segment's. The number of an idle slot lies past the segment's end."""
    number, span = 0 * slot, 0 * slot + table.size
    if table.size > 1:  # Triton 3.6 crashes on a loop that it knows to be dead.
        while span > 1:
            span = tl.cdiv(span, _WAYS)
            tried = number + indices(0, _WAYS, types) * span
            firsts = _starts(table, tl.minimum(tried, table.size - 1), types) // unit + tried
            number = tl.max(tl.where((tried < table.size) & (firsts <= slot), tried, number))
    start, length = segment(table, number, types)
    place = slot - start // unit - number
    return number, tl.where(place < 0, tl.cdiv(length, unit), place)
