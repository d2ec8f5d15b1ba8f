"""Attention's forward kernels."""

from typing import Any

import triton.language as tl

from anystride.attention.gpu.arguments import Block, Numbers, Order, Place, Sequences, Sizes, Span, Views
from anystride.attention.gpu.scores import (
    MODERATE,
    aligned,
    around,
    biases_of,
    cut,
    fetch,
    fetch_cached,
    in_band,
    interior,
    is_edge,
    is_seen,
    kept,
    locate,
    numbers_of,
    pointers_to,
    products,
    put,
    quick_scores,
    scores_of,
    tile_of,
    unpadded,
)
from anystride.gpu.language import (
    INFINITY,
    LOG2E,
    carry,
    finite_max,
    fma,
    gemm,
    indices,
    load,
    on_gpu,
    program,
    rescaled,
    softmax_step,
    with_carried,
)
from anystride.gpu.views import View


@on_gpu
def attend(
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
    """result = softmax(scores) value, by the online softmax.

    A program owns a block of queries, and walks the keys. Where queries are too few to fill the device, the one shared
    axis cuts the keys into parts, each with programs and results of its own.
    """
    number = program(first_program, C.types)
    numbers = Numbers(*numbers_of(scale, penalty, gain, C))
    parts = sizes.shared[0]
    piece, part = number % C.slices, number // C.slices % parts
    own, first_query, span = locate(number // C.slices // parts, order, table, sizes, C)
    at = Place(own, (part,), Span(*span))
    if first_query >= at.span.queries:  # The last strip may reach past the end.
        return
    i, features = indices(first_query, C.tile.rows, C.types), indices(piece * C.depth, C.depth, C.types)
    query = Block(x.query, *fetch(x.query, at, i, i < at.span.queries, features, sizes.width, C))
    start, stop = unpadded(x, at, *in_band(first_query, C.tile.rows, at.span.low, at.span.high, at.span.keys, C), C)
    start, stop = cut(aligned(start, stop, C), stop, part, parts, C.tile.columns)
    gap = 0 * start, 0 * start
    zeros = tl.zeros((C.tile.rows,), C.types.accumulator)
    row_max, row_sum, total = zeros - INFINITY, zeros, tl.zeros((C.tile.rows, C.value_depth), C.types.accumulator)
    if C.quick:
        gap = interior(first_query, at.span.low, at.span.high, start, stop, numbers.scale, C)
        highest = zeros - MODERATE
        if gap[1] > 0:
            state = highest, row_sum, total
            highest, row_sum, total = _walk(state, query, x, sizes, at, first_query, piece, gap, None, numbers, C)
        # A row that is not moderate, or whose sum is NaN, means starting again.
        moderate = ((tl.abs(highest) < MODERATE) & (row_sum > 0)) | (i >= at.span.queries)
        if tl.min(moderate.to(tl.int32)) > 0:
            row_max = highest * (1 / LOG2E)
        else:
            row_sum, total, gap = zeros, tl.zeros_like(total), (gap[0], 0 * gap[1])
    rest = start, stop - start - gap[1]
    if rest[1] > 0:
        state = row_max, row_sum, total
        row_max, row_sum, total = _walk(state, query, x, sizes, at, first_query, piece, rest, gap, numbers, C)

    if x.sinks is not None:  # A sink is one more score, which has no value.
        sinks = load(x.sinks, pointers_to(x.sinks, at, i), i < at.span.queries, C.types.accumulator)
        weight, factor, row_max = softmax_step(tl.where(part + 0 * i == 0, sinks, -INFINITY)[:, None], row_max)
        row_sum, total = row_sum * factor + tl.sum(weight, 1), total * factor[:, None]
    if x.seed is not None:
        total *= numbers.gain
    _finish(x.result, x.statistics, sizes, at, i, piece, total, row_max, row_sum, C)


@on_gpu
def _walk(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    query: Block,
    x: Views,
    sizes: Sizes,
    at: Place,
    first_query: tl.tensor,
    piece: tl.tensor,
    keys: "tuple[tl.tensor, tl.tensor]",
    gap: "Any",
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The careful loop over some keys, from their start and number. Without a gap, it is the quick loop."""
    row_max, row_sum, total = state
    carried, carried_sum = tl.zeros_like(total), tl.zeros_like(row_sum)
    i, features = indices(first_query, C.tile.rows, C.types)[:, None], indices(piece * C.depth, C.depth, C.types)
    value_features = indices(piece * C.value_depth, C.value_depth, C.types)
    for done in range(0, keys[1], C.tile.columns):
        first_key = keys[0] + done if gap is None else around(keys[0] + done, gap)
        j = indices(first_key, C.tile.columns, C.types)
        if C.mask_mod is None or is_seen(x, at, i, j[None, :], C):
            biases = biases_of(x, at, i, j[None, :], C)
            dots = products(query, Block(x.key, *fetch_cached(x, False, at, j, features, sizes.width, C)), C)
            if gap is None:
                scores, unit = quick_scores(dots, biases, x, j[None, :], numbers, C)
                higher = tl.maximum(row_max, tl.max(scores, 1) * unit)
                weights, factor = tl.exp2(fma(scores, unit, -higher[:, None])), tl.exp2(row_max - higher)
                row_max = higher
            else:
                edge = is_edge(first_query, C.tile.rows, first_key, C.tile.columns, at.span, C)
                scores = scores_of(dots, biases, x, at, i, j[None, :], edge, numbers, C)[0]
                weights, factor, row_max = softmax_step(scores, row_max)
            row_sum = row_sum * factor + tl.sum(weights, 1)
            if x.seed is not None:
                weights *= kept(x, sizes, at, i, j[None, :]).to(C.types.accumulator)
            value = fetch_cached(x, True, at, j, value_features, sizes.value_width, C)[3]
            total = gemm(weights, value, total * factor[:, None], C.types)
            carried, carried_sum = rescaled(carried, factor[:, None], C.types), rescaled(carried_sum, factor, C.types)
        total, carried = carry(total, carried, done // C.tile.columns, C.types)
        row_sum, carried_sum = carry(row_sum, carried_sum, done // C.tile.columns, C.types)
    return row_max, with_carried(row_sum, carried_sum, C.types), with_carried(total, carried, C.types)


@on_gpu
def merge_parts(
    first_program: tl.tensor, x: Views, sizes: Sizes, table: "Sequences | None", order: Order, C: tl.constexpr
) -> None:
    """The result from those of the parts of the keys, in order. A program owns a block of queries."""
    number = program(first_program, C.types)
    piece = number % C.slices
    own, first_query, span = locate(number // C.slices, order, table, sizes, C)
    i, features = indices(first_query, C.tile.rows, C.types), indices(piece * C.value_depth, C.value_depth, C.types)
    inside = i < span[1]

    row_max = tl.full((C.tile.rows,), -INFINITY, C.types.accumulator)
    row_sum = tl.zeros((C.tile.rows,), C.types.accumulator)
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
