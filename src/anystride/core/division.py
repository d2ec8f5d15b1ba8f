"""The arithmetic of dividing work into pieces and among threads."""

import itertools


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def piece_size(size: int, pieces: int, multiple: int = 1) -> int:
    """The length of each of about so many equal pieces."""
    return min(size, ceil_div(ceil_div(size, pieces), multiple) * multiple)


def occupancy(tasks: int, threads: int) -> float:
    """The share of the time for which the threads are busy, given equal tasks."""
    return tasks / (ceil_div(tasks, threads) * threads)


def pieces_to_fill(tasks: int, threads: int, least: int = 1) -> int:
    """Into how many pieces each task must be cut to keep the threads busy."""
    return next(pieces for pieces in itertools.count(least) if occupancy(tasks * pieces, threads) >= 0.9)
