"""Working memory for kernels, kept between calls so that its pages are touched only once."""

import threading
from typing import NamedTuple

import torch

from anystride.core.allocation import allocate
from anystride.core.layouts import Layout
from anystride.jit.views import CACHE_LINE

LIMIT_PER_THREAD = 16_000_000


class Scratch(NamedTuple):
    """The shape of a kernel's scratch array."""

    planes: int
    rows: int
    columns: int

    def strides(self, dtype: torch.dtype) -> tuple[int, int]:
        """Bytes between planes and between rows. Each is an odd number of cache lines, to spread over all sets."""
        row = -(-self.columns * dtype.itemsize // CACHE_LINE) | 1
        return (self.rows * row | 1) * CACHE_LINE, row * CACHE_LINE

    def size(self, dtype: torch.dtype) -> int:
        return self.planes * self.strides(dtype)[0]


class Arena(threading.local):
    """Memory that each calling thread keeps for itself. It holds nothing from one call to the next."""

    _memory: torch.Tensor | None = None
    size = -1
    _address = 0

    def reserve(self, size: int) -> int:
        """The address, aligned to a cache line, of at least `size` bytes."""
        if size > self.size:
            self._memory, self.size = None, -1
            with torch.inference_mode(False):
                self._memory = allocate(Layout((size,), (1,), torch.uint8))
            self._address, self.size = self._memory.data_ptr(), size
        return self._address

    def array(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self.reserve(count * dtype.itemsize)
        assert self._memory is not None
        return self._memory[: count * dtype.itemsize].view(dtype)


tiles = Arena()
"""What the threads of a launch use for themselves."""
partials = Arena()
"""Partial results that pass from one launch to the next."""
