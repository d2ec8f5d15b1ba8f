"""The product of a few rows and a large matrix, at the speed of memory. The matrix is read once, where it lies.

Both routines give out[:rows, :columns] = left[:rows, :depth] @ right[:depth, :columns], plus what `out` held if `add`.
`left` is packed, and `right` holds the bits of `stored`. If `paired`, that is bfloat16, and `left` is rounded to it in
place.
"""

import functools
from dataclasses import replace

import torch

from anystride.jit import compiler
from anystride.jit.control import Var, loop, when
from anystride.jit.conversion import decode, encode, raw_type
from anystride.jit.function import current
from anystride.jit.lanes import sum_each
from anystride.jit.microkernel import Microkernel
from anystride.jit.pairs import paired_words
from anystride.jit.routine import ArgumentType, Routine, view_type
from anystride.jit.target import Target
from anystride.jit.tiles import fill, vectors_of
from anystride.jit.values import Index, Value, add_pair_products, constant, lift, maximum, minimum, where
from anystride.jit.views import CACHE_LINE, View

_HEIGHTS = 4, 3, 2, 1
_AHEAD_BYTES = 4096  # by which prefetching leads, at least
_VECTORS = 2  # of each row of `right` that `_along_rows` holds at once


def _rounded(left: View, rows: Value, depth: Value) -> View:
    """As bfloat16, with zeros to the end of each row's last pair."""
    halves = replace(left, strides=(left.strides[0], 2), dtype=torch.int16)
    for r in loop(0, rows):
        for p in loop(0, depth, left.lanes):
            halves.at(r, p).write(encode(left[r, p], torch.bfloat16))
    return halves


def _add_product(total: Value, a: Value, b: Value, paired: bool) -> Value:
    return add_pair_products(total, a, b) if paired else total + a * b


@Routine
def _along_k(
    out: View,
    left: View,
    right: View,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
    *,
    stored: torch.dtype,
    paired: bool,
) -> None:
    """For a matrix that is dense along K, which then lies across the lanes.

    A few of its columns pass all the rows. Each pass fetches its share of the next ones, so memory is never idle.
    """
    width, lines = Microkernel.of(current().target).gemv_columns, right.T.dense()
    length = depth * lines.dtype.itemsize
    lead = (lift(_AHEAD_BYTES) // maximum(length * width, 1) + 1) * width * lines.strides[0]
    factors = _rounded(left, rows, depth) if paired else left
    per_row = (left.lanes * lines.dtype.itemsize + rows - 1) // maximum(rows, 1)  # bytes to fetch in each round
    share = length // maximum(rows, 1)
    for column in loop(0, columns, width):
        sources = [lines.part(minimum(column + n, columns - 1)) for n in range(width)]  # The last may be repeated.
        top = lift(0)
        for height in _HEIGHTS:
            bottom = rows - (rows - top) % height
            for row in loop(top, bottom, height):
                fetch = lead + row * share, height * per_row
                sums = dot_products(factors.at(row), sources, height, depth, *fetch, out.dtype, stored, paired)
                for r in range(height):
                    places = [out.at(row + r, minimum(column + n, columns - 1)) for n in range(width)]
                    totals = [
                        x + where(add, place.get(0, 0), 0) for x, place in zip(sums[r * width :], places, strict=False)
                    ]
                    for place, total in zip(places, totals, strict=True):
                        place.set((0, 0), total)
            top = bottom


def dot_products(
    left: View,
    sources: list[View],
    height: int,
    depth: Value,
    lead: Value,
    pace: Value | None,
    dtype: torch.dtype,
    stored: torch.dtype,
    paired: bool,
) -> list[Value]:
    """Of each row with each source. Its memory is fetched from `lead` bytes on, `pace` more in each round."""
    step, lanes = left.lanes, current().target.lanes(dtype)
    sums = [[Var(constant(0, dtype, lanes)) for _ in sources] for _ in range(height)]

    ahead = Var(lead)

    def add_products(p: Value, count: Index | None = None) -> None:
        for source in sources:
            source.moved(ahead.value).prefetch()
        ahead.value += step * stored.itemsize if pace is None else pace
        raw = [source.at(p).read(step, count) for source in sources]
        vectors = raw if paired else [decode(x, stored, dtype) for x in raw]
        for r, totals in enumerate(sums):
            factor = left.at(r, p).read(step, count if paired else None)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = _add_product(total.value, factor, vector, paired)

    whole = depth & -step
    for p in loop(0, whole, step):
        add_products(p)
    with when(whole < depth):
        add_products(whole, depth - whole)
    return sum_each([total.value for totals in sums for total in totals])


@Routine
def _along_rows(
    out: View,
    left: View,
    right: View,
    rows: Value,
    columns: Value,
    depth: Value,
    add: Value,
    *,
    stored: torch.dtype,
    paired: bool,
) -> None:
    """For a matrix whose rows are dense. A few of them are read side by side, from end to end."""
    per_word, lanes, right = 1 + paired, out.lanes, right.dense()
    lines = Microkernel.of(current().target).gemv_lines * per_word
    if paired:
        _rounded(left, rows, depth)
    with when(~add):
        fill(out, rows, columns, constant(0, out.dtype))

    def vector(k: Value, c: Value, count: Index | None) -> Value:
        first = right.at(k, c).read(lanes, count)
        if not paired:
            return decode(first, stored, out.dtype)
        return paired_words(first, right.at(minimum(k + 1, depth - 1), c).read(lanes, count), k + 1 < depth)

    def add_products(front: Value, terms: int, c: Value, vectors: int, count: Index | None) -> None:
        places = [c + n * lanes for n in range(vectors)]
        for k in range(terms if terms == lines else 0):
            for byte in range(0, vectors * lanes * right.dtype.itemsize, CACHE_LINE):
                right.moved(byte).prefetch(front + lines + k, c)
        held = [[vector(front + k, place, count) for place in places] for k in range(0, terms, per_word)]
        for r in loop(0, rows):
            sums = [constant(0, out.dtype, lanes)] * vectors
            for word, row in enumerate(held):
                factor = left.at(r, front >> paired).broadcast(0, word)
                sums = [_add_product(total, factor, x, paired) for total, x in zip(sums, row, strict=True)]
            for place, total in zip(places, sums, strict=True):
                out[r, place] += total

    whole = columns & -(_VECTORS * lanes)
    for front, terms in vectors_of(depth, per_word, lines // per_word):
        for c in loop(0, whole, _VECTORS * lanes):
            add_products(front, terms, c, _VECTORS, None)
        for c in loop(whole, columns, lanes):
            add_products(front, terms, c, 1, columns - c)


@functools.cache
def address(along_k: bool, stored: torch.dtype, paired: bool, dtype: torch.dtype, target: Target) -> int:
    """Of the routine for such a matrix, which `call_at` takes."""
    tile, matrix = view_type(dtype, 2, target), view_type(raw_type(stored), 2, target, dense=False)
    types: tuple[ArgumentType, ...] = tile, tile, matrix, torch.int64, torch.int64, torch.int64, torch.bool
    routine = _along_k if along_k else _along_rows
    return compiler.link(routine.compile(types, target, stored=stored, paired=paired))
