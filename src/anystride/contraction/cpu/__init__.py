"""Contractions on the CPU: `plan` picks a route and its tiles, `launches` binds them, and `kernel` runs them."""

from anystride.contraction.cpu.launches import contract

__all__ = ["contract"]
