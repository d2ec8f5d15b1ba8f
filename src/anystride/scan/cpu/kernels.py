"""The kernels of every recurrence. A program takes some rows of one head's state through one chunk of steps."""

import enum
import functools
from dataclasses import dataclass, replace

from anystride.jit import (
    Coordinate,
    Flag,
    Float,
    Index,
    Input,
    Int,
    Kernel,
    MaybeInput,
    MaybeOutput,
    Operand,
    Output,
    Tile,
    Value,
    Var,
    View,
    cases,
    constant,
    fill,
    lift,
    loop,
    minimum,
    multiply,
    rescale,
    when,
    where,
)
from anystride.scan.cpu import chunked, prefill
from anystride.scan.cpu import elementwise as tilewise
from anystride.scan.cpu.sequences import Chunk, Piece
from anystride.scan.cpu.steps import advance, interleave, retreat

ByKey = enum.IntEnum("ByKey", "QUERY KEY DECAY", start=0)
ByRow = enum.IntEnum("ByRow", "STEP VALUE RESULT ERROR SLOPE Z", start=0)
Fixed = enum.IntEnum("Fixed", "BIAS SKIP", start=0)
Square = enum.IntEnum("Square", "STATE RATE", start=0)
"""The planes of the tiles: steps × keys, steps × rows, 1 × rows, and rows × keys, which `prefill` transposes.
Gradients lie alike."""


@dataclass(frozen=True, eq=False)
class Tiles:
    by_key: Tile
    by_row: Tile
    fixed: Tile
    square: Tile
    interleaved: Tile
    """A row for each plane of `square`."""

    @property
    def terms(self) -> chunked.Terms:
        by_row = map(self.by_row.part, (ByRow.STEP, ByRow.VALUE))
        return chunked.Terms(self.square.part(Square.STATE), *map(self.by_key.part, ByKey), *by_row)


@dataclass(frozen=True, eq=False)
class Scan:
    """The arguments of both kernels. The planes of an initial or a final state are its slots."""

    query: Input
    key: Input
    value: Input
    step: Input
    gate: MaybeInput
    rate: MaybeInput
    bias: MaybeInput
    skip: MaybeInput
    z: MaybeInput
    initial: MaybeInput
    chunk: Chunk
    heads: Coordinate
    """From this one to the end of its group: none, where splits have unequal shares and this is past the end."""
    rows: Coordinate
    keys: Int
    scale: Float
    low: Float
    high: Float
    normalises: Flag
    softplus: Flag
    tiles: Tiles
    norms: Tile

    @property
    def has_work(self) -> Value:
        return (self.heads > 0) & (self.rows > 0)

    @property
    def in_place(self) -> View:
        """States for `advance` that are all the same memory."""
        together = self.tiles.interleaved.part(0).at(Square.STATE)
        return replace(together, strides=(lift(0), together.strides[-1]))

    def load_parameters(self, elementwise: bool, transposed: bool = False) -> None:
        for plane, operand in ((Fixed.BIAS, self.bias), (Fixed.SKIP, self.skip)):
            _load_or_clear(operand, operand.present, self.tiles.fixed.at(plane), 1, self.rows)
        rate = self.tiles.square.at(Square.RATE)
        if elementwise:
            self.load_square(self.rate, lift(True), rate, transposed)
        else:
            _load_or_clear(self.rate, self.rate.present, rate, 1, 1)

    def load_square(self, operand: Operand, present: Value, tile: View, transposed: bool = False) -> None:
        """With rows of zeros up to a whole vector's lanes."""
        if transposed:
            return _load_or_clear(operand.T, present, tile, self.keys, self.rows)
        _load_or_clear(operand, present, tile, self.rows, self.keys)
        _clear(tile.at(0, self.rows), -self.rows & tile.lanes - 1, self.keys)

    def load_piece(self, piece: Piece, elementwise: bool, one_decay: bool = False) -> None:
        """If `one_decay`, it is found only for the first key."""
        by_key, by_row, count = self.tiles.by_key, self.tiles.by_row, piece.count
        for plane, operand in ((ByKey.QUERY, self.query), (ByKey.KEY, self.key)):
            operand.at(0, piece.start).load(by_key.at(plane), 1, count, self.keys)
            with when(self.normalises):
                tilewise.normalise(by_key.part(plane), self.norms.part(0).part(plane), count, self.keys)
        for row, operand in ((ByRow.STEP, self.step), (ByRow.VALUE, self.value), (ByRow.Z, self.z)):
            with when(operand.present):
                operand.at(0, piece.start).load(by_row.at(row), 1, count, self.rows)
        steps, bias, decays = by_row.part(ByRow.STEP), self.tiles.fixed.part(Fixed.BIAS).part(0), by_key.at(ByKey.DECAY)
        options = not elementwise, self.softplus, self.low, self.high
        tilewise.activate(steps, by_row.part(ByRow.SLOPE), bias, count, self.rows, *options)  # type: ignore[arg-type]
        if not elementwise:
            same = ~self.gate.present | (lift(self.gate.strides[2]) == 0)
            with when(self.gate.present):
                self.gate.at(0, piece.start).load(decays, 1, count, where(same, minimum(self.keys, 1), self.keys))
            for t in loop(0, where(self.gate.present, 0, count)):
                decays.set((0, t, 0), steps.get(t, 0) * self.tiles.square.get(Square.RATE, 0, 0))
            tilewise.exponentiate(decays.part(0), count, lift(1) if one_decay else self.keys, same)

    def advance(self, states: View, top: Value, count: Value, delta_rule: bool, elementwise: bool) -> None:
        """The rows from `top` on, which are left in the last of the `states`."""
        tiles, rates = self.tiles, self.tiles.interleaved.part(0).part(Square.RATE)
        interleave(states.part(0), tiles.square.part(Square.STATE).at(top), self.keys)
        if elementwise:
            interleave(rates, tiles.square.part(Square.RATE).at(top), self.keys)
        by_row = tiles.by_row.at(0, 0, top)
        advance(states, rates, tiles.by_key, by_row, count, self.keys, delta_rule=delta_rule, elementwise=elementwise)

    def advance_all(self, count: Value, delta_rule: bool, elementwise: bool) -> None:
        state, in_place = self.tiles.square.part(Square.STATE), self.in_place
        for top in loop(0, self.rows, state.lanes):
            self.advance(in_place, top, count, delta_rule, elementwise)
            interleave(in_place.part(0), state.at(top), self.keys, back=True)

    def finish(self, count: Value, gated: Value) -> None:
        results, values, z = (self.tiles.by_row.part(n) for n in (ByRow.RESULT, ByRow.VALUE, ByRow.Z))
        skip = self.tiles.fixed.part(Fixed.SKIP).part(0)
        tilewise.finish(results, values, skip, z, count, self.rows, self.scale, self.skip.present, gated)


