"""The attention function: puts a layer's call in the terms of `scaled_dot_product_attention`."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anystride import routing
from anystride.attention.api import scaled_dot_product_attention
from anystride.compat._transformers.keywords import HARMLESS, check_unused
from anystride.compat._transformers.masks import PatternMask
from anystride.compat._transformers.switching import Switched
from anystride.core import tracing


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *options: Any, **keywords: Any
) -> Any:
    """In a model that `patch` has switched, a call that we refuse or would be slower at goes to PyTorch's attention."""
    reason = None
    if (routing.calls.SLOWER or not query.is_cpu) and _is_switched(module):
        reason = routing.reason_to_leave([query, key, value])
    if reason is None:
        try:
            return _attend(module, query, key, value, attention_mask, *options, **keywords)
        except (NotImplementedError, TypeError, ValueError) as error:
            if not _is_switched(module) or keywords.get("block_indices") is not None:  # which PyTorch's would ignore
                raise
            reason = str(error)
    tracing.skip("attention", reason)
    if type(attention_mask) is PatternMask:
        attention_mask, keywords["is_causal"] = _read_pattern(attention_mask, query, key)
    return sdpa_attention_forward(module, query, key, value, attention_mask, *options, **keywords)


def _is_switched(module: Any) -> bool:
    return isinstance(getattr(getattr(module, "config", None), "_attn_implementation", None), Switched)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    *,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, head_dim), and gives (batch, length, heads, head_dim) and no weights.

    As in eager attention, a mask alone decides what a query sees, whatever `is_causal` and `sliding_window` say.
    """
    if not HARMLESS.issuperset(others):
        check_unused(module, others)
    if output_attentions:
        warnings.warn(
            "anystride never forms the attention weights: use the 'eager' attention to get them", stacklevel=3
        )
    # Sparse models write their selection into an additive mask. A boolean one is ours, which knows nothing of it.
    if indices is not None and (attention_mask is None or attention_mask.dtype == torch.bool):
        raise NotImplementedError("indices is given, but anystride expects an additive mask that holds the selection")

    mask, causal = attention_mask, False
    if mask is None:
        causal = _declared_causal(module, is_causal, sliding_window, query.shape[2], key.shape[2])
    elif type(mask) is PatternMask:
        sees_all = mask.built is None and not mask.causal  # as in every step of decoding
        mask, causal = (None, False) if sees_all else _read_pattern(mask, query, key)

    window = None
    if s_aux is not None or sinks is not None:
        position_bias = _bias_with_sinks(position_bias, _sink_scores(s_aux, sinks, query), key.shape[2])
        if mask is not None:
            mask = pad(mask.expand(*mask.shape[:-1], key.shape[2]), (1, 0), value=mask.dtype == torch.bool)
        key, value = pad(key, (0, 0, 1, 0)), pad(value, (0, 0, 1, 0))
        if causal:
            causal, window = False, (None, 1)  # every real key has moved one place on

    result = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        causal,
        scale=scaling,
        enable_gqa=True,
        bias=position_bias,
        window=window,
        softcap=softcap,
    )
    # Some models `view` this. It is contiguous already when the query's heads were split from one projection.
    return result.transpose(1, 2).contiguous(), None


def _read_pattern(mask: PatternMask, query: Tensor, key: Tensor) -> tuple[Tensor | None, bool]:
    """The kernel's `attn_mask` and `is_causal`."""
    if not mask.is_intact():
        return mask.dense(), False
    if mask.causal and mask.shape[2:] != (query.shape[2], key.shape[2]):
        return mask.dense(), False  # made for other lengths, so it must broadcast or raise like any other mask
    return None, mask.causal


def _declared_causal(
    module: torch.nn.Module, is_causal: bool | None, sliding_window: int | None, queries: int, keys: int
) -> bool:
    """Whether a layer that never asked for a mask says that it is causal. One that says nothing is not."""
    if sliding_window is not None and 0 < sliding_window < keys:
        raise ValueError(
            f"attention_mask is None, but a mask is expected to hold sliding_window={sliding_window} over {keys} keys"
        )
    declared = getattr(module, "is_causal", None)
    if is_causal is None:
        is_causal = declared
    if not is_causal or queries == 1:  # a single query is the newest token, which sees the whole cache
        return False
    if declared is False:  # a caller's flag for the text model has reached, say, the vision tower
        raise ValueError(f"is_causal is True, but {type(module).__name__} is not causal and has no mask: leave it out")
    if queries != keys:
        raise ValueError(
            f"attention_mask is None, but a mask is expected to say where {queries} causal queries lie in {keys} keys"
        )
    return True


def _sink_scores(s_aux: Tensor | None, sinks: Tensor | None, query: Tensor) -> Tensor:
    """One more score in each query's softmax, in a shape that broadcasts to (batch, heads, L, 1)."""
    batch, heads, queries, _ = query.shape
    if sinks is None:
        assert s_aux is not None
        if s_aux.shape != (heads,):
            raise ValueError(
                f"s_aux has shape {tuple(s_aux.shape)}, but one sink for each of {heads} heads is expected"
            )
        sinks = s_aux.view(1, heads, 1, 1)
    elif s_aux is not None:
        raise ValueError("s_aux and sinks are both given, but only one of them is expected")
    elif sinks.shape != (batch, heads, queries, 1):
        raise ValueError(f"sinks has shape {tuple(sinks.shape)}, but {(batch, heads, queries, 1)} is expected")
    return sinks if sinks.dtype == query.dtype else sinks.float()


def _bias_with_sinks(bias: Tensor | None, scores: Tensor, keys: int) -> Tensor:
    """A sink is a key of zeros with a value of zeros, placed first, whose whole score comes from the bias."""
    first_column = pad(scores, (0, keys))
    return first_column if bias is None else first_column + pad(bias.expand(*bias.shape[:-1], keys), (1, 0))
