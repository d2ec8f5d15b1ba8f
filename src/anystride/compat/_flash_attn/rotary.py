"""flash-attn's rotary position embedding."""

import torch
from torch import Tensor


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x is (..., heads, head_dim), and the positions broadcast to its leading axes."""
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        given = f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        raise ValueError(f"cos and sin have shapes {given}, but (positions, up to {x.shape[-1] // 2}) is expected")
    dtype, half = torch.promote_types(x.dtype, torch.float32), cos.shape[1]
    cos, sin = (table[positions].unsqueeze(-2).to(dtype) for table in (cos, sin))
    axis = -1 if interleaved else -2
    a, b = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)
    return torch.cat([turned, x[..., 2 * half :]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is (batch, length, heads, head_dim), or (tokens, heads, head_dim) beside `cu_seqlens`."""
    if x.ndim != 3 + (cu_seqlens is None):
        raise ValueError(f"x has shape {tuple(x.shape)}, but four axes, or three beside cu_seqlens, are expected")
    positions, offsets = torch.arange(x.shape[-3], device=x.device), torch.as_tensor(seqlen_offsets, device=x.device)
    if cu_seqlens is None:
        positions = positions + offsets[..., None]
    else:
        sequences = torch.bucketize(positions, cu_seqlens[1:-1], right=True)
        positions = positions + (offsets - cu_seqlens[:-1])[sequences]
    result = rotated(x, cos, sin, positions, interleaved)
    return x.copy_(result) if inplace else result
