"""Running sums whose error does not grow with their length.

Terms that are added one after another lose more and more of their digits to the total: four million tenths come out 4%
off in float32. So a kernel adds into its accumulator for a short run only, and then moves that into a second tile, the
total. What this one addition rounds away stays behind in the accumulator, as in Kahan's summation.
"""

from anystride.jit.control import loop, when
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Number, Value, lift, where
from anystride.jit.views import View

RUN = 64
"""Additions to an accumulator between two carries. A sum with no more than that never touches its total."""


def two_sum(total: Value, term: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding took from it (Knuth). Nothing is taken from an infinite one."""
    rounded = total + term
    taken = rounded - total
    error = (total - (rounded - taken)) + (term - taken)
    return rounded, where(error == error, error, 0)


def carries(count: Value, last: Number, run: Index = RUN) -> Value:
    """Whether `carry` has anything to do."""
    return where(lift(last), count > run, count % run == 0)


def carry(sums: View, total: View, rows: Index, columns: Index, count: Value, last: Number, run: Index = RUN) -> None:
    """Call it after each addition to `sums`, with their number so far. After the `last`, `sums` has the whole sum.

    `total` is scratch of the same shape, and need not be cleared.
    """
    with when(carries(count, last, run)):
        _carry(sums.with_any_strides(), total.with_any_strides(), lift(rows), lift(columns), count == run, lift(last))


@Routine
def _carry(sums: View, total: View, rows: Value, columns: Value, first: Value, last: Value) -> None:
    for r in loop(0, rows):
        for c in loop(0, columns, sums.lanes):
            rounded, error = two_sum(where(first, 0, total[r, c]), sums[r, c])
            total[r, c], sums[r, c] = rounded, where(last, rounded, error)
