"""`steps` composes the operators from projections, which `plan` tiles, `launches` binds and `kernels` run."""

from anystride.pair.cpu.steps import pair_bias, pair_bias_backward, update, update_backward

__all__ = ["pair_bias", "pair_bias_backward", "update", "update_backward"]
