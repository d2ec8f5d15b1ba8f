"""Giving GEMM a block of each factor: where it lies if the microkernel can read it there, and otherwise in scratch."""

from dataclasses import dataclass, replace

from anystride.jit.control import when
from anystride.jit.operands import Operand
from anystride.jit.parameters import Tile
from anystride.jit.scratch import Scratch
from anystride.jit.values import Index, Value, lift, where
from anystride.jit.views import View

NEAR = 256
"""Bytes between the rows of a block, up to which it is as good where it lies as it would be packed."""
_FEW_ROWS = 12  # that do not repay packing the right factor


@dataclass(frozen=True, eq=False)
class LeftTiles:
    """The left factor is read one word at a time, so it is packed whichever way round it lies."""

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
    block: Operand, tiles: LeftTiles, planes: Index, rows: Value, depth: Value, paired: bool
) -> tuple[View, Value]:
    """And whether it is read in place."""
    plane_stride, row_stride, depth_stride = map(lift, block.strides)
    stored = block.as_view(tiles.by_rows.dtype)
    if paired:
        in_place, by_rows = block.native & (depth_stride == 2) & (depth & 1 == 0), lift(False)
        stored = replace(stored, strides=(plane_stride, row_stride, lift(4)))
    else:
        in_place, by_rows = block.native & (depth_stride <= NEAR), (depth_stride < row_stride) | (row_stride == 0)
    view = stored.unless(~in_place, loaded(block.T, tiles.transposed, planes, depth, rows, ~in_place & ~by_rows).T)
    if not paired:
        view = view.unless(~in_place & by_rows, loaded(block, tiles.by_rows, planes, rows, depth, ~in_place & by_rows))
    return view, in_place


def reads_right_in_place(block: Operand, tiles: View, rows: Value, columns: Value, paired: bool) -> Value:
    """For a left factor of so many rows."""
    if paired:
        return lift(False)
    return block.needs_no_loading(tiles.dtype, columns) & ((lift(block.strides[1]) <= NEAR) | (rows <= _FEW_ROWS))
