"""The fused projection, forward and backward. Neither the normalised source nor either product leaves scratch."""

from collections.abc import Iterator, Sequence

from anystride.jit import (
    Input,
    Kernel,
    MaybeInput,
    MaybeOutput,
    Output,
    Routine,
    Tile,
    Value,
    Var,
    View,
    cases,
    constant,
    fill,
    loop,
    minimum,
    sigmoid,
    sum_lanes,
    when,
    where,
)
from anystride.pair.cpu.branch import Branch, DifferentiatedBranch, Gradients, Projection
from anystride.pair.cpu.tiles import Positions, Walk, tiles
from anystride.pair.problem import SIDES


@Kernel
def project(x: Projection, walk: Walk, result: Output) -> None:
    """result = value · sigmoid(gate) · mask, each side being Linear(LayerNorm(source)).

    A program packs the weights, and owns some tiles of positions. It reads each tile's sources once, and forms the
    result a block of features at a time. Features lie across the lanes, and the storer transposes where necessary.
    """
    value, gate = sides = [Branch(x, side) for side in SIDES]
    mask = x.mask_tile.part(0)
    for side in sides:
        side.pack()
    for tile, following in tiles(walk, x.value.source, x.gate.source, x.mask, result):
        _start(x, tile, sides, mask)
        for first, count in _blocks(x):
            value.project(tile, first, count, value.source_lines(following, first == 0))
            with when(gate.present):
                gate.project(tile, first, count, gate.source_lines(following, first == 0))
                _gate(value.tile, gate.tile, mask, tile.count, count)
            tile.store("result", value.tile, first, count)


@Kernel
def project_backward(
    x: Projection,
    walk: Walk,
    result: MaybeInput,
    grad_result: Input,
    of_value: Gradients,
    of_gate: Gradients,
    grad_mask: MaybeOutput,
    grad_output: Tile,
) -> None:
    """Any of the gradients. With σ = sigmoid(gate)::

        d_value = G · σ · mask        d_gate = G · result · (1 - σ)        d_mask = Σ G · value · σ

    The gate is computed again, and so is the value unless the result was kept. A program owns its positions' gradients.
    It sums the parameters' in scratch, and adds them to its split's copy.
    """
    value, gate = sides = [
        DifferentiatedBranch(x, *side, of_value) for side in (("value", of_value), ("gate", of_gate))
    ]
    mask, d_mask = (x.mask_tile.part(n) for n in range(2))
    grad_output, kept, mask_wanted = grad_output.part(0), result.present, grad_mask.present
    moving = x.value.source, x.gate.source, x.mask, result, grad_result, of_value.source, of_gate.source, grad_mask
    for side in sides:
        side.pack()
    for tile, following in tiles(walk, *moving):
        _start(x, tile, sides, mask)
        with when(mask_wanted):
            fill(d_mask, tile.count, 1, constant(0, mask.dtype))
        for first, count in _blocks(x):
            with when(gate.present):
                gate.project(tile, first, count, tile.lines("grad_result", first, count))
                with cases() as case:
                    with case(kept):
                        tile.load("result", value.tile, first, count)
                    with case():
                        value.project(tile, first, count)
            tile.load("grad_result", grad_output.unless(~gate.present, value.tile), first, count)
            with when(gate.present):
                _through_gate(value.tile, gate.tile, grad_output, mask, d_mask, tile.count, count, kept, mask_wanted)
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


def _blocks(x: Projection) -> Iterator[tuple[Value, Value]]:
    """The start and length of each block of the result's features."""
    for first in loop(0, x.width, x.block):
        yield first, minimum(x.block, x.width - first)


def _start(x: Projection, tile: Positions, sides: Sequence[Branch], mask: View) -> None:
    for side in sides:
        side.centre(tile)
    with cases() as case:
        with case(x.mask.present):
            tile.load("mask", mask, 0, 1)
        with case(sides[1].present):
            fill(mask, tile.count, 1, constant(1, mask.dtype))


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
    grad_output: View,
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
            opening, pulled = sigmoid(gate[r, c]), grad_output[r, c] * value[r, c]
            gate[r, c] = pulled * (1 - opening) * where(kept, 1, opening * keep)
            value[r, c] = grad_output[r, c] * opening * keep
            total.value += pulled * opening
        with when(mask_wanted):
            d_mask.set(r, d_mask.get(r) + sum_lanes(total.value))
