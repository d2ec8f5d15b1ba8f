"""Allocation of results, and of working memory."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anystride.core import internals
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, Shape
from anystride.core.symbolic import Symbol

CPU = torch.device("cpu")
_HUGE_PAGE, _SMALL_ARENA = 2 << 20, 128 << 10
USE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)

if USE_HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _system_memory() -> float:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        return int(status[1]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else math.inf
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return math.inf


_MEMORY = _system_memory()


def check_fits(name: str, shape: Shape, dtype: torch.dtype) -> None:
    """Refuse a CPU tensor larger than the machine's memory, which the system might promise and then kill us for."""
    size = math.prod(shape) * dtype.itemsize
    if isinstance(size, int | Symbol) and not torch.compiler.is_dynamo_compiling() and size > _MEMORY:
        raise torch.OutOfMemoryError(
            f"{name} has shape {shape} and needs {int(size):,} bytes, but this machine has {_MEMORY:,} bytes of memory"
        )


def allocate(layout: Layout, device: torch.device = CPU) -> torch.Tensor:
    """An uninitialised tensor of a dense layout."""
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    return with_huge_pages(tensor) if type(tensor) is torch.Tensor and wants_huge_pages(layout, device) else tensor


@functools.cache
def allocator(dtype: torch.dtype, device: torch.device) -> Callable[[Shape, Shape, torch.dtype], torch.Tensor]:
    """From a shape, strides and that dtype, at a fraction of the cost of `torch.empty_strided`."""
    if device == CPU:
        return internals.EMPTY_STRIDED_CPU
    with torch.inference_mode(False):
        new = torch.empty(0, dtype=dtype, device=device).new_empty_strided  # which has no keywords to parse
    return lambda shape, strides, _: new(shape, strides)


def wants_huge_pages(layout: Layout, device: torch.device) -> bool:
    """Faulting a large tensor in 4 kB at a time can take longer than computing it."""
    if device.type != "cpu" or USE_HUGE_PAGES is None:
        return False
    return math.prod(layout.shape) * layout.dtype.itemsize >= 2 * _HUGE_PAGE


def with_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    _madvise(*huge_page_advice(tensor.data_ptr(), tensor.nbytes))  # only advice, so a refusal doesn't matter
    return tensor


def huge_page_advice(address: Any, size: Any) -> tuple[Any, Any, Any]:
    """The arguments of `madvise`, from integers or from a kernel's values."""
    start, stop = (address + _HUGE_PAGE - 1) & -_HUGE_PAGE, (address + size) & -_HUGE_PAGE
    return start, stop - start, USE_HUGE_PAGES


class Arena(threading.local):
    """Memory that each calling thread keeps, so that its pages are touched only once."""

    _memory: torch.Tensor | None = None
    size = -1
    address = 0

    def reserve(self, size: int) -> int:
        """The address, aligned to a cache line, of at least `size` bytes."""
        if size > self.size:
            self._memory, self.size = None, -1
            # In huge pages, a packed block needs few entries of the TLB, and spreads evenly over the cache.
            unit = _HUGE_PAGE if size > _SMALL_ARENA else mmap.PAGESIZE
            size = ceil_div(size, unit) * unit
            with torch.inference_mode(False):
                memory = allocate(Layout((size + unit,), (1,), torch.uint8))
                self._memory = memory[-memory.data_ptr() % unit :]
            self.address, self.size = self._memory.data_ptr(), size
        return self.address

    @contextlib.contextmanager
    def lent(self, size: int) -> Iterator[int]:
        """As `reserve`, but whatever runs meanwhile, such as a signal's handler, is given other memory."""
        held = self.reserve(size), self._memory, self.size
        try:
            self.size, self._memory = -1, None
            yield held[0]
        finally:
            self.size = -1
            self.address, self._memory, self.size = held

    def array(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self.reserve(count * dtype.itemsize)
        assert self._memory is not None
        return self._memory[: count * dtype.itemsize].view(dtype)


tiles = Arena()
"""What the threads of a launch use for themselves."""
partials = Arena()
"""Partial results that pass from one launch to the next."""
