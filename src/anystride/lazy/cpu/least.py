"""Keeping the K least values in each lane."""

from anystride.jit import Routine, Value, Var, View, any_lane, loop, when, where
from anystride.jit.elementary import FORMATS


@Routine
def keep_least(
    values: View, least: View, indices: View, rows: Value, columns: Value, first: Value, keep: Value, *, nan_first: bool
) -> None:
    """Insert each row of `values` into the sorted rows of `least`, and its number, from `first`, into `indices`.

    Those hold the bits of integers. An empty place has NaN and -1. After the first few rows hardly any value is less
    than the K-th, so most cost one comparison.
    """
    integer = FORMATS[values.dtype].integer
    for c in loop(0, columns, values.lanes):
        worst = Var(least[keep - 1, c])
        for r in loop(0, rows):
            x = values[r, c]
            with when(any_lane(~(x >= worst.value))):
                carried, number = Var(x), Var((first + r).to(integer).splat(values.lanes))
                for k in loop(0, keep):
                    held, index = least[k, c], indices[k, c].bits_as(integer)
                    by_nan = (x != x) & (held == held) if nan_first else (x == x) & (held != held)
                    goes_before = (x < held) | (index < 0) | by_nan
                    least[k, c], carried.value = (
                        where(goes_before, carried.value, held),
                        where(goes_before, held, carried.value),
                    )
                    indices[k, c] = where(goes_before, number.value, index).bits_as(values.dtype)
                    number.value = where(goes_before, index, number.value)
                worst.value = least[keep - 1, c]
