"""The ragged softmax's kernel, and its launch."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy
from torch import Tensor

from anystride.core.operands import compute_type
from anystride.jit import (
    Flag,
    Input,
    Int,
    Kernel,
    MaybeInput,
    Number,
    Output,
    Routine,
    Tile,
    Value,
    Var,
    View,
    cases,
    constant,
    exp_nonpositive,
    fill,
    finite_peak,
    first_lanes,
    fold,
    lift,
    loop,
    maximum,
    minimum,
    sum_lanes,
    when,
    where,
)
from anystride.jit.scratch import Scratch
from anystride.jit.summation import two_sum
from anystride.jit.values import rounded_mul
from anystride.ragged.cpu.pieces import PLACE_WORDS, Listed, Listing, Pieces, TableLaunch, entries, located
from anystride.ragged.geometry import COMPONENT, Geometry

_LENGTH, _LINES, _PLACES = range(3)
"""An entry of the table. The words of the two sources, and then of the target, start at `_PLACES`."""
_PEAK, _TOTAL, _ERROR = range(3)
"""The numbers of a line. The last is what rounding has taken from its total so far."""
_TILE, _ELEMENT_WORK = 8192, 40


def run(tensors: Mapping[str, Tensor], geometry: Geometry, label: int) -> None:
    """Fill the last tensor: the result from the source, or the source's gradient from the result and its gradient."""
    *sources, (name, target) = tensors.items()
    if geometry.sizes.prod(0).sum() < target.numel():
        target.zero_()
    pieces = Pieces.whole(geometry)
    if not len(pieces):
        return
    means, steps = pieces.sizes.mean(1), geometry.tensors[name].strides.max(1)
    others = [n for n in range(len(means)) if n != label]
    lines = max(others, key=lambda n: (means[n], n != COMPONENT))
    across = bool(means[lines] < 4 or (means[label] >= 16 and steps[label] < steps[lines]))
    for other in others:
        pieces = pieces.cut(other, 1) if other != lines else pieces.cut(lines, 16 if across else 64, 16)

    count = int(pieces.sizes[lines].max())
    block = min(_TILE // (count if across else max(count, 16)) // 16 * 16, int(pieces.sizes[label].max()))
    words = [pieces.sizes[label], pieces.sizes[lines]]
    for key, x in (sources[0], sources[-1], (name, target)):
        words += pieces.place(geometry.tensors[key], *((lines, label) if across else (label, lines)), x.itemsize)
    named = {"first": sources[0][1], "second": sources[1][1] if len(sources) > 1 else None, "target": target}
    shape = (count, block) if across else (block, count)
    arguments = {
        "across": across,
        "block": block,
        "tiles": Scratch(2, *shape),
        "numbers": Scratch(1, 3, count),
    }
    costs = (words[_LENGTH] + 8.0) * (words[_LINES] + 4.0) * _ELEMENT_WORK
    listing = Listing(numpy.stack(words), costs, numpy.ones(len(costs), bool))
    TableLaunch(softmax_pieces, compute_type(target.dtype), list(named), listing, arguments)(*named.values())


@Kernel
def softmax_pieces(
    listed: Listed,
    first: Input,
    second: MaybeInput,
    target: Output,
    across: Flag,
    block: Int,
    tiles: Tile,
    numbers: Tile,
) -> None:
    """target = softmax(first); or, with a second source, the gradient first · (second - Σ first · second).

    A piece is some lines along the softmax's axis, and one cell owns it. A first pass over its blocks finds each
    line's numbers, and a second writes. Lines lie side by side in the lanes, or each `across` them if that is denser.
    """
    operands, numbers, backward = (first, second, target), numbers.part(0), second.present
    for entry, _ in entries(listed):
        length, lines = entry.get(_LENGTH), entry.get(_LINES)
        *sources, target = (located(x, entry, _PLACES + n * PLACE_WORDS) for n, x in enumerate(operands))
        fill(numbers.at(_PEAK), 1, lines, constant(-math.inf, tiles.dtype))
        fill(numbers.at(_TOTAL), 2, lines, constant(0, tiles.dtype))
        for writes in loop(0, 2):
            for start in loop(0, length, block):
                count = minimum(block, length - start)
                corner = 0, where(across, 0, start), where(across, start, 0)
                shape = 1, where(across, lines, count), where(across, count, lines)
                for n, source in enumerate(sources):
                    with when(source.present & ((writes == 0) | (length > block))):
                        source.at(*corner).load(tiles.at(n), *shape)
                with cases() as case:
                    for along_lanes in (True, False):
                        with case(across == lift(along_lanes)):
                            views = tiles.part(0), tiles.part(1), numbers
                            _pass(*views, count, lines, backward, writes != 0, across=along_lanes)
                with when(writes != 0):
                    target.at(*corner).store(tiles, *shape)


@dataclass(frozen=True, eq=False)
class _Lines:
    """One line across the lanes, or a line in each lane."""

    numbers: View
    first: Value
    length: Value
    across: bool

    def places(self) -> Iterator[tuple[tuple[Value, Value], Value]]:
        """Each vector's place in the tile, and which of its lanes count."""
        lanes = self.numbers.lanes
        for n in loop(0, self.length, lanes if self.across else 1):
            yield (
                ((self.first, n), first_lanes(self.length - n, lanes)) if self.across else ((n, self.first), lift(True))
            )

    def get(self, row: int) -> Value:
        return self.numbers.broadcast(row, self.first) if self.across else self.numbers[row, self.first]

    def set(self, row: int, vector: Value) -> None:
        self.numbers.at(row, self.first).write(vector[0] if self.across else vector)

    def add(self, vector: Value, decay: Number = 1) -> None:
        """To the total, which is rescaled first."""
        term = sum_lanes(vector).splat(vector.lanes) if self.across else vector
        total, error = two_sum(rounded_mul(self.get(_TOTAL), decay), term + self.get(_ERROR) * decay)
        self.set(_TOTAL, total)
        self.set(_ERROR, error)

    def peak(self, vector: Value) -> Value:
        return fold(maximum, vector).splat(vector.lanes) if self.across else vector


@Routine
def _pass(
    first: View,
    second: View,
    numbers: View,
    length: Value,
    count: Value,
    backward: Value,
    writes: Value,
    *,
    across: bool,
) -> None:
    for line in loop(0, count, 1 if across else first.lanes):
        lines = _Lines(numbers, line, length, across)
        peak, before, total = Var(lines.get(_PEAK)), lines.get(_TOTAL), Var(constant(0, first.dtype, first.lanes))
        with cases() as case:
            with case(backward & writes):
                for place, _ in lines.places():
                    first[place] *= second[place] - before
            with case(backward):
                for place, _ in lines.places():
                    total.value += first[place] * second[place]
                lines.add(total.value)
            with case(writes):
                shift, inverse = finite_peak(peak.value), 1 / before
                for place, _ in lines.places():
                    first[place] = exp_nonpositive(first[place] - shift) * inverse
            with case():
                for place, inside in lines.places():
                    peak.value = maximum(where(inside, first[place], -math.inf), peak.value)
                highest = lines.peak(peak.value)
                shift = finite_peak(highest)
                for place, inside in lines.places():
                    total.value += where(inside, exp_nonpositive(first[place] - shift), 0)
                lines.add(total.value, exp_nonpositive(lines.get(_PEAK) - shift))
                lines.set(_PEAK, highest)
