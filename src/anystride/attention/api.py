"""The public function: checks its arguments, and puts them in the operator's terms."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.autograd import attention, plan_attention, programmable_attention
from anystride.attention.options import Options, alibi, band, checked_numbers, narrower, sink_column, with_some_width
from anystride.attention.packed import jagged_attention
from anystride.attention.problem import (
    CAPTURED,
    DIFFERENTIABLE,
    RUN_TIME,
    Mods,
    Settings,
    check_broadcasts,
    result_layouts,
    scores_shape,
)
from anystride.attention.sharded import sharded_attention
from anystride.attention.statistics import log_sum_exp
from anystride.core import backends
from anystride.core.allocation import CPU
from anystride.core.layouts import Shape, padded
from anystride.core.operands import (
    HALF,
    autocast_type,
    check_operands,
    flag,
    refuse_jit_tracing,
    remembered,
    result_type,
)
from anystride.core.operators import Tensors, are_plain, is_jit_tracing
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.sharding import is_sharded
from anystride.runtime.program import Program, cached_by_shape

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
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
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
        alibi_slopes: (Hq,) or (B, Hq). Adds -slope · |i + S - L - j|, after the cap.
        sinks: One more score in each softmax, with no value: (Hq,), or any shape that broadcasts to (..., Hq, L).
        return_lse: Also return each row's log-sum-exp, (..., Hq, L). It is differentiable, and -inf for an empty row.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (..., Hq, L, Ev), in the query's axis order if its last stride is 1 and it doesn't overlap itself, and
        otherwise contiguous.
    """
    tensors = [query, key, value, attn_mask, bias]
    programmable = alibi_slopes is not None or sinks is not None or return_lse is not False
    if not programmable:
        result = _inference(tensors, backend, dropout_p, is_causal, scale, enable_gqa, window, softcap)
        if result is not None:
            return result
    options = is_causal, dropout_p, scale, enable_gqa, window, softcap, backend
    if isinstance(query, Tensor) and query.is_nested:
        if attn_mask is not None or bias is not None:
            raise ValueError("attn_mask or bias is given, but neither is expected beside a nested query")
        return jagged_attention(query, key, value, Options(*options, alibi_slopes, sinks, return_lse))
    return attend(tensors, Options(*options, alibi_slopes, sinks, return_lse), Mods() if programmable else None)


def attend(tensors: list[Any], options: Options, mods: Mods | None) -> Any:
    """Check the five tensors and the options. With no `mods`, there are no slopes, sinks or log-sum-exp either."""
    query, key, value, attn_mask, bias = tensors
    is_causal, dropout_p, scale, enable_gqa, window, softcap, backend, slopes, sinks, return_lse, _ = options
    if not (plain := are_plain(tensors, required=3)):
        if is_causal_bias(bias):
            raise TypeError("bias is a CausalBias, but a tensor of numbers is expected: pass it as attn_mask")
        tensors[3] = None if is_causal_bias(attn_mask) else attn_mask
        check_operands(_by_name(tensors))
    mask, device = tensors[3], CPU if plain else query.device
    dtypes = (
        query.dtype,
        key.dtype,
        value.dtype,
        None if mask is None else mask.dtype,
        None if bias is None else bias.dtype,
    )
    autocast, backend = autocast_type("cpu" if plain else device.type), backends.choose(backend, device)
    settings = _settings(backend, autocast, dropout_p, is_causal, scale, enable_gqa, window, softcap, *dtypes)
    if plain and backend == "cpu" and not settings.dropout_p and mods is None:
        return attention.direct((*tensors, None), settings)[0]  # Its plan checks the shapes.

    named = _by_name(tensors)
    scores = cached_by_shape(_check_shapes, (tuple(named), settings.grouped), [tuple(x.shape) for x in named.values()])
    if mask is not attn_mask:
        offset = _causal_offset(attn_mask, query.shape[-2], key.shape[-2])
        settings = settings._replace(right=narrower(settings.right, offset))
    if mods is None:
        operands = *tensors, dropout.draw_seed(device) if settings.dropout_p > 0 else None
        return (sharded_attention if is_sharded(*tensors) else attention)(operands, settings)[0]
    check_operands(by_name(("query", "alibi_slopes", "sinks"), (query, slopes, sinks)))
    mods = mods if slopes is None else alibi(slopes, *padded(scores, 4)[-4:-2])
    sinks, with_rows = None if sinks is None else sink_column(sinks, scores[:-1]), flag("return_lse", return_lse)
    result, statistics = attend_with_mods(tensors, settings, mods, sinks, with_rows)
    return (result, log_sum_exp(statistics)) if with_rows else result


