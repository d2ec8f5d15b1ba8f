"""Which dense calls anystride takes. Code that is routed must never be slower for it, nor get another answer."""

import platform
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from anystride.attention.api import scaled_dot_product_attention
from anystride.core import backends, internals, tracing, versions
from anystride.core.operands import FLOATING, autocast_type
from anystride.core.operators import are_plain, is_jit_tracing
from anystride.dense.api import GATED_MLP, LINEAR, NORM

_Result = TypeVar("_Result")
_FEW_ROWS = 4  # whose product is bound by memory, whatever the instructions
_LEAST_WORK = 1 << 16, 1 << 22
"""Multiply-adds from which we win through Python, in a half type and in a wider one."""


def _slower_types() -> frozenset[torch.dtype]:
    """Those for which this processor has instructions that PyTorch's products use, and ours do not."""
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return frozenset(FLOATING)
    has = versions.cpu_capabilities()
    features = {torch.bfloat16: ("amx_bf16", "bf16"), torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith")}
    return frozenset(dtype for dtype, names in features.items() if any(map(has.get, names)))


SLOWER = _slower_types()


def reason_to_leave(tensors: Sequence[Any], width: int | None = None) -> str | None:
    """Why a product is PyTorch's, or None. The first tensor holds its rows, and any other may be None.

    `width` is the multiply-adds for each element of those rows, for a call that is not worth taking if it is small.
    """
    x = tensors[0]
    if not are_plain(tensors, 1):
        if reason := _reason_in_operands(tensors):
            return reason
        if x.device.type != "cpu" and backends.named(None) is None:
            return f"our products have not been shown to be faster on {x.device.type}"
    if x.dtype not in FLOATING:
        return "its operands are not real floating ones"
    if SLOWER and (autocast_type("cpu") or x.dtype) in SLOWER and x.ndim > 1 and x.numel() > _FEW_ROWS * x.shape[-1]:
        return "this processor has instructions for its dtype that only PyTorch uses"
    if not backends.HAS_CPU_KERNELS or backends.named(None) is not None:
        return backends.untuned(x.device)
    if (
        width is not None
        and not torch.compiler.is_compiling()
        and x.numel() * width < _LEAST_WORK[x.dtype.itemsize > 2]
    ):
        return "it is too small to repay our call from Python"
    return None


def reason_to_leave_layer(tensors: Sequence[Any]) -> str | None:
    """Why a structure model's layer runs its own code, which needs so much memory that ours runs on any device."""
    return _reason_in_operands(tensors) or backends.untuned(tensors[0].device) if tensors else "it is given no tensor"


def _reason_in_operands(tensors: Sequence[Any]) -> str | None:
    if is_jit_tracing():
        return "it is within torch.jit.trace"
    for n, y in enumerate(tensors):
        if (y is not None or not n) and (not internals.is_ordinary(y) or y.is_nested or y.layout != torch.strided):
            return "an operand is nested, or is not an ordinary dense tensor"
    return None


def tried(op: str, reason: str | None, ours: Callable[..., _Result], arguments: Any, keywords: Any) -> _Result | None:
    """Our result; or None, if there is a reason to leave the call to PyTorch, or if our checks refuse it."""
    if reason is None:
        try:
            return ours(*arguments, **keywords)
        except (TypeError, ValueError) as error:  # Our checks come before any kernel, and before any random draw.
            reason = "" if torch.compiler.is_compiling() else str(error)
    tracing.skip(op, reason)
    return None


def attempt(
    op: str, tensors: Sequence[Any], width: int | None, ours: Callable[..., _Result], *arguments: Any
) -> _Result | None:
    return tried(op, reason_to_leave(tensors, width), ours, arguments, {})


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor | None:
    tensors = [x, weight, bias]
    result: Tensor | None = None if SLOWER else LINEAR.short(tensors, None, activation)
    if result is not None:
        return result
    return attempt("linear", tensors, weight.shape[0], LINEAR.run, tensors, None, activation)


def gated_mlp(tensors: list[Any], activation: str) -> Tensor | None:
    call = [*tensors, None, None], None, activation, None, 0.0
    result: Tensor | None = None if SLOWER else GATED_MLP.short(*call)
    return attempt("gated_mlp", tensors, None, GATED_MLP.run, *call) if result is None else result


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor | None:
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor) and x.dtype == weight.dtype):
        tracing.skip("norm", "its input and its weight differ in dtype")  # and libraries differ in what that gives
        return None
    call = [x, weight, None], None, "rms", eps
    result: Tensor | None = NORM.short(*call)
    return attempt("norm", [weight, x], None, NORM.run, *call) if result is None else result


def attention(query: Tensor, key: Tensor, value: Tensor, *options: Any, **keywords: Any) -> Tensor:
    """Takes the place of PyTorch's function."""
    arguments: Any = query, key, value, *options
    result = tried("attention", reason_to_leave(arguments[:3]), scaled_dot_product_attention, arguments, keywords)
    return functional.scaled_dot_product_attention(*arguments, **keywords) if result is None else result
