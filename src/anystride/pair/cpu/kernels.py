"""The fused projection, forward and backward. Neither the normalised source nor either product leaves scratch."""

from anystride.jit import (
    Cell,
    Kernel,
    Routine,
    Value,
    Var,
    View,
    cases,
    constant,
    fill,
    loop,
    sigmoid,
    sum_lanes,
    when,
    where,
)
from anystride.pair.cpu.branch import Branch, DifferentiatedBranch
from anystride.pair.cpu.tiles import Tile, blocks, tiles
from anystride.pair.problem import MOVING, SIDES


@Kernel
def project(cell: Cell) -> None:
    """result = value · sigmoid(gate) · mask, each side being Linear(LayerNorm(source)).

    A cell packs the weights, and owns some tiles of positions. It reads each tile's sources once, and forms the result
    a block of features at a time. Features lie across the lanes, and the storer transposes where the result needs it.
    """
    value, gate = sides = [Branch(cell, side) for side in SIDES]
    mask = cell.scratch("mask_tile").part(0)
    for side in sides:
        side.pack()
    for tile, following in tiles(cell, MOVING[:4]):
        _start(cell, tile, sides, mask)
        for first, count in blocks(cell):
            value.project(tile, first, count, value.source_lines(following, first == 0))
            with when(gate.present):
                gate.project(tile, first, count, gate.source_lines(following, first == 0))
                _gate(value.tile, gate.tile, mask, tile.positions, count)
            tile.store("result", value.tile, first, count)


@Kernel
def project_backward(cell: Cell) -> None:
    """Any of the gradients. With σ = sigmoid(gate)::

        d_value = G · σ · mask        d_gate = G · result · (1 - σ)        d_mask = Σ G · value · σ

    The gate is computed again, and so is the value unless the result was kept. A cell owns its positions' gradients.
    It sums the parameters' in scratch, and adds them to its chunk's copy.
    """
    value, gate = sides = [DifferentiatedBranch(cell, side) for side in SIDES]
    mask, d_mask = (cell.scratch("mask_tile").part(n) for n in range(2))
    incoming = cell.scratch("incoming").part(0)
    kept, mask_wanted = cell.operand("result").present, cell.operand("grad_mask").present
    for side in sides:
        side.pack()
    for tile, following in tiles(cell, MOVING):
        _start(cell, tile, sides, mask)
        with when(mask_wanted):
            fill(d_mask, tile.positions, 1, constant(0, cell.dtype))
        for first, count in blocks(cell):
            with when(gate.present):
                gate.project(tile, first, count, tile.lines("grad_result", first, count))
                with cases() as case:
                    with case(kept):
                        tile.load("result", value.tile, first, count)
                    with case():
                        value.project(tile, first, count)
            tile.load("grad_result", incoming.unless(~gate.present, value.tile), first, count)
            with when(gate.present):
                _through_gate(value.tile, gate.tile, incoming, mask, d_mask, tile.positions, count, kept, mask_wanted)
            for name, side in zip(SIDES, sides, strict=True):
                with when(side.present):
                    written = tile.lines(f"grad_{name}_source", 0, where(first == 0, side.features, 0))
                    side.pull_back(tile, first, count, (side.source_lines(following, first == 0), written))
        for side in sides:
            side.finish_tile(tile)
        with when(mask_wanted):
            tile.store("grad_mask", d_mask, 0, 1)
    for side in sides:
        side.finish()


def _start(cell: Cell, tile: Tile, sides: list[Branch] | list[DifferentiatedBranch], mask: View) -> None:
    for side in sides:
        side.centre(tile)
    with cases() as case:
        with case(cell.operand("mask").present):
            tile.load("mask", mask, 0, 1)
        with case(sides[1].present):
            fill(mask, tile.positions, 1, constant(1, cell.dtype))


@Routine
def _gate(value: View, gate: View, mask: View, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        keep = mask.broadcast(r)
        for c in loop(0, columns, value.lanes):
            value[r, c] *= sigmoid(gate[r, c]) * keep


@Routine
def _through_gate(
    value: View,
    gate: View,
    incoming: View,
    mask: View,
    d_mask: View,
    rows: Value,
    columns: Value,
    kept: Value,
    mask_wanted: Value,
) -> None:
    """Replace the value and the gate by their gradients. If `kept`, the result stands in the value's place."""
    for r in loop(0, rows):
        keep, total = mask.broadcast(r), Var(constant(0, value.dtype, value.lanes))
        for c in loop(0, columns, value.lanes):
            opening, pulled = sigmoid(gate[r, c]), incoming[r, c] * value[r, c]
            gate[r, c] = pulled * (1 - opening) * where(kept, 1, opening * keep)
            value[r, c] = incoming[r, c] * opening * keep
            total.value += pulled * opening
        with when(mask_wanted):
            d_mask.set(r, d_mask.get(r) + sum_lanes(total.value))
