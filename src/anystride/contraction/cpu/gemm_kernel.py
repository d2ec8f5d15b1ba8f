"""The kernel of matrix products and batches of them."""

import enum
import functools
from dataclasses import dataclass, replace

import torch

from anystride.contraction.epilogue import SCALARS
from anystride.expr.cpu import evaluate
from anystride.expr.graph import from_text
from anystride.jit import (
    Coordinate,
    Float,
    Input,
    Inputs,
    Int,
    Kernel,
    Lines,
    MaybeOutput,
    Operand,
    Output,
    Routine,
    Tile,
    Value,
    Var,
    View,
    carry,
    compiler,
    lift,
    loop,
    minimum,
    when,
    where,
)
from anystride.jit.conversion import raw_type
from anystride.jit.gemm import gemm_block
from anystride.jit.gemv import gemv
from anystride.jit.routine import ArgumentType, ViewType, call_at
from anystride.jit.target import Target

NEAR = 256
"""Bytes between the rows of a block, up to which it is as good where it lies as it would be packed."""
FEW_ROWS = 12
"""That do not repay packing the right factor."""


class Route(enum.Enum):
    PLAIN = "plain"
    PAIRED = "paired"
    """Both factors are taken as pairs of bfloat16."""
    GEMV = "gemv"
    """A few rows, against a right factor that is dense along K and is never packed."""
    MAP = "map"
    """No product: the left operand takes the place of the sums."""


@dataclass(frozen=True, eq=False)
class _Shape:
    """Of a program's tile, and of the blocks in which it is worked."""

    items: Coordinate
    rows: Coordinate
    columns: Coordinate
    depth: Int
    block_depth: Int
    strip_rows: Int


@dataclass(frozen=True, eq=False)
class _Scratch:
    left: Tile
    left_transposed: Tile
    right: Tile
    sums: Tile
    total: Tile
    extras: Tile


@dataclass(frozen=True, eq=False)
class _Epilogue:
    routine: Int
    """Its address, or 0."""
    inputs: Inputs
    input_count: Int
    second: MaybeOutput
    third: MaybeOutput
    first_scalar: Float
    second_scalar: Float


def matrix_product(
    left: Input,
    right: Input,
    result: Output,
    shape: _Shape,
    scratch: _Scratch,
    epilogue: _Epilogue,
    *,
    route: Route,
    stored: torch.dtype | None,
) -> None:
    """result = epilogue(left @ right).

    A program owns a tile of the result, in one item of the batch or in several small ones. For each block of K it packs
    the right factor once, and then takes the left one in strips. A strip is finished as soon as its sums are whole.
    """
    dtype, number = scratch.sums.dtype, Var(0)
    in_place = (epilogue.routine == 0) & result.needs_no_loading(dtype, shape.columns)
    for front in loop(0, shape.depth, shape.block_depth):
        depth, last = minimum(shape.block_depth, shape.depth - front), front + shape.block_depth >= shape.depth
        number.value += 1
        if route in (Route.PLAIN, Route.PAIRED):
            panel = _right_block(right.at(0, front), scratch.right, shape, depth, route)
        for top in loop(0, shape.rows, shape.strip_rows):
            height, strip = minimum(shape.strip_rows, shape.rows - top), left.at(0, top, front)
            held = scratch.sums.at(0, where(shape.block_depth < shape.depth, top, 0))
            sums = held.unless(in_place, result.at(0, top).as_view(dtype))
            if route is Route.MAP:
                strip.load(sums, shape.items, height, shape.columns)
            elif route is Route.GEMV:
                assert stored is not None
                strip.load(scratch.left, shape.items, height, depth)
                lines = right.at(0, front).T.as_view(raw_type(stored)).dense()
                for n in loop(0, shape.items):
                    views = sums.part(n), scratch.left.part(n), lines.part(n)
                    gemv(*views, height, shape.columns, depth, front > 0, stored=stored)
            else:
                below = minimum(shape.strip_rows, shape.rows - top - height)
                _multiply(sums, strip, panel, scratch, shape, height, below, depth, front > 0, route)
            for n in loop(0, shape.items):
                carry(sums.part(n), scratch.total.part(n).at(top), height, shape.columns, number.value, last)
            with when(last & ~in_place):
                _finish(sums, result, epilogue, scratch.extras, shape, top, height)


@functools.cache
def kernel_for(route: Route, stored: torch.dtype | None) -> Kernel:
    """`stored` is the dtype of the right factor, where the route reads it in place whatever it is."""
    return Kernel(matrix_product, route=route, stored=stored)


