"""Giving GEMM a block of each factor: where it lies if the microkernel can read it there, and otherwise in scratch."""

from dataclasses import dataclass, replace

from anystride.jit.control import when
from anystride.jit.function import current
from anystride.jit.microkernel import NEAR, STRIP_ROWS, Microkernel
from anystride.jit.operands import Operand
from anystride.jit.parameters import Tile
from anystride.jit.scratch import Scratch
from anystride.jit.streams import Streams
from anystride.jit.values import Index, Value, lift, minimum, where
from anystride.jit.views import View

SMALL = 32 << 10
"""Bytes that a left block may span to be as good where it lies as it would be packed, whatever its strides."""
_FEW_ROWS = 12  # that do not repay packing the right factor


@dataclass(frozen=True, eq=False)
class LeftTiles:
    """The left factor is read one word at a time, so it may be packed whichever way round it lies."""

    by_rows: Tile
    transposed: Tile

    @staticmethod
    def shapes(planes: int, rows: int, words: int) -> dict[str, Scratch]:
        return {"by_rows": Scratch(planes, rows, words), "transposed": Scratch(planes, words, rows)}


def loaded(block: Operand, tiles: View, planes: Index, rows: Value, columns: Value, needed: Value) -> View:
    """Planes that are one in the operand stay one in scratch."""
    shared = lift(block.strides[0]) == 0
    with when(needed):
        block.load(tiles, where(shared, 1, planes), rows, columns)
    return replace(tiles, strides=(where(shared, 0, tiles.strides[0]), *tiles.strides[1:]))


def left_block(
    block: Operand, tiles: LeftTiles, planes: Index, rows: Value, columns: Value, depth: Value, paired: bool
) -> tuple[View, Value]:
    """For a product with so many columns. It also says whether the block is read in place."""
    plane_stride, row_stride, depth_stride = map(lift, block.strides)
    stored = block.as_view(tiles.by_rows.dtype)
    if paired:
        in_place, by_rows = block.native & (depth_stride == 2) & (depth & 1 == 0), lift(False)
        stored = replace(stored, strides=(plane_stride, row_stride, lift(4)))
    else:
        in_place = block.native & ((depth_stride <= NEAR) | (depth * depth_stride <= SMALL))
        repaid = columns >= Microkernel.of(current().target).transposing_columns
        by_rows = (depth_stride < row_stride) | (row_stride == 0) | repaid
    view = stored.unless(~in_place, loaded(block.T, tiles.transposed, planes, depth, rows, ~in_place & ~by_rows).T)
    if not paired:
        view = view.unless(~in_place & by_rows, loaded(block, tiles.by_rows, planes, rows, depth, ~in_place & by_rows))
    return view, in_place


def fetch_strip(streams: Streams, block: Operand, planes: Index, rows: Value, depth: Value) -> None:
    """Start fetching the next strip of a left factor that has so many rows to go.

    A transposed one is left to the loader: each of its lines is on another page, and those prefetches would stall.
    """
    along_k = lift(block.strides[2]) < block.strides[1]
    streams.start(0, block, planes, where(along_k, minimum(rows, STRIP_ROWS), 0), depth)


def writes_in_place(block: Operand, tiles: View, columns: Value) -> Value:
    """Whether `gemm_block` can take a block of the result for its `out`."""
    return block.needs_no_loading(tiles.dtype, lift(0) if Microkernel.of(current().target).masks else columns)


def reads_right_in_place(block: Operand, tiles: View, rows: Value, columns: Value, paired: bool) -> Value:
    """For a left factor of so many rows."""
    if paired:
        return lift(False)
    masked = Microkernel.of(current().target).masks & (columns < tiles.lanes) & (lift(block.strides[1]) <= NEAR)
    return block.needs_no_loading(tiles.dtype, where(masked, 0, columns)) & (
        (lift(block.strides[1]) <= NEAR) | (rows <= _FEW_ROWS)
    )
