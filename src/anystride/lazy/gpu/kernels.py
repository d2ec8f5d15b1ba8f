"""A kernel for each kind of reduction, around a formula's two functions.

A program owns a block of lanes, at one point of the other kept axes, and a few of the result's entries. It walks
everything that is reduced, in order. The state of a sum ends in the totals that it is carried to.
"""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.gpu.language import (
    INFINITY,
    carry,
    coordinates,
    count,
    finite_max,
    gemm,
    indices,
    offset,
    on_gpu,
    program,
    rescaled,
    softmax_step,
    store,
    with_carried,
)
from anystride.gpu.machine import Types
from anystride.gpu.tiling import Tiling
from anystride.gpu.views import Slot, View
from anystride.lazy.gpu import topk
from anystride.lazy.gpu.leaves import Axes, Inner, Tile


class Problem(NamedTuple):
    leaves: tuple[View, ...]
    result: View
    other: Slot
    sizes: Axes
    blocks: int
    """Of lanes."""
    pieces: int
    """Of the result's entries."""
    table: Any
    """With ranges, a row for each block: its start and end, and the first and the last but one of its ranges."""
    ranges: Any
    keep: int


class Mode(NamedTuple):
    """The constants. A tile's rows are lanes, its columns inner points, and its depth the columns of a product."""

    types: Types
    tile: Tiling
    kind: str
    entries: int
    """Of a program. For top-k, how many it holds at once."""
    maxima: int


@on_gpu
def total(first_program: tl.tensor, x: Problem, before: tl.constexpr, within: tl.constexpr, C: tl.constexpr) -> None:
    """Each thread sums terms of its own, and they are combined once, at the end."""
    tile, spans = _tile(program(first_program, C.types), x, C.entries, C)
    sums = _repeated(tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator), 2 * C.entries)
    sums = _walk(sums, x, Tile(*tile), spans, before, within, _add, C)
    for n in tl.static_range(C.entries):
        _put(x.result, x, Tile(*tile), n, tl.sum(sums[n] + sums[C.entries + n], 1))


@on_gpu
def _add(state: "tuple[tl.tensor, ...]", values: "tuple[tl.tensor, ...]", at: Inner, C: tl.constexpr) -> "Any":
    sums: "tuple[tl.tensor, ...]" = ()
    totals: "tuple[tl.tensor, ...]" = ()
    for n in tl.static_range(C.entries):
        recent, carried = carry(state[n] + tl.where(at.seen, values[n], 0), state[C.entries + n], at.step, C.types)
        sums, totals = sums + (recent,), totals + (carried,)
    return sums + totals


@on_gpu
def product(first_program: tl.tensor, x: Problem, before: tl.constexpr, within: tl.constexpr, C: tl.constexpr) -> None:
    """A scalar for each pair, times a matrix whose columns are the entries of all rows."""
    tile, spans = _tile(program(first_program, C.types), x, C.tile.depth, C)
    kept, lanes, inside, _, start, zero = tile
    columns, width = indices(start, C.tile.depth, C.types), (zero + x.sizes.rows) * x.sizes.entry
    entry, row = coordinates(tl.minimum(columns, width - 1), (x.sizes.entry, 1))
    at = Tile(kept, lanes, inside, row[:, None], entry[:, None], zero)
    state = _repeated(tl.zeros((C.tile.rows, C.tile.depth), C.types.accumulator), 2)
    sums, carried = _walk(state, x, at, spans, before, within, _gemm, C)
    pointers = _pointers(x.result, at) + entry[None, :] * x.result.strides.entry
    if x.result.strides.rows is not None:
        pointers += row[None, :] * x.result.strides.rows
    store(x.result, pointers, inside & (columns < width)[None, :], with_carried(sums, carried, C.types))


@on_gpu
def _gemm(state: "tuple[tl.tensor, ...]", values: "tuple[tl.tensor, ...]", at: Inner, C: tl.constexpr) -> "Any":
    left = tl.where(at.seen, values[0], tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator))
    right = tl.where(at.seen, values[1], tl.zeros((C.tile.depth, C.tile.columns), C.types.accumulator))
    return carry(gemm(left, tl.trans(right), state[0], C.types), state[1], at.step, C.types)


@on_gpu
def online_softmax(
    first_program: tl.tensor, x: Problem, before: tl.constexpr, within: tl.constexpr, C: tl.constexpr
) -> None:
    """The online softmax, with one row_max for all entries or one for each."""
    tile, spans = _tile(program(first_program, C.types), x, C.entries, C)
    at, zeros = Tile(*tile), tl.zeros((C.tile.rows,), C.types.accumulator)
    state = _repeated(zeros - INFINITY, C.maxima) + _repeated(zeros, 2 * C.entries)
    state = _walk(state, x, at, spans, before, within, _weigh, C)
    for n in tl.static_range(C.entries):
        _put(x.result, x, at, n, state[C.maxima + n] + state[C.maxima + C.entries + n])
    if C.maxima > 1:
        for n in tl.static_range(C.maxima):
            _put(x.other, x, at, n, finite_max(state[n]))
    elif at.entry == 0:
        store(x.other, _pointers(x.other, at), at.inside, finite_max(state[0])[:, None])


