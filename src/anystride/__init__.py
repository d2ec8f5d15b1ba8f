"""Fused, differentiable PyTorch kernels that are right and fast on any memory layout."""

from anystride import compat
from anystride.attention.api import scaled_dot_product_attention
from anystride.core.backends import use_backend
from anystride.core.tracing import trace

__all__ = ["compat", "scaled_dot_product_attention", "trace", "use_backend"]
__version__ = "0.1.0"