def _clear(tile: View, rows: Index, columns: Index) -> None:
    fill(tile.part(0), rows, columns, constant(0, tile.dtype))


def _load_or_clear(operand: Operand, present: Value, tile: View, rows: Index, columns: Index) -> None:
    with cases() as case:
        with case(present):
            operand.load(tile, 1, rows, columns)
        with case():
            _clear(tile, rows, columns)


def _forward(
    x: Scan,
    result: Output,
    final: Output,
    carried: Input,
    saved: MaybeOutput,
    products: chunked.Products,
    *,
    delta_rule: bool,
    elementwise: bool,
    transposed: bool,
) -> None:
    """From chunk to chunk the state waits in `final`, which is read back as `carried`."""
    state, terms, results = x.tiles.square.at(Square.STATE), x.tiles.terms, x.tiles.by_row.part(ByRow.RESULT)

    def store(target: Operand) -> None:
        if transposed:
            target.T.store(state, 1, x.keys, x.rows)
        else:
            target.store(state, 1, x.rows, x.keys)

    x.load_parameters(elementwise, transposed)
    for piece in x.chunk.pieces():
        x.load_piece(piece, elementwise, transposed)
        with cases() as case:
            with case(piece.begins):
                x.load_square(x.initial.at(piece.slot), x.initial.present & piece.takes_initial, state, transposed)
            with case():
                x.load_square(carried.at(piece.slot), lift(True), state, transposed)
        with when(saved.present & (piece.start == x.chunk.first)):
            store(saved)
        sizes = piece.count, x.rows, x.keys
        if not transposed:
            x.advance_all(piece.count, delta_rule, elementwise)
        elif elementwise:
            rates = x.tiles.square.part(Square.RATE)
            prefill.step_by_step(terms.state, rates, terms.query, terms.key, terms.step, terms.value, results, *sizes)
        else:
            upcoming = [operand.at(0, piece.start + piece.count) for operand in (x.query, x.key, x.value)]
            prefill.in_products(terms, results, products, upcoming, *sizes, delta_rule=delta_rule)
        with when(piece.gives_final | ~piece.ends):
            store(final.at(piece.slot))
        x.finish(piece.count, x.z.present)
        result.at(0, piece.start).store(x.tiles.by_row.at(ByRow.RESULT), 1, piece.count, x.rows)


