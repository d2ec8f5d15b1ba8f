"""The contraction kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from anystride.contraction.cpu.arithmetic import Count, Offsets
from anystride.contraction.cpu.box import STRIDES, Axes, Box, Group, Part, Tensor, words_of
from anystride.jit import (
    Coordinate,
    Flag,
    Float,
    Int,
    Kernel,
    Routine,
    Tile,
    Value,
    Var,
    View,
    carry,
    cases,
    constant,
    fill,
    lift,
    local,
    loop,
    minimum,
    rescale,
    when,
    where,
)
from anystride.jit.boxes import extend
from anystride.jit.fetching import Queue
from anystride.jit.routine import call_at


@dataclass(frozen=True, eq=False)
class Arithmetic:
    routine: Int
    """Its address, or 0 for a permutation."""
    outer: Group
    rows: Group
    depth: Group
    columns: Group
    offsets: Tile
    cycles: Int


@dataclass(frozen=True, eq=False)
class Share:
    """A program's tiles of the result, and its steps of their sums."""

    first_tile: Coordinate
    tiles: Coordinate
    first_step: Coordinate
    steps_per_split: Int
    steps: Int
    steps_per_carry: Int


@dataclass(frozen=True, eq=False)
class Update:
    """The factors' parts, and the result's old values."""

    alpha_real: Float
    alpha_imaginary: Float
    beta_real: Float
    beta_imaginary: Float
    is_complex: Flag
    loader: Int
    """Its address, or 0 if beta is."""
    old: Tile


@Kernel
def contract(
    left: Tensor,
    right: Tensor,
    result: Tensor,
    axes: Axes,
    arithmetic: Arithmetic,
    share: Share,
    update: Update,
    side: Int,
    lines: Tile,
    total: Tile,
) -> None:
    """result = beta · result + alpha · Σ left · right, box by box.

    A program owns a few consecutive tiles of the result, or of one split's partial result. It sums each in scratch over
    its split's steps, and stores it once. An operand's tile is loaded again only when it changes, and the next box is
    fetched while this one is worked. Complex numbers are two real planes, so one kernel serves every mix of the two.
    """
    box, following, queue = Box(axes), Box(axes), Queue(words_of(lines).part(0))
    tensors = [Part(x, word, box, side) for x, word in zip((left, right, result), STRIDES, strict=True)]
    sums, counts, edges = tensors[-1], local(torch.int64, len(Count)), Var(-1)
    start, stop = share.first_step, minimum(share.first_step + share.steps_per_split, share.steps)
    last_tile, planes = share.first_tile + share.tiles - 1, update.is_complex.to(torch.int64) + 1
    for tensor in tensors:
        tensor.find_lines((share.tiles > 1) | (stop - start > 1))
    with when(~right.memory.present):
        right.tile.set((0, 0, 0), 1)

    for tile in loop(share.first_tile, last_tile + 1):
        for step in loop(start, stop):
            last, added = step + 1 == stop, step + 1 - start
            box.move_to(tile, step)
            with when(box.edges.value != edges.value):
                for tensor in tensors:
                    tensor.lay_out()
                _tabulate(arithmetic, tensors, box, counts)
                edges.value = box.edges.value
            queue.clear()
            with when(~last | (tile < last_tile)):
                following.move_to(tile + last.to(torch.int64), next_step := where(last, start, step + 1))
                _fetch(
                    queue, tensors, following, next_step + 1 == stop, arithmetic.cycles + where(last, result.cycles, 0)
                )
            with cases() as case:
                with case(arithmetic.routine == 0):
                    _copy(tensors[0], sums, queue, update.is_complex)
                with case():
                    _compute(arithmetic, tensors, counts, queue, update.is_complex, step == start)
            carry(result.tile.part(0), total.part(0), planes, sums.elements, added, last, share.steps_per_carry)
            with when(last & (result.mover != 0)):
                _finish(sums, update, queue)


def _fetch(queue: Queue, tensors: Sequence[Part], following: Box, stores: Value, cycles: Value) -> None:
    """Queue what the following box adds to this one, which takes so many cycles beside its loading."""
    *operands, result = tensors
    for x in operands:
        x.fetch(queue, following, following.offsets[x.word].value != x.offset)
        cycles += where(x.is_stale, x.given.cycles, 0)
    result.fetch(queue, following, stores)
    queue.spread_over(cycles)


