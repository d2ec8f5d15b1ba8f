"""Lazy reductions on the CPU: `tiles` lays out scratch, `points` and `kernel` write code, and `launches` runs it."""

from anystride.lazy.cpu.launches import reduce, split

__all__ = ["reduce", "split"]
