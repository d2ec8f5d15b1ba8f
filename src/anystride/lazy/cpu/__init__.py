"""Lazy reductions on the CPU: `tiles` lays out scratch, `kernel` writes the code, and `launches` runs it."""

from anystride.lazy.cpu.launches import reduce, splits

__all__ = ["reduce", "splits"]
