"""Allocation of results."""

import ctypes
import math
import mmap
import os

import torch

from anystride.core.layouts import Layout, Shape

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_USE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)

if _USE_HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _system_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return math.inf


_MEMORY = _system_memory()


def check_fits(name: str, shape: Shape, dtype: torch.dtype) -> None:
    """Refuse a CPU tensor larger than the machine's memory, which the system might promise and then kill us for."""
    size = math.prod(shape) * dtype.itemsize
    if isinstance(size, int) and not torch.compiler.is_dynamo_compiling() and size > _MEMORY:
        raise torch.OutOfMemoryError(
            f"{name} has shape {shape} and needs {size:,} bytes, but this machine has {_MEMORY:,} bytes of memory"
        )


def allocate(layout: Layout, device: torch.device = CPU) -> torch.Tensor:
    """An uninitialised tensor of a dense layout.

    A large one asks for huge pages: faulting it in 4 kB at a time can take longer than computing it.
    """
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    real = type(tensor) is torch.Tensor and tensor.is_cpu
    if real and tensor.nbytes >= 2 * _HUGE_PAGE and _USE_HUGE_PAGES is not None:
        address = tensor.data_ptr()
        start, stop = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
        _madvise(start, stop - start, _USE_HUGE_PAGES)  # only advice, so a refusal doesn't matter
    return tensor
