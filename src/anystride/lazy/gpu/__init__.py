"""Lazy reductions in Triton: `emitter` writes a formula, `kernels` reduce it, and `launches` binds the two."""

from anystride.lazy.gpu.launches import reduce, split

__all__ = ["reduce", "split"]
