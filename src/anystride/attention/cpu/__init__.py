"""Attention on the CPU: `plan` divides the work, `launches` binds it, and `forward` and `backward` are the kernels."""

from anystride.attention.cpu.launches import run_backward as backward
from anystride.attention.cpu.launches import run_forward as forward
from anystride.attention.cpu.sequences import packed_backward, packed_forward

__all__ = ["backward", "forward", "packed_backward", "packed_forward"]
