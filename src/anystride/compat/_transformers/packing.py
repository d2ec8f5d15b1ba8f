"""The two descriptions of a packed batch that transformers passes to its layers."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anystride.compat._rebinding import names_in
from anystride.compat._rows import replacing

KEYWORDS = "seq_idx", "cu_seq_lens_q"


def sequence_numbers(batch: int, length: int, keywords: Mapping[str, Any]) -> Tensor | None:
    """For each token. Layers differ in which description they pass on, and some pass neither."""
    seq_idx: Tensor | None = keywords.get("seq_idx")
    if seq_idx is not None or (offsets := keywords.get("cu_seq_lens_q")) is None:
        return seq_idx
    return numbered(batch, length, offsets)


def numbered(batch: int, length: int, offsets: Tensor) -> Tensor:
    """The same from the sequences' offsets."""
    return torch.bucketize(torch.arange(batch * length, device=offsets.device).view(batch, length), offsets, right=True)


def has_scans(layer: Any) -> bool:
    """Whether it belongs to a model with recurrent layers."""
    return hasattr(sys.modules.get(type(layer).__module__), "causal_conv1d_fn")


def _is_hybrid(model: Any) -> bool:
    """Whether it runs both recurrent layers and attention, and makes their masks."""
    return has_scans(model) and "create_causal_mask" in names_in(inspect.unwrap(type(model).forward))


def guarded(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """Refuse a packed batch that our scans would keep apart, and attention that is not ours would mix."""
    forward, attention = type(model).forward, model.config._attn_implementation
    if attention in ("eager", "sdpa") and any(keywords.get(name) is not None for name in KEYWORDS):
        given = dict(zip(list(inspect.signature(forward).parameters)[1:], arguments, strict=False)) | keywords
        mask, caches = given.get("attention_mask"), given.get("use_cache")
        caches = getattr(model.config, "use_cache", False) if caches is None else caches
        caches = caches or any(given.get(name) is not None for name in ("cache", "past_key_values"))
        if (given.get("position_ids") is None or caches) if mask is None else getattr(mask, "ndim", 4) == 2:
            raise ValueError(
                f"the batch is packed, but {attention!r} attention would mix its sequences: "
                "position_ids, use_cache=False and no attention_mask are expected"
            )
    return forward(model, *arguments, **keywords)


ROW = replacing(_is_hybrid, guarded, "packing")
