"""Where the sequences lie in a packed batch."""

import torch
from torch import Tensor

from anystride.core.segments import read_segments


def origins(seq_idx: Tensor) -> Tensor:
    """For each step of (B, T), the first step of its sequence. One begins wherever the number changes."""
    steps = torch.arange(seq_idx.shape[1], device=seq_idx.device)
    return torch.where(seq_idx != seq_idx.roll(1, 1), steps, 0).cummax(1).values


def lengths_of(offsets: Tensor, length: int) -> list[int]:
    """After checking that the sequences cover all the steps."""
    starts, lengths = read_segments("cu_seqlens", offsets, length)
    if lengths.sum() != length:
        raise ValueError(
            f"cu_seqlens covers {lengths.sum()} steps from {starts[:1].sum()}, but all {length} from 0 are expected"
        )
    return [int(n) for n in lengths]
