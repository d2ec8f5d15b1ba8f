"""Recurrences along a sequence: causal convolution, Mamba's scans and the gated delta rule.

Names and axis orders are those of the `causal_conv1d`, `mamba_ssm` and `fla` packages.
"""

from anystride.scan.convolution import causal_conv1d_fn, causal_conv1d_update
from anystride.scan.delta_rule import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from anystride.scan.mamba import mamba_chunk_scan_combined, selective_scan_fn, selective_state_update

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "mamba_chunk_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]
