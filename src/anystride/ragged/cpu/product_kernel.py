"""The ragged product's kernel: a grouped GEMM."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anystride.core.division import THREAD_WORK, ceil_div
from anystride.jit import (
    Coordinate,
    Direct,
    Flag,
    Int,
    Kernel,
    MaybeInput,
    Operand,
    Output,
    Tile,
    Value,
    Var,
    View,
    carry,
    cases,
    clamp,
    computed_in,
    lift,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from anystride.jit.gemm import DEPTH, gemm_block
from anystride.jit.microkernel import STRIP_ROWS, TILE_ROWS
from anystride.jit.packing import LeftTiles, fetch_strip, left_block, reads_right_in_place
from anystride.jit.routine import call_at
from anystride.jit.streams import Streams
from anystride.jit.views import fence
from anystride.ragged.cpu.components import Components, K, M, N, Status, Stretch, Word, cost_per_term

MOST_ROWS, MOST_COLUMNS = 768, 256
SPLIT_ROWS = 96
"""A costly tile is made no shorter than this. Its sum is split instead."""
GEMV_ROWS, GEMV_DEPTH = 4, 4096

_LEFT, _RIGHT, _ADDEND, _RESULT = range(4)
_FIRST_ROWS = 64  # of the next right factor, which are prefetched


@dataclass(frozen=True, eq=False)
class _Tensors:
    left: MaybeInput
    right: MaybeInput
    addend: MaybeInput
    result: Output


@dataclass(frozen=True, eq=False)
class _Task:
    """One of the equal stretches of cost, and a window of each component's result."""

    stretch: Coordinate
    stretches: Int
    top: Coordinate
    left: Coordinate
    rows: Int
    columns: Int
    shared: Flag
    """Whether all components are summed into one result."""


@dataclass(frozen=True, eq=False)
class _SplitK:
    """The line of cost is cut into splits. Each has a slot, for the part of a sum that begins there."""

    num_splits: Int
    first_slot: Coordinate
    partials: Direct


@dataclass(frozen=True, eq=False)
class _Panels:
    left: LeftTiles
    right: Tile
    bundle: Int
    """The bytes between the right factor's components if they are bundled, and otherwise 0."""
    members: Int
    """Of a bundle: the components that are loaded or stored together, where they share cache lines. A power of two."""


@dataclass(frozen=True, eq=False)
class _Gemv:
    """The route of a tile with very few rows. It loads the left factor in the plain format."""

    routine: Int
    """Its address, or 0."""
    left: MaybeInput
    tile: Tile

    def takes(self, part: "_Part") -> Value:
        """Its sums then stay in scratch. It adds to them so often that threads would contend for the result's lines."""
        return (self.routine != 0) & (part.rows <= GEMV_ROWS)


@dataclass(frozen=True, eq=False)
class _Part:
    """A tile of the result, and one of the parts into which its sum is split."""

    component: Value
    stop: Value
    """The components up to this one add to the tile."""
    head: Value
    top: Value
    left: Value
    rows: Value
    columns: Value
    number: Value
    parts: Value
    position: Value
    """Where the tile's first part begins on the line of cost. The others follow at intervals of `spacing`."""
    spacing: Value


