"""Top-k: the K least values in each lane.

They are kept as integer keys in the order of the values, so that one comparison places a NaN or fills an empty place.
"""

import torch

from anystride.jit import Routine, Value, Var, View, any_lane, constant, local, loop, maximum, minimum, where
from anystride.jit.elementary import FORMATS

_LISTED = 96


def empty_key(dtype: torch.dtype) -> Value:
    """The greatest, as the bits of a float. It reads as NaN."""
    integer = FORMATS[dtype].integer
    return constant(torch.iinfo(integer).max, integer).bits_as(dtype)


def recoded(x: Value) -> Value:
    """The key of a value, or the value of a key, both as the bits of floats."""
    bits = x.bits_as(FORMATS[x.dtype].integer)
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits).bits_as(x.dtype)


@Routine
def insert_top_k(
    values: View, numbers: View, keys: View, indices: View, rows: Value, columns: Value, keep: Value, *, nan_first: bool
) -> None:
    """Insert each row of `values` into the sorted rows of `keys`, and its entry of `numbers` into `indices`.

    The rows that matter to a vector are listed first, with no branch to mispredict.
    """
    integer, listed = FORMATS[values.dtype].integer, local(torch.int64, _LISTED)
    of_nan = torch.iinfo(integer).min if nan_first else torch.iinfo(integer).max - 1
    for c in loop(0, columns, values.lanes):
        for top in loop(0, rows, _LISTED):
            worst, count = recoded(keys[keep - 1, c]), Var(0)
            for r in loop(top, minimum(top + _LISTED, rows)):
                listed.set(count.value, r)
                count.value += any_lane(~(values[r, c] >= worst)).to(torch.int64)
            for n in loop(0, count.value):
                x = values[listed.get(n), c]
                key = where(x != x, of_nan, recoded(x + 0.0).bits_as(integer))  # The sum makes both zeros one.
                carried, number = Var(key), Var(numbers.get(listed.get(n)).to(integer).splat(values.lanes))
                for k in loop(0, keep):
                    held, index = keys[k, c].bits_as(integer), indices[k, c].bits_as(integer)
                    before = key < held
                    # With `where`, LLVM would make this a masked store, which is slow on AMD's processors.
                    keys[k, c] = minimum(carried.value, held).bits_as(values.dtype)
                    indices[k, c] = where(before, number.value, index).bits_as(values.dtype)
                    carried.value, number.value = maximum(held, carried.value), where(before, index, number.value)
