"""The layout of a kernel's working memory."""

from typing import NamedTuple, TypeVar

import torch

from anystride.jit.values import Value
from anystride.jit.views import CACHE_LINE

LIMIT_PER_THREAD = 16_000_000
_Size = TypeVar("_Size", int, Value)


def padded_row(nbytes: _Size) -> _Size:
    """Rows of an odd number of cache lines spread over all sets."""
    return ((nbytes + (CACHE_LINE - 1)) // (2 * CACHE_LINE) * 2 + 1) * CACHE_LINE


class Scratch(NamedTuple):
    """The shape of a kernel's scratch array."""

    planes: int
    rows: int
    columns: int

    def strides(self, dtype: torch.dtype) -> tuple[int, int]:
        """Bytes between planes and between rows."""
        row = padded_row(self.columns * dtype.itemsize)
        return padded_row(self.rows * row), row

    def size(self, dtype: torch.dtype) -> int:
        return self.planes * self.strides(dtype)[0]
