"""The steps that the attention kernels share: finding a program's work, and forming a tile of scores.

`biases` are the call's bias and its mask. Indices `i` and `j` are two-dimensional and broadcast against each other,
so a tile may lie either way round.

Where factors are coarse, a kernel has two loops. The quick one takes the tiles that reach past no edge, and forms a
weight as 2 ** (score · log₂e - shift), in two instructions. That needs rows whose greatest score is moderate, since
beside a vast one the shift's rounding would swamp the weight. The careful loop takes all the rest.

Each loop stands under a test that it has steps. Otherwise NVIDIA's assembler may serialise its products.
"""

from typing import Any

import triton.language as tl

from anystride.attention import dropout
from anystride.attention.gpu.arguments import Block, Numbers, Order, Place, Sequences, Sizes, Span, Strides, Views
from anystride.gpu.language import (
    INFINITY,
    LOG2E,
    coordinates,
    fma,
    gemm,
    indices,
    load,
    offset,
    on_gpu,
    store,
    value_of,
)
from anystride.gpu.segments import owner, segment
from anystride.gpu.views import View

_STEP, _ROW_MIX, _COLUMN_MIX = (tl.constexpr(x) for x in (dropout.STEP, dropout.ROW_MIX, dropout.COLUMN_MIX))
_SCAN = tl.constexpr(512)  # keys of a padding mask that are read at once
MODERATE = tl.constexpr(1024.0)
"""The bound on such a row's greatest score, times log₂e."""


