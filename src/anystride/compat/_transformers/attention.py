"""The attention function: puts a layer's call in the terms of `scaled_dot_product_attention`."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anystride import routing
from anystride.attention.api import attend as attend_dense
from anystride.attention.api import scaled_dot_product_attention
from anystride.attention.flex import trace_mods
from anystride.attention.options import Options
from anystride.attention.problem import Mods
from anystride.compat._transformers.batching import attend_requests
from anystride.compat._transformers.keywords import HARMLESS, check_unused
from anystride.compat._transformers.masks import ADDITIVE_MODELS, PatternMask, Rule
from anystride.compat._transformers.packing import KEYWORDS, has_scans, numbered, sequence_numbers
from anystride.compat._transformers.sparse import block_mask, selected
from anystride.compat._transformers.switching import Switched
from anystride.core import tracing
from anystride.scan.packing import origins


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *options: Any, **keywords: Any
) -> Any:
    """In a model that `patch` has switched, a call that we refuse or would be slower at goes to PyTorch's attention."""
    reason = None
    if "read_index" in keywords:  # `generate_batch` gives us no mask that PyTorch's attention could use.
        return _attend(module, query, key, value, attention_mask, *options, **keywords)
    if (routing.calls.SLOWER or not query.is_cpu) and _is_switched(module):
        reason = routing.reason_to_leave([query, key, value])
    packed = _packing_of_scans(module, query, key, keywords) if any(x in keywords for x in KEYWORDS) else None
    if reason is None:
        try:
            return _attend(module, query, key, value, attention_mask, *options, packed=packed, **keywords)
        except (NotImplementedError, TypeError, ValueError) as error:
            if not _is_switched(module) or keywords.get("block_indices") is not None:  # which PyTorch's would ignore
                raise
            reason = str(error)
    tracing.skip("attention", reason)
    if type(attention_mask) is PatternMask:
        attention_mask, keywords["is_causal"] = _read_pattern(attention_mask, query, key)
    if packed is not None:
        causal = attention_mask is None and keywords.get("is_causal", getattr(module, "is_causal", True))
        attention_mask = _dense_within(packed, attention_mask, causal)
    return sdpa_attention_forward(module, query, key, value, attention_mask, *options, **keywords)


def _packing_of_scans(module: Any, query: Tensor, key: Tensor, keywords: dict[str, Any]) -> Tensor | None:
    """Each token's sequence, where `patch` has let recurrent layers take a packed batch. Attention must follow them."""
    if not (query.is_cpu and _is_switched(module) and has_scans(module)):
        return None
    numbers = sequence_numbers(query.shape[0], query.shape[2], keywords)
    if numbers is None or numbers.shape != (query.shape[0], query.shape[2]) or query.shape[2] == 1:
        return None
    if key.shape[2] != query.shape[2]:
        raise ValueError(
            f"the batch is packed and has {query.shape[2]} tokens, but attention has {key.shape[2]} keys: "
            "an empty dynamic cache is expected, or use_cache=False"
        )
    return origins(numbers)


