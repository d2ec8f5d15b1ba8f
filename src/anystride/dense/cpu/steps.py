"""Each operator as a sequence of products with epilogues."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.contraction.axes import Update, axes_of
from anystride.contraction.cpu.gemm_plan import Matrices, needs_split, plan_map, plan_product
from anystride.contraction.epilogue import SUM, Epilogue, given
from anystride.contraction.programs import plan_contraction
from anystride.core.layouts import Shape, dense, dense_strides, memory_order
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.dense.activations import ACTIVATIONS, pulled_back
from anystride.dense.cpu.norm import plan_norm
from anystride.dense.pieces import pieces, rows_at_once
from anystride.dense.problem import GATED_MLP, Settings
from anystride.runtime import Program

_N, _K = -1, -2
"""Labels. A leading axis has its own number."""
_LONG_RUN, _GATHERED_BYTES = 96, 8_000_000


def _labels(x: Buffer, last: int = _N) -> Shape:
    return (*range(len(x.shape) - 1), last)


def _transposed(weight: Buffer) -> Buffer:
    return weight.movedim(0, 1)


def _product(
    plan: Plan, x: Buffer, weight: Buffer, result: Buffer, settings: Settings, epilogue: Epilogue | None = None
) -> None:
    """result = epilogue(x weightᵀ)."""
    labels, dtype = (_labels(x, _K), (_N, _K), _labels(result)), compute_type(settings.dtype)
    if not x.shape[-1] or needs_split(math.prod(result.shape), x.shape[-1], plan.threads):
        sums = plan.empty(dense(result.shape, dtype)) if epilogue else result
        _contract(plan, (x, weight, sums), labels, settings)
        return _map(plan, sums, result, settings, epilogue) if epilogue else None
    gathered = _gathered(plan, x, weight, result, settings)
    if epilogue is None and gathered is x:
        return _contract(plan, (x, weight, result), labels, settings)
    others = [*epilogue.inputs, *epilogue.outputs] if epilogue else []
    tensors = [gathered, weight, result, *others]
    if (axes := axes_of(tensors, [*labels, *_trailing(result, others)])) is not None:
        plan_product(plan, Matrices.of(tensors, axes), dtype, settings.dtype == torch.bfloat16, epilogue)


def _gathered(plan: Plan, x: Buffer, weight: Buffer, result: Buffer, settings: Settings) -> Buffer:
    """If the rows lie in many short runs, each would pass over the weight. A few such are packed in scratch first."""
    runs = axes_of([x.narrow(-1, 0, 1), result.narrow(-1, 0, 1)], [_labels(x)] * 2) or []
    if len(runs) < 2 or sym_max(*[axis.size for axis in runs]) >= _LONG_RUN:
        return x
    if math.prod(x.shape) * x.dtype.itemsize > sym_min(
        _GATHERED_BYTES, math.prod(weight.shape) * weight.dtype.itemsize
    ):
        return x
    order = [*memory_order(result.shape[:-1], result.strides[:-1]), len(x.shape) - 1]
    packed = plan.workspace(x.shape, x.dtype).strided(dense_strides(x.shape, order), 0, x.shape)
    _contract(plan, (x, None, packed), (_labels(x), (), _labels(x)), settings)
    return packed


def _map(plan: Plan, x: Buffer, result: Buffer, settings: Settings, epilogue: Epilogue) -> None:
    """result = epilogue(x)."""
    tensors = [x, x, result, *epilogue.inputs, *epilogue.outputs]
    if (axes := axes_of(tensors, _trailing(result, tensors))) is not None:
        plan_map(plan, tensors, axes, compute_type(settings.dtype), epilogue)


def _trailing(result: Buffer, tensors: Sequence[Buffer]) -> list[Shape]:
    """The labels of tensors that broadcast to the result."""
    return [_labels(result)[len(result.shape) - len(x.shape) :] for x in tensors]


def _contract(plan: Plan, tensors: Buffers, labels: tuple[Shape, Shape, Shape], settings: Settings) -> None:
    plan_contraction(plan, tensors, Update(labels, "cpu", settings.dtype))


def _weight_gradient(plan: Plan, gradient: Buffer, x: Buffer, result: Buffer | None, settings: Settings) -> None:
    if result:
        _contract(plan, (gradient, x, result), (_labels(gradient), _labels(x, _K), (_N, _K)), settings)


def _sum(plan: Plan, terms: Buffer | None, result: Buffer | None, settings: Settings) -> None:
    """Over the axes along which the result is broadcast."""
    if result and terms:
        _contract(plan, (terms, None, result), (_labels(terms), (), _trailing(terms, [result])[0]), settings)


def linear(plan: Plan, operands: Any, results: Any, settings: Settings) -> None:
    (x, weight, bias), (result, saved) = operands, results
    before, inputs, epilogue = SUM + given(0) if bias else SUM, [bias] if bias else [], None
    if settings.activation:
        outputs = [saved] if saved else []
        epilogue = Epilogue([ACTIVATIONS[settings.activation](before), *[before] * len(outputs)], inputs, outputs)
    elif bias:
        epilogue = Epilogue([before], inputs)
    _product(plan, x, weight, result, settings, epilogue)


def linear_backward(
    plan: Plan, operands: Any, saved: Any, grad_output: Buffer, gradients: Buffers, settings: Settings
) -> None:
    (x, weight, _), (d_x, d_weight, d_bias), gradient = operands, gradients, grad_output
    if settings.activation:
        gradient = plan.empty(dense(grad_output.shape, settings.dtype))
        _map(plan, grad_output, gradient, settings, Epilogue([pulled_back(settings.activation, given(0), SUM)], saved))
    if d_x:
        _product(plan, gradient, _transposed(weight), d_x, settings)
    _weight_gradient(plan, gradient, x, d_weight, settings)
    _sum(plan, gradient, d_bias, settings)


def norm(plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
    plan_norm(plan, operands, results[0], settings)


def norm_backward(
    plan: Plan, operands: Buffers, _: Buffers, grad_output: Buffer, gradients: Buffers, settings: Settings
) -> None:
    d_x, d_weight, d_bias = gradients
    terms = d_weight and plan.empty(dense(grad_output.shape, compute_type(settings.dtype)))
    plan_norm(plan, operands, d_x, settings, grad_output, terms)
    _sum(plan, terms, d_weight, settings)
    _sum(plan, grad_output, d_bias, settings)


def _normed(plan: Plan, operands: Any, settings: Settings) -> Buffer:
    x: Buffer = operands[0]
    if not settings.norm:
        return x
    plan_norm(plan, (x, *operands[4:]), h := plan.empty(dense(x.shape, settings.dtype)), settings)
    return h


def gated_mlp(plan: Plan, operands: Any, results: Any, settings: Settings) -> None:
    (x, gate_weight, *_), (result, gate, up) = operands, results if settings.saves else (results[0], None, None)
    widest = sym_max(gate_weight.shape[0], x.shape[-1] if settings.norm else 0)
    if gate or math.prod(x.shape[:-1]) <= rows_at_once(widest, settings.dtype):
        _whole_mlp(plan, (*operands, result, gate, up), settings)
    else:
        plan.then(_in_pieces, operands, result, rows_at_once(widest, settings.dtype), settings)


def _whole_mlp(plan: Plan, tensors: Any, settings: Settings) -> None:
    x, gate_weight, up_weight, down_weight, _, _, result, gate, up = tensors
    h = _normed(plan, tensors[:6], settings)
    hidden = plan.empty(dense((*x.shape[:-1], gate_weight.shape[0]), settings.dtype))
    gated = ACTIVATIONS[settings.activation](given(0)) * SUM
    _product(plan, h, gate_weight, gate or hidden, settings)
    epilogue = Epilogue([gated, SUM], [gate], [up]) if gate else Epilogue([gated], [hidden])
    _product(plan, h, up_weight, hidden, settings, epilogue)
    _product(plan, hidden, down_weight, result, settings)


_piece_of_mlp = Program(_whole_mlp, names=GATED_MLP)


def _in_pieces(operands: Sequence[Any], result: Tensor, rows: int, settings: Settings) -> None:
    for x, out in zip(pieces(operands[0].detach(), rows), pieces(result, rows), strict=True):
        _piece_of_mlp((x, *operands[1:], out, None, None), settings)


def gated_mlp_backward(
    plan: Plan, operands: Any, saved: Any, grad_output: Buffer, gradients: Buffers, settings: Settings
) -> None:
    """One product gives the hidden layer again, and the gradients of both pre-activations."""
    (x, gate_weight, up_weight, down_weight, *of_norm), gate, up = operands, given(0), given(1)
    d_x, d_gate_weight, d_up_weight, d_down_weight, *d_norm = gradients
    layout = dense((*x.shape[:-1], gate_weight.shape[0]), settings.dtype)
    h = _normed(plan, operands, settings) if d_gate_weight or d_up_weight or not settings.saves else x
    if not settings.saves:
        saved = plan.empty(layout), plan.empty(layout)
        for weight, before in zip((gate_weight, up_weight), saved, strict=True):
            _product(plan, h, weight, before, settings)
    d_gate, d_up, hidden = (plan.empty(layout) for _ in range(3))
    activated = ACTIVATIONS[settings.activation](gate)
    formulas = pulled_back(settings.activation, gate, SUM * up), SUM * activated, activated * up
    _product(plan, grad_output, _transposed(down_weight), d_gate, settings, Epilogue(formulas, saved, (d_up, hidden)))
    _weight_gradient(plan, grad_output, hidden, d_down_weight, settings)
    _weight_gradient(plan, d_gate, h, d_gate_weight, settings)
    _weight_gradient(plan, d_up, h, d_up_weight, settings)
    if d_x or any(d_norm):
        d_h = plan.empty(dense(x.shape, compute_type(settings.dtype)))
        _product(plan, d_gate, _transposed(gate_weight), d_h, settings)
        total = d_x if d_x and not settings.norm else d_h
        _product(plan, d_up, _transposed(up_weight), total, settings, Epilogue([SUM + given(0)], [d_h]))
        if settings.norm:
            norm_backward(plan, (x, *of_norm), (), d_h, (d_x, *d_norm), settings)
