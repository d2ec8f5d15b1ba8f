"""Dropout's counter-based generator, written once for tensors and for kernel values.

A weight's fate depends only on the seed, the number of its row among all rows of the scores, and its column. So it
is the same for every layout, thread count and back end, and backward can draw it again.
"""

from typing import TypeVar

import torch

from anystride.jit import Value

_Integers = TypeVar("_Integers", torch.Tensor, Value)
STEP = 0x9E3779B97F4A7C15 - 2**64
ROW_MIX = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
COLUMN_MIX = (0x21F0AAAD, 0x735A2D97)


def draw_seed(device: torch.device) -> torch.Tensor:
    """Drawn outside the operator, or `torch.compile` would take two calls with equal operands for one."""
    return torch.randint(1 << 62, (), dtype=torch.int64, device=device)


def skipping(seed: torch.Tensor | None, rows: int) -> torch.Tensor | None:
    """The seed under which row 0 gets the bits of row `rows`."""
    return None if seed is None else seed + ((rows * STEP + 2**63) % 2**64 - 2**63)


def threshold(probability: float) -> int:
    """A weight is kept if its signed 32 bits are at least this."""
    return min(round(probability * 2**32), 2**32 - 1) - 2**31


def gain(probability: float) -> float:
    """The factor on the weights that are kept."""
    return 1 / (1 - probability) if probability < 1 else 0.0


def row_keys(seed: _Integers, row: _Integers) -> tuple[_Integers, _Integers]:
    """Two 32-bit keys for a row: the halves of that entry of the SplitMix64 sequence."""
    x = seed + row * STEP
    x = _fold(x, 30, 64) * ROW_MIX[0]
    x = _fold(x, 27, 64) * ROW_MIX[1]
    x = _fold(x, 31, 64)
    return x.to(torch.int32), (x >> 32).to(torch.int32)


def bits(keys: tuple[_Integers, _Integers], column: _Integers) -> _Integers:
    """32 random bits for a 32-bit column: two rounds of shift and multiply, with a key mixed into each."""
    x = _fold(column + keys[0], 16, 32) * COLUMN_MIX[0]
    return _fold(x ^ keys[1], 15, 32) * COLUMN_MIX[1]


def _fold(x: _Integers, places: int, width: int) -> _Integers:
    return x ^ ((x >> places) & ((1 << (width - places)) - 1))  # the mask, because a tensor shifts in its sign
