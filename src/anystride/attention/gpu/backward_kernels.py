"""Attention's backward kernels. With P for the weights, W for dropout's factors and G for the result's gradient::

    dS = P (W · G Vᵀ - delta)        dQ = scale dS K        dK = scale dSᵀ Q        dV = (P W)ᵀ G

Each forms the tiles of P and dS that it needs anew, so that every gradient is summed in one order, with no atomics.
"""

from typing import Any

import triton.language as tl

from anystride.attention.gpu.arguments import Block, Numbers, Order, Place, Sequences, Sizes, Span, Views
from anystride.attention.gpu.score_gradients import (
    is_live,
    pull,
    row_numbers,
    share_of,
    statistic,
    store_bias_gradients,
)
from anystride.attention.gpu.scores import (
    MODERATE,
    aligned,
    around,
    below,
    biases_of,
    endless,
    fetch,
    fetch_cached,
    in_band,
    interior,
    is_edge,
    is_seen,
    locate,
    numbers_of,
    pointers_to,
    products,
    put,
    run_mod,
    tile_of,
    unpadded,
)
from anystride.gpu.language import LOG2E, carry, coordinates, count, gemm, indices, on_gpu, program, with_carried

_SCAN = tl.constexpr(2048)  # queries whose log-sum-exps are read at once


@on_gpu
def row_deltas(
    first_program: tl.tensor, x: Views, sizes: Sizes, table: "Sequences | None", order: Order, C: tl.constexpr
) -> None:
    """delta = Σ result · G, over the features, less row_sum · its gradient. A program owns a block of queries.

    They are the diagonal of a product, so that they round as G Vᵀ does, and cancel it where one key has all the weight.
    """
    number = program(first_program, C.types)
    own, first_query, span = locate(number, order, table, sizes, C)
    at, i = Place(own, (0 * number,), Span(*span)), indices(first_query, C.tile.rows, C.types)
    inside, total = i < at.span.queries, tl.zeros((C.tile.rows, C.tile.rows), C.types.accumulator)
    for start in range(0, sizes.value_width, C.value_depth):
        features = indices(start, C.value_depth, C.types)
        result = tile_of(
            x.result, pointers_to(x.result, at, i), inside, features, sizes.value_width, C.types.accumulator
        )
        pointers = pointers_to(x.grad_result, at, i)
        grad_output = tile_of(x.grad_result, pointers, inside, features, sizes.value_width, C.types.accumulator)
        total = gemm(grad_output, tl.trans(result), total, C.types)
    total = tl.where(i[:, None] == i[None, :], total, 0)
    row_sum = statistic(x.statistics, at, i, 1, C)
    delta = tl.where(row_sum == 0, 0, tl.sum(total, 1))
    if x.sink_delta is not None:
        tl.store(pointers_to(x.sink_delta, at, i), delta / tl.where(row_sum == 0, 1, row_sum), inside)
    if x.grad_statistics is not None:
        delta -= row_sum * statistic(x.grad_statistics, at, i, 1, C)
    tl.store(pointers_to(x.delta, at, i), delta, inside)
    if C.quick:
        highest = statistic(x.statistics, at, i, 0, C) * LOG2E
        lse = tl.where((tl.abs(highest) < MODERATE) & (row_sum > 0), highest + tl.log2(row_sum), float("nan"))
        tl.store(pointers_to(x.delta, at, i) + x.delta.strides.feature, lse, inside)


