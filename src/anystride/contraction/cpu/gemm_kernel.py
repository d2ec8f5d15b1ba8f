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
    MaybeOutput,
    Operand,
    Output,
    Routine,
    Tile,
    Value,
    View,
    carry,
    compiler,
    lift,
    loop,
    minimum,
    vectors_of,
    when,
    where,
)
from anystride.jit.function import current
from anystride.jit.gemm import gemm_block
from anystride.jit.microkernel import STRIP_ROWS, block_bytes
from anystride.jit.packing import LeftTiles, fetch_strip, left_block, loaded, reads_right_in_place, writes_in_place
from anystride.jit.parameters import Following
from anystride.jit.routine import ArgumentType, call_at, view_type
from anystride.jit.streams import Streams
from anystride.jit.target import Target


class Route(enum.Enum):
    PLAIN = "plain"
    PAIRED = "paired"
    """Both factors are taken as pairs of bfloat16."""
    GEMV = "gemv"
    """A few rows, against a right factor that is never packed."""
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
    blocks: Int
    """Of the depth, in all its layers."""
    left_step: Int
    right_step: Int
    """Bytes from one layer to the next."""
    blocks_per_carry: Int


@dataclass(frozen=True, eq=False)
class _Scratch:
    left: LeftTiles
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


@dataclass(frozen=True, eq=False)
class _Following:
    left: Following
    right: Following
    result: Following


def matrix_product(
    left: Input,
    right: Input,
    result: Output,
    following: _Following,
    shape: _Shape,
    scratch: _Scratch,
    epilogue: _Epilogue,
    gemv: Int,
    *,
    route: Route,
) -> None:
    """result = epilogue(left @ right).

    A program owns a tile of the result, in one item of the batch or in several small ones. For each block of K it packs
    the right factor once, and then takes the left one in strips. A strip is finished as soon as its sums are whole.
    `gemv` is the address of that route's routine.
    """
    dtype, paired, packs = scratch.sums.dtype, route is Route.PAIRED, route in (Route.PLAIN, Route.PAIRED)
    # GEMV adds to its sums so often that threads with neighbouring columns would take cache lines from each other.
    in_place, streams = lift(False), Streams.idle()
    if packs:
        uncarried = shape.blocks <= shape.blocks_per_carry  # `carry` takes whole vectors.
        masked = uncarried & writes_in_place(result, scratch.sums, shape.columns)
        in_place = (epilogue.routine == 0) & (masked | result.needs_no_loading(dtype, shape.columns))
    for number in loop(0, shape.blocks):
        (strips, block, depth), last = _block(left, right, shape, number), number + 1 == shape.blocks
        if packs:
            unpacked = reads_right_in_place(block, scratch.right, shape.rows, shape.columns, paired)
            panel = loaded(block, scratch.right, shape.items, depth, shape.columns, ~unpacked).unless(
                unpacked, block.as_view(dtype)
            )
            fetched = _fetch_following(streams, following, shape, last, dtype)
        for top in loop(0, shape.rows, STRIP_ROWS):
            height, strip = minimum(STRIP_ROWS, shape.rows - top), strips.at(0, top)
            held = scratch.sums.at(0, where(shape.blocks > 1, top, 0))
            sums = held.unless(in_place, result.at(0, top).as_view(dtype))
            if route is Route.MAP:
                strip.load(sums, shape.items, height, shape.columns)
            elif route is Route.GEMV:
                strip.load(scratch.left.by_rows, shape.items, height, depth)
                for n in loop(0, shape.items):
                    rows = scratch.left.by_rows.part(n)
                    call_at(gemv, sums.part(n), rows, block.part(n), height, shape.columns, depth, number > 0)
            else:
                sizes = height, shape.columns, depth
                factor, as_stored = left_block(strip, scratch.left, shape.items, *sizes, paired)
                with when(~fetched & ~as_stored):
                    fetch_strip(streams, strip.at(0, height), shape.items, shape.rows - top - height, depth)
                with when(~fetched & last & ~in_place):
                    streams.start(2, result.at(0, top), shape.items, height, shape.columns)
                for n in loop(0, shape.items):
                    blocks = sums.part(n), factor.part(n), panel.part(n)
                    gemm_block(*blocks, *sizes, number > 0, streams.table, paired=paired)
            for n in loop(0, shape.items):
                total = scratch.total.part(n).at(top)
                carry(sums.part(n), total, height, shape.columns, number + 1, last, shape.blocks_per_carry)
            with when(last & ~in_place):
                _finish(sums, result, epilogue, scratch.extras, shape, top, height)


KERNELS = {route: Kernel(matrix_product, route=route) for route in Route}


def _block(left: Operand, right: Operand, shape: _Shape, number: Value) -> tuple[Operand, Operand, Value]:
    """The factors from the start of this block of K, and its depth."""
    in_layer = (shape.depth + shape.block_depth - 1) // shape.block_depth
    layer, front = number // in_layer, number % in_layer * shape.block_depth
    left, right = left.moved(layer * shape.left_step), right.moved(layer * shape.right_step)
    return left.at(0, 0, front), right.at(0, front), minimum(shape.block_depth, shape.depth - front)


def _fetch_following(streams: Streams, following: _Following, shape: _Shape, last: Value, dtype: torch.dtype) -> Value:
    """Start fetching the next program's operands, if they fit in the cache beside this one's. Say whether they do."""
    elements = shape.items * shape.rows * (shape.block_depth + shape.columns)
    fetches = last & following.left.present & (elements * dtype.itemsize <= block_bytes(current().target) // 2)
    with when(fetches):
        streams.start(0, following.left, shape.items, shape.rows, shape.block_depth)
        streams.start(1, following.right, shape.items, shape.block_depth, shape.columns)
        streams.start(2, following.result, shape.items, shape.rows, shape.columns)
    return fetches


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
        places = [sums.part(r), *[extras.part(n).part(r) for n in range(max(inputs, len(from_text(text)) - 1))]]
        for c, lanes in vectors_of(columns, sums.lanes):
            leaves = [x.at(c).read(lanes) for x in places[: 1 + inputs]] + [x.splat(lanes) for x in scalars]
            for place, value in zip(places, [evaluate(root, leaves) for root in from_text(text)], strict=False):
                place.at(c).write(value)


@functools.cache
def epilogue_address(text: str, inputs: int, dtype: torch.dtype, target: Target) -> int:
    views = [view_type(dtype, rank, target) for rank in (2, 3)]
    types: tuple[ArgumentType, ...] = *views, torch.int64, torch.int64, *[dtype] * SCALARS
    return compiler.link(_apply.compile(types, target, text=text, inputs=inputs))
