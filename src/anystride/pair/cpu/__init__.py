"""The fused projection on the CPU: `plan` tiles it, `launches` binds it, and `kernels` run it."""

from anystride.pair.cpu.launches import project, project_backward

__all__ = ["project", "project_backward"]
