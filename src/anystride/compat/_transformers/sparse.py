"""Sparse attention, in which an indexer chooses the keys, or the blocks of keys, that each query sees."""

import functools
from typing import Any

import torch
from torch import Tensor

from anystride.attention.flex import trace_mods
from anystride.compat._transformers.masks import PatternMask, Rule
from anystride.compat._transformers.switching import NAME
from anystride.core.internals import in_dispatch_mode
from anystride.core.operators import is_jit_tracing


def selected(indices: Tensor, count: int) -> Tensor:
    """The boolean (batch, heads or 1, L, count) table of (batch, [heads,] L, top-k) indices.

    As in transformers' `build_selection_mask`, an index outside `range(count)` selects nothing.
    """
    spare = indices.long().masked_fill((indices < 0) | (indices >= count), count)
    table = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool).scatter_(-1, spare, True)[..., :count]
    return table[:, None] if table.dim() == 3 else table


@functools.cache
def keep_minimax_padding() -> None:
    """MiniMax M3 gives a registered function no mask, although a chosen block may hold padding. Pass it on."""
    from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLAttention

    forward = MiniMaxM3VLAttention.forward

    @functools.wraps(forward)
    def forward_with_counts(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if layer.indexer is not None and layer.config._attn_implementation == NAME:
            keywords["token_counts"] = arguments[2] if len(arguments) > 2 else keywords["attention_mask"]
        return forward(layer, *arguments, **keywords)

    MiniMaxM3VLAttention.forward = forward_with_counts  # type: ignore[method-assign]


def block_mask(indices: Tensor, block_size: int, counts: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Each query sees the earlier keys, other than padding, in the blocks chosen for its group of heads.

    `counts` is (batch, S + 1): the running count of real tokens, right-aligned. In a static cache it starts at minus
    the number of empty slots.
    """
    (batch, heads, queries, _), keys, device = query.shape, key.shape[2], query.device
    blocks = selected(indices, -(-keys // block_size))
    group = heads // blocks.shape[1]
    slots = (torch.arange(keys, device=device) - counts[:, :1]).clamp_max(counts.shape[1] - 2)
    is_real = counts.diff().gather(1, slots) > 0
    first_query = counts[:, 0] + (counts.shape[1] - 1 - queries)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        visible = (kv_idx <= q_idx + first_query[b]) & is_real[b, kv_idx]
        return visible & blocks[b, h // group, q_idx, kv_idx // block_size]

    def build() -> Tensor:
        b, h, q_idx, kv_idx = (torch.arange(size, device=device) for size in shape)
        mask: Tensor = mask_mod(b[:, None, None, None], h[:, None, None], q_idx[:, None], kv_idx)
        return mask

    shape = (batch, heads, queries, keys)
    if torch.compiler.is_compiling() or is_jit_tracing() or in_dispatch_mode():
        return build()
    traced = trace_mods(shape, torch.float32, device, mask_mod=mask_mod)
    return PatternMask.of(shape, device, False, Rule(mask_mod, traced, build))
