"""The steps that the attention kernels share: finding a program's work, and forming a tile of scores.

Indices `i` and `j` are two-dimensional and broadcast against each other, so a tile may lie either way round.
"""

from typing import Any

import triton.language as tl

from anystride.attention import dropout
from anystride.attention.gpu.arguments import Block, Numbers, Place, Sizes, Span, Strides, Views
from anystride.gpu.language import INFINITY, coordinates, gemm, indices, load, offset, on_gpu, store
from anystride.gpu.views import View

_STEP, _ROW_MIX, _COLUMN_MIX = (tl.constexpr(x) for x in (dropout.STEP, dropout.ROW_MIX, dropout.COLUMN_MIX))
_SCAN = tl.constexpr(512)  # keys of a padding mask that are read at once


@on_gpu
def numbers_of(scale: tl.tensor, penalty: tl.tensor, gain: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    accumulator: tl.constexpr = C.types.accumulator
    return (
        tl.full((), scale, accumulator),
        tl.full((), penalty, accumulator),
        tl.full((), gain, accumulator),
    )


@on_gpu
def locate(
    number: tl.tensor, blocks: tl.tensor, table: "tl.tensor | None", sizes: Sizes, C: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tuple[tl.tensor, ...]]:
    """A program's own point, its first query or key, and its span. Late blocks go first: causality gives them most."""
    block, zero = blocks - 1 - number % blocks, tl.full((), 0, C.types.index)
    if table is None:
        span = zero, zero + sizes.queries, zero, zero + sizes.keys, zero, zero + 1, zero, zero + sizes.shift
    else:
        entry = table + 7 * block.to(tl.int64)
        first_query, queries = tl.load(entry).to(C.types.index), tl.load(entry + 1).to(C.types.index)
        first_key, keys = tl.load(entry + 2).to(C.types.index), tl.load(entry + 3).to(C.types.index)
        span = first_query, queries, first_key, keys, tl.load(entry + 4), queries, tl.load(entry + 6), keys - queries
        block = tl.load(entry + 5).to(C.types.index)
    moved = span[7] if C.from_end else zero
    return coordinates(number // blocks, sizes.own), block * C.tile.rows, span + (sizes.low + moved, sizes.high + moved)


@on_gpu
def origin(view: View, at: Place) -> tl.tensor:
    pointer = view.pointer + offset(at.own, view.strides.own) + offset(at.shared, view.strides.shared)
    if view.strides.query is not None:
        pointer += at.span.first_query * view.strides.query
    if view.strides.key is not None:
        pointer += at.span.first_key * view.strides.key
    return pointer


@on_gpu
def pointers_to(view: View, at: Place, index: tl.tensor) -> tl.tensor:
    """Of some queries or keys, whichever the tensor varies along."""
    pointers = origin(view, at) + 0 * index
    if view.strides.query is not None:
        pointers += index * view.strides.query
    if view.strides.key is not None:
        pointers += index * view.strides.key
    return pointers


@on_gpu
def cached(x: Views, values: tl.constexpr, at: Place, j: tl.tensor) -> tl.tensor:
    """The pointers of some keys, or of their values, which may lie in pages."""
    view = x.value if values else x.key
    if x.pages is None:
        pointers = pointers_to(view, at, j)
    else:
        rows, columns, size = x.pages.strides[0], x.pages.strides[1], x.pages.strides[2]
        page = tl.load(x.pages.pointer + at.span.number * rows + j // size * columns, j < at.span.keys, 0)
        pointers = pointers_to(view, at, j % size - at.span.first_key) + page * x.pages.strides[3 + values]
    return pointers


@on_gpu
def tile_of(
    view: View, pointers: tl.tensor, inside: tl.tensor, features: tl.tensor, width: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    pointers = pointers[:, None] + features[None, :] * view.strides.feature
    return load(view, pointers, inside[:, None] & (features < width)[None, :], dtype)


@on_gpu
def fetch(
    view: View, at: Place, index: tl.tensor, inside: tl.tensor, features: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The fields of a `Block`, after its view."""
    pointers = pointers_to(view, at, index)
    return pointers, inside, width, tile_of(view, pointers, inside, features, width, C.types.factor)


@on_gpu
def fetch_cached(
    x: Views, values: tl.constexpr, at: Place, j: tl.tensor, features: tl.tensor, width: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, ...]:
    pointers, inside = cached(x, values, at, j), j < at.span.keys
    return (
        pointers,
        inside,
        width,
        tile_of(x.value if values else x.key, pointers, inside, features, width, C.types.factor),
    )


@on_gpu
def put(
    view: View, at: Place, index: tl.tensor, inside: tl.tensor, features: tl.tensor, width: tl.tensor, tile: tl.tensor
) -> None:
    pointers = pointers_to(view, at, index)[:, None] + features[None, :] * view.strides.feature
    store(view, pointers, inside[:, None] & (features < width)[None, :], tile)


@on_gpu
def products(a: Block, b: Block, C: tl.constexpr) -> tl.tensor:
    """a bᵀ, over all features."""
    total = tl.zeros((a.tile.shape[0], b.tile.shape[0]), C.types.accumulator)
    if C.slices == 1:
        total = gemm(a.tile, tl.trans(b.tile), total, C.types)
    else:
        for start in range(0, a.width, a.tile.shape[1]):
            features = indices(start, a.tile.shape[1], C.types)
            left = tile_of(a.view, a.pointers, a.inside, features, a.width, C.types.factor)
            right = tile_of(b.view, b.pointers, b.inside, features, a.width, C.types.factor)
            total = gemm(left, tl.trans(right), total, C.types)
    return total


@on_gpu
def bias_pointers(view: View, at: Place, i: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a mask, a bias or their gradient, with size 1 along an axis that it lacks; and which of them are inside."""
    pointers, inside = origin(view, at) + tl.zeros((1, 1), tl.int32), tl.full((1, 1), 1, tl.int1)
    if view.strides.query is not None:
        pointers, inside = pointers + i * view.strides.query, inside & (i < at.span.queries)
    if view.strides.key is not None:
        pointers, inside = pointers + j * view.strides.key, inside & (j < at.span.keys)
    return pointers, inside


@on_gpu
def _counted(counter: Strides, at: Place, i: tl.tensor) -> tl.tensor:
    index = tl.zeros((1, 1), tl.int32) + offset(at.own, counter.own) + offset(at.shared, counter.shared)
    if counter.query is not None:
        index = index + i * counter.query
    return index.to(tl.int32)


@on_gpu
def run_mod(
    mod: tl.constexpr,
    score: tl.tensor,
    gradient: tl.tensor,
    x: Views,
    at: Place,
    i: tl.tensor,
    j: tl.tensor,
    C: tl.constexpr,
) -> "Any":
    zero = tl.zeros((1, 1), tl.int32)
    batch, shift = _counted(x.batch_index, at, i) + at.span.number.to(tl.int32), zero + at.span.shift.to(tl.int32)
    place = batch, _counted(x.head_index, at, i), _counted(x.query_index, at, i), j.to(tl.int32), shift, zero
    return mod(score, gradient, place, x.captured, x.numbers, C.types.accumulator)


@on_gpu
def is_seen(x: Views, at: Place, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether the mask_mod leaves any of a tile."""
    inside = (i < at.span.queries) & (j < at.span.keys)
    return tl.max((run_mod(C.mask_mod, i, i, x, at, i, j, C)[0] & inside).to(tl.int32)) > 0


@on_gpu
def scores_of(
    dots: tl.tensor,
    x: Views,
    at: Place,
    i: tl.tensor,
    j: tl.tensor,
    edge: tl.tensor,
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, with -inf where they are hidden; and their derivative by the scaled products."""
    scores, slope, hidden = dots * numbers.scale, tl.full((1, 1), 1, C.types.accumulator), tl.zeros((1, 1), tl.int1)
    if C.score_mod is not None:
        changed, derivative = run_mod(C.score_mod, scores, scores, x, at, i, j, C)
        scores = tl.broadcast_to(changed, scores.shape)
        if C.sloped:
            slope = derivative
    if C.mask_mod is not None:
        hidden = ~run_mod(C.mask_mod, scores, scores, x, at, i, j, C)[0]
    if x.bias is not None:
        bias = load(x.bias, *bias_pointers(x.bias, at, i, j), C.types.accumulator)
        scores, hidden = scores + bias, hidden | (bias == -INFINITY)
    if x.mask is not None:
        pointers, inside = bias_pointers(x.mask, at, i, j)
        if C.mask == "boolean":
            hidden = hidden | (tl.load(pointers, inside, 0) == 0)
        elif C.mask == "lengths":
            hidden = hidden | (j >= load(x.mask, pointers, inside, tl.int64))
        else:
            mask = load(x.mask, pointers, inside, C.types.accumulator)
            if C.mask == "penalty":
                mask = (mask - 1) * numbers.penalty
            scores, hidden = scores + mask, hidden | (mask == -INFINITY)
    if x.bias is not None or x.mask is not None or C.mask_mod is not None:
        scores = tl.where(hidden, -INFINITY, scores)
    if edge:
        seen = (i < at.span.queries) & (j < at.span.keys)
        if C.banded:
            seen = seen & (j - i >= at.span.low) & (j - i <= at.span.high)
        scores = tl.where(seen, scores, -INFINITY)
    if C.sloped:
        slope = tl.where(scores == -INFINITY, 0, slope)
    return scores, slope


@on_gpu
def is_edge(
    i: tl.tensor, queries: tl.constexpr, j: tl.tensor, keys: tl.constexpr, span: Span, C: tl.constexpr
) -> tl.tensor:
    """Whether the tile that starts at (i, j) reaches past an end, or out of the band."""
    edge = (i + queries > span.queries) | (j + keys > span.keys)
    if C.banded:
        edge = edge | (j - (i + queries - 1) < span.low) | (j + keys - 1 - i > span.high)
    return edge


@on_gpu
def in_band(
    first: tl.tensor, rows: tl.constexpr, low: tl.tensor, high: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of what so many rows see, if row r sees from r + low to r + high."""
    start, stop = 0 * length, length
    if C.banded:
        start, stop = tl.maximum(first + low, 0), tl.minimum(first + rows + high, length)
    return start, stop


@on_gpu
def unpadded(x: Views, at: Place, start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A range of keys, less what a padding mask hides at either end."""
    if C.padded:
        if C.mask == "lengths":
            length = load(x.mask, origin(x.mask, at), start < stop, tl.int64)
            stop = tl.maximum(tl.minimum(stop, length), 0).to(stop.dtype)
        else:
            firsts, ends = stop + tl.zeros((_SCAN,), stop.dtype), start + tl.zeros((_SCAN,), stop.dtype)
            for first in range(start, stop, _SCAN):
                j = indices(first, _SCAN, C.types)
                seen = tl.load(pointers_to(x.mask, at, j), j < stop, 0) != 0
                firsts, ends = tl.where(seen, tl.minimum(firsts, j), firsts), tl.where(seen, j + 1, ends)
            start, stop = tl.min(firsts), tl.max(ends)
    return start, stop


@on_gpu
def aligned(start: tl.tensor, stop: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A start at a multiple of the tile, so that loads are whole vectors. An empty range stays empty."""
    return tl.where(start < stop, start, tl.maximum(stop, 0) + C.tile.columns) // C.tile.columns * C.tile.columns


@on_gpu
def kept(x: Views, sizes: Sizes, at: Place, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Whether dropout keeps each weight: `dropout.row_keys` and `dropout.bits`, in unsigned numbers."""
    row = x.row
    batch = (offset(at.own, row.own) + offset(at.shared, row.shared)).to(tl.int64)
    number = at.span.first_row + batch * at.span.rows_per_head + i.to(tl.int64) * row.query
    keys = (tl.load(origin(x.seed, at)) + number * _STEP).to(tl.uint64)
    keys = ((keys ^ (keys >> 30)).to(tl.int64) * _ROW_MIX[0]).to(tl.uint64)
    keys = ((keys ^ (keys >> 27)).to(tl.int64) * _ROW_MIX[1]).to(tl.uint64)
    keys = keys ^ (keys >> 31)
    bits = j.to(tl.uint32) + keys.to(tl.uint32)
    bits = ((bits ^ (bits >> 16)) * _COLUMN_MIX[0]) ^ (keys >> 32).to(tl.uint32)
    return ((bits ^ (bits >> 15)) * _COLUMN_MIX[1]).to(tl.int32) >= sizes.threshold
