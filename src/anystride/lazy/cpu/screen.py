"""Screening for the nearest neighbours of wide points.

|x|² + |y|² − 2 x·y is a matrix product, and quicker than a sum of squared differences, above all in 16 bits. But it
cancels. So it serves only as a lower bound, with its greatest possible error taken off. A pair whose bound is no less
than the K-th distance so far cannot be among the K least. All others are summed from differences, so no bit of the
result depends on the screen. An overflow makes the bound NaN, which excludes nothing.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import torch

from anystride.jit import (
    Routine,
    Value,
    Var,
    View,
    any_lane,
    constant,
    first_lanes,
    lift,
    local,
    loop,
    minimum,
    sqrt,
    when,
    where,
)
from anystride.jit.conversion import encode
from anystride.jit.function import current
from anystride.jit.gemm import DEPTH, gemm_block
from anystride.jit.pairs import paired_words
from anystride.jit.streams import Streams
from anystride.lazy.cpu.tiles import NORMS, PAIRS, SUMS, Tiles
from anystride.lazy.cpu.topk import recoded
from anystride.lazy.plan import Varies

_LENGTH = 32_000  # to which a point is scaled for int16. No entry overflows then, and no dot product overflows int32.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float32's low bits.


class Screen:
    """It is left out for ever more blocks while it excludes too little, as it does far from the origin."""

    def __init__(self, tiles: Tiles, tile: Callable[[Hashable], View], keep: int) -> None:
        self._tiles, self._tile, self._keep = tiles, tile, keep
        self._tried, self._passed, self._skipped, self._wait = (Var(0) for _ in range(4))
        self._quantised = tiles.paired and current().target.pairs_int16
        self.is_on = Var(False)

    def summarise(self, side: Varies, count: Value) -> None:
        x = self._tiles.screened[side]
        views = self._matrix(x), self._matrix((NORMS, x)), self._matrix((PAIRS, x))
        rounds = self._tiles.paired and not self._quantised
        _summarise(*views, lift(x.width), count, rounds=rounds, quantises=self._quantised)

    def begin_block(self, earlier: Value, count: Value) -> None:
        """After n terms, one in n / K is among the K least so far. A vector passes if any of its lanes does."""
        self._skipped.value += 1
        with when(self.is_on.value):
            self._wait.value = where(2 * self._passed.value > self._tried.value, 2 * self._wait.value + 1, 0)
            self._tried.value = self._passed.value = self._skipped.value = 0
        is_early = earlier < 2 * self._tile(SUMS).lanes * self._keep
        self.is_on.value = ~is_early & (self._skipped.value >= self._wait.value)
        with when(self.is_on.value):
            self.summarise(Varies.INNER, count)

    def candidates(self, column: Value, columns: Value, count: Value) -> Iterator[tuple[Value, View, Value]]:
        """For each vector of a panel, its place, a list of the rows that pass, and their number.

        The panel's distances are left infinite.
        """
        tiles, listed, (node,) = self._tiles, local(torch.int64, self._tiles.inner), self._tiles.tiled
        sides, products = [tiles.screened[x] for x in (Varies.INNER, Varies.LANES)], self._matrix(node)
        left, right = (self._matrix((PAIRS, x) if tiles.paired else x) for x in sides)
        row_norms, lane_norms = (self._matrix((NORMS, x)) for x in sides)
        dtype = torch.int32 if self._quantised else products.dtype
        sums, left, right = (replace(x, dtype=dtype) for x in (products, left.T, right.at(0, column)))
        sizes = count, columns, lift(sides[0].width)
        gemm_block(sums, left, right, *sizes, lift(False), Streams.idle().table, paired=tiles.paired)
        for c in loop(0, columns, products.lanes):
            worst = recoded(self._tile(SUMS)[self._keep - 1, 0, column + c])
            half = (worst if node is tiles.roots[0] else worst * worst) * 0.5
            found, inside, own = Var(0), first_lanes(columns - c, products.lanes), lane_norms[0, column + c]
            for row in loop(0, count):
                product = sums[row, c].to(products.dtype, signed=True)
                if self._quantised:
                    product = product * row_norms.broadcast(1, row) * lane_norms[1, column + c]
                bound = own + row_norms.broadcast(0, row) - product
                listed.set(found.value, row)
                found.value += any_lane(inside & ~(bound >= half)).to(torch.int64)
                products[row, c] = torch.inf
            self._tried.value += count
            self._passed.value += found.value
            yield c, listed, found.value

    def _matrix(self, key: Hashable) -> View:
        return self._tile(key).part(0).with_any_strides()


@Routine
def _summarise(
    points: View, norms: View, pairs: View, width: Value, count: Value, *, rounds: bool, quantises: bool
) -> None:
    """For each column of `points`, half its squared norm less its share of the error.

    It also `rounds` the column to bfloat16, or `quantises` it to int16, with the unit in the second row of `norms`.
    """
    limits, terms = torch.finfo(points.dtype), width.to(points.dtype)
    relative, absolute = ((terms + 4 * DEPTH) * x for x in (limits.eps, 4 * limits.tiny))
    rounding: Value | float = 1.01 * torch.finfo(torch.bfloat16).eps * rounds
    if quantises:
        moved = sqrt(terms) * (0.51 / _LENGTH)  # of a point's length
        rounding = moved * (2 + moved) * (1 + relative)

    def entries(c: Value) -> Iterator[tuple[View, Value, Value]]:
        for n in loop(0, width, 2):
            yield pairs.at(n >> 1, c), points[n, c], where(n + 1 < width, points[minimum(n + 1, width - 1), c], 0)

    for c in loop(0, count, points.lanes):
        sums = [Var(constant(0, points.dtype, points.lanes)) for _ in range(2)]
        for word, *both in entries(c):
            for total, x in zip(sums, both, strict=True):
                total.value += x * x
            if rounds:
                first, second = (encode(x, torch.bfloat16) for x in both)
                word.write(paired_words(first, second, lift(True)))
        square = sums[0].value + sums[1].value
        norms[0, c] = 0.5 * square * (1 - relative - rounding) - absolute
        if quantises:
            length = sqrt(square * (1 + relative) + absolute)  # which is no less than the true one
            norms[1, c], scale = length * (1 / _LENGTH), _LENGTH / length
            for word, *both in entries(c):
                first, second = ((x * scale + _ROUNDER).bits_as(torch.int32) for x in both)
                word.write(paired_words(first & 0xFFFF, second, lift(True)))
