"""Flash attention, backward."""

from dataclasses import dataclass, replace

from anystride.attention.cpu.arguments import ScoreTile, Scoring, SharedTiles
from anystride.attention.cpu.forward_kernel import ROW_MAX, ROW_SUM
from anystride.attention.cpu.scores import Dropout, Scores
from anystride.jit import (
    Flag,
    Input,
    Kernel,
    Lines,
    MaybeCached,
    MaybeInput,
    MaybeOutput,
    Operand,
    Routine,
    Tile,
    Value,
    Var,
    View,
    carry,
    cases,
    constant,
    exp_nonpositive,
    fill,
    finite_max,
    gemm,
    lift,
    loop,
    minimum,
    rescale,
    sum_lanes,
    when,
    where,
)
from anystride.jit.routine import call_at
from anystride.jit.streams import Streams

SHIFT, DELTA = ROW_MAX, ROW_SUM  # what backward keeps in the places of a row's statistics
_SPARE, _INVERSE = 2, 3


@dataclass(frozen=True, eq=False)
class Tiles(SharedTiles):
    grad_output: Tile
    results: Tile
    keys: Tile
    values_transposed: Tile
    products: Tile
    slopes: Tile
    d_scores: Tile
    d_queries: Tile
    d_keys: Tile
    d_values: Tile


@dataclass(frozen=True, eq=False)
class Gradients:
    query: MaybeOutput
    key: MaybeOutput
    value: MaybeOutput
    mask: MaybeCached
    bias: MaybeCached


@Kernel
def attend_backward(
    scoring: Scoring,
    tiles: Tiles,
    result: Input,
    statistics: Input,
    grad_result: Input,
    grad_statistics: MaybeInput,
    sink_delta: MaybeOutput,
    gradients: Gradients,
    has_all_keys: Flag,
) -> None:
    """Any of the five gradients, from five products for each tile.

    With E = exp(scores - row_max), G = grad_result / row_sum, W dropout's factors, and
    delta = Σ G · result - grad_row_sum::

        d_scores = E · (W · G Vᵀ - delta)        grad_mask = grad_bias = d_scores
        grad_value = (W · E)ᵀ G                   grad_query = scale d_scores K        grad_key = scale d_scoresᵀ Q

    A program sums its span's query gradient over all its keys, and a block's key and value gradients over all its
    queries, in scratch. The plan lets no other thread write where a program does, and says whether each store adds.

    If one tile holds whole rows, delta comes from that tile, as Σ E · W · G Vᵀ / row_sum, and the result is not read.
    If it holds whole columns, their gradients are written straight to memory.
    """
    backward = _Backward(scoring, tiles, gradients, has_all_keys & ~sink_delta.present)
    scores = backward.scores
    with when(scoring.position.along_splits > 0):
        backward.start_span(*map(scores.extent.of_queries, (result, statistics, grad_result)))
        backward.adjust_deltas(
            scores.extent.of_queries(grad_statistics),
            scores.extent.of_queries(sink_delta),
            scoring.position.first_key == 0,
        )
        for start, count, number, last in scores.key_blocks(whole=backward.overwrites_keys):
            packed = Var(False)
            for tile, visible in scores.tiles(start, count):
                with when(visible & ~packed.value):
                    backward.start_block(start, count, tile)
                    packed.value = True
                for member in loop(0, where(visible, scores.members, 0)):
                    backward.differentiate(tile, member)
                backward.finish_tile(tile, visible)
            backward.finish_block(start, count, packed.value)
            backward.carry_queries(number, last)
        backward.finish_span()


