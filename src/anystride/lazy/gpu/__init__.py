"""Lazy reductions in Triton: `formula` writes the source, `kernels` reduce it, and `launches` binds the two."""

from anystride.lazy.gpu.launches import reduce, splits

__all__ = ["reduce", "splits"]
