"""The arithmetic of dividing work into pieces and among threads."""

import itertools
from typing import Any, TypeVar

from anystride.core.symbolic import sym_max, sym_min

THREAD_WORK = 100_000
"""Multiply-adds that repay waking a thread."""


_Size = TypeVar("_Size", bound=Any)


def ceil_div(a: _Size, b: Any) -> _Size:
    """Of ints, symbols or a kernel's values."""
    quotient: _Size = (a + (b - 1)) // b
    return quotient


def piece_size(size: int, pieces: int, multiple: int = 1) -> int:
    """The length of each of about so many equal pieces."""
    return sym_min(size, ceil_div(ceil_div(size, pieces), multiple) * multiple)


def threads_for(work: int, most: int) -> int:
    """How many threads so many multiply-adds repay."""
    return sym_max(1, sym_min(most, work // THREAD_WORK))


def occupancy(tasks: int, threads: int) -> float:
    """The share of the time for which the threads are busy, given equal tasks."""
    return tasks / (ceil_div(tasks, threads) * threads)


def pieces_to_fill(tasks: int, threads: int, least: int = 1) -> int:
    """Into how many pieces each task must be cut to keep the threads busy."""
    if tasks * least >= 9 * threads:
        return least
    tasks, threads = int(tasks), int(threads)
    return next(pieces for pieces in itertools.count(int(least)) if occupancy(tasks * pieces, threads) >= 0.9)
