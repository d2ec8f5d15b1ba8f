"""The forward kernel."""

import math
from dataclasses import dataclass

from anystride.attention.cpu.scores import Dropout, Scores, Scoring, SharedTiles
from anystride.jit import (
    Direct,
    Int,
    Kernel,
    MaybeOutput,
    Output,
    Routine,
    Tile,
    Value,
    Var,
    View,
    carry,
    computed_in,
    constant,
    exp_nonpositive,
    fill,
    finite_peak,
    fold,
    local,
    loop,
    maximum,
    minimum,
    multiply,
    sum_lanes,
    when,
    where,
)
from anystride.jit.summation import RUN, carries

PEAK, MASS = 0, 1
"""A row's two statistics: its greatest score, and its sum of exp(score - peak)."""
_STRIP = 12  # rows whose peaks are found together, so that no exponential waits for its row's


@dataclass(frozen=True, eq=False)
class Tiles(SharedTiles):
    values: Tile
    mixed: Tile
    total_numbers: Tile


@Kernel
def attend_forward(scoring: Scoring, tiles: Tiles, result: Output, statistics: MaybeOutput) -> None:
    """result = dropout(softmax(scores)) @ value, with the softmax taken online.

    A cell owns the result's rows for a span of queries. It packs those queries once, and each block of keys and
    values once, when a tile first needs it. Keys lie across the vector lanes, so one query is as efficient as many.
    """
    scores = Scores(scoring, tiles)
    dropout = Dropout(scoring, scores.extent)
    members, queries, width = scores.members, scores.queries, scores.tiling.value_width
    values, mixed, numbers = tiles.values, tiles.mixed, tiles.row_numbers
    value = scores.extent.of_keys(scoring.value)

    scores.pack_queries()
    for member in loop(0, members):
        fill(mixed.part(member), queries, width, constant(0, mixed.dtype))
        fill(numbers.part(member).at(PEAK), 1, queries, constant(-math.inf, mixed.dtype))
        fill(numbers.part(member).at(MASS), 1, queries, constant(0, mixed.dtype))

    for start, count, number, last in scores.key_blocks():
        packed = Var(False)
        for tile, visible in scores.tiles(start, count):
            with when(visible & ~packed.value):
                scores.pack_keys(start, count)
                value.at(0, start).load(values, members, count, width)
                packed.value = True
            for member in loop(0, where(visible, members, 0)):
                rows = mixed.part(member).at(tile.top)
                scores.compute(tile, member)
                _exponentiate(scores.tile, numbers.part(member).at(0, tile.top), rows, tile.height, tile.width, width)
                dropout.apply(scores.tile, tile, member)
                upcoming = scores.next_lines(scores.bias.operand, tile, member)
                multiply(
                    rows,
                    scores.tile,
                    values.part(member).at(tile.inset),
                    tile.height,
                    width,
                    tile.width,
                    add=True,
                    prefetch=upcoming,
                )
        for member in loop(0, where(carries(number, last), members, 0)):
            sums = mixed.part(member), numbers.part(member)
            totals = tiles.total.part(member), tiles.total_numbers.part(member)
            with when(number > RUN):
                _catch_up(*totals, sums[1], queries, width)
            carry(sums[0], totals[0], queries, width, number, last)
            carry(sums[1].at(MASS), totals[1].at(MASS), 1, queries, number, last)
            for r in loop(0, queries, mixed.lanes):
                totals[1][PEAK, r] = sums[1][PEAK, r]

    for member in loop(0, members):
        _normalise(mixed.part(member), numbers.part(member), queries, width)
    scores.extent.of_queries(result).store(mixed, members, queries, width)
    kept = scores.extent.of_queries(statistics)
    with when(kept.present):
        kept.T.store(numbers, members, 2, queries)


@Routine
def _exponentiate(scores: View, statistics: View, mixed: View, rows: Value, columns: Value, width: Value) -> None:
    """One step of the online softmax: scores = exp(scores - peak), with what came before rescaled to the new peak."""
    lanes, peaks = scores.lanes, local(scores.dtype, _STRIP)
    for top in loop(0, rows, _STRIP):
        bottom = minimum(top + _STRIP, rows)
        for r in loop(top, bottom):
            highest = Var(statistics.broadcast(PEAK, r))
            for c in loop(0, columns, lanes):
                highest.value = maximum(scores[r, c], highest.value)
            peaks.set(r - top, fold(maximum, highest.value))

        for r in loop(top, bottom):
            peak = peaks.broadcast(r - top)
            shift, total = finite_peak(peak), Var(constant(0, scores.dtype, lanes))
            decay = exp_nonpositive(statistics.broadcast(PEAK, r) - shift)
            for c in loop(0, columns, lanes):
                scores[r, c] = weights = exp_nonpositive(scores[r, c] - shift)
                total.value += weights
            for d in loop(0, width, lanes):
                mixed[r, d] *= decay
            statistics.set((PEAK, r), peak[0])
            statistics.set((MASS, r), statistics.get(MASS, r) * decay[0] + sum_lanes(total.value))


@Routine
def _catch_up(total: View, numbers: View, statistics: View, rows: Value, width: Value) -> None:
    """Rescale what was carried from the peaks of that time, which are in `numbers`, to the present ones."""
    for r in loop(0, rows):
        decay = exp_nonpositive(numbers.broadcast(PEAK, r) - finite_peak(statistics.broadcast(PEAK, r)))
        for d in loop(0, width, total.lanes):
            total[r, d] *= decay
        numbers.set((MASS, r), numbers.get(MASS, r) * decay[0])


@Routine
def _normalise(mixed: View, statistics: View, rows: Value, width: Value) -> None:
    for r in loop(0, rows):
        mass = statistics.get(MASS, r)
        inverse = 1 / mass
        for d in loop(0, width, mixed.lanes):
            mixed[r, d] = where(mass == 0, 0, mixed[r, d] * inverse)


@Kernel
def merge_chunks(results: Direct, statistics: Direct, chunks: Int, width: Int) -> None:
    """Merge the results that chunks of the keys gave for one row, in order, into the first chunk's place."""
    outputs, numbers = (x.as_view(computed_in()).part(0).dense() for x in (results, statistics))
    _merge(outputs, numbers, chunks, width)


def _merge(results: View, statistics: View, chunks: Value, width: Value) -> None:
    peak, mass = Var(constant(-math.inf, results.dtype)), Var(constant(0, results.dtype))
    for chunk in loop(0, chunks):
        peak.value = maximum(statistics.get(chunk, PEAK), peak.value)
    for chunk in loop(0, chunks):
        share = statistics.get(chunk, MASS) * exp_nonpositive(statistics.get(chunk, PEAK) - finite_peak(peak.value))
        statistics.set((chunk, MASS), share)
        mass.value += share
    for d in loop(0, width, results.lanes):
        total = Var(constant(0, results.dtype, results.lanes))
        for chunk in loop(0, chunks):
            total.value += results.at(chunk, d).read(results.lanes, width - d) * statistics.get(chunk, MASS)
        results.at(0, d).write(where(mass.value == 0, 0, total.value / mass.value), width - d)
    statistics.set((0, PEAK), peak.value)
    statistics.set((0, MASS), mass.value)
