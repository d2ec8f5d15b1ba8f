"""The public functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.contraction import autograd as contractions
from anystride.contraction import problem as contraction
from anystride.contraction.programs import plan_fresh
from anystride.core.allocation import check_fits
from anystride.core.layouts import Shape, broadcast, dense
from anystride.core.operands import FLOATING, HALF, autocast_type, check_operands, checked_eps, real_number, remembered
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.sharding import is_sharded
from anystride.dense import composed, problem, reference
from anystride.dense.activations import ACTIVATIONS
from anystride.dense.autograd import Layer
from anystride.dense.problem import Settings, backend_for, common_type
from anystride.runtime.program import Program, cached_by_shape

_FACTORS = ("input", "other")
_M, _N, _K, _BATCH = range(4)


def matmul(input: Tensor, other: Tensor, *, backend: str | None = None) -> Tensor:
    """`torch.matmul`, for tensors of any strides. Neither is copied, even to broadcast it.

    >>> import anystride, torch
    >>> anystride.matmul(torch.ones(5, 1, 2, 3), torch.ones(7, 4, 3).mT).shape
    torch.Size([5, 7, 2, 4])
    >>> anystride.matmul(torch.ones(3), torch.ones(3, 2, dtype=torch.bfloat16))
    tensor([3., 3.])

    Args:
        input: (..., M, K), or a vector (K,).
        other: (..., K, N), or a vector (K,). It may be of a half type beside a float32 input.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (..., M, N), contiguous, without the axis that a vector lacks.
    """
    result: Tensor | None = _short_matmul([input, other], backend)
    if result is not None:
        return result
    device = check_operands({"input": input, "other": other})
    dtype = common_type(_FACTORS, (input, other), autocast_type(device.type))
    on_host = device.type == "cpu" and not is_sharded(input, other)
    options = dtype, backend_for(dtype, backend, device), on_host
    return contractions.step((input, other), cached_by_shape(_as_contraction, options, [input.shape, other.shape]))


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """activation(input weightᵀ + bias), in one pass: `torch.nn.functional.linear`, for tensors of any strides.

    >>> import anystride, torch
    >>> weight = torch.ones(2, 4, dtype=torch.bfloat16)
    >>> anystride.linear(torch.ones(1, 4), weight, torch.tensor([1.0, -9.0]), activation="relu")
    tensor([[5., 0.]])

    Args:
        input: (..., K).
        weight: (N, K), or (K,). It and the bias may be of a half type beside a float32 input.
        bias: (N,), or any other shape that broadcasts to the result's.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or None.
        backend: As for `matmul`.

    Returns:
        (..., N), contiguous, of the input's dtype.
    """
    operands: list[Any] = [input, weight, bias]
    result: Tensor | None = LINEAR.short(operands, backend, activation)
    if result is not None:
        return result
    if isinstance(weight, Tensor) and weight.ndim == 1:
        bias = bias[..., None] if isinstance(bias, Tensor) else bias
        return linear(input, weight[None], bias, activation=activation, backend=backend).squeeze(-1)
    return LINEAR.run(operands, backend, activation)


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    *,
    activation: str = "silu",
    norm: str | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    backend: str | None = None,
) -> Tensor:
    """down(activation(gate(h)) · up(h)), where h is the input or its norm: the MLP of Llama and its relatives.

    >>> import anystride, torch
    >>> gate, up, down = torch.randn(16, 4), torch.randn(16, 4), torch.randn(3, 16)
    >>> anystride.gated_mlp(torch.randn(2, 5, 4), gate, up, down, norm="rms").shape
    torch.Size([2, 5, 3])

    Without a gradient, it holds only a few megabytes of the hidden layer at a time. With one, it keeps gate(h) and
    up(h) for backward.

    Args:
        input: (..., K).
        gate_weight: (H, K). Every weight may be of a half type beside a float32 input.
        up_weight: (H, K).
        down_weight: (N, H).
        activation: As for `linear`, but not None.
        norm: "layer", "rms" or None, along the last axis.
        norm_weight: (K,). The default is ones.
        norm_bias: (K,). The default is zeros.
        eps: Added to the norm's variance.
        backend: As for `matmul`.

    Returns:
        (..., N), contiguous, of the input's dtype.
    """
    if norm is None and (norm_weight is not None or norm_bias is not None):
        raise ValueError("norm_weight or norm_bias is given, but neither is expected while norm is None")
    operands = [input, gate_weight, up_weight, down_weight, norm_weight, norm_bias]
    result: Tensor | None = GATED_MLP.short(operands, backend, activation, norm, eps)
    if result is not None:
        return result
    return GATED_MLP.run(operands, backend, activation, norm, eps)


@remembered
def _linear_options(dtype: Any, activation: object, _: bool = False) -> Settings:
    return Settings(dtype, "" if activation is None else _one_of("activation", activation, list(ACTIVATIONS)))


@remembered
def _mlp_options(dtype: Any, activation: object, norm: object, eps: object, recorded: bool = False) -> Settings:
    kind = "" if norm is None else _one_of("norm", norm, ["layer", "rms"])
    small = checked_eps(eps)
    return Settings(dtype, _one_of("activation", activation, list(ACTIVATIONS)), kind, small, saves=recorded)


@remembered
def _norm_options(dtype: Any, kind: str, eps: object, _: bool = False) -> Settings:
    return Settings(dtype, norm=kind, eps=real_number("eps", eps))


def _one_of(name: str, given: object, known: Sequence[str]) -> str:
    if not isinstance(given, str) or given.strip() not in known:
        raise ValueError(f"{name} is {given!r}, but one of {', '.join(map(repr, known))} is expected")
    return given.strip()


def _as_contraction(options: tuple[torch.dtype, str, bool], shapes: Sequence[Shape]) -> contraction.Settings:
    (dtype, backend, on_host), (a, b) = options, map(tuple, shapes)
    batch = broadcast(a[:-2], b[:-2])
    if not a or not b or a[-1] != b[-2:][0] or batch is None:
        expected = "(..., M, K) and (..., K, N) with leading axes that broadcast, or a vector (K,) for either,"
        raise ValueError(f"input and other have shapes {a} and {b}, but {expected} are expected")
    leading, rows, columns = tuple(range(_BATCH, _BATCH + len(batch))), a[-2:-1], b[-1:] if len(b) > 1 else ()
    first, second = (*leading, _M, _K)[-len(a) :], (*leading, _K, _N)[-len(b) :] if columns else (_K,)
    labels, shape = (*leading, *[_M] * len(rows), *[_N] * len(columns)), (*batch, *rows, *columns)
    if on_host:
        check_fits("the result", shape, dtype)
    order, precision = tuple(range(len(shape))), dtype if dtype in HALF else None
    return contraction.Settings(first, second, labels, shape, order, 1, dtype, backend, precision)


def _plan_matmul(plan: Plan, operands: Buffers, settings: Settings) -> Buffer | None:
    a, b = operands
    if a is None or b is None or (dtype := common_type(_FACTORS, operands, settings.dtype)) not in FLOATING:
        return None
    plan.record("contraction", "cpu", contraction.OPERANDS, operands)
    return plan_fresh(plan, operands, _as_contraction((dtype, "cpu", True), [a.shape, b.shape]))


_short_matmul = Program(_plan_matmul, names=_FACTORS).shortcut(Settings)
LINEAR = Layer(
    name="linear",
    operands=problem.LINEAR,
    required=2,
    saved=("before",),
    options=_linear_options,
    shapes=problem.linear_shape,
    layouts=problem.linear_layouts,
    formula=reference.linear,
    gradient_formula=reference.linear_gradients,
    composed=composed.linear,
    unread=problem.unread_of_linear,
)
GATED_MLP = Layer(
    name="gated_mlp",
    operands=problem.GATED_MLP,
    required=4,
    saved=("gate", "up"),
    options=_mlp_options,
    shapes=problem.mlp_shapes,
    layouts=problem.mlp_layouts,
    formula=reference.gated_mlp,
    gradient_formula=reference.gated_mlp_gradients,
    composed=composed.gated_mlp,
)
NORM = Layer(
    name="norm",
    operands=problem.LINEAR,
    required=2,
    saved=(),
    options=_norm_options,
    shapes=problem.norm_shape,
    layouts=lambda operands, settings: (dense(problem.norm_shape(operands), settings.dtype),),
    formula=reference.norm,
    gradient_formula=reference.norm_gradients,
    composed=composed.norm,
    follows_autocast=False,
)
"""For `patch`. Its options are "layer" or "rms", and eps."""