def _loaded(block: Operand, tiles: View, items: Value, rows: Value, columns: Value, needed: Value) -> View:
    """Items that share a block share one plane."""
    shared = lift(block.strides[0]) == 0
    with when(needed):
        block.load(tiles, where(shared, 1, items), rows, columns)
    return replace(tiles, strides=(where(shared, 0, tiles.strides[0]), *tiles.strides[1:]))


def _right_block(block: Operand, tiles: View, shape: _Shape, depth: Value, route: Route) -> View:
    near = (lift(block.strides[1]) <= NEAR) | (shape.rows <= FEW_ROWS)
    in_place = lift(False) if route is Route.PAIRED else block.needs_no_loading(tiles.dtype, shape.columns) & near
    packed = _loaded(block, tiles, shape.items, depth, shape.columns, ~in_place)
    return packed.unless(in_place, block.as_view(tiles.dtype))


def _multiply(
    sums: View,
    strip: Operand,
    panel: View,
    scratch: _Scratch,
    shape: _Shape,
    height: Value,
    below: Value,
    depth: Value,
    add: Value,
    route: Route,
) -> None:
    """The left factor is read one word at a time, so it is packed whichever way round it lies, if at all."""
    plane_stride, row_stride, depth_stride = map(lift, strip.strides)
    stored, words = strip.as_view(sums.dtype), depth
    if route is Route.PAIRED:
        in_place, by_rows = strip.native & (depth_stride == 2) & (depth & 1 == 0), lift(False)
        stored, words = replace(stored, strides=(plane_stride, row_stride, lift(4))), depth + 1 >> 1
    else:
        in_place, by_rows = strip.native & (depth_stride <= NEAR), (depth_stride < row_stride) | (row_stride == 0)
    packed = _loaded(strip.T, scratch.left_transposed, shape.items, depth, height, ~in_place & ~by_rows).T
    packed = replace(packed, strides=tuple(map(lift, packed.strides)))
    if route is Route.PLAIN:
        packed = packed.unless(by_rows, _loaded(strip, scratch.left, shape.items, height, depth, ~in_place & by_rows))
    left = stored.unless(~in_place, packed)
    for n in loop(0, shape.items):
        upcoming = Lines.of(strip.at(n, height), lift(0), lift(1), where(in_place, 0, below), depth)
        views = sums.part(n), left.part(n), panel.part(n)
        gemm_block(*views, height, shape.columns, words, add, upcoming, paired=route is Route.PAIRED, streams=True)


def _finish(
    sums: View, result: Operand, epilogue: _Epilogue, extras: View, shape: _Shape, top: Value, height: Value
) -> None:
    """Each input has a plane of `extras` for each item. A further output takes the place of an input."""
    block = shape.items, height, shape.columns
    with when(epilogue.routine != 0):
        for n in loop(0, epilogue.input_count):
            epilogue.inputs(n).at(0, top).load(extras.at(n * shape.items), *block)
        for item in loop(0, shape.items):
            own = replace(extras.at(item), strides=(extras.strides[0] * shape.items, *extras.strides[1:]))
            scalars = epilogue.first_scalar, epilogue.second_scalar
            call_at(epilogue.routine, sums.part(item), own, height, shape.columns, *scalars)
    result.at(0, top).store(sums, *block)
    for place, output in enumerate((epilogue.second, epilogue.third)):
        with when(output.present):
            output.at(0, top).store(extras.at(place * shape.items), *block)


@Routine
def _apply(sums: View, extras: View, rows: Value, columns: Value, *scalars: Value, text: str, inputs: int) -> None:
    for r in loop(0, rows):
        for c in loop(0, columns, sums.lanes):
            leaves = [sums[r, c], *[extras[n, r, c] for n in range(inputs)], *[x.splat(sums.lanes) for x in scalars]]
            sums[r, c], *others = [evaluate(root, leaves) for root in from_text(text)]
            for n, value in enumerate(others):
                extras[n, r, c] = value


@functools.cache
def epilogue_address(text: str, inputs: int, dtype: torch.dtype, target: Target) -> int:
    views = [ViewType(dtype, (*[None] * outer, dtype.itemsize), target.checked) for outer in (1, 2)]
    types: tuple[ArgumentType, ...] = *views, torch.int64, torch.int64, *[dtype] * SCALARS
    return compiler.link(_apply.compile(types, target, text=text, inputs=inputs))
