"""Attention's forward kernels."""

import triton.language as tl

from anystride.attention.gpu.arguments import Block, Numbers, Place, Sizes, Span, Views
from anystride.attention.gpu.scores import (
    aligned,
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
    scores_of,
    tile_of,
    unpadded,
)
from anystride.gpu.language import (
    INFINITY,
    carry,
    finite_max,
    gemm,
    indices,
    load,
    on_gpu,
    program,
    rescaled,
    softmax_step,
)
from anystride.gpu.views import View


@on_gpu
def attend(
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
    """result = softmax(scores) value, by the online softmax.

    A program owns a block of queries, and walks the keys. Where queries are too few to fill the device, the one shared
    axis cuts the keys into parts, each with programs and results of its own.
    """
    number = program(first, C.types)
    numbers = Numbers(*numbers_of(scale, penalty, gain, C))
    parts = sizes.shared[0]
    piece, part = number % C.slices, number // C.slices % parts
    own, first_query, span = locate(number // C.slices // parts, blocks, table, sizes, C)
    at = Place(own, (part,), Span(*span))
    features = indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)

    i = indices(first_query, C.tile.rows, C.types)
    query = Block(x.query, *fetch(x.query, at, i, i < at.span.queries, features, sizes.width, C))
    start, stop = unpadded(x, at, *in_band(first_query, C.tile.rows, at.span.low, at.span.high, at.span.keys, C), C)
    start = aligned(start, stop, C)
    length = tl.cdiv(tl.maximum(stop - start, 0), parts * C.tile.columns) * C.tile.columns

    row_max, row_sum = (
        tl.full((C.tile.rows,), -INFINITY, C.types.accumulator),
        tl.zeros((C.tile.rows,), C.types.accumulator),
    )
    if x.sinks is not None:  # A sink is a first score, which has no value.
        sinks = load(x.sinks, pointers_to(x.sinks, at, i), i < at.span.queries, C.types.accumulator)
        row_max = tl.where(part + 0 * i == 0, sinks, row_max)
        row_sum = tl.exp(row_max - finite_max(row_max))
    total = tl.zeros((C.tile.rows, C.value_depth), C.types.accumulator)
    carried, carried_sum, start = tl.zeros_like(total), tl.zeros_like(row_sum), start + part * length
    for first_key in range(start, tl.minimum(start + length, stop), C.tile.columns):
        j = indices(first_key, C.tile.columns, C.types)
        if C.mask_mod is None or is_seen(x, at, i[:, None], j[None, :], C):
            key = Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C))
            edge = is_edge(first_query, C.tile.rows, first_key, C.tile.columns, at.span, C)
            scores = scores_of(products(query, key, C), x, at, i[:, None], j[None, :], edge, numbers, C)[0]
            weights, factor, row_max = softmax_step(scores, row_max)
            row_sum = row_sum * factor + tl.sum(weights, 1)
            if x.seed is not None:
                weights *= kept(x, sizes, at, i[:, None], j[None, :]).to(C.types.accumulator)
            value = fetch_cached(x, True, at, j, value_features, sizes.value_width, C)[3]
            total = gemm(weights, value, total * factor[:, None], C.types)
            carried, carried_sum = rescaled(carried, factor[:, None], C.types), rescaled(carried_sum, factor, C.types)
        step = (first_key - start) // C.tile.columns
        total, carried = carry(total, carried, step, C.types)
        row_sum, carried_sum = carry(row_sum, carried_sum, step, C.types)

    total, row_sum = total + carried, row_sum + carried_sum
    if x.seed is not None:
        total *= numbers.gain
    _finish(x.result, x.statistics, sizes, at, i, piece, total, row_max, row_sum, C)


@on_gpu
def merge_parts(
    first: tl.tensor, x: Views, sizes: Sizes, table: "tl.tensor | None", blocks: tl.tensor, C: tl.constexpr
) -> None:
    """The result from those of the parts of the keys, in order. A program owns a block of queries."""
    number = program(first, C.types)
    piece = number % C.slices
    own, first_query, span = locate(number // C.slices, blocks, table, sizes, C)
    i, features = indices(first_query, C.tile.rows, C.types), indices(piece * C.value_depth, C.value_depth, C.types)
    inside = i < span[1]

    row_max, row_sum = (
        tl.full((C.tile.rows,), -INFINITY, C.types.accumulator),
        tl.zeros((C.tile.rows,), C.types.accumulator),
    )
    total = tl.zeros((C.tile.rows, C.value_depth), C.types.accumulator)
    for part in range(sizes.shared[0]):
        at = Place(own, (0 * number + part,), Span(*span))
        pointers = pointers_to(x.part_statistics, at, i)
        split_max, split_sum = tl.load(pointers, inside, 0), tl.load(pointers + 1, inside, 0)
        higher = tl.maximum(row_max, split_max)
        weight, factor = split_sum * tl.exp(split_max - finite_max(higher)), tl.exp(row_max - finite_max(higher))
        pointers = pointers_to(x.part_result, at, i)
        found = tile_of(x.part_result, pointers, inside, features, sizes.value_width, C.types.accumulator)
        row_max, row_sum, total = higher, row_sum * factor + weight, total * factor[:, None] + found * weight[:, None]
    _finish(x.result, x.statistics, sizes, Place(own, (0 * number,), Span(*span)), i, piece, total, row_max, row_sum, C)


@on_gpu
def _finish(
    result: View,
    statistics: "View | None",
    sizes: Sizes,
    at: Place,
    i: tl.tensor,
    piece: tl.tensor,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    C: tl.constexpr,
) -> None:
    inside, features = i < at.span.queries, indices(piece * C.value_depth, C.value_depth, C.types)
    put(
        result,
        at,
        i,
        inside,
        features,
        sizes.value_width,
        tl.where(row_sum[:, None] == 0, 0, total * (1 / row_sum)[:, None]),
    )
    if statistics is not None and piece == 0:
        pointers = pointers_to(statistics, at, i)
        tl.store(pointers, row_max, inside)
        tl.store(pointers + statistics.strides.feature, row_sum, inside)
