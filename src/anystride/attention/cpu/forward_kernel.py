"""Flash attention, forward."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from anystride.attention.cpu.arguments import Scoring, SharedTiles
from anystride.attention.cpu.scores import Dropout, Scores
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
    any_lane,
    carry,
    computed_in,
    constant,
    exp_nonpositive,
    fill,
    first_lanes,
    local,
    loop,
    maximum,
    minimum,
    softmax_step,
    when,
    where,
)
from anystride.jit.lanes import fold_each
from anystride.jit.streams import Streams
from anystride.jit.summation import RUN, carries
from anystride.jit.values import join

ROW_MAX, ROW_SUM = 0, 1
"""A row's two statistics: its greatest score, and its sum of exp(score - row_max)."""


@dataclass(frozen=True, eq=False)
class Tiles(SharedTiles):
    values: Tile
    output: Tile
    total_numbers: Tile


@Kernel
def attend_forward(scoring: Scoring, tiles: Tiles, sinks: MaybeInput, result: Output, statistics: MaybeOutput) -> None:
    """result = dropout(softmax(scores)) @ value, with the softmax taken online.

    A program owns the result's rows for a span of queries. It packs those queries once, and each block of keys and
    values once, when a tile first needs it. Keys lie across the vector lanes.
    """
    scores = Scores(scoring, tiles)
    dropout = Dropout(scoring, scores.extent)
    members, queries, width = scores.members, scores.queries, scores.tiling.value_width
    values, output, numbers = tiles.values, tiles.output, tiles.row_numbers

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
                numbers[member, ROW_SUM, r] = softmax_step(sink, sink)[1]

    for start, count, number, last in scores.key_blocks():
        packed = Var(False)
        for tile, visible in scores.tiles(start, count):
            with when(visible & ~packed.value):
                scores.pack_keys(start, count)
                scores.value.pack(values, start, count)
                packed.value = True
            for member in loop(0, where(visible, members, 0)):
                rows = output.part(member).at(tile.top)
                scores.compute(tile, member)
                row_numbers = numbers.part(member).at(0, tile.top)
                _exponentiate(scores.tile, row_numbers, rows, tile.height, tile.width, width, scores.streams.table)
                dropout.apply(scores.tile, tile, member)
                upcoming = scores.next_lines(scores.bias.operand, tile, member)
                scores.value.add_times(rows, scores.tile, values, scoring.few.add_values, tile, member, upcoming)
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
def _exponentiate(
    scores: View, statistics: View, output: View, rows: Value, columns: Value, width: Value, streams: View
) -> None:
    """A step of the online softmax: scores = exp(scores - row_max), with earlier sums rescaled to the new row_max."""
    lanes = scores.lanes
    square, numbers = local(scores.dtype, lanes, lanes), local(scores.dtype, 2, lanes)
    for row in range(lanes):
        square[row, 0] = 0
    for top in loop(0, rows, lanes):  # Each row has a lane in the statistics.
        strip, count = scores.at(top), minimum(lanes, rows - top)
        for r in loop(0, count):
            highest = Var(constant(-math.inf, scores.dtype, lanes))
            for c in loop(0, columns, lanes):
                highest.value = maximum(strip[r, c], highest.value)
            square[r, 0] = highest.value
        inside, before = first_lanes(count, lanes), statistics[ROW_MAX, top]
        statistics[ROW_MAX, top] = row_max = where(inside, maximum(_across(maximum, square), before), before)
        shift, decay = softmax_step(before, row_max)
        numbers[0, 0], numbers[1, 0] = shift, decay

        for r in loop(0, count):
            Streams(streams).advance()
            own, total = numbers.broadcast(0, r), Var(constant(0, scores.dtype, lanes))
            for c in loop(0, columns, lanes):
                strip[r, c] = weights = exp_nonpositive(strip[r, c] - own)
                total.value += weights
            square[r, 0] = total.value
        row_sum = statistics[ROW_SUM, top]
        statistics[ROW_SUM, top] = where(inside, row_sum * decay + _across(Value.__add__, square), row_sum)
        for r in loop(0, where(any_lane(inside & (decay != 1) & (before != -math.inf)), count, 0)):
            for d in loop(0, width, lanes):
                output[top + r, d] *= numbers.broadcast(1, r)


def _across(combine: Callable[[Value, Value], Value], square: View) -> Value:
    """Each row folded into its own lane."""
    return join(fold_each(combine, [square[r, 0] for r in range(square.lanes)]))


@Routine
def _catch_up(total: View, numbers: View, statistics: View, rows: Value, width: Value) -> None:
    """Rescale what was carried from the maxima of that time, which are in `numbers`, to the present ones."""
    for r in loop(0, rows):
        _, decay = softmax_step(numbers.broadcast(ROW_MAX, r), statistics.broadcast(ROW_MAX, r))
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
def merge_splits(outputs: Direct, numbers: Direct, num_splits: Int, width: Int) -> None:
    """Merge the results that splits of the keys gave for one row, in order, into the first split's place."""
    results, statistics = (x.as_view(computed_in()).part(0).dense() for x in (outputs, numbers))
    row_max, row_sum = Var(constant(-math.inf, results.dtype)), Var(constant(0, results.dtype))
    for split_id in loop(0, num_splits):
        row_max.value = maximum(statistics.get(split_id, ROW_MAX), row_max.value)
    for split_id in loop(0, num_splits):
        _, decay = softmax_step(statistics.get(split_id, ROW_MAX), row_max.value)
        share = statistics.get(split_id, ROW_SUM) * decay
        statistics.set((split_id, ROW_SUM), share)
        row_sum.value += share
    for d in loop(0, width, results.lanes):
        total = Var(constant(0, results.dtype, results.lanes))
        for split_id in loop(0, num_splits):
            total.value += results.at(split_id, d).read(results.lanes, width - d) * statistics.get(split_id, ROW_SUM)
        results.at(0, d).write(where(row_sum.value == 0, 0, total.value / row_sum.value), width - d)
    statistics.set((0, ROW_MAX), row_max.value)
    statistics.set((0, ROW_SUM), row_sum.value)
