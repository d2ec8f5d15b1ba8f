"""`attn_implementation="anystride"` for Hugging Face transformers."""

import functools
import warnings
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from anystride.attention.api import scaled_dot_product_attention

NAME = "anystride"
# Ignoring one of these would silently change a model's output.
_UNSUPPORTED = {
    "s_aux": "attention sinks",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


@functools.cache
def install() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, sdpa_mask)  # a name with no mask function gets no padding mask at all
    _refuse_unfit_models()


def _refuse_unfit_models() -> None:
    """transformers checks that a model supports its own implementations, but takes a registered one on trust.

    A model that was written for eager attention alone would misread our masks, which are boolean or absent, and
    silently attend to padding or to the future.
    """
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def check_ours_too(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        chosen = check(model, *arguments, **keywords)
        if chosen == NAME and not (model._supports_sdpa or model._supports_attention_backend):
            raise ValueError(
                f"attn_implementation is {NAME!r}, but {type(model).__name__} supports no fused attention: use 'eager'"
            )
        return chosen

    PreTrainedModel.get_correct_attn_implementation = check_ours_too  # type: ignore[method-assign,assignment]


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, length, width), and gives (batch, length, heads, width) and no weights."""
    for name, feature in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f"{name} is given, but anystride has no {feature}: use the 'eager' attention")
    if others.get("output_attentions"):
        warnings.warn(
            "anystride never forms the attention weights: use the 'eager' attention to get them", stacklevel=2
        )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask already holds causality and any sliding window, and a single query sees the whole cache.
    causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)
    result = scaled_dot_product_attention(
        query,
        key,
        value,
        attention_mask,
        dropout,
        causal,
        scale=scaling,
        enable_gqa=True,
        bias=position_bias,
        softcap=softcap,
    )
    # Some models `view` this. It is contiguous already when the query's heads were split from one projection.
    return result.transpose(1, 2).contiguous(), None
