"""The sides of a kernel's tiles, and how they shrink to fit a device. All here is pure."""

from collections.abc import Callable
from typing import NamedTuple

from anystride.core.symbolic import bucket, sym_max, sym_min

SMALLEST = 16
"""The least side of a matrix product."""


class Tiling(NamedTuple):
    """Each kernel says what lies along the three sides, which are powers of two."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 2
    """How many tiles are on their way from memory at once."""
    registers: int = 0
    """The most that a thread may use on an NVIDIA GPU, so that more programs run at once. 0 leaves it open."""

    def smaller(self) -> "Tiling | None":
        """The next to try, when this one doesn't fit."""
        if self.stages > 2:
            return self._replace(stages=self.stages - 1)
        rows, columns, depth, warps, stages, _ = self
        if rows >= max(columns, depth // 4) and rows > SMALLEST:
            return self._replace(rows=rows // 2, warps=min(warps, 4))
        if columns >= depth // 4 and columns > SMALLEST:
            return self._replace(columns=columns // 2)
        if depth > SMALLEST:
            return self._replace(depth=depth // 2)
        return self._replace(stages=1) if stages > 1 else None

    def within(self, shared_bytes: int, estimate: Callable[["Tiling"], int]) -> "Tiling":
        """The first that is expected to fit. A good guess saves compiling those before it."""
        tiling = self
        while estimate(tiling) > shared_bytes and (smaller := tiling.smaller()):
            tiling = smaller
        return tiling


def side(size: int, most: int, least: int = SMALLEST) -> int:
    """The power of two that covers a size, within these bounds."""
    return bucket(sym_max(least, sym_min(most, size)))