class _Gradient:
    """An output, which may be absent, and the scratch in which a program forms its part."""

    def __init__(self, operand: Operand, sums: View, members: Value) -> None:
        self.wanted, self.sums = operand.present, sums
        self.overwritten = operand.present & ~operand.adds
        self._operand, self.members, self._direct = operand, members, Var(False)

    def lines(self, tile: ScoreTile, member: Value) -> Lines:
        """A member's share of the lines of a bias's gradient that this tile will be stored to."""
        return Lines.of(self._operand.at(0, tile.top, tile.left), member, self.members, tile.height, tile.width)

    def clear(self, rows: Value, columns: Value) -> None:
        for member in loop(0, where(self.wanted, self.members, 0)):
            fill(self.sums.part(member), rows, columns, constant(0, self.sums.dtype))

    def start(self, rows: Value, columns: Value, at_once: Value) -> None:
        """Sums that a single product gives `at_once` need no scratch, if it can write to the operand."""
        self._direct.value = at_once & self.overwritten & self._operand.needs_no_loading(self.sums.dtype, columns)
        with when(~self._direct.value):
            self.clear(rows, columns)

    def add(
        self, tile: ScoreTile, member: Value, left: View, right: View, width: Value, lines: Lines | None = None
    ) -> None:
        """To the sums of a tile's keys."""
        memory = self._operand.at(0, tile.left).as_view(self.sums.dtype).part(member)
        out = self.sums.part(member).at(tile.inset).unless(self._direct.value, memory)
        gemm(out, left.T, right, tile.width, width, tile.height, add=~self._direct.value, prefetch=lines)

    def store(self, top: Value | int, left: Value | int, rows: Value, columns: Value, formed: Value) -> None:
        """Store the sums. If they were not `formed` they are zeros, which need storing only where nothing adds."""
        with when(~formed & self.overwritten):
            self.clear(rows, columns)
        with when((formed & self.wanted | self.overwritten) & ~(formed & self._direct.value)):
            self._operand.at(0, top, left).store(self.sums, self.members, rows, columns)


