"""Contractions on the CPU: `plan` picks a route and its tiles, `launches` binds them, and `kernel` runs them."""

from anystride.contraction.cpu.launches import contract, contract_into, route

__all__ = ["contract", "contract_into", "route"]
