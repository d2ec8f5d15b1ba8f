"""The gradient of a mask or a bias that several scores share, or that is packed."""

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
    biases_of,
    fetch,
    fetch_cached,
    in_band,
    is_edge,
    locate,
    numbers_of,
    products,
)
from anystride.gpu.language import carry, coordinates, count, indices, on_gpu, program, with_carried


@on_gpu
def bias_gradient(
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
    """A program owns a tile of a mask's or a bias's gradient, and sums dS over all that shares it: points of the
    batch, and blocks of the queries or the keys if the bias doesn't vary along those."""
    number, numbers = program(first_program, C.types), Numbers(*numbers_of(scale, penalty, gain, C))
    strides = x.grad_bias.strides if x.grad_bias is not None else x.grad_mask.strides
    query_blocks, key_blocks = tl.cdiv(sizes.queries, C.tile.rows), tl.cdiv(sizes.keys, C.tile.columns)
    first_key, points = 0 * number, count(sizes.shared, C.types)
    if strides.key is not None:
        number, first_key, key_blocks = number // key_blocks, number % key_blocks * C.tile.columns, 1
    if strides.query is not None:
        query_blocks = 1
    own, first_query, span = locate(number, order, table, sizes, C)
    if first_query >= span[1]:
        return
    if C.banded and strides.key is not None and strides.query is not None:
        start, stop = in_band(first_query, C.tile.rows, sizes.low, sizes.high, span[3], C)
        points = tl.where((first_key < stop) & (first_key + C.tile.columns > start), points, 0)

    first, last = share_of(0 * number, points * query_blocks * key_blocks, x.point_split, own, sizes, 1)
    total, done = tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator), first
    blocks, corner = (key_blocks, query_blocks, points), (first_query, first_key)
    if C.quick and strides.key is not None and strides.query is not None:  # What lies past an end is never stored.
        done = _moderate_points(x, sizes, own, Span(*span), first_query, points, C)
        done = tl.where((numbers.scale > 0) & (numbers.scale < MODERATE), done, 0)
        if C.banded:
            done = tl.where(is_edge(first_query, C.tile.rows, first_key, C.tile.columns, Span(*span), C), 0, done)
        done = tl.maximum(tl.minimum(done, last), first)
        total = _walk_points(total, x, sizes, own, Span(*span), corner, blocks, (first, done), True, numbers, C)
    total = _walk_points(total, x, sizes, own, Span(*span), corner, blocks, (done, last), False, numbers, C)

    if strides.query is None:
        total = tl.sum(total, 0)[None, :]
    if strides.key is None:
        total = tl.sum(total, 1)[:, None]
    at = Place(own, coordinates(0 * number, sizes.shared), Span(*span))
    i, j = indices(first_query, C.tile.rows, C.types), indices(first_key, C.tile.columns, C.types)
    store_bias_gradients(x, at, i[:, None], j[None, :], total, numbers, C)


@on_gpu
def _moderate_points(
    x: Views, sizes: Sizes, own: "Any", span: Span, first_query: tl.tensor, points: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The first shared point at which a block of queries is not moderate, or else their number."""
    i, ends = indices(first_query, C.tile.rows, C.types)[None, :], points + tl.zeros((16, C.tile.rows), points.dtype)
    for first in range(0, points, 16):
        point = tl.minimum(indices(first, 16, C.types), points - 1)[:, None]
        lse = statistic(x.delta, Place(own, coordinates(point, sizes.shared), span), i, 1, C)
        ends = tl.where(lse != lse, tl.minimum(ends, point), ends)
    return tl.min(ends)


@on_gpu
def _walk_points(
    total: tl.tensor,
    x: Views,
    sizes: Sizes,
    own: "Any",
    span: Span,
    corner: "tuple[tl.tensor, tl.tensor]",
    blocks: "tuple[tl.tensor, ...]",
    steps: "tuple[tl.tensor, tl.tensor]",
    quick: tl.constexpr,
    numbers: Numbers,
    C: tl.constexpr,
) -> tl.tensor:
    features, value_features = indices(0, C.depth, C.types), indices(0, C.value_depth, C.types)
    carried = tl.zeros_like(total)
    for step in range(steps[0], steps[1]):
        key_block, query_block, point = coordinates(0 * steps[0] + step, blocks)
        at = Place(own, coordinates(point, sizes.shared), span)
        top, left = corner[0] + query_block * C.tile.rows, corner[1] + key_block * C.tile.columns
        i, j = indices(top, C.tile.rows, C.types), indices(left, C.tile.columns, C.types)
        rows, live = row_numbers(x, at, i[:, None], quick, C), i < span.queries if quick else is_live(x, at, i, C)
        query = Block(x.query, *fetch(x.query, at, i, i < span.queries, features, sizes.width, C))
        grad_output = Block(x.grad_result, *fetch(x.grad_result, at, i, live, value_features, sizes.value_width, C))
        key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
        value = Block(x.value, *fetch_cached(x, True, at, j, value_features, sizes.value_width, C))
        edge = None if quick else is_edge(top, C.tile.rows, left, C.tile.columns, span, C)
        biases = biases_of(x, at, i[:, None], j[None, :], C)
        dots, d_weights = products(query, key, C), products(grad_output, value, C)
        total += pull(dots, d_weights, biases, rows, x, sizes, at, i[:, None], j[None, :], edge, numbers, C)[1]
        total, carried = carry(total, carried, step, C.types)
    return with_carried(total, carried, C.types)