def attend_with_mods(
    tensors: list[Any], settings: Settings, mods: Mods, sinks: Tensor | None, with_rows: bool
) -> tuple[Tensor, Tensor]:
    """The result and the statistics, from checked arguments. Those are right only if asked for `with_rows`."""
    query, key, value, *biases = tensors
    seed = dropout.draw_seed(query.device) if settings.dropout_p > 0 else None
    captured = *mods.tensors, *[None] * (len(CAPTURED) - len(mods.tensors))
    operands = query, key, with_some_width(value) if with_rows else value, *biases, seed, sinks, *captured
    settings = settings._replace(score_mod=mods.score, mask_mod=mods.mask, numbers=mods.numbers)
    result, statistics = (sharded_attention if is_sharded(*operands) else programmable_attention)(operands, settings)
    return result if value.shape[-1] else result[..., :0], statistics


def _by_name(tensors: Tensors) -> dict[str, Any]:
    return {name: x for n, (name, x) in enumerate(zip(_NAMES, tensors, strict=True)) if n < 3 or x is not None}


def _options(
    autocast: Any,
    dropout_p: object,
    is_causal: object,
    scale: object,
    enable_gqa: object,
    window: object,
    softcap: object,
) -> Settings:
    """For the CPU, with autocast's dtype, or None, in place of the result's."""
    factor, cap, probability = checked_numbers(scale, softcap, dropout_p)
    left, right = band(window, is_causal)
    return Settings(factor, cap, left, right, probability, autocast, "cpu", None, flag("enable_gqa", enable_gqa))


def _result_type(dtypes: Sequence[Any], autocast: torch.dtype | None) -> torch.dtype:
    result = result_type(dict(zip(_NAMES[:3], dtypes, strict=False)), autocast)
    for name, dtype in zip(_NAMES[3:], dtypes[3:], strict=True):
        additive = dtype in (None, torch.float32, result) or (result == autocast and dtype in HALF)
        if not additive and not (name == "attn_mask" and dtype == torch.bool):
            kinds = "bool, float32" if name == "attn_mask" else "float32"
            raise TypeError(f"{name} has dtype {dtype}, but {kinds} or query's dtype, {dtypes[0]}, is expected")
    return result


@remembered
def _settings(backend: str, autocast: torch.dtype | None, *arguments: Any) -> Settings:
    """From the options, and then the tensors' dtypes."""
    dtype = _result_type(arguments[-len(_NAMES) :], autocast)
    return _options(dtype, *arguments[: -len(_NAMES)])._replace(backend=backend)


def _plan_inference(plan: Plan, operands: Buffers, settings: Settings) -> Buffer | None:
    if None in operands[:3] or settings.dropout_p:
        return None
    settings = settings._replace(dtype=_result_type([x and x.dtype for x in operands], settings.dtype))
    result = plan.empty(result_layouts(operands, settings)[0])
    plan_attention(plan, by_name(DIFFERENTIABLE, operands) | {"result": result}, settings)
    plan.record("attention", "cpu", DIFFERENTIABLE, operands)
    return result


_inference = Program(_plan_inference, RUN_TIME, _NAMES).shortcut(_options)


def _check_shapes(options: tuple[Sequence[str], bool], shapes: Sequence[Shape]) -> Shape:
    """Returns the scores'."""
    (names, grouped), (query, key, value, *biases) = options, shapes
    scores = scores_shape(query, key, value, grouped)
    for name, shape in zip(names[3:], biases, strict=True):
        check_broadcasts(name, shape, scores)
    return scores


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
