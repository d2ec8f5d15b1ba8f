"""Fused, differentiable PyTorch kernels that are right and fast on any memory layout."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from anystride.core.process import VERSION as _VERSION
from anystride.core.process import without_collections as _without_collections

with _without_collections():
    from anystride import compat, ragged, scan
    from anystride.attention.api import scaled_dot_product_attention
    from anystride.attention.flex import flex_attention
    from anystride.compat._patch import patch, unpatch
    from anystride.contraction.api import contract_path, einsum, ncon, tensordot, transpose
    from anystride.contraction.namespace import abs, log10, max, stack  # noqa: F401
    from anystride.core.backends import use_backend
    from anystride.core.tracing import trace
    from anystride.dense.api import gated_mlp, linear, matmul
    from anystride.folding.outer import outer_product_mean
    from anystride.lazy.tensor import LazyTensor, Pm, Vi, Vj
    from anystride.pair.pair_bias import attention_pair_bias
    from anystride.pair.triangle import triangle_attention, triangle_multiplicative_update
    from anystride.routing import accelerate

if TYPE_CHECKING:
    from anystride import testing

__all__ = [
    "LazyTensor",
    "Pm",
    "Vi",
    "Vj",
    "accelerate",
    "attention_pair_bias",
    "compat",
    "contract_path",
    "einsum",
    "flex_attention",
    "gated_mlp",
    "linear",
    "matmul",
    "ncon",
    "outer_product_mean",
    "patch",
    "ragged",
    "scaled_dot_product_attention",
    "scan",
    "tensordot",
    "testing",
    "trace",
    "transpose",
    "triangle_attention",
    "triangle_multiplicative_update",
    "unpatch",
    "use_backend",
]
__version__ = _VERSION

if not TYPE_CHECKING:  # A type checker would take every misspelt name for a module.

    def __getattr__(name: str) -> ModuleType:
        """Import the checker at its first use."""
        if name == "testing":
            return importlib.import_module("anystride.testing")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
