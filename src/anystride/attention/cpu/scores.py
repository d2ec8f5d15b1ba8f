"""The kernel code that forward and backward share: which tiles to visit, and how a tile of scores is made.

Both directions run the same routines on the same numbers, so backward's scores are forward's, bit for bit. That
matters where a large fill rounds them.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from anystride.attention import dropout
from anystride.attention.cpu.arguments import Extent, KeyBlock, ScoreTile, Scoring, SharedTiles, Upcoming
from anystride.attention.cpu.cache import Cache
from anystride.attention.cpu.hoisting import Place
from anystride.attention.cpu.modding import Modding
from anystride.jit import (
    Lines,
    Number,
    Operand,
    Routine,
    Value,
    Var,
    View,
    any_lane,
    cases,
    clamp,
    constant,
    first_lanes,
    lane_numbers,
    lift,
    loop,
    maximum,
    minimum,
    repeat,
    rescale,
    vectors_of,
    when,
    where,
)
from anystride.jit.function import current
from anystride.jit.microkernel import block_bytes
from anystride.jit.streams import Streams

Rule = enum.IntEnum("Rule", "ADDITIVE BOOLEAN PENALTY LENGTHS", start=0)
"""What a bias's numbers mean. The last two are made additive as they are loaded."""


class Bias:
    """A mask or a bias."""

    def __init__(self, operand: Operand, tiles: View, rule: Value, scoring: Scoring) -> None:
        self.operand, self._rule, boolean = operand, rule, rule == Rule.BOOLEAN
        self._penalty, self._first_key = scoring.options.penalty, scoring.position.first_key
        self._hiding = where(boolean, constant(0, tiles.dtype), -math.inf)
        self._weight = where(boolean, constant(0, tiles.dtype), 1)
        # Along an axis where the bias is shared, it is loaded once, and stays shared in scratch.
        self._shared = [lift(stride) == 0 for stride in self.operand.strides[:2]]
        strides = [where(shared, 0, stride) for shared, stride in zip(self._shared, tiles.strides, strict=False)]
        self._tiles = replace(tiles, strides=(*strides, tiles.strides[-1]))

    def load(self, tile: ScoreTile, members: Value, visible: Var) -> None:
        """Load the bias's part of a tile that is still `visible`, and clear that if the bias hides all of it."""
        with when(self.operand.present & visible.value):
            planes, rows = where(self._shared[0], 1, members), where(self._shared[1], 1, tile.height)
            with when(~self._in_place(tile)):
                self.operand.at(0, tile.top, tile.left).load(self._tiles, planes, rows, tile.width, prefetched=True)
            for plane in loop(0, where(self._rule >= Rule.PENALTY, planes, 0)):
                lengths, first_key = self._rule == Rule.LENGTHS, self._first_key + tile.left
                _make_additive(self._tiles.part(plane), rows, tile.width, lengths, first_key, self._penalty)
            visible.value, line, numbers = False, Var(0), self._numbers(tile)
            with repeat(lambda: ~visible.value & (line.value < planes * rows)):
                row = numbers.part(line.value // rows).part(line.value % rows)
                for c in loop(0, tile.width, row.lanes):
                    visible.value |= any_lane((row[c] != self._hiding) & first_lanes(tile.width - c, row.lanes))
                line.value += 1

    def apply(self, scores: View, tile: ScoreTile, member: Value) -> None:
        with when(self.operand.present):
            _add_bias(scores, self._numbers(tile).part(member), tile.height, tile.width, self._hiding, self._weight)

    def apply_after(self, bias: "Bias", scores: View, tile: ScoreTile, member: Value) -> None:
        """Both, and in one pass if both are added."""
        with cases() as case:
            with case(bias.operand.present & self.operand.present & (self._rule != Rule.BOOLEAN)):
                first, second = (x._numbers(tile).part(member) for x in (bias, self))
                _add_both(scores, first, second, tile.height, tile.width)
            with case():
                bias.apply(scores, tile, member)
                self.apply(scores, tile, member)

    def _in_place(self, tile: ScoreTile) -> Value:
        return (self._rule == Rule.ADDITIVE) & self.operand.needs_no_loading(self._tiles.dtype, tile.width)

    def _numbers(self, tile: ScoreTile) -> View:
        return self._tiles.unless(
            self._in_place(tile), self.operand.at(0, tile.top, tile.left).as_view(self._tiles.dtype)
        )


class Scores:
    """A program's share of the scores."""

    def __init__(self, x: Scoring, tiles: SharedTiles) -> None:
        self.tiling, self.members, self.extent = x.tiling, x.position.members, Extent(x.sequence, x.position)
        self.queries, self.keys = self.extent.queries, self.extent.keys
        self.scale, self._query = x.options.scale, self.extent.of_queries(x.query)
        self.key = Cache(x.key, x.paging.key_stride, x.tiling.width, x, self.extent)
        self.value = Cache(x.value, x.paging.value_stride, x.tiling.value_width, x, self.extent)
        self._times_keys = x.few.times_keys
        self.scaled_queries = tiles.queries
        self.tile = tiles.scores.part(0)
        self._keys = tiles.keys_transposed
        shift = where(x.options.from_end, self.extent.shift, 0)
        self._low, self._high = x.position.band_low + shift, x.position.band_high + shift
        self.mods, self._routines = Modding(x.mods, self.extent.number, x.position.first_key, self.extent.shift), x.mods
        self._marks, self._marks_top, self._marks_inset = tiles.visible.part(0), Var(0), Var(0)
        self.bias = Bias(x.bias, tiles.bias_tile, lift(Rule.ADDITIVE), x)
        self.mask = Bias(x.mask, tiles.mask_tile, x.options.mask_rule, x)
        self.streams = self._fetch_upcoming(x.upcoming)
        """For the softmax to advance, since it leaves memory idle."""

    def _fetch_upcoming(self, upcoming: Upcoming) -> Streams:
        """Short programs spend much of their time waiting for their operands. Those fit in the cache beforehand."""
        streams, width, value_width = Streams.idle(), self.tiling.width, self.tiling.value_width
        elements = self.members * (self.queries * width + self.keys * (width + value_width))
        with when(upcoming.query.present & (elements * self.tile.dtype.itemsize <= block_bytes(current().target))):
            streams.start(0, upcoming.query, self.members, self.queries, width)
            streams.start(1, upcoming.key, self.members, self.keys, width)
            streams.start(2, upcoming.value, self.members, self.keys, value_width)
        return streams

    def pack_queries(self) -> None:
        self._query.load(self.scaled_queries, self.members, self.queries, self.tiling.width)
        for member in loop(0, self.members):
            rescale(self.scaled_queries.part(member), self.queries, self.tiling.width, self.scale)

    def pack_keys(self, start: Value, count: Value) -> None:
        self.key.pack(self._keys, start, count, transposed=True)

    def key_blocks(self, whole: Number = False) -> Iterator[KeyBlock]:
        """Each block of keys that the band reaches, or all of them."""
        first = where(lift(whole), 0, maximum(self._low, 0))
        stop = where(lift(whole), self.keys, minimum(self.queries + self._high, self.keys))
        size, number = self.tiling.key_block, Var(0)
        for start in loop(first, stop, size):
            number.value += 1
            yield KeyBlock(start, minimum(size, stop - start), number.value, start + size >= stop)

    def tiles(self, start: Value, count: Value) -> Iterator[tuple[ScoreTile, Value]]:
        """The tiles of a block of keys, trimmed to the band, and whether the masks leave any of each visible."""
        bottom = minimum(start + count - self._low, self.queries)
        for top in loop(maximum(start - self._high, 0), bottom, self.tiling.tile_rows):
            height = minimum(self.tiling.tile_rows, bottom - top)
            inset = maximum(top + self._low - start, 0) & -self.tile.lanes
            right = minimum(top + height + self._high, start + count)
            tile = self._masked(ScoreTile(top, height, start + inset, right - start - inset, inset))
            visible = Var(tile.width > 0)
            for bias_like in (self.mask, self.bias):
                bias_like.load(tile, self.members, visible)
            yield tile, visible.value

    def _masked(self, tile: ScoreTile) -> ScoreTile:
        """Trimmed to the rows and columns in which the mask_mod leaves anything visible."""
        ends = first, stop, top, bottom = Var(0), Var(tile.width), Var(0), Var(tile.height)
        with when(self.mods.masks):
            self.mods.run(self._routines.find_visible, [self._marks], 0, tile.top, tile.left, tile.height, tile.width)
            for word, end in enumerate(ends, Place.FIRST):
                end.value = self.mods.place.get(word)
        self._marks_top.value, self._marks_inset.value = top.value, first.value
        width = minimum(stop.value, tile.width) - first.value
        return ScoreTile(
            tile.top + top.value, bottom.value - top.value, tile.left + first.value, width, tile.inset + first.value
        )

    def compute(self, tile: ScoreTile, member: Value, products: View | None = None, slopes: View | None = None) -> None:
        """Fill `self.tile` with one member's scores, -inf where hidden and to the end of each row's last vector.

        Backward may also keep the `products` that the score_mod is given, and its `slopes`.
        """
        queries = self.scaled_queries.part(member).at(tile.top)
        upcoming, products = self.next_lines(self.mask.operand, tile, member), products or self.tile
        self.key.times_transposed(products, queries, self._keys, self._times_keys, tile, member, upcoming)
        marked = self.mods.place.get(Place.WHOLE) == 0
        marks = self.tile.unless(marked, self._marks.at(self._marks_top.value, self._marks_inset.value))
        self.run(self._routines.change_scores, [products, self.tile, slopes or self.tile, marks], tile, member)
        self.mask.apply_after(self.bias, self.tile, tile, member)
        with when(marked):
            zero = constant(0, marks.dtype)
            _add_bias(self.tile, marks, tile.height, tile.width, zero, zero)
        first, stop = tile.top + self._low - tile.left, tile.top + self._high + 1 - tile.left
        with when((first + tile.height > 1) | (stop < tile.width) | (tile.width % self.tile.lanes != 0)):
            _hide_outside(self.tile, tile.height, tile.width, first, stop)

    def run(self, routine: Value, views: Sequence[View], tile: ScoreTile, member: Value) -> None:
        self.mods.run(routine, views, member, tile.top, tile.left, tile.height, tile.width)

    def next_lines(self, bias_like: Operand, tile: ScoreTile, member: Value) -> Lines:
        """A member's share of the lines of a bias that the tile below this one will load."""
        top = tile.top + tile.height
        rows = minimum(tile.height, self.queries - top)
        return Lines.of(bias_like.at(0, top, tile.left), member, self.members, rows, tile.width)


class Dropout:
    def __init__(self, x: Scoring, extent: Extent) -> None:
        self._seed, self._first_key = x.seed, x.position.first_key
        self._first_row = x.position.first_row * extent.row_factor + extent.first_row
        self._per_member, self._per_query = x.position.rows_per_member * extent.row_factor, x.position.rows_per_query
        self._threshold, self._gain = x.options.dropout_threshold.to(torch.int32), x.options.dropout_gain

    def apply(self, weights: View, tile: ScoreTile, member: Value) -> None:
        with when(self._seed.present):
            seed = self._seed.as_view(torch.int64).get(member)
            row = self._first_row + member * self._per_member + tile.top * self._per_query
            place = row, self._per_query, self._first_key + tile.left
            _drop(weights, tile.height, tile.width, seed, *place, self._threshold, self._gain)


@Routine
def _make_additive(
    bias_like: View, rows: Value, columns: Value, lengths: Value, first_key: Value, penalty: Value
) -> None:
    for r in loop(0, rows):
        for c in loop(0, columns, bias_like.lanes):
            keys = lane_numbers(bias_like.lanes).to(bias_like.dtype) + (first_key + c).to(bias_like.dtype)
            hidden = where(keys < bias_like[r, c], constant(0, bias_like.dtype), -math.inf)
            bias_like[r, c] = where(lengths, hidden, (bias_like[r, c] - 1) * penalty)


@Routine
def _add_bias(scores: View, bias_like: View, rows: Value, columns: Value, hiding: Value, weight: Value) -> None:
    """Where the bias equals `hiding` the score is hidden, whatever it was: just as if the tile had been skipped."""
    for r in loop(0, rows):
        for c, lanes in vectors_of(columns, scores.lanes):
            score, bias = (x.at(r, c).read(lanes) for x in (scores, bias_like))
            scores.at(r, c).write(where(bias == hiding, -math.inf, score + bias * weight))


@Routine
def _add_both(scores: View, first: View, second: View, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        for c, lanes in vectors_of(columns, scores.lanes):
            score, a, b = (x.at(r, c).read(lanes) for x in (scores, first, second))
            scores.at(r, c).write(where((a == -math.inf) | (b == -math.inf), -math.inf, score + a + b))


@Routine
def _hide_outside(scores: View, rows: Value, columns: Value, first: Value, stop: Value) -> None:
    """Hide all but columns first + r .. stop + r of each row r, and whatever follows the last column."""
    lanes, uncut = scores.lanes, (first + rows <= 1) & (stop >= columns)
    last = columns & -lanes
    for r in loop(0, where(uncut, rows, 0)):
        scores[r, last] = where(first_lanes(columns - last, lanes), scores[r, last], -math.inf)
    for r in loop(0, where(uncut, 0, rows)):
        begin, end = clamp(first + r, 0, columns), clamp(stop + r, 0, columns)
        for c in loop(0, begin, lanes):
            scores[r, c] = where(first_lanes(begin - c, lanes), -math.inf, scores[r, c])
        for c in loop(end & -lanes, columns, lanes):
            scores[r, c] = where(first_lanes(end - c, lanes), scores[r, c], -math.inf)


@Routine
def _drop(
    weights: View,
    rows: Value,
    columns: Value,
    seed: Value,
    first_row: Value,
    row_step: Value,
    first_key: Value,
    threshold: Value,
    gain: Value,
) -> None:
    for r in loop(0, rows):
        keys = dropout.row_keys(seed, first_row + r * row_step)
        column = Var(lane_numbers(weights.lanes) + first_key.to(torch.int32))
        for c in loop(0, columns, weights.lanes):
            weights[r, c] *= where(dropout.bits(keys, column.value) >= threshold, gain, 0)
            column.value += weights.lanes
