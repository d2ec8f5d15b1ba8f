"""Tiling a projection, and binding it to the kernels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core.division import ceil_div
from anystride.core.layouts import dense
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.gpu.launch import launch
from anystride.gpu.machine import machine_for, types_for
from anystride.gpu.tiling import Tiling, side
from anystride.gpu.views import Slot, sizes_of, strides_of, view_of
from anystride.pair import problem
from anystride.pair.gpu import kernels
from anystride.pair.gpu.branch import Branch, Slices, Strides
from anystride.pair.problem import BRANCH, MOVING, PARAMETERS, SIDES, SOURCES, Settings

_PARTIAL_BYTES = 16_000_000


def project(plan: Plan, tensors: Mapping[str, Buffer], settings: Settings, adds: bool) -> None:
    if "grad_result" in tensors:
        _Binding(plan, {name: x for name, x in tensors.items() if name != "result"}, settings).backward(adds)
    else:
        _Binding(plan, tensors, settings).forward()


class _Binding:
    def __init__(self, plan: Plan, tensors: Mapping[str, Buffer], settings: Settings) -> None:
        machine, shape = machine_for(plan.device), problem.result_shape(tensors)
        self._plan, self._tensors, self._settings, self._machine = plan, tensors, settings, machine
        self._positions, self._width = math.prod(shape[:-1]), shape[-1]
        self._widths = {side: int(count) for side, count in problem.source_features(tensors).items()}
        self._axes, self._eps = problem.position_axes(tensors), float(settings.eps)
        sources = [tensors[name].dtype for name in SOURCES if name in tensors]
        self._types = types_for(machine, settings.dtype, sources, tensors.values(), (), settings.precision or None)
        self._projection = kernels.Projection(
            self._branch("value"),
            self._branch("gate") if "gate" in self._widths else None,
            self._view("gate_source") or self._view("value_source"),
            self._view("mask"),
            self._view("grad_result") or self._view("result"),
            sizes_of(self._axes),
            self._width,
        )

    def forward(self) -> None:
        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            programs = ceil_div(self._positions, tiling.rows) * ceil_div(self._width, tiling.columns)
            return programs, (self._projection, self._eps, self._mode(tiling))

        launch(self._plan, kernels.project, self._tiling(64, 128), bind)

    def backward(self, adds: bool) -> None:
        shares = "gate" in self._widths and "gate_source" not in self._tensors
        if "grad_value_source" in self._tensors or "grad_mask" in self._tensors:
            self._of_source("value", self._view("grad_mask"), shares, adds)
        if "grad_gate_source" in self._tensors:
            self._of_source("gate", None, True, adds)
        for name in SIDES:
            if any(f"grad_{name}_{parameter}" in self._tensors for parameter in PARAMETERS):
                self._of_parameters(name)

    def _of_source(self, side: str, grad_mask: Slot, of_gate: bool, adds: bool) -> None:
        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            mode = self._mode(tiling)._replace(of_value=side == "value", of_gate=of_gate, adds=adds)
            outputs = self._view(f"grad_{side}_source"), grad_mask
            return ceil_div(self._positions, tiling.rows), (self._projection, *outputs, self._eps, mode)

        launch(self._plan, kernels.source_gradient, self._tiling(64, 32), bind)

    def _of_parameters(self, side: str) -> None:
        accumulator, width, start = compute_type(self._settings.dtype), self._widths[side], self._tiling(64, 64)
        blocks = ceil_div(self._width, start.columns) * ceil_div(max(width, 1), start.depth)
        most = _PARTIAL_BYTES // (self._width * (width + 1) * accumulator.itemsize)
        num_splits = sym_max(
            1, sym_min(2 * self._machine.processors // blocks, ceil_div(self._positions, start.rows), most)
        )
        shapes = [(num_splits, self._width, n) for n in (width, 1)]
        sums = [self._plan.empty(dense(shape, accumulator)) for shape in shapes]

        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            mode = self._mode(tiling)._replace(of_value=side == "value", of_gate=side == "gate")
            mode = mode._replace(types=self._types.summing(self._positions // num_splits))
            slices = _slices(width, tiling)
            programs = num_splits * ceil_div(self._width, tiling.columns) * slices.padded // slices.depth
            return programs, (self._projection, *[view_of(x, ()) for x in sums], num_splits, self._eps, mode)

        launch(self._plan, kernels.parameter_sums, start, bind)
        parameters, gradients = ([self._tensors.get(f"{x}{side}_{name}") for name in PARAMETERS] for x in ("", "grad_"))
        self._plan.then(_add_gradients, parameters, gradients, *sums)

    def _tiling(self, rows: int, columns: int) -> Tiling:
        types = self._types
        if not types.tensor_cores:
            rows, columns = 32, 32 if columns > 64 else 16
        depth = side(max(self._widths.values()), 128 if types.factor_bytes <= 4 else 64)
        tiling = Tiling(side(self._positions, rows), side(self._width, columns), depth, 8 if depth > 64 else 4, 1)
        each = len(self._widths) * types.factor_bytes
        return tiling.within(self._machine.shared_bytes, lambda x: (x.rows + x.columns) * x.depth * each)

    def _mode(self, tiling: Tiling) -> kernels.Mode:
        value, gate = (_slices(self._widths.get(side, 0), tiling) for side in SIDES)
        return kernels.Mode(self._types, tiling, value, gate, self._settings.centred)

    def _branch(self, side: str) -> Branch:
        source, norm_weight, norm_bias, weight, bias = (self._view(f"{side}_{name}") for name in BRANCH)
        return Branch(source, norm_weight, norm_bias, weight, bias, self._widths[side])

    def _view(self, name: str) -> Slot:
        if (layout := self._tensors.get(name)) is None:
            return None
        if name in MOVING:
            feature = 0 if name.endswith("mask") else layout.strides[-1]
            return view_of(layout, Strides(strides_of(self._axes, MOVING.index(name)), 0, feature))
        return view_of(layout, Strides((), layout.strides[0], layout.strides[-1]))


def _slices(width: int, tiling: Tiling) -> Slices:
    depth = side(width, tiling.depth)
    return Slices(depth, max(1, ceil_div(width, depth)) * depth)


def _add_gradients(parameters: Sequence[Any], gradients: Sequence[Any], moments: Tensor, totals: Tensor) -> None:
    """The norm's weight and bias came between the unit source and the product, so they are applied to the sums."""
    (norm_weight, norm_bias, weight, _), (d_norm_weight, d_norm_bias, d_weight, d_bias) = parameters, gradients
    moments, totals = moments.sum(0), totals.sum(0)
    with torch.no_grad():
        if d_norm_weight is not None:
            d_norm_weight += (weight * moments).sum(0)
        if d_norm_bias is not None:
            d_norm_bias += (weight * totals).sum(0)
        if d_weight is not None:
            moments = moments if norm_weight is None else moments.mul_(norm_weight)
            d_weight += moments if norm_bias is None else moments.addcmul_(totals, norm_bias)
        if d_bias is not None:
            d_bias += totals[:, 0]