@on_gpu
def query_gradient(
    first_program: tl.tensor,
    x: Views,
    sizes: Sizes,
    table: "Sequences | None",
    order: Order,
    scale: tl.float64,
    penalty: tl.float64,
    gain: tl.float64,
    C: tl.constexpr,
) -> None:
    """A program owns a block of dQ, and walks the keys. It also writes dS for a bias that nothing shares, and adds
    to the captured tensors' gradients."""
    number, numbers = program(first_program, C.types), Numbers(*numbers_of(scale, penalty, gain, C))
    piece = number % C.slices
    own, first_query, span = locate(number // C.slices, order, table, sizes, C)
    if first_query >= span[1]:
        return
    features = indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    i, total = indices(first_query, C.tile.rows, C.types), tl.zeros((C.tile.rows, C.depth), C.types.accumulator)
    sums = total, total

    points = share_of(0 * number, count(sizes.shared, C.types), x.point_split, own, sizes, 1)
    for point in range(points[0], points[1]):
        at = Place(own, coordinates(0 * number + point, sizes.shared), Span(*span))
        query = Block(x.query, *fetch(x.query, at, i, i < at.span.queries, features, sizes.width, C))
        live = is_live(x, at, i, C)
        grad_output = Block(x.grad_result, *fetch(x.grad_result, at, i, live, value_features, sizes.value_width, C))
        start, stop = unpadded(x, at, *in_band(first_query, C.tile.rows, at.span.low, at.span.high, at.span.keys, C), C)
        start, stop = share_of(aligned(start, stop, C), stop, x.walk_split, own, sizes, C.tile.columns)
        gap = 0 * start, 0 * start
        if C.quick:
            lse = statistic(x.delta, at, i, 1, C)
            end = tl.where(tl.max((lse != lse).to(tl.int32)) > 0, 0, stop)
            gap = interior(first_query, at.span.low, at.span.high, start, end, numbers.scale, C)
            if gap[1] > 0:
                sums = _walk_keys(sums, query, grad_output, x, sizes, at, first_query, piece, gap, None, numbers, C)
        rest = start, stop - start - gap[1]
        if rest[1] > 0:
            sums = _walk_keys(sums, query, grad_output, x, sizes, at, first_query, piece, rest, gap, numbers, C)

    at, total = Place(own, coordinates(0 * number, sizes.shared), Span(*span)), with_carried(*sums, C.types)
    if x.grad_query is not None:
        put(x.grad_query, at, i, i < at.span.queries, features, sizes.width, total * numbers.scale)


@on_gpu
def _walk_keys(
    sums: "tuple[tl.tensor, tl.tensor]",
    query: Block,
    grad_output: Block,
    x: Views,
    sizes: Sizes,
    at: Place,
    first_query: tl.tensor,
    piece: tl.tensor,
    keys: "tuple[tl.tensor, tl.tensor]",
    gap: "Any",
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The careful loop over some keys, from their start and number. Without a gap, it is the quick loop."""
    total, carried = sums
    if gap is None:
        at = Place(at.own, at.shared, Span(*endless(at.span, True)))
    i, features = indices(first_query, C.tile.rows, C.types), indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    rows = row_numbers(x, at, i[:, None], gap is None, C)
    for done in range(0, keys[1], C.tile.columns):
        first_key = keys[0] + done if gap is None else around(keys[0] + done, gap)
        j = indices(first_key, C.tile.columns, C.types)
        if C.mask_mod is None or is_seen(x, at, i[:, None], j[None, :], C):
            key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
            value = Block(x.value, *fetch_cached(x, True, at, j, value_features, sizes.value_width, C))
            edge = None if gap is None else is_edge(first_query, C.tile.rows, first_key, C.tile.columns, at.span, C)
            biases = biases_of(x, at, i[:, None], j[None, :], C)
            dots, d_weights = products(query, key, C), products(grad_output, value, C)
            _, d_scores, slope = pull(
                dots, d_weights, biases, rows, x, sizes, at, i[:, None], j[None, :], edge, numbers, C
            )
            total = gemm(d_scores * slope, key.tile, total, C.types)
            total, carried = carry(total, carried, done // C.tile.columns, C.types)
            if C.slices == 1 or piece == 0:
                store_bias_gradients(x, at, i[:, None], j[None, :], d_scores, numbers, C)
                if C.add_gradients is not None:
                    run_mod(C.add_gradients, dots * numbers.scale, d_scores, x, at, i[:, None], j[None, :], C)
    return total, carried


@on_gpu
def key_gradients(
    first_program: tl.tensor,
    x: Views,
    sizes: Sizes,
    table: "Sequences | None",
    order: Order,
    scale: tl.float64,
    penalty: tl.float64,
    gain: tl.float64,
    C: tl.constexpr,
) -> None:
    """A program owns a block of dK, of dV or of both, and walks the queries. Its tiles have a row for each key."""
    number, numbers = program(first_program, C.types), Numbers(*numbers_of(scale, penalty, gain, C))
    piece = number % C.slices
    own, first_key, span = locate(number // C.slices, order, table, sizes, C)
    if first_key >= span[3]:
        return
    features = indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    j = indices(first_key, C.tile.rows, C.types)
    d_key = tl.zeros((C.tile.rows, C.depth), C.types.accumulator)
    d_value = tl.zeros((C.tile.rows, C.value_depth), C.types.accumulator)
    sums = d_key, d_key, d_value, d_value

    points = share_of(0 * number, count(sizes.shared, C.types), x.point_split, own, sizes, 1)
    for point in range(points[0], points[1]):
        at = Place(own, coordinates(0 * number + point, sizes.shared), Span(*span))
        key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
        value = Block(x.value, *fetch_cached(x, True, at, j, value_features, sizes.value_width, C))
        start, stop = in_band(first_key, C.tile.rows, -at.span.high, -at.span.low, at.span.queries, C)
        seen = unpadded(x, at, first_key, tl.minimum(first_key + C.tile.rows, at.span.keys), C)
        stop = tl.where(seen[0] < seen[1], stop, 0)
        start, stop = share_of(aligned(start, stop, C), stop, x.walk_split, own, sizes, C.tile.columns)
        gap = 0 * start, 0 * start
        if C.quick:
            end = _moderate_until(x, at, start, stop, C)
            gap = interior(first_key, -at.span.high, -at.span.low, start, end, numbers.scale, C)
            if gap[1] > 0:
                sums = _walk_queries(sums, key, value, x, sizes, at, first_key, piece, gap, None, numbers, C)
        rest = start, stop - start - gap[1]
        if rest[1] > 0:
            sums = _walk_queries(sums, key, value, x, sizes, at, first_key, piece, rest, gap, numbers, C)

    d_key, d_value = with_carried(sums[0], sums[1], C.types), with_carried(sums[2], sums[3], C.types)
    at = Place(own, coordinates(0 * number, sizes.shared), Span(*span))
    if x.grad_key is not None:
        put(x.grad_key, at, j, j < at.span.keys, features, sizes.width, d_key * numbers.scale)
    if x.grad_value is not None:
        gains = numbers.gain if x.seed is not None else 1
        put(x.grad_value, at, j, j < at.span.keys, value_features, sizes.value_width, d_value * gains)


@on_gpu
def _moderate_until(x: Views, at: Place, start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The first query of a range that is not moderate, or else its end."""
    ends = stop + tl.zeros((_SCAN,), stop.dtype)
    for first in range(start, stop, _SCAN):
        i = indices(first, _SCAN, C.types)
        lse = statistic(x.delta, at, i, 1, C)
        ends = tl.where(lse != lse, tl.minimum(ends, i), ends)
    return tl.min(ends)


@on_gpu
def _walk_queries(
    sums: "tuple[tl.tensor, ...]",
    key: Block,
    value: Block,
    x: Views,
    sizes: Sizes,
    at: Place,
    first_key: tl.tensor,
    piece: tl.tensor,
    queries: "tuple[tl.tensor, tl.tensor]",
    gap: "Any",
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """As `_walk_keys`."""
    d_key, carried_key, d_value, carried_value = sums
    if gap is None:
        at = Place(at.own, at.shared, Span(*endless(at.span, False)))
    j, features = indices(first_key, C.tile.rows, C.types)[:, None], indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    for done in range(0, queries[1], C.tile.columns):
        first_query = queries[0] + done if gap is None else around(queries[0] + done, gap)
        i = indices(first_query, C.tile.columns, C.types)
        if C.mask_mod is None or is_seen(x, at, i[None, :], j, C):
            rows = row_numbers(x, at, i[None, :], gap is None, C)
            live = below(i, at.span.queries) if gap is None else is_live(x, at, i, C)
            query = Block(x.query, *fetch(x.query, at, i, below(i, at.span.queries), features, sizes.width, C))
            grad_output = Block(x.grad_result, *fetch(x.grad_result, at, i, live, value_features, sizes.value_width, C))
            edge = None if gap is None else is_edge(first_query, C.tile.columns, first_key, C.tile.rows, at.span, C)
            biases = biases_of(x, at, i[None, :], j, C)
            dots, d_weights = products(key, query, C, True), products(value, grad_output, C, True)
            used, d_scores, slope = pull(dots, d_weights, biases, rows, x, sizes, at, i[None, :], j, edge, numbers, C)
            if x.grad_value is not None:
                d_value = gemm(used, grad_output.tile, d_value, C.types)
                d_value, carried_value = carry(d_value, carried_value, done // C.tile.columns, C.types)
            if x.grad_key is not None:
                d_key = gemm(d_scores * slope, query.tile, d_key, C.types)
                d_key, carried_key = carry(d_key, carried_key, done // C.tile.columns, C.types)
    return d_key, carried_key, d_value, carried_value
