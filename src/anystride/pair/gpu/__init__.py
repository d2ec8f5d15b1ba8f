"""The fused projection in Triton: `launches` tiles and binds the kernels, which share `projection` and `branch`."""

from anystride.pair.gpu.launches import project

__all__ = ["project"]