def grouped_gemm(
    components: Components,
    tensors: _Tensors,
    task: _Task,
    split: _SplitK,
    panels: _Panels,
    gemv: _Gemv,
    result_bundle: Int,
    sums: Tile,
    total: Tile,
    *,
    paired: bool,
) -> None:
    """result = addend + Σ left @ right, for each component.

    A task owns the tiles of the result that begin in its stretch. The sum of a tile that costs several splits is split
    into parts, which several tasks may own. Whichever finishes last adds the parts in order, so the bits are the same.
    """
    line = Stretch(lift(0), components.before(components.count))
    own, packer = line.part(task.stretch, task.stretches), _Packer(panels, components.count, paired)
    has_bundles = (result_bundle | panels.bundle) != 0
    own = own.aligned(components, panels.members, where(has_bundles, line.cost // task.stretches, 0))
    split_id = maximum(ceil_div(line.cost, split.num_splits), THREAD_WORK)
    partials = split.partials.as_view(sums.dtype).dense().at(split.first_slot)
    counters = components.report().at(Status.COUNTERS + split.first_slot)
    held = Var(0)  # finished tiles that wait in `sums` for the rest of their bundle
    for part in _parts(components, tensors, task, own, split_id, result_bundle != 0):
        result = components.matrix(tensors.result, _RESULT, part.component, (M, N), part.head).at(
            0, part.top, part.left
        )
        is_split, slot = part.parts > 1, Var(0)
        with when(is_split):
            slot.value = (part.position + part.number * part.spacing) // split_id
        in_place = ~is_split & ~gemv.takes(part) & result.needs_no_loading(sums.dtype, part.columns)
        out = sums.at(held.value).unless(in_place, result.as_view(sums.dtype)).unless(is_split, partials.at(slot.value))
        adds = tensors.addend.present & (part.number == 0)
        with when(adds):
            addend = components.matrix(tensors.addend, _ADDEND, part.component, (M, N), part.head)
            addend.at(0, part.top, part.left).load(out, 1, part.rows, part.columns)
        _accumulate(components, tensors, part, packer, gemv, out.part(0), total.part(0), adds)

        finished = Var(~in_place)
        with when(is_split):
            finished.value = _gather(counters, partials, part, split_id, sums.part(0), total.part(0))
        with when(finished.value):
            following = minimum(part.stop, components.count - 1)
            start, stop = components.before(following), components.before(following + 1)
            joins = (
                (following == part.stop)
                & (following & panels.members - 1 != 0)
                & (start < own.stop)
                & (stop - start < 2 * split_id)
            )
            waits = (result_bundle != 0) & ~is_split & joins
            with when(~waits):
                _bundled(result, held.value, result_bundle).store(sums, held.value + 1, part.rows, part.columns)
            held.value = where(waits, held.value + 1, 0)


KERNELS = {paired: Kernel(grouped_gemm, paired=paired) for paired in (False, True)}


def _parts(
    components: Components, tensors: _Tensors, task: _Task, own: Stretch, split_id: Value, bundled: Value
) -> Iterator[_Part]:
    """Those that begin in the task's own stretch. Tiles of the same columns follow each other, to share a panel."""
    share = maximum(components.before(components.count) // task.stretches, THREAD_WORK)
    for component in own.components(components, 0, where(task.shared, minimum(components.count, 1), components.count)):
        stop, row = where(task.shared, components.count, component + 1), components.row(component)
        spread = Stretch(components.before(component), components.before(stop))
        with when(spread.cost > 0):
            m, n, heads = components.size(component, M), components.size(component, N), row.get(Word.FREE)
            rows, columns = minimum(m - task.top, task.rows), minimum(n - task.left, task.columns)
            across, width = _cut(columns, MOST_COLUMNS, 16)
            tallest, parts, is_costly = Var(MOST_ROWS), Var(1), spread.cost > share
            with when(is_costly):
                per_row = maximum(spread.cost // (heads * across * rows), 1)
                tallest.value = clamp(share // per_row // STRIP_ROWS * STRIP_ROWS, SPLIT_ROWS, MOST_ROWS)
            # With one block of K, a tile that passes through scratch is kept small enough for the first-level cache.
            result = components.matrix(tensors.result, _RESULT, component, (M, N))
            staged = tensors.addend.present | ~result.needs_no_loading(computed_in(), columns)
            one_block = ~task.shared & (row.get(Word.SUMMED) == 1) & (components.size(component, K) <= DEPTH)
            down, height = _cut(rows, where(staged & one_block & ~bundled, STRIP_ROWS, tallest.value), TILE_ROWS)
            tiles = heads * across * down
            with when(is_costly & (height <= SPLIT_ROWS)):
                blocks = spread.cost // (heads * cost_per_term(m, n) * DEPTH)
                parts.value = maximum(minimum(spread.cost // tiles // split_id, blocks), 1)
            for item in own.items(tiles * parts.value, spread):
                tile, number = item // parts.value, item % parts.value
                top, left, head = tile % down * height, tile // down % across * width, tile // down // across
                spacing = spread.cost // (tiles * parts.value)
                corner = task.top + top, task.left + left
                shape = minimum(height, rows - top), minimum(width, columns - left)
                position = spread.start + (item - number) * spacing
                yield _Part(component, stop, head, *corner, *shape, number, parts.value, position, spacing)


def _cut(size: Value, most: Value | int, multiple: int) -> tuple[Value, Value]:
    """The number and the length of about equal blocks, none longer than `most`."""
    count, length = Var(1), Var(size)
    with when(size > most):
        length.value = ceil_div(ceil_div(size, ceil_div(size, most)), multiple) * multiple
        count.value = ceil_div(size, length.value)
    return count.value, length.value


def _accumulate(
    components: Components,
    tensors: _Tensors,
    part: _Part,
    packer: "_Packer",
    gemv: _Gemv,
    out: View,
    total: View,
    adds: Value,
) -> None:
    """Sum the part's blocks of K. A panel of the right factor stays in the cache while strips of the left pass it."""
    terms = Stretch(components.before(part.component), components.before(part.stop)).part(part.number, part.parts)
    added, thin = Var(0), gemv.takes(part)
    block, streams = where(thin, GEMV_DEPTH, DEPTH * (1 + packer.paired)), Streams.idle()
    for component in terms.components(components, part.component, part.stop):
        row, k = components.row(component), components.size(component, K)
        blocks = where(tensors.left.present, ceil_div(k, block), 0)
        spread = Stretch(components.before(component), components.before(component + 1))
        following = minimum(component + 1, components.count - 1)
        ahead = components.matrix(tensors.right, _RIGHT, following, (K, N)).at(0, 0, part.left)
        first_rows = minimum(components.size(following, K), _FIRST_ROWS)
        for step in terms.items(row.get(Word.SUMMED) * blocks, spread):
            head, front = part.head + row.get(Word.FREE) * (step // blocks), step % blocks * block
            left = components.matrix(tensors.left, _LEFT, component, (M, K), head).at(0, part.top, front)
            right = components.matrix(tensors.right, _RIGHT, component, (K, N), head).at(0, 0, part.left)
            depth, started = minimum(block, k - front), adds | (added.value > 0)
            with cases() as case:
                with case(thin):
                    replace(left, mover=gemv.left.mover).load(gemv.tile, 1, part.rows, depth)
                    call_at(
                        gemv.routine,
                        out,
                        gemv.tile.part(0),
                        right.at(0, front).part(0),
                        part.rows,
                        part.columns,
                        depth,
                        started,
                    )
                with case():
                    panel = packer.right(right, component, front, depth, k, part)
                    for top in loop(0, part.rows, STRIP_ROWS):
                        height = minimum(STRIP_ROWS, part.rows - top)
                        sizes = (height, part.columns, depth)
                        below = components.size(component, M) - part.top - top - height
                        strip, as_stored = packer.left(left.at(0, top), *sizes)
                        fetch_strip(streams, left.at(0, top + height), 1, where(as_stored, 0, below), depth)
                        with when(below <= 0):
                            streams.start(1, ahead, 1, first_rows, part.columns)
                        gemm_block(out.at(top), strip, panel, *sizes, started, streams.table, paired=packer.paired)
            added.value += 1
            carry(out, total, part.rows, part.columns, added.value, False)
    carry(out, total, part.rows, part.columns, added.value + 1, True)
    for r in loop(0, where(adds | (added.value > 0), 0, part.rows)):
        for c in loop(0, part.columns, out.lanes):
            out[r, c] = 0


def _gather(counters: View, partials: View, part: _Part, split_id: Value, sums: View, total: View) -> Value:
    """Count a part as done. If it was the tile's last, add them all into `sums` and return true."""
    counter = counters.at(part.position // split_id)
    fence()
    is_last = counter.fetch_add(lift(1)) == part.parts - 1
    fence()
    for number in loop(0, where(is_last, part.parts, 0)):
        partial = partials.part((part.position + number * part.spacing) // split_id)
        for r in loop(0, part.rows):
            for c in loop(0, part.columns, sums.lanes):
                sums[r, c] = where(number == 0, partial[r, c], sums[r, c] + partial[r, c])
        carry(sums, total, part.rows, part.columns, number + 1, number + 1 == part.parts)
    return is_last


def _bundled(block: Operand, earlier: Value, step: Value) -> Operand:
    """With a plane for each component, starting so many before this one."""
    return replace(block.moved(-earlier * step), strides=(step, *block.strides[1:]))


class _Packer:
    """Gives a block of each factor: where it lies if the microkernel can read it there, and otherwise in scratch."""

    def __init__(self, panels: _Panels, count: Value, paired: bool) -> None:
        self._panels, self._count, self._dtype, self.paired = panels, count, panels.right.dtype, paired
        self._packed = [Var(-1) for _ in range(5)]

    def right(self, matrix: Operand, component: Value, front: Value, depth: Value, k: Value, part: _Part) -> View:
        """A bundle is packed for all of K. Like a shared weight, it is packed once for all the tiles that use it."""
        alone, columns = self._panels.bundle == 0, part.columns
        member = where(alone, 0, component & self._panels.members - 1)
        members = where(alone, 1, minimum(self._panels.members, self._count - component + member))
        first, depth = where(alone, front, 0), where(alone, depth, k)
        block = _bundled(matrix.at(0, first), member, self._panels.bundle)
        row_stride, column_stride = map(lift, block.strides[1:])
        in_place = reads_right_in_place(block, self._panels.right, part.rows, columns, self.paired)
        identity, stale = (block.address, depth, columns, row_stride, column_stride), lift(False)
        for noted, number in zip(self._packed, identity, strict=True):
            stale |= noted.value != number
        with when(~in_place & stale):
            block.load(self._panels.right, members, depth, columns)
            for noted, number in zip(self._packed, identity, strict=True):
                noted.value = number
        return self._panels.right.at(member, front - first).unless(in_place, block.as_view(self._dtype)).part(0)

    def left(self, block: Operand, rows: Value, columns: Value, depth: Value) -> tuple[View, Value]:
        view, in_place = left_block(block, self._panels.left, 1, rows, columns, depth, self.paired)
        return view.part(0), in_place