class _Backward:
    """The steps of `attend_backward`."""

    def __init__(self, scoring: Scoring, tiles: Tiles, gradients: Gradients, may_own_rows: Value) -> None:
        self.scores, self._tiles, self._few = Scores(scoring, tiles), tiles, scoring.few
        extent = self.scores.extent
        self._dropout, self._members, self._queries = Dropout(scoring, extent), self.scores.members, extent.queries
        self._whole_rows = may_own_rows & (extent.keys <= scoring.tiling.key_block)
        self._width, self._value_width = scoring.tiling.width, scoring.tiling.value_width
        self._key, self._value, self._add_gradients = self.scores.key, self.scores.value, scoring.mods.add_gradients
        self._keys, self._values = tiles.keys, tiles.values_transposed
        self._products = self.scores.tile.unless(self.scores.mods.adds, tiles.products.part(0))
        self._grad_output, self._row_numbers = tiles.grad_output, tiles.row_numbers
        self._slopes, self._d_scores = tiles.slopes.part(0), tiles.d_scores

        def along_keys(operand: Operand, sums: View) -> _Gradient:
            shared = lift(operand.strides[0]) == 0  # Members that share their keys add into one plane.
            sums = replace(sums, strides=(where(shared, 0, sums.strides[0]), *sums.strides[1:]))
            return _Gradient(extent.of_keys(operand), sums, where(shared, 1, self._members))

        self._d_query = _Gradient(extent.of_queries(gradients.query), tiles.d_queries, self._members)
        self._d_key = along_keys(gradients.key, tiles.d_keys)
        self._d_value = along_keys(gradients.value, tiles.d_values)
        self._d_mask, self._d_bias = (
            _Gradient(x, tiles.d_scores, self._members) for x in (gradients.mask, gradients.bias)
        )
        self.overwrites_keys = self._d_key.overwritten | self._d_value.overwritten

    def start_span(self, result: Operand, statistics: Operand, grad_result: Operand) -> None:
        members, queries, width = self._members, self._queries, self._value_width
        self.scores.pack_queries()
        grad_result.load(self._grad_output, members, queries, width)
        statistics.T.load(self._row_numbers, members, 2, queries)
        for member in loop(0, members):
            _prepare_rows(self._grad_output.part(member), self._row_numbers.part(member), queries, width)
        for top in loop(0, where(self._whole_rows, 0, queries), self.scores.tiling.tile_rows):
            self._find_deltas(result.at(0, top), top, minimum(self.scores.tiling.tile_rows, queries - top))
        self._d_query.clear(queries, self._width)

    def _find_deltas(self, result: Operand, top: Value, height: Value) -> None:
        """They are the diagonal of a product, so that they round as the weights' gradients do. Where one key has all
        the weight, the two then cancel exactly, however large the scale that follows."""
        results = self._tiles.results
        spare = self.scores.tile
        width = self._value_width
        routine = self._few.times_results
        with cases() as case:
            with case(routine == 0):
                result.T.load(results, self._members, width, height)
            with case():
                result.load(results, self._members, height, width)
        for member in loop(0, self._members):
            step = where(routine == 0, spare.lanes, 1)
            for r in loop(0, height, step):
                count = minimum(step, height - r)
                rows = self._grad_output.part(member).at(top + r)
                own = results.part(member)
                with cases() as case:
                    with case(routine == 0):
                        gemm(spare, rows, own.at(0, r), count, count, width)
                    with case():
                        call_at(
                            routine,
                            spare,
                            rows,
                            replace(own.at(r), strides=tuple(map(lift, own.strides))),
                            1,
                            1,
                            width,
                            0,
                        )
                for n in loop(0, count):
                    self._row_numbers.set((member, DELTA, top + r + n), spare.get(n, n))

    def adjust_deltas(self, grad_statistics: Operand, sink_delta: Operand, is_first: Value) -> None:
        """Of the programs that share these queries, the first gives the sinks their part."""
        numbers, size = self._row_numbers, (self._members, 1, self._queries)
        with when(sink_delta.present & is_first):
            sink_delta.T.store(numbers.at(0, DELTA), *size)
        with when(grad_statistics.present):
            grad_statistics.at(0, 0, ROW_SUM).T.load(numbers.at(0, _SPARE), *size)
            for member in loop(0, self._members):
                for r in loop(0, self._queries, numbers.lanes):
                    numbers[member, DELTA, r] -= numbers[member, _SPARE, r]

    def start_block(self, start: Value, count: Value, tile: ScoreTile) -> None:
        self.scores.pack_keys(start, count)
        self._value.pack(self._values, start, count, transposed=True)
        with when(self._d_query.wanted):
            self._key.pack(self._keys, start, count)
        only_tile = (self._queries <= self.scores.tiling.tile_rows) & (tile.width == count)
        for gradient, width in ((self._d_key, self._width), (self._d_value, self._value_width)):
            gradient.start(count, width, only_tile & (gradient.members == self._members))

    def differentiate(self, tile: ScoreTile, member: Value) -> None:
        """Add one member's share of one tile to every gradient."""
        height, count, width, value_width = tile.height, tile.width, self._width, self._value_width
        weights, d_scores = self.scores.tile, self._d_scores.part(member)
        grad_output = self._grad_output.part(member).at(tile.top)

        self.scores.compute(tile, member, self._products, self._slopes)
        upcoming = self.scores.next_lines(self.scores.bias.operand, tile, member)
        self._value.times_transposed(
            d_scores, grad_output, self._values, self._few.times_values, tile, member, upcoming
        )
        self._dropout.apply(d_scores, tile, member)
        row_numbers = self._row_numbers.part(member).at(0, tile.top)
        with cases() as case:
            with case(self._whole_rows):
                _through_whole_softmax(weights, d_scores, row_numbers, height, count, self.scores.streams.table)
            with case():
                _through_softmax(weights, d_scores, row_numbers, height, count, self.scores.streams.table)

        with when(self._d_value.wanted):
            self._dropout.apply(weights, tile, member)
            self._d_value.add(tile, member, weights, grad_output, value_width)

        self.scores.run(self._add_gradients, [self._products, d_scores], tile, member)
        with when(self.scores.mods.sloped):
            _through_mod(self._slopes, d_scores, height, count)
        d_products = d_scores.unless(self.scores.mods.sloped, self._slopes)
        with when(self._d_key.wanted):
            queries = self.scores.scaled_queries.part(member).at(tile.top)
            self._d_key.add(tile, member, d_products, queries, width, self._d_bias.lines(tile, member))
        with when(self._d_query.wanted):
            d_queries, upcoming = self._d_query.sums.part(member).at(tile.top), self._d_mask.lines(tile, member)
            self._key.add_times(d_queries, d_products, self._keys, self._few.add_keys, tile, member, upcoming)

    def finish_tile(self, tile: ScoreTile, visible: Value) -> None:
        for gradient in (self._d_mask, self._d_bias):
            gradient.store(tile.top, tile.left, tile.height, tile.width, visible)

    def finish_block(self, start: Value, count: Value, packed: Value) -> None:
        self._d_key.store(start, 0, count, self._width, packed)
        self._d_value.store(start, 0, count, self._value_width, packed)

    def carry_queries(self, blocks: Value, last: Value) -> None:
        for member in loop(0, where(self._d_query.wanted, self._members, 0)):
            sums, total = self._d_query.sums.part(member), self._tiles.total.part(member)
            carry(sums, total, self._queries, self._width, blocks, last)

    def finish_span(self) -> None:
        for member in loop(0, where(self._d_query.wanted, self._members, 0)):
            rescale(self._d_query.sums.part(member), self._queries, self._width, self.scores.scale)
        self._d_query.store(0, 0, self._queries, self._width, self._d_query.wanted)


