"""Ragged products and softmax in Triton: `tables` lists the components, `launches` binds them, and `kernels` run."""

from anystride.ragged.gpu.launches import product, softmax

__all__ = ["product", "softmax"]
