"""The outer product mean, whose outer product exists only a block at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.contraction.axes import Update
from anystride.contraction.programs import plan_contraction
from anystride.core.layouts import broadcast, dense
from anystride.core.operands import INTEGERS, compute_type
from anystride.core.operators import Tensors, unwatched
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.pair.checks import check_shape, check_tensors
from anystride.runtime import Program
from anystride.runtime.fused import Definition, register

_BLOCK = 1 << 21, 1 << 26
"""Elements of the outer product that exist at once, on the CPU and on a GPU."""
_A, _B, _WEIGHT, _OUTER, _RESULT = (tuple(map(ord, x)) for x in ("sic", "sjd", "ocd", "ijcd", "ijo"))


class Settings(NamedTuple):
    dtype: torch.dtype
    backend: str


def outer_product_mean(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    count: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """AlphaFold's outer product mean, with its last projection::

        result[i, j] = Linear(Σ_s a[s, i] ⊗ b[s, j] / count[i, j])

    >>> import anystride, torch
    >>> a, b = torch.randn(2, 1, 50, 20, 8)
    >>> anystride.outer_product_mean(a, b, torch.randn(16, 64)).shape
    torch.Size([1, 20, 20, 16])

    The (I, J, C·D) outer product never exists whole. Backward forms it again.

    Args:
        a: (..., S, I, C). Multiply it by its mask first.
        b: (..., S, J, D), likewise.
        weight: (O, C·D), with D innermost.
        bias: (O,).
        count: What to divide by: integers or reals that broadcast to (..., I, J). The default is S. A padded batch
            has counts of 0, so clamp them or add a small number.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (..., I, J, O), contiguous.
    """
    count = count.float() if isinstance(count, Tensor) and count.dtype in INTEGERS else count
    dtype, backend = check_tensors(
        {"a": a, "b": b}, {"weight": weight, "bias": bias, "count": count}, ("weight",), backend
    )
    shape = _result_shape((a, b, weight))
    check_shape("bias", bias, "(O,)", shape[-1])
    if count is not None and broadcast(tuple(count.shape), shape[:-1]) != shape[:-1]:
        raise ValueError(f"count has shape {tuple(count.shape)}, but (..., I, J) = {shape[:-1]} is expected")
    # A half type could not hold the sum before it is divided.
    sums = _outer_product((a, b, weight), Settings(compute_type(dtype), backend))[0]
    divisor = max(a.shape[-3], 1) if count is None else count.unsqueeze(-1)
    if unwatched([sums, bias, count]):
        sums.div_(divisor)
        return (sums if bias is None else sums.add_(bias)).to(dtype)
    return (sums / divisor if bias is None else sums / divisor + bias).to(dtype)


def _result_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    a, b, weight = (tuple(x.shape) for x in operands)
    if len(a) < 3 or len(a) != len(b) or a[:-2] != b[:-2]:
        raise ValueError(f"a and b have shapes {a} and {b}, but (..., S, I, C) and (..., S, J, D) are expected")
    if len(weight) != 2 or weight[1] != a[-1] * b[-1]:
        raise ValueError(f"weight has shape {weight}, but (O, C·D) = (O, {a[-1] * b[-1]}) is expected")
    return *a[:-3], a[-2], b[-2], weight[0]


def _widened(operands: Any, settings: Settings) -> list[Tensor]:
    a, b, weight = (x.to(settings.dtype) for x in operands)
    return [a, b, weight.unflatten(1, (a.shape[-1], b.shape[-1]))]


def _formula(operands: Tensors, settings: Settings) -> Tensors:
    a, b, weight = _widened(operands, settings)
    return [torch.einsum("...ijcd,ocd->...ijo", torch.einsum("...sic,...sjd->...ijcd", a, b), weight)]


def _gradient_formula(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    a, b, weight = _widened(operands, settings)
    outer, d_outer = torch.einsum("...sic,...sjd->...ijcd", a, b), torch.einsum("...o,ocd->...cd", grad_output, weight)
    return [
        torch.einsum("...ijcd,...sjd->...sic", d_outer, b),
        torch.einsum("...ijcd,...sic->...sjd", d_outer, a),
        torch.einsum("...o,...cd->ocd", grad_output, outer).flatten(1),
    ]


def _blocks(a: Tensor, b: Tensor) -> Iterator[tuple[Any, Any, Any]]:
    """The index of each block in a, in b and in the result. Square blocks read their operands least often."""
    side, whole = math.isqrt(_BLOCK[not a.is_cpu]), slice(None)

    def ranges(tokens: int, width: int) -> list[slice]:
        length = math.ceil(tokens / math.ceil(tokens * width / side))
        return [slice(start, start + length) for start in range(0, tokens, length)]

    samples = itertools.product(*map(range, a.shape[:-3]))
    for sample, i, j in itertools.product(samples, ranges(*a.shape[-2:]), ranges(*b.shape[-2:])):
        yield (*sample, whole, i), (*sample, whole, j), (*sample, i, j)


def _contract(plan: Plan, tensors: Buffers, labels: Any, settings: Settings, adds: bool = False) -> None:
    update = Update(labels, settings.backend)
    plan_contraction(plan, tensors, update._replace(beta="real", factors=(1.0, 0.0, 1.0, 0.0)) if adds else update)


def _outer(plan: Plan, a: Buffer, b: Buffer, settings: Settings) -> Buffer:
    shape = a.shape[1], b.shape[1], a.shape[2], b.shape[2]
    return plan.empty(dense(shape, settings.dtype, (0, 2, 1, 3)))


def _plan_block(plan: Plan, tensors: Any, settings: Settings) -> None:
    a, b, weight, result = tensors
    outer = _outer(plan, a, b, settings)
    _contract(plan, (a, b, outer), (_A, _B, _OUTER), settings)
    _contract(plan, (outer, weight, result), (_OUTER, _WEIGHT, _RESULT), settings)


def _plan_block_backward(plan: Plan, tensors: Any, settings: Settings) -> None:
    """The outer product's gradient takes its place."""
    a, b, weight, grad_output, d_a, d_b, d_weight = tensors
    outer = _outer(plan, a, b, settings)
    if d_weight:
        _contract(plan, (a, b, outer), (_A, _B, _OUTER), settings)
        _contract(plan, (grad_output, outer, d_weight), (_RESULT, _OUTER, _WEIGHT), settings, adds=True)
    if d_a or d_b:
        _contract(plan, (grad_output, weight, outer), (_RESULT, _WEIGHT, _OUTER), settings)
    if d_a:
        _contract(plan, (outer, b, d_a), (_OUTER, _B, _A), settings, adds=True)
    if d_b:
        _contract(plan, (outer, a, d_b), (_OUTER, _A, _B), settings, adds=True)


