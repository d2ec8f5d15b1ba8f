"""Attention's backward kernels. With P for the weights, W for dropout's factors and G for the result's gradient::

    dS = P (W · G Vᵀ - delta)        dQ = scale dS K        dK = scale dSᵀ Q        dV = (P W)ᵀ G

Each forms the tiles of P and dS that it needs anew, so that every gradient is summed by one program, in one order.
"""

import triton.language as tl

from anystride.attention.gpu.arguments import Block, Numbers, Place, Sizes, Span, Views
from anystride.attention.gpu.scores import (
    aligned,
    bias_pointers,
    fetch,
    fetch_cached,
    in_band,
    is_edge,
    is_seen,
    kept,
    locate,
    numbers_of,
    pointers_to,
    products,
    put,
    run_mod,
    scores_of,
    tile_of,
    unpadded,
)
from anystride.gpu.language import carry, coordinates, count, finite_max, gemm, indices, load, on_gpu, program, store
from anystride.gpu.views import View


@on_gpu
def row_deltas(
    first: tl.tensor, x: Views, sizes: Sizes, table: "tl.tensor | None", blocks: tl.tensor, C: tl.constexpr
) -> None:
    """delta = Σ result · G, over the features, less row_sum · its gradient. A program owns a block of queries.

    They are the diagonal of a product, so that they round as G Vᵀ does, and cancel it where one key has all the weight.
    """
    number = program(first, C.types)
    own, first_query, span = locate(number, blocks, table, sizes, C)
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
    row_sum = _statistic(x.statistics, at, i, 1, C)
    delta = tl.where(row_sum == 0, 0, tl.sum(total, 1))
    if x.sink_delta is not None:
        tl.store(pointers_to(x.sink_delta, at, i), delta / tl.where(row_sum == 0, 1, row_sum), inside)
    if x.grad_statistics is not None:
        delta -= row_sum * _statistic(x.grad_statistics, at, i, 1, C)
    tl.store(pointers_to(x.delta, at, i), delta, inside)


