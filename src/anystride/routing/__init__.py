"""Taking calls that were written for PyTorch: `mode` those within a block, and `calls` those of a patched module."""

from anystride.routing.calls import (
    attempt,
    attention,
    gated_mlp,
    linear,
    reason_to_leave,
    reason_to_leave_layer,
    rms_norm,
    tried,
)
from anystride.routing.mode import accelerate

__all__ = [
    "accelerate",
    "attempt",
    "attention",
    "gated_mlp",
    "linear",
    "reason_to_leave",
    "reason_to_leave_layer",
    "rms_norm",
    "tried",
]