@Routine
def _prepare_rows(grad_output: View, numbers: View, rows: Value, width: Value) -> None:
    """Divide each row of grad_output by row_sum, and turn its row_max into its shift."""
    for r in loop(0, rows):
        row_sum = numbers.get(ROW_SUM, r)
        inverse = 1 / row_sum
        for d in loop(0, width, grad_output.lanes):
            grad_output[r, d] = where(row_sum == 0, 0, grad_output[r, d] * inverse)
        numbers.set((_INVERSE, r), where(row_sum == 0, 0, inverse))
        numbers.set((DELTA, r), constant(0, numbers.dtype))
        numbers.set((SHIFT, r), finite_max(numbers.get(ROW_MAX, r)))


def _weighted(weights: Value, x: Value) -> Value:
    """A weight of zero hides anything, such as a product with a hidden value that overflowed."""
    return where(weights == 0, 0, weights * x)


@Routine
def _through_softmax(scores: View, gradient: View, numbers: View, rows: Value, columns: Value, streams: View) -> None:
    """Turn scores into unnormalised weights, and the gradient of the weights into that of the scores."""
    for r in loop(0, rows):
        Streams(streams).advance()
        shift, delta = numbers.broadcast(SHIFT, r), numbers.broadcast(DELTA, r)
        for c in loop(0, columns, scores.lanes):
            scores[r, c] = weights = exp_nonpositive(scores[r, c] - shift)
            gradient[r, c] = _weighted(weights, gradient[r, c] - delta)


@Routine
def _through_whole_softmax(
    scores: View, gradient: View, numbers: View, rows: Value, columns: Value, streams: View
) -> None:
    """The same for whole rows, whose deltas so far hold only the part that their row_sum's gradient gives."""
    for r in loop(0, rows):
        Streams(streams).advance()
        shift, total = numbers.broadcast(SHIFT, r), Var(constant(0, scores.dtype, scores.lanes))
        for c in loop(0, columns, scores.lanes):
            scores[r, c] = weights = exp_nonpositive(scores[r, c] - shift)
            total.value += _weighted(weights, gradient[r, c])
        numbers.set((DELTA, r), numbers.get(DELTA, r) + sum_lanes(total.value) * numbers.get(_INVERSE, r))
    for r in loop(0, rows):
        delta = numbers.broadcast(DELTA, r)
        for c in loop(0, columns, scores.lanes):
            gradient[r, c] = _weighted(scores[r, c], gradient[r, c] - delta)


@Routine
def _through_mod(slopes: View, d_scores: View, rows: Value, columns: Value) -> None:
    """Turn the slopes into the products' gradient. Where a score is hidden, its slope may be NaN."""
    for r in loop(0, rows):
        for c in loop(0, columns, slopes.lanes):
            slopes[r, c] = _weighted(d_scores[r, c], slopes[r, c])
