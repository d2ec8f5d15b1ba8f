"""`patch`'s rows for `torch.nn`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anystride import routing
from anystride.attention.api import scaled_dot_product_attention
from anystride.compat._rows import Left, defines_forward, has_stock_forward, is_pristine, replacing
from anystride.core import internals, tracing
from anystride.dense import api as dense


def linear(module: Any, input: Tensor) -> Tensor:
    stock = type(module).forward is nn.Linear.forward and has_stock_forward(nn.Linear)
    result = linear_of(module, input, None) if stock else None
    return type(module).forward(module, input) if result is None else result


def linear_of(module: Any, input: Tensor, activation: str | None, transposed: bool = False) -> Tensor | None:
    """What a linear layer gives, and then the activation. None if that is left to PyTorch."""
    parameters = internals.parameters_of(module)
    if "weight" not in parameters or "bias" not in parameters:
        tracing.skip("linear", "its weight or bias is computed, as a parametrised one is")
        return None
    weight = parameters["weight"].mT if transposed else parameters["weight"]
    return routing.linear(input, weight, parameters["bias"], activation)


def is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward and is_pristine(module)


def _check_linear(module: nn.Linear) -> None:
    defines_forward(nn.Linear)(module)
    if "weight" not in internals.parameters_of(module):
        raise Left("its weight is computed, as a parametrised one is")
    if not internals.is_ordinary(module.weight) and not nn.parameter.is_lazy(module.weight):
        raise Left(f"its weight is a {type(module.weight).__name__}")


def multihead_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    arguments = query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
    tensors = [query, key, value, key_padding_mask, attn_mask, *module.parameters()]
    found = None
    if has_stock_forward(type(module)):
        found = routing.attempt("multihead_attention", tensors, module.embed_dim, _attend, module, *arguments)
    result: tuple[Tensor, Tensor | None] = found or type(module).forward(module, *arguments)
    return result


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding: Tensor | None,
    need_weights: bool,
    mask: Tensor | None,
    average: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    if (
        not query.ndim == key.ndim == value.ndim in (2, 3)
        or key.shape[:-1] != value.shape[:-1]
        or (is_causal and mask is None)
    ):
        raise ValueError("the arguments do not fit together")
    length_first = query.ndim == 3 and not module.batch_first
    heads = [x.unflatten(-1, (module.num_heads, module.head_dim)) for x in _projections(module, query, key, value)]
    q, k, v = (x.movedim(0, 2) if length_first else x.transpose(-3, -2) for x in heads)
    scores = (*q.shape[:-1], k.shape[-2])
    if q.shape[:-2] != k.shape[:-2] or (padding is not None and padding.shape != (*scores[:-3], scores[-1])):
        raise ValueError("the arguments do not fit together")
    if mask is not None and mask.shape not in (scores[-2:], (math.prod(scores[:-2]), *scores[-2:])):
        raise ValueError("attn_mask does not fit the scores")
    is_causal = is_causal and padding is None and not need_weights  # PyTorch takes the hint only then.
    mask = None if mask is None or is_causal else mask.unflatten(0, scores[:-2]) if mask.ndim == 3 else mask
    padding = None if padding is None else padding[..., None, None, :]
    dropout_p, weights = module.dropout if module.training else 0.0, None
    if need_weights:
        weights = dense.matmul(q * module.head_dim**-0.5, k.mT)
        for term in (x for x in (mask, padding) if x is not None):
            weights = weights + _additive(term, weights.dtype)
        weights = functional.dropout(weights.softmax(-1).to(q.dtype), dropout_p)
        output, weights = dense.matmul(weights, v), weights.mean(-3) if average else weights
    else:
        mask = ~mask if mask is not None and mask.dtype == torch.bool else mask
        bias = None if padding is None else _additive(padding, q.dtype)
        output = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, bias=bias)
    output = output.movedim(2, 0) if length_first else output.transpose(-3, -2)
    return dense.linear(output.flatten(-2), module.out_proj.weight, module.out_proj.bias), weights


def _projections(module: Any, *sources: Tensor) -> list[Tensor]:
    weight, bias = module.in_proj_weight, module.in_proj_bias
    if weight is not None and sources[0] is sources[1] and sources[1] is sources[2]:
        return list(dense.linear(sources[0], weight, bias).chunk(3, -1))
    weights = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight) if weight is None else weight.chunk(3)
    return list(map(dense.linear, sources, weights, [None] * 3 if bias is None else bias.chunk(3)))


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """True hides, in this module's masks."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"a mask has dtype {mask.dtype}, but bool or a floating one is expected")
    return mask


def _check_attention(module: nn.MultiheadAttention) -> None:
    defines_forward(nn.MultiheadAttention)(module)
    if module.bias_k is not None or module.add_zero_attn:
        raise Left("it appends keys of its own")


def encoder_layer(
    module: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """PyTorch's own would go round its children, to a fused operator, whenever no gradient is needed."""
    intact = has_stock_forward(type(module)) and not internals.overrides_encoder_blocks(module)
    changed = None if intact else "its forward or its blocks have been replaced"
    if reason := changed or routing.reason_to_leave([src, *module.parameters()], module.linear1.out_features):
        tracing.skip("encoder_layer", reason)
        stock: Tensor = type(module).forward(module, src, src_mask, src_key_padding_mask, is_causal)
        return stock
    mask, padding = (None if x is None else _additive(x, src.dtype) for x in (src_mask, src_key_padding_mask))

    def attention(x: Tensor) -> Any:
        options = {"attn_mask": mask, "key_padding_mask": padding, "need_weights": False, "is_causal": is_causal}
        return module.dropout1(module.self_attn(x, x, x, **options)[0])

    def feed_forward(x: Tensor) -> Any:
        name = (
            "relu" if module.activation is functional.relu else "gelu" if module.activation is functional.gelu else None
        )
        hidden = linear_of(module.linear1, x, name) if name and is_linear(module.linear1) else None
        hidden = module.activation(module.linear1(x)) if hidden is None else hidden
        return module.dropout2(module.linear2(module.dropout(hidden)))

    for norm, block in ((module.norm1, attention), (module.norm2, feed_forward)):
        src = src + block(norm(src)) if module.norm_first else norm(src + block(src))
    return src


def _check_encoder_layer(module: nn.TransformerEncoderLayer) -> None:
    defines_forward(nn.TransformerEncoderLayer)(module)
    if internals.overrides_encoder_blocks(module):
        raise Left("it has its own blocks")


ROWS = [
    replacing(lambda x: isinstance(x, nn.Linear), linear, "linear", _check_linear),
    replacing(
        lambda x: isinstance(x, nn.MultiheadAttention), multihead_attention, "linear, attention", _check_attention
    ),
    replacing(
        lambda x: isinstance(x, nn.TransformerEncoderLayer), encoder_layer, "linear, attention", _check_encoder_layer
    ),
]
