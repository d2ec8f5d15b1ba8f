"""The two operators: their operands, their settings, and the layouts of their results.

Every scan is one recurrence. A head's state S has a row for each value channel, and a column for each key channel::

    Δ = clamp(softplus(step + bias))
    S = exp(gate, or Δ · rate) · S
    S += Δ · (value - S key) ⊗ key          without "- S key" unless it is the delta rule
    result = (scale · S query + skip · value) · silu(z)
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, dense
from anystride.core.operands import FLOATING, INTEGERS, compute_type
from anystride.core.plan import by_name
from anystride.core.symbolic import sym_max, sym_min

RECURRENCE = {
    "query": "btgk",
    "key": "btgk",
    "value": "bthv",
    "step": "bthV",
    "gate": "bthK",
    "rate": "hVK",
    "bias": "hV",
    "skip": "hV",
    "z": "bthv",
    "initial": "nhvk",
    "offsets": "o",
    "seq_idx": "bt",
}
"""The axes of each operand: batch, time, groups, heads, values, keys and sequences. A capital may have size 1."""
CONVOLUTION = {"x": "bct", "weight": "cw", "bias": "c", "initial": "bcs", "seq_idx": "bt"}
"""Batch, channels, time, width, and the steps that a state holds."""
TABLES = "offsets", "seq_idx"
NORM_EPS = 1e-6
_CHUNK, _CHUNK_ELEMENTS = 64, 1 << 16


class Recurrence(NamedTuple):
    dtype: torch.dtype
    backend: str
    delta_rule: bool = False
    scale: float | None = 1.0
    """None stands for 1 / sqrt(keys)."""
    normalises: bool = False
    """Whether queries and keys are divided by their lengths."""
    softplus: bool = False
    low: float = -math.inf
    high: float = math.inf
    time_last: bool = False
    """Whether the result lies so in memory. The delta rule's final state lies with its values innermost."""
    saves: bool = True
    """Whether forward keeps the state before each chunk. If it has not, backward finds them again."""

    def scale_for(self, keys: int) -> float:
        return float(max(int(keys), 1) ** -0.5) if self.scale is None else self.scale


class Convolution(NamedTuple):
    dtype: torch.dtype
    backend: str
    silu: bool
    dilation: int
    kept: int
    """The steps in the initial and the final state: at least as many as a window reaches back."""
    channels_last: bool


def chunk_length(keys: int) -> int:
    """Steps between two states that backward keeps. A few rows of all the states in a chunk must fit in scratch."""
    return sym_max(1, sym_min(_CHUNK, _CHUNK_ELEMENTS // sym_max(keys, 1)))


def sizes_of(axes: Mapping[str, str], tensors: Mapping[str, Layout]) -> dict[str, int]:
    """Each axis's size, after checking the operands against each other, so that no kernel can leave a tensor."""
    sizes: dict[str, int] = {}
    for name, x in tensors.items():
        spelled = axes[name]
        if x.dtype not in (INTEGERS if name in TABLES else FLOATING):
            raise TypeError(f"{name} has dtype {x.dtype}, which a scan does not take")
        if len(x.shape) != len(spelled) or not all(
            (axis.isupper() and size == 1) or sizes.setdefault(axis.lower(), size) == size
            for axis, size in zip(spelled, x.shape, strict=True)
        ):
            raise ValueError(f"{name} has shape {x.shape}, which does not fit the other operands")
    return sizes


def recurrence_layouts(operands: Sequence[Layout | None], settings: Recurrence) -> tuple[Layout, ...]:
    """Of the result, the final states, and the state before each chunk."""
    tensors, summed = by_name(list(RECURRENCE), operands), compute_type(settings.dtype)
    sizes = sizes_of(RECURRENCE, tensors)
    batch, length, groups, heads, values, keys = (sizes[axis] for axis in "btghvk")
    sequences = sizes["o"] - 1 if "o" in sizes else batch
    if sizes.get("n", sequences) != sequences or ("o" in sizes and batch != 1) or heads % sym_max(groups, 1):
        raise ValueError(f"a scan's operands have the sizes {sizes}, which do not fit together")
    chunks = 0 if settings.backend == "reference" or not settings.saves else ceil_div(length, chunk_length(keys))
    return (
        dense((batch, length, heads, values), settings.dtype, (0, 2, 3, 1) if settings.time_last else None),
        dense((sequences, heads, values, keys), summed, (0, 1, 3, 2) if settings.delta_rule else None),
        dense((batch, heads, chunks, values, keys), summed),
    )


def convolution_layouts(operands: Sequence[Layout | None], settings: Convolution) -> tuple[Layout, ...]:
    """Of the result and the final state."""
    tensors = by_name(list(CONVOLUTION), operands)
    sizes, kept = sizes_of(CONVOLUTION, tensors), settings.kept
    if sizes.get("s", kept) != kept or not 0 <= (sizes["w"] - 1) * settings.dilation <= kept or settings.dilation < 1:
        raise ValueError(f"a convolution's operands have the sizes {sizes}, which do not fit {settings}")
    return (
        dense(tensors["x"].shape, settings.dtype, (0, 2, 1) if settings.channels_last else None),
        dense((sizes["b"], sizes["c"], kept), tensors.get("initial", settings).dtype),
    )
