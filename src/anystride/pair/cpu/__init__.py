"""The fused projection on the CPU: `plan` tiles it, `launches` binds it, and `kernels` run it."""

from anystride.pair.cpu.launches import project

__all__ = ["project"]
