"""Flash attention, forward."""

import math
from dataclasses import dataclass

from anystride.attention.cpu.scores import Dropout, Scores, Scoring, SharedTiles
from anystride.jit import (
    Direct,
    Int,
    Kernel,
    MaybeInput,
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
    finite_max,
    fold,
    gemm,
    local,
    loop,
    maximum,
    minimum,
    sum_lanes,
    when,
    where,
)
from anystride.jit.summation import RUN, carries

ROW_MAX, ROW_SUM = 0, 1
"""A row's two statistics: its greatest score, and its sum of exp(score - row_max)."""
_STRIP = 12  # rows whose maxima are found together, so that no exponential waits for its row's


@dataclass(frozen=True, eq=False)
class Tiles(SharedTiles):
    values: Tile
    output: Tile
    total_numbers: Tile


@Kernel
def attend_forward(scoring: Scoring, tiles: Tiles, sinks: MaybeInput, result: Output, statistics: MaybeOutput) -> None:
    """result = dropout(softmax(scores)) @ value, with the softmax taken online.

    A program owns the result's rows for a span of queries. It packs those queries once, and each block of keys and
    values once, when a tile first needs it. Keys lie across the vector lanes, so one query is as efficient as many.
    """
    scores = Scores(scoring, tiles)
    dropout = Dropout(scoring, scores.extent)
    members, queries, width = scores.members, scores.queries, scores.tiling.value_width
    values, output, numbers = scores.value.in_scratch(tiles.values), tiles.output, tiles.row_numbers

    scores.pack_queries()
    for member in loop(0, members):
        fill(output.part(member), queries, width, constant(0, output.dtype))
        fill(numbers.part(member).at(ROW_MAX), 1, queries, constant(-math.inf, output.dtype))
        fill(numbers.part(member).at(ROW_SUM), 1, queries, constant(0, output.dtype))
    with when(sinks.present & (scoring.position.first_key == 0)):  # A sink is a first score, which has no value.
        scores.extent.of_queries(sinks).T.load(numbers, members, 1, queries)
        for member in loop(0, members):
            for r in loop(0, queries, numbers.lanes):
                sink = numbers[member, ROW_MAX, r]
                numbers[member, ROW_SUM, r] = exp_nonpositive(sink - finite_max(sink))

    for start, count, number, last in scores.key_blocks():
        packed = Var(False)
        for tile, visible in scores.tiles(start, count):
            with when(visible & ~packed.value):
                scores.pack_keys(start, count)
                scores.value.load(values, members, start, count, width)
                packed.value = True
            for member in loop(0, where(visible, members, 0)):
                rows = output.part(member).at(tile.top)
                scores.compute(tile, member)
                _exponentiate(scores.tile, numbers.part(member).at(0, tile.top), rows, tile.height, tile.width, width)
                dropout.apply(scores.tile, tile, member)
                upcoming = scores.next_lines(scores.bias.operand, tile, member)
                gemm(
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
            sums = output.part(member), numbers.part(member)
            totals = tiles.total.part(member), tiles.total_numbers.part(member)
            with when(number > RUN):
                _catch_up(*totals, sums[1], queries, width)
            carry(sums[0], totals[0], queries, width, number, last)
            carry(sums[1].at(ROW_SUM), totals[1].at(ROW_SUM), 1, queries, number, last)
            for r in loop(0, queries, output.lanes):
                totals[1][ROW_MAX, r] = sums[1][ROW_MAX, r]

    for member in loop(0, members):
        _normalise(output.part(member), numbers.part(member), queries, width)
    scores.extent.of_queries(result).store(output, members, queries, width)
    kept = scores.extent.of_queries(statistics)
    with when(kept.present):
        kept.T.store(numbers, members, 2, queries)


@Routine
def _exponentiate(scores: View, statistics: View, output: View, rows: Value, columns: Value, width: Value) -> None:
    """A step of the online softmax: scores = exp(scores - row_max), with earlier sums rescaled to the new row_max."""
    lanes, row_maxes = scores.lanes, local(scores.dtype, _STRIP)
    for top in loop(0, rows, _STRIP):
        bottom = minimum(top + _STRIP, rows)
        for r in loop(top, bottom):
            highest = Var(statistics.broadcast(ROW_MAX, r))
            for c in loop(0, columns, lanes):
                highest.value = maximum(scores[r, c], highest.value)
            row_maxes.set(r - top, fold(maximum, highest.value))

        for r in loop(top, bottom):
            row_max = row_maxes.broadcast(r - top)
            shift, total = finite_max(row_max), Var(constant(0, scores.dtype, lanes))
            decay = exp_nonpositive(statistics.broadcast(ROW_MAX, r) - shift)
            for c in loop(0, columns, lanes):
                scores[r, c] = weights = exp_nonpositive(scores[r, c] - shift)
                total.value += weights
            for d in loop(0, width, lanes):
                output[r, d] *= decay
            statistics.set((ROW_MAX, r), row_max[0])
            statistics.set((ROW_SUM, r), statistics.get(ROW_SUM, r) * decay[0] + sum_lanes(total.value))


@Routine
def _catch_up(total: View, numbers: View, statistics: View, rows: Value, width: Value) -> None:
    """Rescale what was carried from the maxima of that time, which are in `numbers`, to the present ones."""
    for r in loop(0, rows):
        decay = exp_nonpositive(numbers.broadcast(ROW_MAX, r) - finite_max(statistics.broadcast(ROW_MAX, r)))
        for d in loop(0, width, total.lanes):
            total[r, d] *= decay
        numbers.set((ROW_SUM, r), numbers.get(ROW_SUM, r) * decay[0])


@Routine
def _normalise(output: View, statistics: View, rows: Value, width: Value) -> None:
    for r in loop(0, rows):
        row_sum = statistics.get(ROW_SUM, r)
        inverse = 1 / row_sum
        for d in loop(0, width, output.lanes):
            output[r, d] = where(row_sum == 0, 0, output[r, d] * inverse)


@Kernel
def merge_splits(results: Direct, statistics: Direct, num_splits: Int, width: Int) -> None:
    """Merge the results that splits of the keys gave for one row, in order, into the first split's place."""
    outputs, numbers = (x.as_view(computed_in()).part(0).dense() for x in (results, statistics))
    _merge(outputs, numbers, num_splits, width)


def _merge(results: View, statistics: View, num_splits: Value, width: Value) -> None:
    row_max, row_sum = Var(constant(-math.inf, results.dtype)), Var(constant(0, results.dtype))
    for split_id in loop(0, num_splits):
        row_max.value = maximum(statistics.get(split_id, ROW_MAX), row_max.value)
    for split_id in loop(0, num_splits):
        share = statistics.get(split_id, ROW_SUM) * exp_nonpositive(
            statistics.get(split_id, ROW_MAX) - finite_max(row_max.value)
        )
        statistics.set((split_id, ROW_SUM), share)
        row_sum.value += share
    for d in loop(0, width, results.lanes):
        total = Var(constant(0, results.dtype, results.lanes))
        for split_id in loop(0, num_splits):
            total.value += results.at(split_id, d).read(results.lanes, width - d) * statistics.get(split_id, ROW_SUM)
        results.at(0, d).write(where(row_sum.value == 0, 0, total.value / row_sum.value), width - d)
    statistics.set((0, ROW_MAX), row_max.value)
    statistics.set((0, ROW_SUM), row_sum.value)
