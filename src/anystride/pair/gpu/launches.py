"""Tiling a projection, and binding it to the kernels."""

import itertools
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
from anystride.gpu.views import Slot, View, sizes_of, strides_of, view_of
from anystride.pair import problem
from anystride.pair.gpu import kernels, parameter_kernels
from anystride.pair.gpu.branch import Branch, Slices, Strides
from anystride.pair.gpu.projection import Mode, Projection
from anystride.pair.problem import BRANCH, MOVING, PARAMETERS, SIDES, SOURCES, Settings

_PARTIAL_BYTES = 32_000_000
_WARPS = 16  # that a processor runs at once of a kernel on narrow tiles


def project(plan: Plan, tensors: Mapping[str, Buffer], settings: Settings, adds: bool) -> None:
    for index in itertools.product(*map(range, problem.sample_shape(tensors))):
        own = problem.of_sample(tensors, index)
        if "grad_result" in own:
            _Binding(plan, {name: x for name, x in own.items() if name != "result"}, settings).backward(adds)
        else:
            _Binding(plan, own, settings).forward()


class _Binding:
    def __init__(self, plan: Plan, tensors: Mapping[str, Buffer], settings: Settings) -> None:
        machine, shape = machine_for(plan.device), problem.result_shape(tensors)
        self._plan, self._tensors, self._settings, self._machine = plan, tensors, settings, machine
        self._positions, self._width = math.prod(shape[:-1]), shape[-1]
        self._widths = {side: int(count) for side, count in problem.source_features(tensors).items()}
        self._axes, self._eps = problem.position_axes(tensors), float(settings.eps)
        sources = [tensors[name].dtype for name in SOURCES if name in tensors]
        types = types_for(machine, settings.dtype, sources, tensors.values(), (), settings.precision or None, "tf32x3")
        self._types = types._replace(flushes=True)
        self._projection = Projection(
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
            num_splits = self._splits(tiling, 1)
            programs = num_splits * ceil_div(self._width, tiling.columns)
            return programs, (self._projection, num_splits, self._eps, self._mode(tiling))

        launch(self._plan, kernels.project, self._tiling(Tiling(64, 128, 0, 8, 2)), bind)

    def backward(self, adds: bool) -> None:
        shares = "gate" in self._widths and "gate_source" not in self._tensors
        if "grad_value_source" in self._tensors or "grad_mask" in self._tensors:
            self._of_source("value", self._view("grad_mask"), shares, adds)
        if "grad_gate_source" in self._tensors:
            self._of_source("gate", None, True, adds)
        wanted = [name for name in SIDES if any(f"grad_{name}_{x}" in self._tensors for x in PARAMETERS)]
        for width in dict.fromkeys(map(self._widths.get, wanted)):
            self._of_parameters([name for name in wanted if self._widths[name] == width])

    def _of_source(self, side: str, grad_mask: Slot, of_gate: bool, adds: bool) -> None:
        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            mode = self._mode(tiling)._replace(of_value=side == "value", of_gate=of_gate, adds=adds)
            outputs = self._view(f"grad_{side}_source"), grad_mask
            return ceil_div(self._positions, tiling.rows), (self._projection, *outputs, self._eps, mode)

        launch(self._plan, kernels.source_gradient, self._tiling(Tiling(64, 32, 0, 4, 2)), bind)

    def _of_parameters(self, sides: Sequence[str]) -> None:
        """Of branches that have as many features."""
        accumulator, width = compute_type(self._settings.dtype), self._widths[sides[0]]
        start, shape = self._tiling(Tiling(64, 128, 0, 8, 2)), (len(sides), self._width, (width // 16 + 1) * 16)
        most = _PARTIAL_BYTES // (math.prod(shape) * accumulator.itemsize)
        num_splits = sym_max(1, sym_min(self._splits(start, ceil_div(max(width, 1), start.depth)), most))
        partials, sums = (self._plan.empty(dense(x, accumulator)) for x in ((num_splits, *shape), shape))

        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            mode = self._mode(tiling)._replace(of_value="value" in sides, of_gate="gate" in sides)
            mode = mode._replace(types=self._types.summing(self._positions // num_splits))
            slices = _slices(width, tiling)
            programs = num_splits * ceil_div(self._width, tiling.columns) * slices.padded // slices.depth
            return programs, (self._projection, view_of(partials, partials.strides), num_splits, self._eps, mode)

        launch(self._plan, parameter_kernels.parameter_sums, start, bind)
        self._plan.then(_sum_splits, partials, sums)
        for number, name in enumerate(sides):
            self._add_gradients(name, view_of(sums.at(number), sums.strides[1:]))

    def _add_gradients(self, name: str, sums: View) -> None:
        branch, types = self._branch(name), self._types._replace(factor=self._types.accumulator)
        gradients = self._branch(name, "grad_")._replace(source=None)

        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            arguments = branch._replace(source=None), gradients, sums, self._width
            return ceil_div(max(branch.width, 1), tiling.depth), (*arguments, self._mode(tiling)._replace(types=types))

        launch(self._plan, parameter_kernels.parameter_gradients, Tiling(1, side(self._width, 128), 16, stages=1), bind)

    def _splits(self, tiling: Tiling, pieces: int) -> int:
        """Of the positions, so that the programs fill the device once."""
        programs = self._machine.processors * _WARPS // tiling.warps // (1 + (tiling.columns > 32))
        wanted = programs // (pieces * ceil_div(self._width, tiling.columns))
        return sym_max(1, sym_min(wanted, ceil_div(self._positions, tiling.rows)))

    def _tiling(self, largest: Tiling) -> Tiling:
        types = self._types
        if types.factor_bytes > 2:
            largest = Tiling(16, 32, 0, 8, 1) if types.tensor_cores else Tiling(32, 16, 0, 4, 1)
        depth = side(max(self._widths.values()), 128 if types.factor_bytes <= 4 else 64)
        rows, columns = side(self._positions, largest.rows), side(self._width, largest.columns)
        tiling = Tiling(rows, columns, depth, largest.warps if columns == largest.columns else 4, largest.stages)
        each = len(self._widths) * types.factor_bytes
        return tiling.within(self._machine.shared_bytes, lambda x: (x.rows * x.stages + x.columns) * x.depth * each)

    def _mode(self, tiling: Tiling) -> Mode:
        value, gate = (_slices(self._widths.get(side, 0), tiling) for side in SIDES)
        norms = [[self._tensors.get(f"{side}_norm_{name}") for name in ("weight", "bias")] for side in SIDES]
        one_norm = "gate_source" not in self._tensors and all(
            (a and (a.slot, a.offset)) == (b and (b.slot, b.offset)) for a, b in zip(*norms, strict=True)
        )
        return Mode(self._types, tiling, value, gate, self._settings.centred, one_norm)

    def _branch(self, side: str, prefix: str = "") -> Branch:
        source, norm_weight, norm_bias, weight, bias = (self._view(f"{prefix}{side}_{name}") for name in BRANCH)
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
    padded = max(1, ceil_div(width, depth)) * depth
    return Slices(depth, padded, padded == width)


def _sum_splits(partials: Tensor, sums: Tensor) -> None:
    torch.sum(partials, 0, out=sums)
