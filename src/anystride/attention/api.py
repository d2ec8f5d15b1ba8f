"""The public function: checks its arguments, and puts them in the operator's terms."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.autograd import attention
from anystride.attention.options import band, checked_numbers, narrower
from anystride.attention.packed import Options, jagged_attention
from anystride.attention.problem import Settings, check_broadcasts, scores_shape
from anystride.attention.sharded import sharded_attention
from anystride.core import backends
from anystride.core.allocation import CPU
from anystride.core.layouts import Shape
from anystride.core.operands import FLOATING, HALF, autocast_type, check_operands, flag, refuse_jit_tracing, result_type
from anystride.core.operators import Tensors, are_plain, is_jit_tracing
from anystride.core.sharding import is_sharded
from anystride.runtime.program import recall

_NAMES = ("query", "key", "value", "attn_mask", "bias")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bias: Tensor | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """softmax(scale · query keyᵀ + bias + attn_mask) value, fused, for tensors of any strides.

    >>> import anystride, torch
    >>> q, k, v = torch.randn(3, 2, 4, 128, 32)
    >>> position = torch.randn(128, 128, 4).permute(2, 0, 1).requires_grad_()  # heads innermost, as in T5
    >>> out = anystride.scaled_dot_product_attention(q, k, v, bias=position, is_causal=True)
    >>> out.sum().backward()
    >>> out.shape, position.grad.shape
    (torch.Size([2, 4, 128, 32]), torch.Size([4, 128, 128]))

    A drop-in for `torch.nn.functional.scaled_dot_product_attention`. A query that sees no key gives zeros.
    Query, key and value may also be jagged nested tensors, ragged in their length, with no mask or bias.

    Args:
        query: (..., Hq, L, E). The leading axes of query, key and value broadcast.
        key: (..., H, S, E).
        value: (..., H, S, Ev).
        attn_mask: Boolean (True attends) or additive, of any shape that broadcasts to the scores (..., Hq, L, S);
            or one of PyTorch's `CausalBias` objects.
        dropout_p: The probability of dropping a weight. The bits come from PyTorch's generator.
        is_causal: Query i sees only keys j <= i. It combines with the mask, the bias and the window.
        scale: The factor on the products. The default is E ** -0.5.
        enable_gqa: Let H divide Hq; query head h then uses key head h // (Hq / H).
        bias: A second additive term with its own broadcasting, so that it need not be merged with the mask.
        window: (left, right): query i sees only keys i - left <= j <= i + right. None on a side is unbounded.
        softcap: c, to turn each product x into c · tanh(x / c) before the bias and the mask are added.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (..., Hq, L, Ev), in the query's axis order if its last stride is 1 and it doesn't overlap itself, and
        otherwise contiguous.
    """
    if isinstance(query, Tensor) and query.is_nested:
        if attn_mask is not None or bias is not None:
            raise ValueError("attn_mask or bias is given, but neither is expected beside a nested query")
        options = Options(is_causal, dropout_p, scale, enable_gqa, window, softcap, backend)
        return jagged_attention(query, key, value, options)

    left, right = band(window, is_causal)
    if attn_mask is not None and is_causal_bias(attn_mask):
        check_operands({"query": query, "key": key, "value": value})
        _check((query, key, value), flag("enable_gqa", enable_gqa))
        right, attn_mask = narrower(right, _causal_offset(attn_mask, query.shape[-2], key.shape[-2])), None
    if bias is not None and is_causal_bias(bias):
        raise TypeError("bias is a CausalBias, but a tensor of numbers is expected: pass it as attn_mask")

    tensors = query, key, value, attn_mask, bias
    plain = are_plain(tensors, required=3)
    device = CPU if plain else check_operands(_by_name(tensors))
    dtype = _result_type(tensors, autocast_type("cpu" if plain else device.type))
    scale, softcap, dropout_p = checked_numbers(scale, softcap, dropout_p)
    settings = Settings(scale, softcap, left, right, dropout_p, dtype, backends.choose(backend, device))
    grouped = flag("enable_gqa", enable_gqa)
    if plain and settings.backend == "cpu" and not dropout_p and (grouped or _has_equal_heads(query, key, value)):
        return attention.direct((*tensors, None), settings)[0]  # Its plan checks the shapes.
    _check(tensors, grouped)
    operands = *tensors, dropout.draw_seed(device) if dropout_p > 0 else None
    return (sharded_attention if is_sharded(*tensors) else attention)(operands, settings)[0]


def _by_name(tensors: Tensors) -> dict[str, Any]:
    return {name: x for n, (name, x) in enumerate(zip(_NAMES, tensors, strict=False)) if n < 3 or x is not None}


def _has_equal_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.ndim == key.ndim == value.ndim and (
        query.ndim < 3 or query.shape[-3] == key.shape[-3] == value.shape[-3]
    )


def _result_type(tensors: Any, autocast: torch.dtype | None) -> torch.dtype:
    query, key, value, *terms = tensors
    result: torch.dtype = query.dtype
    if autocast or result not in FLOATING or not result == key.dtype == value.dtype:
        result = result_type({"query": result, "key": key.dtype, "value": value.dtype}, autocast)
    for name, x in zip(_NAMES[3:], terms, strict=True):
        if x is None or x.dtype in (torch.float32, result) or (name == "attn_mask" and x.dtype == torch.bool):
            continue
        if not (result == autocast and x.dtype in HALF):
            kinds = "bool, float32" if name == "attn_mask" else "float32"
            raise TypeError(f"{name} has type {x.dtype}, but {kinds} or query's type, {query.dtype}, is expected")
    return result


def _check(tensors: Tensors, grouped: bool) -> None:
    named = _by_name(tensors)
    shapes = [tuple(x.shape) for x in named.values()]
    recall(_check_shapes, (tuple(named), grouped), shapes)


def _check_shapes(options: tuple[Sequence[str], bool], shapes: Sequence[Shape]) -> None:
    (names, grouped), (query, key, value, *terms) = options, shapes
    scores = scores_shape(query, key, value, grouped)
    for name, shape in zip(names[3:], terms, strict=True):
        check_broadcasts(name, shape, scores)


def is_causal_bias(mask: object) -> bool:
    # That module imports the whole compiler. If nobody has imported it, there are none of its objects.
    module = None if type(mask) is Tensor else sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _causal_offset(mask: Any, queries: int, keys: int) -> int:
    """How far past its own position a query sees under a `CausalBias`."""
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        given = f"{mask.seq_len_q} queries and {mask.seq_len_kv} keys"
        raise ValueError(f"attn_mask is a causal bias for {given}, but one for {queries} and {keys} is expected")
    if mask.variant.name != "LOWER_RIGHT":
        return 0
    if isinstance(mask.seq_len_q, Tensor) or isinstance(mask.seq_len_kv, Tensor):
        refuse_jit_tracing("attention with a causal bias that is made from traced sizes")
    return int(mask.seq_len_kv - mask.seq_len_q) if is_jit_tracing() else keys - queries
