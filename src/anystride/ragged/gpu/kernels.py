"""The ragged kernels. A program has a row of `pieces`: a range of components, and the number of its tile in them."""

from typing import Any

import triton.language as tl

from anystride.contraction.gpu.kernel import Tile, add_terms, pointers_to, summed, tile_at
from anystride.contraction.gpu.plan import Groups
from anystride.gpu.language import (
    INFINITY,
    carry,
    count,
    finite_max,
    indices,
    load,
    on_gpu,
    program,
    rescaled,
    softmax_step,
    store,
    with_carried,
)
from anystride.gpu.views import Slot, View
from anystride.ragged.gpu.tables import Listed


@on_gpu
def grouped_gemm(
    first_program: tl.tensor,
    first: "View | None",
    second: "Slot",
    addend: "View | None",
    result: View,
    sizes: Groups,
    table: tl.tensor,
    words: tl.tensor,
    pieces: tl.tensor,
    C: tl.constexpr,
) -> None:
    """result = addend + Σ first · second. A program owns a tile of the result, and sums its components in order."""
    begin, end, number = _piece(pieces, program(first_program, C.types), C)
    tile = Tile(*tile_at(number, Groups(*_groups(sizes, table + begin * words, C)), C))
    inside, total = tile.rows_inside & tile.columns_inside, tl.zeros((C.tile.rows, C.tile.columns), C.types.accumulator)
    carried = tl.zeros_like(total)
    for component in range(begin, end):
        row = table + (0 * begin + component) * words
        if first is not None:
            own = Groups(*_groups(sizes, row, C))
            a, b = _placed(first, row, C), _placed(second, row, C)
            left, right = View(a[0], Groups(*a[1]), first.negated), View(b[0], Groups(*b[1]), second.negated)
            total += summed(add_terms(left, right, own, tile, 0 * number, count(own.depth, C.types), C)[0], C)
        if addend is not None:
            total += load(addend, _pointers(addend, row, tile, C), inside, C.types.accumulator)
        total, carried = carry(total, carried, component - begin, C.types)
    store(result, _pointers(result, table + begin * words, tile, C), inside, with_carried(total, carried, C.types))


@on_gpu
def softmax(
    first_program: tl.tensor,
    source: View,
    grad_output: "View | None",
    target: View,
    sizes: Groups,
    table: tl.tensor,
    words: tl.tensor,
    pieces: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Along the depth: target = softmax(source); or, from that result and its gradient, the source's gradient.

    A program owns some rows of one component, and passes over them twice.
    """
    component, _, number = _piece(pieces, program(first_program, C.types), C)
    row = table + component * words
    own = Groups(*_groups(sizes, row, C))
    tile, length = Tile(*tile_at(number, own, C)), own.depth[0]
    row_max = tl.full((C.tile.rows,), -INFINITY, C.types.accumulator)
    total = tl.zeros((C.tile.rows,), C.types.accumulator)
    carried = tl.zeros_like(total)
    for final in tl.static_range(2):
        for start in range(0, length, C.tile.depth):
            depth = indices(start, C.tile.depth, C.types)[None, :]
            inside = tile.rows_inside & (depth < length)
            x = load(source, _along(source, row, tile, depth, C), inside, C.types.accumulator)
            if grad_output is not None:
                gradient = load(grad_output, _along(grad_output, row, tile, depth, C), inside, C.types.accumulator)
                if final:
                    store(target, _along(target, row, tile, depth, C), inside, x * (gradient - total[:, None]))
                else:
                    total += tl.sum(x * gradient, 1)
                    total, carried = carry(total, carried, start // C.tile.depth, C.types)
            elif final:
                weights = tl.exp(x - finite_max(row_max)[:, None])
                store(target, _along(target, row, tile, depth, C), inside, weights / total[:, None])
            else:
                weights, factor, row_max = softmax_step(tl.where(inside, x, -INFINITY), row_max)
                total, carried = total * factor + tl.sum(weights, 1), rescaled(carried, factor, C.types)
                total, carried = carry(total, carried, start // C.tile.depth, C.types)
        total = with_carried(total, carried, C.types)


@on_gpu
def _piece(pieces: tl.tensor, number: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    entry = pieces + 3 * number.to(tl.int64)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2).to(C.types.index)


@on_gpu
def _number(listed: Listed, row: tl.tensor, C: tl.constexpr) -> tl.tensor:
    number = tl.full((), 1, C.types.index) * listed.factor
    if listed.word is not None:
        number *= tl.load(row + listed.word).to(C.types.index)
    return number


@on_gpu
def _group(group: "tuple[Listed, ...]", row: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    numbers: "tuple[tl.tensor, ...]" = ()
    for axis in tl.static_range(len(group)):
        numbers = numbers + (_number(group[axis], row, C),)
    return numbers


@on_gpu
def _groups(groups: Groups, row: tl.tensor, C: tl.constexpr) -> "tuple[Any, ...]":
    batch, rows = _group(groups.batch, row, C), _group(groups.rows, row, C)
    return batch, rows, _group(groups.columns, row, C), _group(groups.depth, row, C)


@on_gpu
def _placed(view: View, row: tl.tensor, C: tl.constexpr) -> "tuple[tl.tensor, Any]":
    """A component's first element, and its strides."""
    return view.pointer + _number(view.strides.start, row, C), _groups(view.strides.groups, row, C)


@on_gpu
def _pointers(view: View, row: tl.tensor, tile: Tile, C: tl.constexpr) -> tl.tensor:
    origin, strides = _placed(view, row, C)
    return pointers_to(View(origin, Groups(*strides)), tile)


@on_gpu
def _along(view: View, row: tl.tensor, tile: Tile, depth: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return _pointers(view, row, tile, C) + depth * _number(view.strides.groups.depth[0], row, C)
