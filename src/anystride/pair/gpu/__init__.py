"""The fused projection in Triton: `launches` tiles and binds it, and `kernels` run the steps in `branch`."""

from anystride.pair.gpu.launches import project

__all__ = ["project"]
