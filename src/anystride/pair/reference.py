"""The fused steps in plain PyTorch: the specification, the `reference` back end, and every back end's forward mode
and higher derivatives. All is differentiable, and is computed in the accumulation dtype."""

import math

import torch
from torch import Tensor

from anystride.core.operands import deep_sum_type, upcast
from anystride.core.operators import Tensors
from anystride.pair.problem import BRANCH, PROJECTION, Settings, triangle_labels, update_steps


def pair_bias(operands: Tensors, settings: Settings) -> Tensors:
    return [_Branch(upcast(operands, settings.dtype), settings).result.movedim(-1, -3)]


def pair_bias_gradients(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    return _Branch(upcast(operands, settings.dtype), settings).gradients(grad_output.movedim(-3, -1))


def projection(operands: Tensors, settings: Settings) -> Tensors:
    widened = upcast(operands, settings.dtype)
    return [(_Gated(widened, settings) if _has_gate(operands) else _Branch(widened[: len(BRANCH)], settings)).result]


def _has_gate(operands: Tensors) -> bool:
    return operands[PROJECTION.index("gate_weight")] is not None


def projection_gradients(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    if not _has_gate(operands):
        found = _Branch(upcast(operands[: len(BRANCH)], settings.dtype), settings).gradients(grad_output)
        return *found, *[None] * (len(PROJECTION) - len(BRANCH))
    of_value, of_gate, of_mask = _Gated(upcast(operands, settings.dtype), settings).gradients(grad_output)
    if operands[len(BRANCH)] is None:  # The gate reads the value's source.
        of_value[0] = of_value[0] + of_gate[0]
    return *of_value, *of_gate, of_mask


def update(operands: Tensors, settings: Settings) -> Tensors:
    entering, t, leaving = _update(operands, settings)
    return leaving.result, entering.result, t


def update_gradients(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    entering, t, leaving = _update(operands, settings)
    (d_t, *d_value_out), (d_x_out, *d_gate_out), _ = leaving.gradients(grad_output)
    (a, b), (of_a, of_b, of_t) = entering.result.tensor_split(2, -1), triangle_labels(t.ndim, settings.incoming)
    d_ab = torch.cat([torch.einsum(d_t, of_t, b, of_b, of_a), torch.einsum(d_t, of_t, a, of_a, of_b)], -1)
    d_value_in, d_gate_in, d_mask = entering.gradients(d_ab)
    shared = zip(d_value_in[:3], d_gate_in[:3], (d_x_out, *d_gate_out[:2]), strict=True)
    d_x, *d_norm_in = (first + second + third for first, second, third in shared)
    return d_x, d_mask, *d_norm_in, *d_value_in[3:], *d_gate_in[3:], *d_value_out, *d_gate_out[2:]


def _update(operands: Tensors, settings: Settings) -> tuple["_Gated", Tensor, "_Gated"]:
    operands = upcast(operands, settings.dtype)
    entering = _Gated(update_steps(operands, None)[0], settings)
    a, b = entering.result.tensor_split(2, -1)
    of_a, of_b, of_t = triangle_labels(a.ndim, settings.incoming)
    t = torch.einsum(a, of_a, b, of_b, of_t)
    return entering, t, _Gated(update_steps(operands, t)[1], settings)


class _Branch:
    """Linear(LayerNorm(source))."""

    def __init__(self, operands: Tensors, settings: Settings) -> None:
        source, norm_weight, norm_bias, weight, bias = operands
        assert source is not None and weight is not None
        self._weight, self._rank, self._centres = weight, weight.ndim - 2, settings.centred
        centred = self._centred(source)
        self._scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + settings.eps)
        self._unit = centred * self._scale
        self._norm_weight = self._spread(norm_weight, 1)
        self._normed = self._unit * self._norm_weight + self._spread(norm_bias, 0)
        self.result = self._times(self._normed, weight.mT) + self._spread(bias, 0)

    def gradients(self, grad_output: Tensor) -> list[Tensor]:
        grad_output = grad_output.to(self._unit.dtype)
        deep = deep_sum_type(grad_output.dtype, math.prod(grad_output.shape[:-1]), grad_output.device)
        d_normed = self._times(grad_output, self._weight)
        d_unit = d_normed * self._norm_weight
        along_unit = self._unit * (d_unit * self._unit).mean(-1, keepdim=True)
        return [
            self._scale * (self._centred(d_unit) - along_unit),
            self._rows(d_normed * self._unit).sum(-2),
            self._rows(d_normed).sum(-2),
            self._rows(grad_output).mT.to(deep) @ self._rows(self._normed).to(deep),
            self._rows(grad_output).sum(-2),
        ]

    def _rows(self, x: Tensor) -> Tensor:
        """A matrix for each sample, with a row for each position."""
        return x.reshape(*x.shape[: self._rank], math.prod(x.shape[self._rank : -1]), x.shape[-1])

    def _times(self, x: Tensor, matrix: Tensor) -> Tensor:
        return (self._rows(x) @ matrix).reshape(*x.shape[:-1], matrix.shape[-1])

    def _spread(self, vector: Tensor | None, absent: int) -> Tensor | int:
        """Over the positions."""
        return absent if vector is None else vector[(..., *[None] * (self._unit.ndim - vector.ndim), slice(None))]

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self._centres else x


class _Gated:
    """value · sigmoid(gate) · mask."""

    def __init__(self, operands: Tensors, settings: Settings) -> None:
        value, (source, *gate), mask = operands[: len(BRANCH)], operands[len(BRANCH) : -1], operands[-1]
        self._value, self._gate = (
            _Branch(x, settings) for x in (value, [value[0] if source is None else source, *gate])
        )
        self._open, self._mask = self._gate.result.sigmoid(), 1 if mask is None else mask[..., None]
        self.result = self._value.result * self._open * self._mask

    def gradients(self, grad_output: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Of the value's operands, of the gate's, and of the mask."""
        return (
            self._value.gradients(grad_output * self._open * self._mask),
            self._gate.gradients(grad_output * self.result * (1 - self._open)),
            (grad_output * self._value.result * self._open).sum(-1),
        )
