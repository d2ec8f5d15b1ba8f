"""The fused projection in Triton: `launches` tiles and binds it, and `kernels` run the steps in `branch`."""

from anystride.pair.gpu.launches import project, project_backward

__all__ = ["project", "project_backward"]
