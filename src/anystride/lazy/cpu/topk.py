"""Top-k: the K least values in each lane.

They are kept as integer keys in the order of the values, so that one comparison places a NaN or fills an empty place.
A few are kept sorted by insertion. For more, each lane appends its candidates to a buffer, and when one has K, all
lanes are sorted at once by a bitonic network. A vector of candidates then costs O(log² K) instructions.

    row  0 ........ K-1 | K ............ K + count
         the K least    | candidates, in the order in which they came
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from anystride.jit import (
    Routine,
    Value,
    Var,
    View,
    any_lane,
    constant,
    fold,
    lift,
    local,
    loop,
    maximum,
    minimum,
    repeat,
    when,
    where,
)
from anystride.jit.elementary import FORMATS

MOST_INSERTED = 32
"""The greatest K that needs no buffer."""
_LISTED = 96


def places_for(keep: int) -> int:
    """The rows that a top-k needs. A buffer that is nearly full may be given a whole list more."""
    return keep if keep <= MOST_INSERTED else 2 * keep + _LISTED


def empty_key(dtype: torch.dtype) -> Value:
    """The greatest, as the bits of a float. It reads as NaN."""
    integer = FORMATS[dtype].integer
    return constant(torch.iinfo(integer).max, integer).bits_as(dtype)


def recoded(x: Value) -> Value:
    """The key of a value, or the value of a key, both as the bits of floats."""
    bits = x.bits_as(FORMATS[x.dtype].integer)
    return where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits).bits_as(x.dtype)


def _key(x: Value, nan_first: bool) -> Value:
    integer = FORMATS[x.dtype].integer
    of_nan = torch.iinfo(integer).min if nan_first else torch.iinfo(integer).max - 1
    return where(x != x, of_nan, recoded(x + 0.0).bits_as(integer))  # The sum makes both zeros one.


def _candidates(values: View, worst: View, rows: Value, listed: View) -> Iterator[Value]:
    """List the rows that matter to a vector, some at a time and with no branch to mispredict. Give their number."""
    for top in loop(0, rows, _LISTED):
        bar, count = recoded(worst[0, 0]), Var(0)
        for r in loop(top, minimum(top + _LISTED, rows)):
            listed.set(count.value, r)
            count.value += any_lane(~(values[r, 0] >= bar)).to(torch.int64)
        yield count.value


@Routine
def insert_top_k(
    values: View, numbers: View, keys: View, indices: View, rows: Value, columns: Value, keep: Value, *, nan_first: bool
) -> None:
    """Insert each row of `values` into the sorted rows of `keys`, and its entry of `numbers` into `indices`."""
    integer, listed = FORMATS[values.dtype].integer, local(torch.int64, _LISTED)
    for c in loop(0, columns, values.lanes):
        for count in _candidates(values.at(0, c), keys.at(keep - 1, c), rows, listed):
            for n in loop(0, count):
                key = _key(values[listed.get(n), c], nan_first)
                carried, number = Var(key), Var(numbers.get(listed.get(n)).to(integer).splat(values.lanes))
                for k in loop(0, keep):
                    held, index = keys[k, c].bits_as(integer), indices[k, c].bits_as(integer)
                    before = key < held
                    # With `where`, LLVM would make this a masked store, which is slow on AMD's processors.
                    keys[k, c] = minimum(carried.value, held).bits_as(values.dtype)
                    indices[k, c] = where(before, number.value, index).bits_as(values.dtype)
                    carried.value, number.value = maximum(held, carried.value), where(before, index, number.value)


@Routine
def buffer_top_k(
    values: View,
    numbers: View,
    keys: View,
    indices: View,
    ranks: View,
    counts: View,
    rows: Value,
    columns: Value,
    keep: Value,
    *,
    nan_first: bool,
) -> None:
    """As `insert_top_k`, but by way of the buffers. Call `flush_top_k` after the last rows."""
    integer, lanes = FORMATS[values.dtype].integer, values.lanes
    listed, fresh = local(torch.int64, _LISTED), local(integer, _LISTED, lanes)
    for c in loop(0, columns, lanes):
        own_keys, own_indices, own_counts = map(_as_integers, (keys.at(0, c), indices.at(0, c), counts.at(c)))
        for count in _candidates(values.at(0, c), keys.at(keep - 1, c), rows, listed):
            for n in loop(0, count):
                fresh[n, 0] = _key(values[listed.get(n), c], nan_first)
                listed.set(n, numbers.get(listed.get(n)))
            for lane in loop(0, where(count > 0, minimum(lanes, columns - c), 0)):
                worst, end = own_keys.get(keep - 1, lane), Var(keep + own_counts.get(lane).to(torch.int64))
                for n in loop(0, count):  # A value that is no candidate is overwritten by the next.
                    key = fresh.get(n, lane)
                    own_keys.set((end.value, lane), key)
                    own_indices.set((end.value, lane), listed.get(n).to(integer))
                    end.value += (key < worst).to(torch.int64)
                own_counts.set(lane, (end.value - keep).to(integer))
            with when(any_lane(own_counts[0] >= keep.to(integer))):
                flush_top_k(keys.at(0, c), indices.at(0, c), ranks.at(0, c), counts.at(c), lift(1), keep)


@Routine
def flush_top_k(keys: View, indices: View, ranks: View, counts: View, columns: Value, keep: Value) -> None:
    """Merge the buffers into the K least. A key's rank is the row that it began in, which orders equal keys.

    It takes whole vectors of columns.
    """
    empty = torch.iinfo(FORMATS[keys.dtype].integer).max
    keys, indices, ranks, counts = map(_as_integers, (keys, indices, ranks, counts))
    for c in loop(0, columns, keys.lanes):
        longest = fold(maximum, counts[c]).to(torch.int64)
        with when(longest > 0):
            for row in loop(0, keep + longest):
                ranks[row, c] = row.to(keys.dtype)
            for n in loop(0, longest):
                unused = (counts[c] <= n.to(keys.dtype)).to(keys.dtype, signed=True)
                keys[keep + n, c] = keys[keep + n, c] & ~unused | empty & unused
            _sort(keys.at(keep, c), ranks.at(keep, c), longest)
            _merge(keys.at(0, c), ranks.at(0, c), keep, minimum(longest, keep))
            for row in loop(0, keep):
                for lane in range(keys.lanes):
                    ranks.set((row, c + lane), indices.get(ranks.get(row, c + lane).to(torch.int64), c + lane))
            for row in loop(0, keep):
                indices[row, c] = ranks[row, c]
            counts[c] = 0


def _as_integers(x: View) -> View:
    return replace(x, dtype=FORMATS[x.dtype].integer)


def _sort(keys: View, ranks: View, rows: Value) -> None:
    """Every comparison puts the lesser first, so rows past the end need not exist."""
    run = Var(1)
    with repeat(lambda: run.value < rows):
        for first, second in _pairs(rows, run.value, 2 * run.value - 1):
            _order(keys, ranks, first, second)
        for first, second in _halvings(rows, run.value >> 1):
            _order(keys, ranks, first, second)
        run.value *= 2


def _merge(keys: View, ranks: View, keep: Value, more: Value) -> None:
    """The lesser of each kept key and its mirror image in the buffer are the K least. They rise and then fall."""
    for n in loop(0, more):
        _order(keys, ranks, keep - 1 - n, keep + n)
    half = Var(1)
    with repeat(lambda: 2 * half.value < keep):
        half.value *= 2
    for first, second in _halvings(keep, half.value):  # Counted from the end, any rows that are missing would be least.
        _order(keys, ranks, keep - 1 - second, keep - 1 - first)


def _halvings(rows: Value, distance: Value) -> Iterator[tuple[Value, Value]]:
    """The comparisons that sort bitonic runs of twice this length."""
    apart = Var(distance)
    with repeat(lambda: apart.value > 0):
        yield from _pairs(rows, apart.value, apart.value)
        apart.value >>= 1


def _pairs(rows: Value, bit: Value, flipped: Value) -> Iterator[tuple[Value, Value]]:
    """Each row whose number lacks this bit, with the one whose number differs from it in the `flipped` bits."""
    first = Var(0)
    with repeat(lambda: first.value < rows):
        with when((first.value ^ flipped) < rows):
            yield first.value, first.value ^ flipped
        first.value = ((first.value | bit) + 1) & ~bit


def _order(keys: View, ranks: View, first: Value, second: Value) -> None:
    """Exchange two rows in the lanes in which they are out of order. `where` would become a masked store."""
    key, other_key, rank, other_rank = keys[first, 0], keys[second, 0], ranks[first, 0], ranks[second, 0]
    exchanged = (other_key < key) | ((other_key == key) & (other_rank < rank))
    keys[first, 0], keys[second, 0] = minimum(key, other_key), maximum(key, other_key)
    change = (rank ^ other_rank) & exchanged.to(rank.dtype, signed=True)
    ranks[first, 0], ranks[second, 0] = rank ^ change, other_rank ^ change
