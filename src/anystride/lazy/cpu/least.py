"""Keeping the K least values in each lane.

They are kept as integer keys in the order of the values, so that one comparison places a NaN or fills an empty place.
"""

import torch

from anystride.jit import Routine, Value, Var, View, any_lane, constant, loop, when, where
from anystride.jit.elementary import FORMATS


def empty_key(dtype: torch.dtype) -> Value:
    """The greatest, as the bits of a float. It reads as NaN."""
    integer = FORMATS[dtype].integer
    return constant(torch.iinfo(integer).max, integer).bits_as(dtype)


def recoded(x: Value) -> Value:
    """The key of a value, or the value of a key, both as the bits of floats."""
    bits = x.bits_as(FORMATS[x.dtype].integer)
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits).bits_as(x.dtype)


@Routine
def keep_least(
    values: View, keys: View, indices: View, rows: Value, columns: Value, first: Value, keep: Value, *, nan_first: bool
) -> None:
    """Insert each row of `values` into the sorted rows of `keys`, and its number, from `first`, into `indices`.

    After the first few rows hardly any value is less than the K-th, so most cost one comparison.
    """
    integer = FORMATS[values.dtype].integer
    of_nan = torch.iinfo(integer).min if nan_first else torch.iinfo(integer).max - 1
    for c in loop(0, columns, values.lanes):
        worst = Var(recoded(keys[keep - 1, c]))
        for r in loop(0, rows):
            x = values[r, c]
            with when(any_lane(~(x >= worst.value))):
                key = where(x != x, of_nan, recoded(x + 0.0).bits_as(integer))  # The sum makes both zeros one.
                carried, number = Var(key), Var((first + r).to(integer).splat(values.lanes))
                for k in loop(0, keep):
                    held, index = keys[k, c].bits_as(integer), indices[k, c].bits_as(integer)
                    before = key < held
                    keys[k, c] = where(before, carried.value, held).bits_as(values.dtype)
                    indices[k, c] = where(before, number.value, index).bits_as(values.dtype)
                    carried.value, number.value = where(before, held, carried.value), where(before, index, number.value)
                worst.value = recoded(keys[keep - 1, c])