@on_gpu
def numbers_of(scale: tl.tensor, penalty: tl.tensor, gain: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    accumulator: tl.constexpr = C.types.accumulator
    return (tl.full((), scale, accumulator), tl.full((), penalty, accumulator), tl.full((), gain, accumulator))


@on_gpu
def locate(
    number: tl.tensor, order: Order, table: "Sequences | None", sizes: Sizes, C: tl.constexpr
) -> tuple[tuple[tl.tensor, ...], tl.tensor, tuple[tl.tensor, ...]]:
    """A program's own point, its first query or key, and its span. Late blocks go first: causality gives them most."""
    block, point, strip = coordinates(number, (order.blocks, order.points, 1))
    start, zero = strip % order.strips * order.blocks, tl.full((), 0, C.types.index)
    block = start + order.blocks - 1 - block
    if table is None:
        span = zero, zero + sizes.queries, zero, zero + sizes.keys, zero, zero + 1, zero, zero + sizes.shift
    else:
        sequence, block = owner(table.own, block, C.tile.rows, C.types)
        first_query, queries = segment(table.queries, sequence, C.types)
        first_key, keys = segment(table.keys, sequence, C.types)
        first_row = first_query.to(tl.int64) * table.heads
        span = first_query, queries, first_key, keys, first_row, queries, sequence.to(tl.int64), keys - queries
    moved = span[7] if C.from_end else zero
    more = sizes.low + moved, sizes.high + moved, strip, start * C.tile.rows
    return coordinates(point + strip // order.strips * order.points, sizes.own), block * C.tile.rows, span + more


@on_gpu
def endless(span: Span, keys: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The span for a quick loop over its keys, or its queries, which needs no test of their end."""
    infinite = tl.full((), INFINITY, tl.float32)
    return (span[0], span[1] if keys else infinite, span[2], infinite if keys else span[3]) + span[4:]


@on_gpu
def below(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.full(index.shape, 1, tl.int1) if length.dtype == tl.float32 else index < length


@on_gpu
def _known(view: View, number: tl.tensor) -> tl.tensor:
    """A stride, an offset or a width, with what the compiler needs to know of it to load whole vectors."""
    if view.strides.eights is not None:
        number = number // 8 * 8
    return number


@on_gpu
def origin(view: View, at: Place) -> tl.tensor:
    start = offset(at.own, view.strides.own) + offset(at.shared, view.strides.shared)
    if view.strides.query is not None:
        start += at.span.first_query * view.strides.query
    if view.strides.key is not None:
        start += at.span.first_key * view.strides.key
    if view.strides.panel is not None:
        per_panel, elements, stride = view.strides.panel
        start += at.span.strip % per_panel * elements - at.span.strip_start * stride
    return view.pointer + _known(view, start)


@on_gpu
def pointers_to(view: View, at: Place, index: tl.tensor) -> tl.tensor:
    """Of some queries or keys, whichever the tensor varies along."""
    offsets = 0 * index
    if view.strides.query is not None:
        offsets += index * _known(view, view.strides.query)
    if view.strides.key is not None:
        offsets += index * _known(view, view.strides.key)
    return origin(view, at) + offsets


@on_gpu
def cached(x: Views, values: tl.constexpr, at: Place, j: tl.tensor) -> tl.tensor:
    """The pointers of some keys, or of their values, which may lie in pages."""
    view = x.value if values else x.key
    if x.pages is None:
        pointers = pointers_to(view, at, j)
    else:
        rows, columns, size = x.pages.strides[0], x.pages.strides[1], x.pages.strides[2]
        page = tl.load(x.pages.pointer + at.span.number * rows + j // size * columns, below(j, at.span.keys), 0)
        pointers = pointers_to(view, at, j % size - at.span.first_key) + page * x.pages.strides[3 + values]
    return pointers


@on_gpu
def tile_of(
    view: View, pointers: tl.tensor, inside: tl.tensor, features: tl.tensor, width: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    pointers = pointers[:, None] + features[None, :] * view.strides.feature
    return load(view, pointers, inside[:, None] & (features < _known(view, width))[None, :], dtype)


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
    pointers, inside = cached(x, values, at, j), below(j, at.span.keys)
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
    store(view, pointers, inside[:, None] & (features < _known(view, width))[None, :], tile)


@on_gpu
def products(a: Block, b: Block, C: tl.constexpr, swapped: tl.constexpr = False) -> tl.tensor:
    """a bᵀ, over all features. `swapped` is as in `gemm`."""
    total = tl.zeros((a.tile.shape[0], b.tile.shape[0]), C.types.accumulator)
    if C.slices == 1:
        total = gemm(a.tile, tl.trans(b.tile), total, C.types, swapped)
    else:
        for start in range(0, a.width, a.tile.shape[1]):
            features = indices(start, a.tile.shape[1], C.types)
            left = tile_of(a.view, a.pointers, a.inside, features, a.width, C.types.factor)
            right = tile_of(b.view, b.pointers, b.inside, features, a.width, C.types.factor)
            total = gemm(left, tl.trans(right), total, C.types, swapped)
    return total


@on_gpu
def bias_pointers(view: View, at: Place, i: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a mask, a bias or their gradient, with size 1 along an axis that it lacks; and which of them are inside."""
    pointers, inside = origin(view, at) + tl.zeros((1, 1), tl.int32), tl.full((1, 1), 1, tl.int1)
    if view.strides.query is not None:
        pointers, inside = pointers + i * view.strides.query, inside & below(i, _end(view, at.span.queries))
    if view.strides.key is not None:
        pointers, inside = pointers + j * view.strides.key, inside & below(j, _end(view, at.span.keys))
    return pointers, inside


@on_gpu
def _end(view: View, length: tl.tensor) -> tl.tensor:
    """A panel is padded, so that no vector is cut short."""
    if view.strides.panel is not None and length.dtype != tl.float32:
        length = tl.cdiv(length, 16) * 16
    return length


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
def biases_of(x: Views, at: Place, i: tl.tensor, j: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the bias and of the mask, as they are stored. Either is a placeholder if it is absent.

    Called before the scores' product, its loads are under way while that runs.
    """
    bias, mask = i, i
    if x.bias is not None:
        bias = tl.load(*bias_pointers(x.bias, at, i, j), 0)
    if x.mask is not None:
        mask = tl.load(*bias_pointers(x.mask, at, i, j), 0)
    return bias, mask


@on_gpu
def scores_of(
    dots: tl.tensor,
    biases: "tuple[tl.tensor, tl.tensor]",
    x: Views,
    at: Place,
    i: tl.tensor,
    j: tl.tensor,
    edge: tl.tensor,
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, with -inf where they are hidden; and their derivative by the scaled products."""
    scale, slope = numbers.scale, tl.full((1, 1), 1, C.types.accumulator)
    if C.score_mod is not None:
        changed, derivative = run_mod(C.score_mod, dots * scale, dots, x, at, i, j, C)
        dots, scale = tl.broadcast_to(changed, dots.shape), tl.full((), 1, C.types.accumulator)
        if C.sloped:
            slope = derivative
    scores, unit, infinite = _with_biases(dots, scale, biases, x, j, numbers, C)
    if C.mask_mod is not None:
        infinite = infinite | ~run_mod(C.mask_mod, scores, scores, x, at, i, j, C)[0]
    scores = tl.where(infinite, -INFINITY, scores * unit)
    if edge:
        seen = (i < at.span.queries) & (j < at.span.keys)
        if C.banded:
            seen = seen & (j - i >= at.span.low) & (j - i <= at.span.high)
        scores = tl.where(seen, scores, -INFINITY)
    if C.sloped:
        slope = tl.where(scores == -INFINITY, 0, slope)
    return scores, slope


@on_gpu
def quick_scores(
    dots: tl.tensor, biases: "tuple[tl.tensor, tl.tensor]", x: Views, j: tl.tensor, numbers: Numbers, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Numbers, and a factor that makes them the scores times log₂e. A bias of -inf leaves a NaN as it is."""
    scores, unit, _ = _with_biases(dots, numbers.scale, biases, x, j, numbers, C)
    return scores, unit * LOG2E


@on_gpu
def _with_biases(
    scores: tl.tensor,
    unit: tl.tensor,
    biases: "tuple[tl.tensor, tl.tensor]",
    x: Views,
    j: tl.tensor,
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Apply the bias and the mask to scores · unit. Gives the same two factors again, and where the score is -inf."""
    infinite, one = tl.zeros((1, 1), tl.int1), tl.full((), 1, C.types.accumulator)
    if x.bias is not None:
        bias = value_of(x.bias, biases[0], C.types.accumulator)
        scores, unit, infinite = fma(scores, unit, bias), one, bias == -INFINITY
    if C.mask == "boolean" or C.mask == "lengths":
        seen = biases[1] != 0 if C.mask == "boolean" else j < value_of(x.mask, biases[1], tl.int64)
        scores, infinite = tl.where(seen, scores, -INFINITY), infinite | ~seen
    elif x.mask is not None:
        mask = value_of(x.mask, biases[1], C.types.accumulator)
        if C.mask == "penalty":
            if x.mask.pointer.dtype.element_ty == tl.int1:
                mask = tl.where(mask != 0, 0, -numbers.penalty)
            else:
                mask = (mask - 1) * numbers.penalty
        scores, unit, infinite = fma(scores, unit, mask), one, infinite | (mask == -INFINITY)
    return scores, unit, infinite


@on_gpu
def interior(
    first: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The start and length of the quick loop, within a range, for a program whose row r sees r + low to r + high."""
    if C.banded:
        start, stop = tl.maximum(start, first + C.tile.rows - 1 + low), tl.minimum(stop, first + high + 1)
    start = tl.cdiv(start, C.tile.columns) * C.tile.columns
    length = tl.where((scale > 0) & (scale < MODERATE), tl.maximum(stop - start, 0), 0)
    return start, length // C.tile.columns * C.tile.columns


@on_gpu
def around(first: tl.tensor, gap: "tuple[tl.tensor, tl.tensor]") -> tl.tensor:
    """The careful loop's position, which leaps over the quick loop's start and length."""
    return first + tl.where(first < gap[0], 0, gap[1])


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
def cut(
    start: tl.tensor, stop: tl.tensor, number: tl.tensor, splits: tl.tensor, unit: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One of so many splits of a range, in whole units."""
    length = tl.cdiv(tl.maximum(stop - start, 0), splits * unit) * unit
    start += number * length
    return start, tl.minimum(start + length, stop)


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