_block, _block_backward = Program(_plan_block), Program(_plan_block_backward)


def _forward(a: Tensor, b: Tensor, weight: Tensor, result: Tensor, settings: Settings) -> None:
    if not (a.numel() and b.numel()):
        result.zero_()
        return
    a, b, weight = a.detach(), b.detach(), weight.detach().unflatten(1, (a.shape[-1], b.shape[-1]))
    for of_a, of_b, of_result in _blocks(a, b):
        _block((a[of_a], b[of_b], weight, result[of_result]), settings)


def _backward(operands: Sequence[Tensor], grad_output: Tensor, gradients: Tensors, settings: Settings) -> None:
    a, b, weight, grad_output = (x.detach() for x in (*operands, grad_output))
    sums = [x if x is None else x.to(settings.dtype).zero_() for x in gradients]
    (d_a, d_b, d_weight), split = sums, (a.shape[-1], b.shape[-1])
    weight, d_weight = weight.unflatten(1, split), d_weight if d_weight is None else d_weight.unflatten(1, split)
    for of_a, of_b, of_result in _blocks(a, b) if a.numel() and b.numel() else ():
        parts = [x if x is None else x[index] for x, index in ((d_a, of_a), (d_b, of_b))]
        _block_backward((a[of_a], b[of_b], weight, grad_output[of_result], *parts, d_weight), settings)
    for gradient, total in zip(gradients, sums, strict=True):
        if gradient is not None and total is not None:
            gradient.copy_(total)


_outer_product = register(
    Definition(
        name="outer_product",
        operands=("a", "b", "weight"),
        saved=(),
        settings=Settings,
        schema="ScalarType dtype, str backend",
        layouts=lambda operands, settings: (dense(_result_shape(operands), settings.dtype),),
        formula=_formula,
        gradient_formula=_gradient_formula,
        plan=lambda plan, operands, results, settings: plan.then(_forward, *operands, *results, settings),
        plan_backward=lambda plan, operands, _, *others: plan.then(_backward, operands, *others),
    )
)