@dataclass(frozen=True, eq=False)
class Gradients:
    query: MaybeOutput
    key: MaybeOutput
    value: MaybeOutput
    step: MaybeOutput
    gate: MaybeOutput
    rate: MaybeOutput
    bias: MaybeOutput
    skip: MaybeOutput
    z: MaybeOutput
    initial: MaybeOutput


def _backward(
    x: Scan,
    saved: Input,
    grad_result: Input,
    grad_final: MaybeInput,
    carried: Input,
    carries: Output,
    gradients: Gradients,
    d: Tiles,
    history: Tile,
    products: chunked.Products,
    *,
    delta_rule: bool,
    elementwise: bool,
    in_products: bool,
) -> None:
    """Chunks come last first, and the state's gradient waits between them in `carries`, which is read as `carried`.

    Unless a chunk is taken `in_products`, a few rows at a time go through it again, keeping each state in `history`,
    and then back.
    """
    state, d_state = (tiles.square.at(Square.STATE) for tiles in (x.tiles, d))
    with when(x.has_work):
        x.load_parameters(elementwise)
        for piece in x.chunk.pieces_reversed():
            x.load_piece(piece, elementwise)
            with cases() as case:
                with case(piece.start == x.chunk.first):
                    x.load_square(saved, lift(True), state)
                with case():
                    x.load_square(x.initial.at(piece.slot), x.initial.present & piece.takes_initial, state)
            with cases() as case:
                with case(piece.ends):
                    x.load_square(grad_final.at(piece.slot), grad_final.present & piece.gives_final, d_state)
                with case():
                    x.load_square(carried, lift(True), d_state)
            grad_result.at(0, piece.start).load(d.by_row.at(ByRow.RESULT), 1, piece.count, x.rows)
            with when(x.z.present):
                tilewise.through_gate(d.by_row.part(ByRow.RESULT), x.tiles.by_row.part(ByRow.Z), piece.count, x.rows)
            rescale(d.by_row.part(ByRow.RESULT), piece.count, x.rows, x.scale)
            if in_products:
                _differentiate_in_products(x, d, products, piece.count, gradients.z.present, delta_rule)
            else:
                _differentiate(x, d, history.part(0), piece.count, delta_rule, elementwise)
            with when(~piece.begins):
                carries.store(d_state, 1, x.rows, x.keys)
            _store(gradients.initial.at(piece.slot), d_state, where(piece.takes_initial, x.rows, 0), x.keys)
            _store_gradients(x, d, gradients, piece, elementwise)


def _differentiate(x: Scan, d: Tiles, history: View, count: Value, delta_rule: bool, elementwise: bool) -> None:
    """Fill `d` with the gradients of what the recurrence reads."""
    by_row, lanes = x.tiles.by_row, history.lanes
    d_state, d_rates = (d.interleaved.part(0).part(plane) for plane in Square)
    for plane in ByKey:
        _clear(d.by_key.at(plane), count, x.keys)
    for top in loop(0, x.rows, lanes):
        x.advance(history, top, count, delta_rule, elementwise)
        interleave(d_state, d.square.part(Square.STATE).at(top), x.keys)
        if elementwise:
            _clear(d.interleaved.at(0, Square.RATE), 1, (x.keys + lanes - 1 & -lanes) * lanes)
        squares = history, d_state, x.tiles.interleaved.part(0).part(Square.RATE), d_rates
        moving = x.tiles.by_key, by_row.at(0, 0, top), d.by_key, d.by_row.at(0, 0, top)
        retreat(*squares, *moving, count, x.keys, delta_rule=delta_rule, elementwise=elementwise)
        for square in list(Square)[: 1 + elementwise]:
            interleave(d.interleaved.part(0).part(square), d.square.part(square).at(top), x.keys, back=True)


