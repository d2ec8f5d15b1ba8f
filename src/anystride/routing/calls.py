"""Which dense calls anystride takes. Code that is routed must never be slower for it, nor get another answer."""

import platform
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from anystride.attention.api import scaled_dot_product_attention
from anystride.core import backends, internals, tracing
from anystride.core.operands import FLOATING, autocast_type
from anystride.core.operators import are_plain, is_jit_tracing
from anystride.dense import api as dense

_Result = TypeVar("_Result")
_FEW_ROWS = 4  # whose product is bound by memory, whatever the instructions


def _slower_types() -> frozenset[torch.dtype]:
    """Those for which this processor has instructions that PyTorch's products use, and ours do not."""
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return frozenset(FLOATING)
    has = torch.cpu.get_capabilities()
    features = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith")}
    return frozenset(dtype for dtype, names in features.items() if any(map(has.get, names)))


SLOWER = _slower_types()


def reason_to_leave(tensors: Sequence[Any]) -> str | None:
    """Why a product is PyTorch's, or None. The first tensor holds its rows, and any other may be None."""
    x = tensors[0]
    if not are_plain(tensors, 1):
        if is_jit_tracing():
            return "it is within torch.jit.trace"
        for y in tensors:
            if (y is not None or y is x) and (not internals.is_ordinary(y) or y.is_nested or y.layout != torch.strided):
                return "an operand is not an ordinary dense tensor"
        if x.device.type != "cpu" and backends.named(None) is None:
            return f"our products have not been shown to be faster on {x.device.type}"
    if x.dtype not in FLOATING:
        return "its operands are not real floating ones"
    if SLOWER and (autocast_type("cpu") or x.dtype) in SLOWER and x.ndim > 1 and x.numel() > _FEW_ROWS * x.shape[-1]:
        return "this processor has instructions for its dtype that only PyTorch uses"
    return None if backends.HAS_CPU_KERNELS and backends.named(None) is None else backends.untuned(x.device)


def attempt(
    op: str, tensors: Sequence[Any], ours: Callable[..., _Result], /, *arguments: Any, **keywords: Any
) -> _Result | None:
    """Our result; or None, if the call is left to PyTorch."""
    if (reason := reason_to_leave(tensors)) is None:
        try:
            return ours(*arguments, **keywords)
        except (TypeError, ValueError) as error:  # Our checks come before any kernel, and before any random draw.
            reason = "" if torch.compiler.is_compiling() else str(error)
    tracing.skip(op, reason)
    return None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor | None:
    tensors = [x, weight, bias]
    result: Tensor | None = None if SLOWER else dense.short_linear(tensors, None, activation)
    return attempt("linear", tensors, dense.linear, *tensors, activation=activation) if result is None else result


def gated_mlp(tensors: list[Any], activation: Any) -> Tensor | None:
    result: Tensor | None = None if SLOWER else dense.short_mlp([*tensors, None, None], None, activation, None, 0.0)
    return attempt("gated_mlp", tensors, dense.gated_mlp, *tensors, activation=activation) if result is None else result


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    """Libraries differ in the dtype that they give a mixture."""
    if getattr(x, "dtype", None) != weight.dtype:
        tracing.skip("norm", "its input and its weight differ in dtype")
        return None
    result: Tensor | None = dense.short_norm([x, weight, None], None, eps)
    return attempt("norm", [weight, x], dense.rms_norm, x, weight, eps) if result is None else result


def attention(query: Tensor, key: Tensor, value: Tensor, *options: Any, **keywords: Any) -> Tensor:
    """Takes the place of PyTorch's function."""
    result = attempt(
        "attention", [query, key, value], scaled_dot_product_attention, query, key, value, *options, **keywords
    )
    return (
        functional.scaled_dot_product_attention(query, key, value, *options, **keywords) if result is None else result
    )
