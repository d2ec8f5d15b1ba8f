"""The memory under a tensor: filling it with poison, reserving it without touching it, and noticing writes to it."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

VAST_BYTES = 1 << 28
"""Storage beyond this size is neither filled nor copied, if the tensor holds only a small part of it."""

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def is_vast(extent: int, x: Tensor) -> bool:
    """Whether `extent` elements of storage would be too many to touch for the sake of `x`."""
    return extent * x.itemsize > VAST_BYTES and extent > 8 * x.numel()


def poison(x: Tensor) -> float:
    """A value for the gaps around `x`, which spoils any result that it is read into.

    Integers may be indices, so they get their own greatest value: a wild one would turn a wrong answer into a crash.
    """
    if x.is_floating_point() or x.is_complex():
        return math.nan
    if not x.numel():
        return 1
    least, greatest = (int(bound) for bound in x.long().aminmax())
    return greatest if least < greatest else int(not greatest)


def reserve(extent: int, dtype: torch.dtype) -> Tensor | None:
    """Zeros that cost nothing until they are written, or None if the system will not promise so many.

    Another 2³¹ elements lie before the first, so an offset that wraps at 32 bits reads zeros and does not crash.
    """
    if sys.platform == "win32":  # It would commit the whole range.
        return None
    lead = 2**31 * dtype.itemsize
    try:
        pages = mmap.mmap(-1, lead + extent * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError):
        return None
    for advice in ("MADV_NOHUGEPAGE", "MADV_DONTDUMP"):
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, advice))
    return torch.frombuffer(pages, dtype=dtype, offset=lead)


class Snapshot:
    """The bytes of a tensor's whole storage, gaps included; or only of its values, if the storage is vast."""

    def __init__(self, x: Tensor) -> None:
        self._view = x.detach()
        self._whole = not is_vast(x.untyped_storage().nbytes() // x.itemsize, x)
        self._before = self._bytes().clone()

    def writes(self) -> tuple[int, int]:
        """How many values, and how many elements in the gaps, have changed. Bits are compared, so NaN equals NaN."""
        x, now = self._view, self._bytes()[: len(self._before)]
        if torch.equal(now, self._before):
            return 0, 0
        changed = (now != self._before).view(-1, x.itemsize).any(1)
        if not self._whole:
            return int(changed.sum()), 0
        inside = torch.zeros_like(changed)
        inside.as_strided(x.shape, x.stride(), x.storage_offset()).fill_(True)
        return int((changed & inside).sum()), int((changed & ~inside).sum())

    def _bytes(self) -> Tensor:
        x = self._view if self._whole else self._view.clone(memory_format=torch.contiguous_format)
        return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