def _differentiate_in_products(
    x: Scan, d: Tiles, products: chunked.Products, count: Value, needs_result: Value, delta_rule: bool
) -> None:
    _clear(d.by_key.at(ByKey.DECAY), count, x.keys)
    errors, written = map(x.tiles.by_row.part, (ByRow.ERROR, ByRow.RESULT))
    backward = chunked.Backward(x.tiles.terms, d.terms, errors, written, products, count, x.rows, x.keys)
    backward.run(d.by_row.part(ByRow.RESULT), delta_rule)
    for top in loop(0, where(needs_result, x.rows, 0), errors.lanes):
        x.advance(x.in_place, top, count, delta_rule, False)


def _store_gradients(x: Scan, d: Tiles, gradients: Gradients, piece: Piece, elementwise: bool) -> None:
    by_row, count, d_steps = x.tiles.by_row, piece.count, d.by_row.part(ByRow.STEP)
    for plane, gradient in ((ByKey.QUERY, gradients.query), (ByKey.KEY, gradients.key)):
        with when(x.normalises & gradient.present):
            factors = x.norms.part(0).part(plane)
            tilewise.through_norm(d.by_key.part(plane), x.tiles.by_key.part(plane), factors, count, x.keys)
        _store(gradient.at(0, piece.start), d.by_key.at(plane), count, x.keys)
    if elementwise:
        _store(gradients.rate, d.square.at(Square.RATE), x.rows, x.keys)
    else:
        _store(gradients.gate.at(0, piece.start), d.by_key.at(ByKey.DECAY), count, x.keys)
        with when(x.rate.present):
            _through_head_rate(x, d, count)
            _store(gradients.rate, d.square.at(Square.RATE), 1, 1)

    multiply(d_steps, d_steps, by_row.part(ByRow.SLOPE), count, x.rows)
    tilewise.sum_rows(d.fixed.part(Fixed.BIAS).part(0), d_steps, count, x.rows)
    with when(x.skip.present):  # which comes with a scale of 1
        d_skip, skip = (tiles.fixed.part(Fixed.SKIP).part(0) for tiles in (d, x.tiles))
        d_values, grad_output = d.by_row.part(ByRow.VALUE), d.by_row.part(ByRow.RESULT)
        tilewise.through_skip(d_values, d_skip, grad_output, by_row.part(ByRow.VALUE), skip, count, x.rows)
    with when(gradients.z.present):
        x.finish(count, lift(False))
        multiply(by_row.part(ByRow.Z), by_row.part(ByRow.Z), by_row.part(ByRow.RESULT), count, x.rows)
    for gradient, tile in (
        (gradients.step, d.by_row.at(ByRow.STEP)),
        (gradients.value, d.by_row.at(ByRow.VALUE)),
        (gradients.z, by_row.at(ByRow.Z)),
    ):
        _store(gradient.at(0, piece.start), tile, count, x.rows)
    for fixed, gradient in ((Fixed.BIAS, gradients.bias), (Fixed.SKIP, gradients.skip)):
        _store(gradient, d.fixed.at(fixed), 1, x.rows)


def _through_head_rate(x: Scan, d: Tiles, count: Value) -> None:
    """From the gradient of step · rate, which is the decay's logarithm, to those of its two factors."""
    d_gate, d_steps, total = d.by_key.part(ByKey.DECAY), d.by_row.part(ByRow.STEP), Var(constant(0, d.square.dtype))
    tilewise.sum_columns(d_gate, count, x.keys)
    for t in loop(0, count):
        d_steps.set((t, 0), d_steps.get(t, 0) + d_gate.get(t, 0) * x.tiles.square.get(Square.RATE, 0, 0))
        total.value += d_gate.get(t, 0) * x.tiles.by_row.get(ByRow.STEP, t, 0)
    d.square.set((Square.RATE, 0, 0), total.value)


def _store(gradient: Operand, tile: View, rows: Index, columns: Index) -> None:
    """A gradient with one column for all the tile's takes their sum."""
    with when(gradient.present):
        summed = lift(gradient.strides[2]) == 0
        with when(summed):
            tilewise.sum_columns(tile.part(0), lift(rows), lift(columns))
        gradient.store(tile, 1, rows, where(summed, 1, columns))


@functools.cache
def kernel(backward: bool, delta_rule: bool, elementwise: bool, long: bool) -> Kernel:
    """It is `elementwise` if each element of a state has its own rate of decay. Chunks that are `long` enough take the
    routes of `prefill` and `chunked`."""
    if backward:
        return Kernel(_backward, delta_rule=delta_rule, elementwise=elementwise, in_products=long)
    return Kernel(_forward, delta_rule=delta_rule, elementwise=elementwise, transposed=long)
