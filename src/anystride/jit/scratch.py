"""The layout of a kernel's working memory."""

from typing import NamedTuple

import torch

from anystride.jit.views import CACHE_LINE

LIMIT_PER_THREAD = 16_000_000


class Scratch(NamedTuple):
    """The shape of a kernel's scratch array."""

    planes: int
    rows: int
    columns: int

    def strides(self, dtype: torch.dtype) -> tuple[int, int]:
        """Bytes between planes and between rows. Each is an odd number of cache lines, to spread over all sets."""
        row = (self.columns * dtype.itemsize + CACHE_LINE - 1) // (2 * CACHE_LINE) * 2 + 1
        return (self.rows * row // 2 * 2 + 1) * CACHE_LINE, row * CACHE_LINE

    def size(self, dtype: torch.dtype) -> int:
        return self.planes * self.strides(dtype)[0]
