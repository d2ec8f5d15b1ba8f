"""Attention in Triton: `plan` gives each output its owners, `launches` binds them, and the rest are the kernels."""

from anystride.attention.gpu.launches import backward, forward, packed_backward, packed_forward

__all__ = ["backward", "forward", "packed_backward", "packed_forward"]