@on_gpu
def _weigh(state: "tuple[tl.tensor, ...]", values: "tuple[tl.tensor, ...]", at: Inner, C: tl.constexpr) -> "Any":
    hidden = tl.full((C.tile.rows, C.tile.columns), -INFINITY, C.types.accumulator)
    maxima: "tuple[tl.tensor, ...]" = ()
    sums: "tuple[tl.tensor, ...]" = ()
    totals: "tuple[tl.tensor, ...]" = ()
    for n in tl.static_range(C.entries):
        if n < C.maxima:
            scores = tl.where(at.seen, values[n], hidden)
            weights, factor, row_max = softmax_step(scores, state[n])
            if tl.max((row_max == INFINITY).to(tl.int32)) > 0:  # The sums will be NaN, so row_max must show a NaN.
                before = state[C.maxima + n] + state[C.maxima + C.entries + n]
                nan = (tl.max((scores != scores).to(tl.int32), 1) > 0) | ((before != before) & (state[n] < INFINITY))
                row_max = tl.where(nan & (row_max == INFINITY), row_max * 0, row_max)
            maxima = maxima + (row_max,)
        recent = state[C.maxima + n] * factor + tl.sum(tl.where(at.seen, weights * values[C.maxima + n], 0), 1)
        recent, carried = carry(recent, rescaled(state[C.maxima + C.entries + n], factor, C.types), at.step, C.types)
        sums, totals = sums + (recent,), totals + (carried,)
    return maxima + sums + totals


@on_gpu
def top_k(first_program: tl.tensor, x: Problem, before: tl.constexpr, within: tl.constexpr, C: tl.constexpr) -> None:
    """The least values of one entry. Each pass finds the next few, after the last that the one before it found."""
    tile, spans = _tile(program(first_program, C.types), x, 1, C)
    at = Tile(*tile)
    last_key, last_index = topk.start(C)
    for done in range(0, x.keep, C.entries):
        wanted = tl.minimum(x.keep - done, C.entries)
        state = _walk(topk.vacant(wanted, C) + (last_key, last_index), x, at, spans, before, within, topk.offer, C)
        keys, places = topk.opened(state[0], C), state[1]
        for n in range(wanted):
            keys, last_key, last_index = topk.take(keys, places, C)
            value, index = topk.decoded(last_key, last_index, C)
            position = (at.zero + done + n) * x.sizes.entry + at.entry
            store(x.result, _pointers(x.result, at) + position * x.result.strides.entry, at.inside, value)
            tl.store(_pointers(x.other, at) + position * x.other.strides.entry, index.to(tl.int64), at.inside)


@on_gpu
def _tile(number: tl.tensor, x: Problem, entries: tl.constexpr, C: tl.constexpr) -> "tuple[Any, Any]":
    """The fields of a program's tile, and the numbers of its ranges."""
    piece, block, point = coordinates(number, (x.pieces, x.blocks, 1))
    zero = 0 * number
    if x.table is None:
        start, stop, spans = block * C.tile.rows, zero + x.sizes.lanes, (zero, zero + 1)
    else:
        row = x.table + 4 * block.to(tl.int64)
        start, stop = tl.load(row).to(C.types.index), tl.load(row + 1).to(C.types.index)
        spans = tl.load(row + 2), tl.load(row + 3)
    lanes = indices(start, C.tile.rows, C.types)[:, None]
    return (coordinates(point, x.sizes.kept), lanes, lanes < stop, zero, piece * entries, zero), spans


@on_gpu
def _walk(
    state: "Any",
    x: Problem,
    at: Tile,
    spans: "tuple[tl.tensor, tl.tensor]",
    before: tl.constexpr,
    within: tl.constexpr,
    step: tl.constexpr,
    C: tl.constexpr,
) -> "Any":
    for point in range(count(x.sizes.summed, C.types)):
        origins = _origins(x.leaves, at.kept, coordinates(at.zero + point, x.sizes.summed))
        held = before(x.leaves, origins, at, at.zero, at.zero, at.zero, C)
        if x.ranges is None:
            for start in range(at.zero, x.sizes.inner, C.tile.columns):
                j = indices(start, C.tile.columns, C.types)[None, :]
                inner = Inner(j, j < x.sizes.inner, start // C.tile.columns)
                state = step(state, within(x.leaves, origins, at, held, j, inner.seen, C), inner, C)
        else:
            for span in range(spans[0], spans[1]):
                first = tl.load(x.ranges + 2 * span).to(C.types.index)
                stop = tl.load(x.ranges + 2 * span + 1).to(C.types.index)
                for start in range(first, stop, C.tile.columns):
                    j = indices(start, C.tile.columns, C.types)[None, :]
                    inner = Inner(j, j < stop, (start - first) // C.tile.columns)
                    state = step(state, within(x.leaves, origins, at, held, j, inner.seen, C), inner, C)
    return state


@on_gpu
def _origins(leaves: "tuple[View, ...]", kept: "tuple[tl.tensor, ...]", summed: "tuple[tl.tensor, ...]") -> "Any":
    found: "tuple[tl.tensor, ...]" = ()
    for n in tl.static_range(len(leaves)):
        view = leaves[n]
        found = found + (view.pointer + offset(kept, view.strides.kept) + offset(summed, view.strides.summed),)
    return found


@on_gpu
def _repeated(x: tl.tensor, times: tl.constexpr) -> tuple[tl.tensor, ...]:
    found: "tuple[tl.tensor, ...]" = ()
    for _ in tl.static_range(times):
        found = found + (x,)
    return found


@on_gpu
def _pointers(view: View, at: Tile) -> tl.tensor:
    pointers = view.pointer + offset(at.kept, view.strides.kept) + 0 * at.lanes
    if view.strides.lanes is not None:
        pointers += at.lanes * view.strides.lanes
    return pointers


@on_gpu
def _put(view: View, x: Problem, at: Tile, n: tl.constexpr, values: tl.tensor) -> None:
    if at.entry + n < x.sizes.entry:
        store(view, _pointers(view, at) + (at.entry + n) * view.strides.entry, at.inside, values[:, None])
