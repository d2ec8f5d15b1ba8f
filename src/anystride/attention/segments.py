"""Reading a table of segments in a CPU kernel. `core.segments` describes its forms."""

import enum
from dataclasses import replace

import torch

from anystride.core.plan import Buffer
from anystride.jit import Index, Value, Var, View, when, where

Form = enum.IntEnum("Form", "OFFSETS ENDS SEGMENTS", start=0)


def form_of(table: Buffer) -> Form:
    return Form.OFFSETS if len(table.shape) == 1 else Form.ENDS if table.shape[1] == 1 else Form.SEGMENTS


def as_matrix(table: Buffer) -> Buffer:
    return table.strided((*table.strides, 0)[:2])


def entry(table: View, itemsize: Value, *index: Index) -> Value:
    """Of a table of int32 or int64, which is viewed as the former."""
    number = Var(table.get(*index).to(torch.int64, signed=True))
    with when(itemsize == 8):
        number.value = replace(table, dtype=torch.int64).get(*index)
    return number.value


def next_segment(
    table: View, form: Value, itemsize: Value, limit: Value, number: Value, reached: Var, valid: Var
) -> tuple[Value, Value]:
    """Its start and length. It is `valid` if it lies between where the last one `reached` and the limit."""
    below, beside = ((form == kind).to(torch.int64) for kind in (Form.OFFSETS, Form.SEGMENTS))
    start = where(form == Form.ENDS, reached.value, entry(table, itemsize, number, 0))
    length = entry(table, itemsize, number + below, beside) - start * (1 - beside)
    valid.value &= (start >= reached.value) & (length >= 0) & (length <= limit - start)
    reached.value = start + length
    return start, length
