"""The contraction kernel, and the steps of it that ragged products share."""

from typing import Any, NamedTuple

import triton.language as tl

from anystride.contraction.gpu.plan import Groups
from anystride.gpu.language import (
    carry,
    coordinates,
    count,
    gemm,
    indices,
    load,
    load_imaginary,
    offset,
    on_gpu,
    program,
    store,
    store_imaginary,
    with_carried,
)
from anystride.gpu.views import View


class Tile(NamedTuple):
    """Of the result: its index along each axis, and which of its rows and columns are inside."""

    batch: Any
    rows: Any
    columns: Any
    rows_inside: Any
    columns_inside: Any


@on_gpu
def contract(
    first_program: tl.tensor,
    first: View,
    second: "View | None",
    result: View,
    sizes: Groups,
    num_splits: tl.tensor,
    split_stride: tl.tensor,
    alpha_real: tl.float64,
    alpha_imaginary: tl.float64,
    beta_real: tl.float64,
    beta_imaginary: tl.float64,
    C: tl.constexpr,
) -> None:
    """result = beta · result + alpha · Σ first · second.

    A program owns a tile of the result. Where tiles are too few to fill the device, the depth is cut into splits, and
    each has its own programs and its own copy of the result.
    """
    number, depth = program(first_program, C.types), count(sizes.depth, C.types)
    split_id, tile = number % num_splits, Tile(*tile_at(number // num_splits, sizes, C))
    length = tl.cdiv(depth, num_splits * C.tile.depth) * C.tile.depth
    start, stop = split_id * length, tl.minimum((split_id + 1) * length, depth)
    real, imaginary = add_terms(first, second, sizes, tile, start, stop, C)
    real, imaginary = _scaled(summed(real, C), summed(imaginary, C), alpha_real, alpha_imaginary, C.alpha, C)

    if C.kept.group != "":
        tile = Tile(*tile_at(number // num_splits, sizes, C, True))
        real = _turned(real, C.kept.group == "columns", C.kept.far, C.kept.near)
    pointers, inside = pointers_to(result, tile) + split_id * split_stride, tile.rows_inside & tile.columns_inside
    if C.beta != "":
        old_real, old_imaginary = load(result, pointers, inside, C.types.accumulator), tl.zeros_like(imaginary)
        if result.complex is not None:
            old_imaginary = load_imaginary(result, pointers, inside, C.types.accumulator)
        old_real, old_imaginary = _scaled(old_real, old_imaginary, beta_real, beta_imaginary, C.beta, C)
        real, imaginary = real + old_real, imaginary + old_imaginary
    store(result, pointers, inside, real)
    if result.complex is not None:
        store_imaginary(result, pointers, inside, imaginary)


@on_gpu
def tile_at(number: tl.tensor, sizes: Groups, C: tl.constexpr, turned: tl.constexpr = False) -> "tuple[Any, ...]":
    """The fields of the tile with this number. If it is `turned`, it runs along the far piece of a crossing."""
    height, width = count(sizes.rows, C.types), count(sizes.columns, C.types)
    column, row, batch = coordinates(number, (tl.cdiv(width, C.tile.columns), tl.cdiv(height, C.tile.rows), 1))
    rows = indices(row * C.tile.rows, C.tile.rows, C.types)[:, None]
    columns = indices(column * C.tile.columns, C.tile.columns, C.types)[None, :]
    down = _index(rows, sizes.rows, C.kept, C.kept.group == "rows", turned)
    across = _index(columns, sizes.columns, C.kept, C.kept.group == "columns", turned)
    return coordinates(batch, sizes.batch), down, across, rows < height, columns < width


@on_gpu
def _index(
    number: tl.tensor, sizes: "tuple[tl.tensor, ...]", X: tl.constexpr, crossed: tl.constexpr, turned: tl.constexpr
) -> "tuple[Any, ...]":
    """`coordinates`, whose lowest digits in a crossing are its two pieces."""
    if crossed:
        pieces = (number // X.far % X.near, number % X.far) if turned else (number % X.near, number // X.near % X.far)
        number, across, down = number // (X.near * X.far), sizes[0] // X.near, sizes[1] // X.far
        index: "tuple[Any, ...]" = pieces[0] + number % across * X.near, pieces[1] + number // across % down * X.far
        number = number // across // down
        for axis in tl.static_range(2, len(sizes)):
            index, number = index + (number % sizes[axis],), number // sizes[axis]
    else:
        index = coordinates(number, sizes)
    return index


@on_gpu
def _turned(x: tl.tensor, across: tl.constexpr, outer: tl.constexpr, inner: tl.constexpr) -> tl.tensor:
    """Along one side, each block of outer × inner entries is transposed."""
    rows: tl.constexpr = x.shape[0]
    columns: tl.constexpr = x.shape[1]
    if across:
        blocks = tl.permute(tl.reshape(x, (rows, columns // (outer * inner), outer, inner)), (0, 1, 3, 2))
    else:
        blocks = tl.permute(tl.reshape(x, (rows // (outer * inner), outer, inner, columns)), (0, 2, 1, 3))
    return tl.reshape(blocks, (rows, columns))


@on_gpu
def pointers_to(view: View, tile: Tile) -> tl.tensor:
    origin = view.pointer + offset(tile.batch, view.strides.batch)
    return origin + offset(tile.rows, view.strides.rows) + offset(tile.columns, view.strides.columns)


@on_gpu
def no_terms(C: tl.constexpr) -> tl.tensor:
    return tl.zeros((C.tile.rows, C.tile.depth if C.route == "sum" else C.tile.columns), C.types.accumulator)


@on_gpu
def summed(terms: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.route == "sum":
        terms = tl.sum(terms, 1)[:, None]
    return terms


@on_gpu
def add_terms(
    first: View, second: "View | None", sizes: Groups, tile: Tile, start: tl.tensor, stop: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The real and imaginary parts of the products along a range of the depth, added up."""
    real, imaginary, carried_real, carried_imaginary = no_terms(C), no_terms(C), no_terms(C), no_terms(C)
    dtype: tl.constexpr = C.types.factor if C.route == "product" else C.types.accumulator
    if start < stop:  # Without this test, NVIDIA's assembler may serialise the products.
        for step in range(start, stop, C.tile.depth):
            depth = indices(step, C.tile.depth, C.types)
            left, left_inside = _factor(first, tile, depth, stop, sizes, 0, C)
            a = load(first, left, left_inside, dtype)
            if C.summed.group != "":
                a = _turned(a, True, C.summed.near, C.summed.far)
            if first.complex is not None:
                a_imaginary = load_imaginary(first, left, left_inside, dtype)
            if second is None:
                real += a
                if first.complex is not None:
                    imaginary += a_imaginary
            else:
                right, right_inside = _factor(second, tile, depth, stop, sizes, 1, C)
                b = load(second, right, right_inside, dtype)
                real = _add_product(a, b, real, C)
                if first.complex is not None:
                    imaginary = _add_product(a_imaginary, b, imaginary, C)
                if second.complex is not None:
                    b_imaginary = load_imaginary(second, right, right_inside, dtype)
                    imaginary = _add_product(a, b_imaginary, imaginary, C)
                    if first.complex is not None:
                        real = _add_product(-a_imaginary, b_imaginary, real, C)
            number = (step - start) // C.tile.depth
            real, carried_real = carry(real, carried_real, number, C.types)
            if first.complex is not None or (second is not None and second.complex is not None):
                imaginary, carried_imaginary = carry(imaginary, carried_imaginary, number, C.types)
    return with_carried(real, carried_real, C.types), with_carried(imaginary, carried_imaginary, C.types)


@on_gpu
def _factor(
    view: View, tile: Tile, depth: tl.tensor, stop: tl.tensor, sizes: Groups, side: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers to a tile of the left or the right factor, and which of them are inside."""
    origin = view.pointer + offset(tile.batch, view.strides.batch)
    depth = depth[:, None] if C.route == "product" and side == 1 else depth[None, :]
    inside = depth < stop
    if C.route != "product" or side == 0:
        origin, inside = origin + offset(tile.rows, view.strides.rows), inside & tile.rows_inside
    if C.route != "product" or side == 1:
        origin, inside = origin + offset(tile.columns, view.strides.columns), inside & tile.columns_inside
    index = _index(depth, sizes.depth, C.summed, C.summed.group != "", side == 0)
    return origin + offset(index, view.strides.depth), inside


@on_gpu
def _add_product(a: tl.tensor, b: tl.tensor, total: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return gemm(a, b, total, C.types) if C.route == "product" else tl.fma(a, b, total)


@on_gpu
def _scaled(
    real: tl.tensor,
    imaginary: tl.tensor,
    by_real: tl.tensor,
    by_imaginary: tl.tensor,
    kind: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A real factor is not taken as complex, which would make NaN of an infinite part."""
    a, b = tl.full((), by_real, C.types.accumulator), tl.full((), by_imaginary, C.types.accumulator)
    if kind == "complex":
        real, imaginary = real * a - imaginary * b, real * b + imaginary * a
    elif kind == "real":
        real, imaginary = real * a, imaginary * a
    return real, imaginary