def _copy(source: Part, result: Part, queue: Queue, is_complex: Value) -> None:
    """The two have tiles of one shape."""
    tile = result.given.tile
    source.move(source.given.mover, queue, tile)
    with when(source.given.conjugated):
        rescale(tile.part(0).at(1), lift(1), result.elements, constant(-1, tile.dtype))
    with when(is_complex & (source.given.parts == 1)):
        fill(tile.part(0).at(1), 1, result.elements, constant(0, tile.dtype))


def _tabulate(arithmetic: Arithmetic, tensors: Sequence[Part], box: Box, counts: View) -> None:
    """Give each group of axes its count and its tables of offsets."""
    left, right, result = tensors
    outer = dict(zip((Offsets.OUTER_LEFT, Offsets.OUTER_RIGHT, Offsets.OUTER_OUT), tensors, strict=True))
    for count, group, tables in (
        (Count.OUTER, arithmetic.outer, outer),
        (Count.ROWS, arithmetic.rows, {Offsets.ROWS: left}),
        (Count.DEPTH, arithmetic.depth, {Offsets.DEPTH_LEFT: left, Offsets.DEPTH_RIGHT: right}),
        (Count.COLUMNS, arithmetic.columns, {}),
    ):
        offsets, length = words_of(arithmetic.offsets), Var(1)
        for table in tables:
            offsets.set((table, 0), 0)
        for axis in group:
            for table, tensor in tables.items():
                extend(offsets.part(table), length.value, box.counts.get(axis), tensor.strides.get(axis))
            length.value *= box.counts.get(axis)
        counts.set(count, length.value)
    counts.set(Count.RIGHT_STEP, right.row_step.value)
    counts.set(Count.OUT_STEP, result.row_step.value)


def _compute(
    arithmetic: Arithmetic, tensors: Sequence[Part], counts: View, queue: Queue, is_complex: Value, first: Value
) -> None:
    """A complex product is up to four real ones."""
    left, right, result = tensors
    dtype = result.given.tile.dtype
    left.load(queue)
    right.load(queue)
    # A part of the result begins with its first term, unless that is negative or there is none.
    is_real = left.given.parts + right.given.parts == 2
    cleared = is_complex & (is_real | left.given.conjugated | right.given.conjugated)
    with when(first & cleared):
        fill(result.given.tile.part(0).at(1), 1, result.elements, constant(0, dtype))
    for a in loop(0, left.given.parts):
        for b in loop(0, right.given.parts):
            negative = (a & b != 0) ^ (left.given.conjugated & (a != 0)) ^ (right.given.conjugated & (b != 0))
            views, sign = (left.view(a), right.view(b), result.view(a ^ b)), where(negative, constant(-1, dtype), 1)
            add = ~first | (cleared & (a != b)) | ((a != 0) & (right.given.parts == 2))
            call_at(arithmetic.routine, *views, words_of(arithmetic.offsets), counts, queue.words, sign, add)


def _finish(result: Part, update: Update, queue: Queue) -> None:
    """Apply alpha and beta to the result's tile, and store it."""
    sums, old, count = result.given.tile, update.old, result.elements
    with when((update.alpha_real != 1) | (update.alpha_imaginary != 0)):
        _scale(sums.part(0), count, update.is_complex, update.alpha_real, update.alpha_imaginary)
    with when(update.loader != 0):
        result.move(update.loader, queue, old)
        _scale(old.part(0), count, result.given.parts == 2, update.beta_real, update.beta_imaginary)
        for part in loop(0, result.given.parts):
            for c in loop(0, count, sums.lanes):
                sums[0, part, c] += old[0, part, c]
    result.move(result.given.mover, queue, sums)


@Routine
def _scale(tile: View, count: Value, complex_: Value, x: Value, y: Value) -> None:
    """Multiply a tile by x + iy."""
    real, imaginary = tile.part(0), tile.part(1)
    for c in loop(0, count, real.lanes):
        with cases() as case:
            with case(~complex_):
                real[c] *= x
            with case(y == 0):
                real[c], imaginary[c] = real[c] * x, imaginary[c] * x
            with case():
                real[c], imaginary[c] = real[c] * x - imaginary[c] * y, real[c] * y + imaginary[c] * x
