"""Contractions in Triton: `plan` picks a route and its tiles, `launches` binds them, and `kernel` runs them."""

from anystride.contraction.gpu.launches import contract

__all__ = ["contract"]