@on_gpu
def query_gradient(
    first: tl.tensor,
    x: Views,
    sizes: Sizes,
    table: "tl.tensor | None",
    blocks: tl.tensor,
    scale: tl.float64,
    penalty: tl.float64,
    gain: tl.float64,
    C: tl.constexpr,
) -> None:
    """A program owns a block of dQ, and walks the keys. It also writes dS for a term that nothing shares, and adds
    to the captured tensors' gradients."""
    number, numbers = program(first, C.types), Numbers(*numbers_of(scale, penalty, gain, C))
    piece = number % C.slices
    own, first_query, span = locate(number // C.slices, blocks, table, sizes, C)
    features = indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    i, total = indices(first_query, C.tile.rows, C.types), tl.zeros((C.tile.rows, C.depth), C.types.accumulator)
    carried = tl.zeros_like(total)

    for point in range(count(sizes.shared, C.types)):
        at = Place(own, coordinates(0 * number + point, sizes.shared), Span(*span))
        shift, inverse, delta, live = _rows(x, at, i, C)
        query = Block(x.query, *fetch(x.query, at, i, i < at.span.queries, features, sizes.width, C))
        grad_output = Block(x.grad_result, *fetch(x.grad_result, at, i, live, value_features, sizes.value_width, C))
        start, stop = unpadded(x, at, *in_band(first_query, C.tile.rows, at.span.low, at.span.high, at.span.keys, C), C)
        start = aligned(start, stop, C)
        for first_key in range(start, stop, C.tile.columns):
            j = indices(first_key, C.tile.columns, C.types)
            if C.mask_mod is None or is_seen(x, at, i[:, None], j[None, :], C):
                key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
                value = Block(x.value, *fetch_cached(x, True, at, j, value_features, sizes.value_width, C))
                edge = is_edge(first_query, C.tile.rows, first_key, C.tile.columns, at.span, C)
                dots = products(query, key, C)
                scores, slope = scores_of(dots, x, at, i[:, None], j[None, :], edge, numbers, C)
                weights = tl.exp(scores - shift[:, None]) * inverse[:, None]
                d_weights = products(grad_output, value, C)
                d_scores = _pull(weights, d_weights, delta[:, None], x, sizes, at, i[:, None], j[None, :], numbers)[1]
                total = gemm(d_scores * slope, key.tile, total, C.types)
                total, carried = carry(total, carried, (first_key - start) // C.tile.columns, C.types)
                if C.slices == 1 or piece == 0:
                    _store_bias_gradients(x, at, i[:, None], j[None, :], d_scores, numbers, C)
                    if C.add_gradients is not None:
                        run_mod(C.add_gradients, dots * numbers.scale, d_scores, x, at, i[:, None], j[None, :], C)

    at = Place(own, coordinates(0 * number, sizes.shared), Span(*span))
    if x.grad_query is not None:
        put(x.grad_query, at, i, i < at.span.queries, features, sizes.width, (total + carried) * numbers.scale)


@on_gpu
def key_gradients(
    first: tl.tensor,
    x: Views,
    sizes: Sizes,
    table: "tl.tensor | None",
    blocks: tl.tensor,
    scale: tl.float64,
    penalty: tl.float64,
    gain: tl.float64,
    C: tl.constexpr,
) -> None:
    """A program owns a block of dK, of dV or of both, and walks the queries. Its tiles have a row for each key."""
    number, numbers = program(first, C.types), Numbers(*numbers_of(scale, penalty, gain, C))
    piece = number % C.slices
    own, first_key, span = locate(number // C.slices, blocks, table, sizes, C)
    features = indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    j = indices(first_key, C.tile.rows, C.types)
    d_key = tl.zeros((C.tile.rows, C.depth), C.types.accumulator)
    d_value = tl.zeros((C.tile.rows, C.value_depth), C.types.accumulator)
    carried_key, carried_value = tl.zeros_like(d_key), tl.zeros_like(d_value)

    for point in range(count(sizes.shared, C.types)):
        at = Place(own, coordinates(0 * number + point, sizes.shared), Span(*span))
        key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
        value = Block(x.value, *fetch_cached(x, True, at, j, value_features, sizes.value_width, C))
        start, stop = in_band(first_key, C.tile.rows, -at.span.high, -at.span.low, at.span.queries, C)
        seen = unpadded(x, at, first_key, tl.minimum(first_key + C.tile.rows, at.span.keys), C)
        stop = tl.where(seen[0] < seen[1], stop, 0)
        start = aligned(start, stop, C)
        for first_query in range(start, stop, C.tile.columns):
            i = indices(first_query, C.tile.columns, C.types)
            if C.mask_mod is None or is_seen(x, at, i[None, :], j[:, None], C):
                shift, inverse, delta, live = _rows(x, at, i, C)
                query = Block(x.query, *fetch(x.query, at, i, i < at.span.queries, features, sizes.width, C))
                grad_output = Block(
                    x.grad_result, *fetch(x.grad_result, at, i, live, value_features, sizes.value_width, C)
                )
                edge = is_edge(first_query, C.tile.columns, first_key, C.tile.rows, at.span, C)
                scores, slope = scores_of(products(key, query, C), x, at, i[None, :], j[:, None], edge, numbers, C)
                weights = tl.exp(scores - shift[None, :]) * inverse[None, :]
                d_weights = products(value, grad_output, C)
                used, d_scores = _pull(
                    weights, d_weights, delta[None, :], x, sizes, at, i[None, :], j[:, None], numbers
                )
                step = (first_query - start) // C.tile.columns
                if x.grad_value is not None:
                    d_value = gemm(used, grad_output.tile, d_value, C.types)
                    d_value, carried_value = carry(d_value, carried_value, step, C.types)
                if x.grad_key is not None:
                    d_key = gemm(d_scores * slope, query.tile, d_key, C.types)
                    d_key, carried_key = carry(d_key, carried_key, step, C.types)

    d_key, d_value = d_key + carried_key, d_value + carried_value
    at = Place(own, coordinates(0 * number, sizes.shared), Span(*span))
    if x.grad_key is not None:
        put(x.grad_key, at, j, j < at.span.keys, features, sizes.width, d_key * numbers.scale)
    if x.grad_value is not None:
        gains = numbers.gain if x.seed is not None else 1
        put(x.grad_value, at, j, j < at.span.keys, value_features, sizes.value_width, d_value * gains)


@on_gpu
def bias_gradient(
    first: tl.tensor,
    x: Views,
    sizes: Sizes,
    table: "tl.tensor | None",
    blocks: tl.tensor,
    scale: tl.float64,
    penalty: tl.float64,
    gain: tl.float64,
    C: tl.constexpr,
) -> None:
    """A program owns a tile of a mask's or a bias's gradient, and sums dS over all that shares it: points of the
    batch, and blocks of the queries or the keys if the term doesn't vary along those."""
    number, numbers = program(first, C.types), Numbers(*numbers_of(scale, penalty, gain, C))
    strides = x.grad_bias.strides if x.grad_bias is not None else x.grad_mask.strides
    query_blocks, key_blocks = tl.cdiv(sizes.queries, C.tile.rows), tl.cdiv(sizes.keys, C.tile.columns)
    first_key, points = 0 * number, count(sizes.shared, C.types)
    if strides.key is not None:
        number, first_key, key_blocks = number // key_blocks, number % key_blocks * C.tile.columns, 1
    if strides.query is not None:
        query_blocks = 1
    own, first_query, span = locate(number, blocks, table, sizes, C)
    if C.banded and strides.key is not None and strides.query is not None:
        start, stop = in_band(first_query, C.tile.rows, sizes.low, sizes.high, span[3], C)
        points = tl.where((first_key < stop) & (first_key + C.tile.columns > start), points, 0)

    features, value_features = indices(0, C.depth, C.types), indices(0, C.value_depth, C.types)
    total = tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator)
    carried = tl.zeros_like(total)
    for step in range(points * query_blocks * key_blocks):
        key_block, query_block, point = coordinates(0 * number + step, (key_blocks, query_blocks, points))
        at = Place(own, coordinates(point, sizes.shared), Span(*span))
        top, left = first_query + query_block * C.tile.rows, first_key + key_block * C.tile.columns
        i, j = indices(top, C.tile.rows, C.types), indices(left, C.tile.columns, C.types)
        shift, inverse, delta, live = _rows(x, at, i, C)
        query = Block(x.query, *fetch(x.query, at, i, i < at.span.queries, features, sizes.width, C))
        grad_output = Block(x.grad_result, *fetch(x.grad_result, at, i, live, value_features, sizes.value_width, C))
        key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
        value = Block(x.value, *fetch_cached(x, True, at, j, value_features, sizes.value_width, C))
        edge = is_edge(top, C.tile.rows, left, C.tile.columns, at.span, C)
        scores = scores_of(products(query, key, C), x, at, i[:, None], j[None, :], edge, numbers, C)[0]
        weights, d_weights = tl.exp(scores - shift[:, None]) * inverse[:, None], products(grad_output, value, C)
        total += _pull(weights, d_weights, delta[:, None], x, sizes, at, i[:, None], j[None, :], numbers)[1]
        total, carried = carry(total, carried, step, C.types)

    total += carried
    if strides.query is None:
        total = tl.sum(total, 0)[None, :]
    if strides.key is None:
        total = tl.sum(total, 1)[:, None]
    at = Place(own, coordinates(0 * number, sizes.shared), Span(*span))
    i, j = indices(first_query, C.tile.rows, C.types), indices(first_key, C.tile.columns, C.types)
    _store_bias_gradients(x, at, i[:, None], j[None, :], total, numbers, C)


@on_gpu
def _statistic(view: View, at: Place, i: tl.tensor, entry: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return load(view, pointers_to(view, at, i) + entry * view.strides.feature, i < at.span.queries, C.types.accumulator)


@on_gpu
def _rows(x: Views, at: Place, i: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each query: the shift and the factor of its weights, its mean, and whether to read its gradient.

    An empty row takes none, not even the NaN that a norm sends back to its zeros.
    """
    row_max, row_sum = _statistic(x.statistics, at, i, 0, C), _statistic(x.statistics, at, i, 1, C)
    live = i < at.span.queries
    if C.banded or x.mask is not None or x.bias is not None or x.query_index is not None:
        live = live & (row_sum != 0)
    return finite_max(row_max), 1 / tl.where(row_sum == 0, 1, row_sum), _statistic(x.delta, at, i, 0, C), live


@on_gpu
def _pull(
    weights: tl.tensor,
    d_weights: tl.tensor,
    delta: tl.tensor,
    x: Views,
    sizes: Sizes,
    at: Place,
    i: tl.tensor,
    j: tl.tensor,
    numbers: Numbers,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights that dropout kept, before its gain; and dS."""
    used = weights
    if x.seed is not None:
        keeps = kept(x, sizes, at, i, j).to(weights.dtype)
        used, d_weights = weights * keeps, d_weights * (keeps * numbers.gain)
    return used, weights * (d_weights - delta)


@on_gpu
def _store_bias_gradients(
    x: Views, at: Place, i: tl.tensor, j: tl.tensor, tile: tl.tensor, numbers: Numbers, C: tl.constexpr
) -> None:
    if x.grad_bias is not None:
        pointers, inside = bias_pointers(x.grad_bias, at, i, j)
        store(x.grad_bias, pointers, inside, tile)
    if x.grad_mask is not None:
        pointers, inside = bias_pointers(x.grad_mask, at, i, j)
        store(x.grad_mask, pointers, inside, tile * numbers.penalty if C.mask == "penalty" else tile)
