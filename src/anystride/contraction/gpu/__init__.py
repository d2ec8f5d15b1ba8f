"""Contractions in Triton: `plan` picks a route and its tiles, `launches` binds them, and `kernel` runs them."""

from anystride.contraction.gpu.launches import contract, contract_into

__all__ = ["contract", "contract_into"]
