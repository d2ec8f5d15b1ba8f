"""Screening for the nearest neighbours of wide points.

|x|² + |y|² − 2 x·y is a matrix product, and quicker than a sum of squared differences, above all in bfloat16. But it
cancels. So it serves only as a lower bound, with its greatest possible error taken off. A pair whose bound is no less
than the K-th distance so far cannot be among the K least. All others are summed from differences, so no bit of the
result depends on the screen. An overflow makes the bound NaN, which excludes nothing.
"""

from collections.abc import Callable, Hashable, Iterator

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
    when,
    where,
)
from anystride.jit.conversion import encode
from anystride.jit.gemm import DEPTH, gemm_block
from anystride.jit.pairs import paired_words
from anystride.jit.streams import Streams
from anystride.lazy.cpu.tiles import NORMS, PAIRS, SUMS, Tiles
from anystride.lazy.cpu.topk import recoded
from anystride.lazy.plan import Varies


class Screen:
    """It is left out for ever more blocks while it excludes too little, as it does far from the origin."""

    def __init__(self, tiles: Tiles, tile: Callable[[Hashable], View], keep: int) -> None:
        self._tiles, self._tile, self._keep = tiles, tile, keep
        self._tried, self._passed, self._skipped, self._wait = (Var(0) for _ in range(4))
        self.is_on = Var(False)

    def summarise(self, side: Varies, count: Value) -> None:
        x = self._tiles.screened[side]
        views = self._matrix(x), self._tile((NORMS, x)).part(0).part(0), self._matrix((PAIRS, x))
        _summarise(*views, lift(x.width), count, paired=self._tiles.paired)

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
        row_norms, lane_norms = (self._tile((NORMS, x)).part(0).part(0) for x in sides)
        sizes = count, columns, lift(sides[0].width)
        gemm_block(products, left.T, right.at(0, column), *sizes, lift(False), Streams.idle(), paired=tiles.paired)
        for c in loop(0, columns, products.lanes):
            worst = recoded(self._tile(SUMS)[self._keep - 1, 0, column + c])
            half = (worst if node is tiles.roots[0] else worst * worst) * 0.5
            found, inside, own = Var(0), first_lanes(columns - c, products.lanes), lane_norms[column + c]
            for row in loop(0, count):
                bound = own + row_norms.broadcast(row) - products[row, c]
                listed.set(found.value, row)
                found.value += any_lane(inside & ~(bound >= half)).to(torch.int64)
                products[row, c] = torch.inf
            self._tried.value += count
            self._passed.value += found.value
            yield c, listed, found.value

    def _matrix(self, key: Hashable) -> View:
        return self._tile(key).part(0).with_any_strides()


@Routine
def _summarise(points: View, norms: View, pairs: View, width: Value, count: Value, *, paired: bool) -> None:
    """For each column of `points`, half its squared norm less its share of the error. If `paired`, also round it."""
    limits = torch.finfo(points.dtype)
    rounding = 1.01 * torch.finfo(torch.bfloat16).eps if paired else 0
    relative, absolute = ((width + 4 * DEPTH).to(points.dtype) * x for x in (limits.eps, 4 * limits.tiny))
    for c in loop(0, count, points.lanes):
        sums = [Var(constant(0, points.dtype, points.lanes)) for _ in range(2)]
        for entry in loop(0, width, 2):
            both = points[entry, c], where(entry + 1 < width, points[minimum(entry + 1, width - 1), c], 0)
            for total, x in zip(sums, both, strict=True):
                total.value += x * x
            if paired:
                first, second = (encode(x, torch.bfloat16) for x in both)
                pairs[entry >> 1, c] = paired_words(first, second, lift(True))
        half = (sums[0].value + sums[1].value) * 0.5
        norms[c] = half - half * (relative + rounding) - absolute
