"""Attention on the CPU: `plan` divides the work, `launches` binds it to the kernels, and `sequences` packs it."""

from anystride.attention.cpu.launches import attend
from anystride.attention.cpu.sequences import attend_packed

__all__ = ["attend", "attend_packed"]