def _dense_within(numbers: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    same = numbers[:, None, :, None] == numbers[:, None, None]
    if mask is None:
        return same.tril() if causal else same
    return mask & same if mask.dtype == torch.bool else torch.where(same, mask, -torch.inf)


def _is_switched(module: Any) -> bool:
    return isinstance(getattr(getattr(module, "config", None), "_attn_implementation", None), Switched)


def _expects_eager(module: Any) -> bool:
    """In eager attention no mask means that every key is seen, whatever the layer's `is_causal` says."""
    return getattr(getattr(module, "config", None), "model_type", None) in ADDITIVE_MODELS and not _is_switched(module)


def _attend(
    module: Any,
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
    token_counts: Tensor | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    read_index: Any = None,
    packed: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, head_dim), and gives (batch, length, heads, head_dim) and no weights.

    As in eager attention, a mask alone decides what a query sees, whatever `is_causal` and `sliding_window` say.
    """
    if token_counts is not None and read_index is None:
        block_size = module.config.index_block_size
        attention_mask = block_mask(others.pop("block_indices"), block_size, token_counts, query, key)
    if not HARMLESS.issuperset(others):
        check_unused(module, others)
    if output_attentions:
        warnings.warn(
            "anystride never forms the attention weights: use the 'eager' attention to get them", stacklevel=3
        )
    sink = None if s_aux is None and sinks is None else _sink_scores(s_aux, sinks, query)
    if read_index is not None:
        window = (sliding_window - 1, None) if sliding_window else None
        options = Options(True, dropout, scaling, True, window, softcap, None, None, None if sink is None else sink[0])
        if position_bias is not None or indices is not None:
            raise NotImplementedError("generate_batch on anystride takes no position_bias or indices: use 'sdpa'")
        return attend_requests(query, key, value, (cu_seq_lens_q, cu_seq_lens_k), options), None

    mask, causal, rule = attention_mask, False, None
    if mask is None:
        if indices is None and not _expects_eager(module):  # An indexer has applied causality already.
            causal = _declared_causal(module, is_causal, sliding_window, query.shape[2], key.shape[2])
    elif type(mask) is PatternMask and _follows_rule(mask, query, key):
        rule, mask = mask.rule, None
    elif type(mask) is PatternMask:
        sees_all = mask.built is None and not mask.causal and mask.rule is None  # as in every step of decoding
        mask, causal = (None, False) if sees_all else _read_pattern(mask, query, key)
    # transformers' sparse models write their selection into an additive mask. A boolean one may lack it.
    if indices is not None and (mask is None or mask.dtype == torch.bool):
        mask = selected(indices, key.shape[2]) if mask is None else mask & selected(indices, key.shape[2])

    mods = rule and rule.traced
    # A patched model without scans keeps the answer that it gave.
    if cu_seq_lens_q is not None and not _is_switched(module) and _are_own(cu_seq_lens_q, query, key):
        packed = numbered(1, query.shape[2], cu_seq_lens_q.to(query.device))
    if packed is not None and torch.compiler.is_compiling():
        mask = _dense_within(packed, mask)
    elif packed is not None:
        mods = _within_sequences(rule, packed, query)
    if mods is None:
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
            softcap=softcap,
            sinks=sink,
        )
    else:
        options = Options(causal, dropout, scaling, True, None, softcap, None, None, sink)
        result = attend_dense([query, key, value, mask, position_bias], options, mods)
    # Some models `view` this. It is contiguous already when the query's heads were split from one projection.
    return result.transpose(1, 2).contiguous(), None


def _follows_rule(mask: PatternMask, query: Tensor, key: Tensor) -> bool:
    if mask.rule is None or torch.compiler.is_compiling() or type(query) is not Tensor:
        return False
    batch, heads, queries, _ = query.shape
    return mask.is_intact() and mask.shape in [(batch, size, queries, key.shape[2]) for size in (1, heads)]


def _are_own(offsets: Tensor, query: Tensor, key: Tensor) -> bool:
    """Whether they are this layer's: a model hands them to its other towers too."""
    tokens = query.shape[2]
    return (
        not torch.compiler.is_compiling() and (len(query), key.shape[2]) == (1, tokens) and bool(offsets[-1] == tokens)
    )


def _within_sequences(rule: Rule | None, numbers: Tensor, query: Tensor) -> Mods | None:
    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        same = numbers[b, q_idx] == numbers[b, kv_idx]
        return same if rule is None else same & rule.function(b, h, q_idx, kv_idx)

    return trace_mods((*query.shape[:3], query.shape[2]), torch.float32, query.device, mask_mod=mask_mod)


def _read_pattern(mask: PatternMask, query: Tensor, key: Tensor) -> tuple[Tensor | None, bool]:
    """The kernel's `attn_mask` and `is_causal`."""
    if mask.rule is not None or not mask.is_intact():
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
    """One more score in each query's softmax, in a shape that broadcasts to (batch, heads, L)."""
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
    return sinks[..., 0]
