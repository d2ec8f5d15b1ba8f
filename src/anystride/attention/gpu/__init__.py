"""Attention in Triton: `plan` gives each output its owners, `launches` binds them, and the rest are the kernels."""

from anystride.attention.gpu.launches import attend
from anystride.attention.gpu.packed import attend_packed

__all__ = ["attend", "attend_packed"]
