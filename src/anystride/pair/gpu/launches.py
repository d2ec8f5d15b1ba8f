"""Tiles a projection, binds it to the kernels, keeps it by layout, and runs it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core.axes import Axis, merged
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, layouts_from, signature
from anystride.core.operands import check_storage, compute_type, reaches_of
from anystride.core.operators import Tensors
from anystride.gpu.launch import Launch
from anystride.gpu.machine import Machine, machine_for, types_for
from anystride.gpu.tiling import Tiling, side
from anystride.gpu.views import View, sizes_of, strides_of, view_of
from anystride.pair.gpu import kernels
from anystride.pair.gpu.branch import Branch, Slices, Strides
from anystride.pair.problem import (
    BACKWARD,
    BRANCH,
    FORWARD,
    MOVING,
    PARAMETERS,
    SIDES,
    Settings,
    check_projection,
    filled_by_backward,
)

_PARTIAL_BYTES = 16_000_000

Step = Callable[[Mapping[str, Any]], None]


def project(operands: Tensors, result: Tensor, settings: Settings) -> None:
    _run(FORWARD, (*operands, result), settings, False)


def project_backward(
    operands: Tensors, _: Tensor | None, incoming: Tensor, gradients: Tensors, settings: Settings, adds: bool = False
) -> None:
    """Add to the parameters' gradients, and fill the mask's. Fill the sources' too, or add to them if `adds`."""
    _run(BACKWARD, (*operands, None, incoming, *gradients), settings, adds)


def _run(names: Sequence[str], tensors: Tensors, settings: Settings, adds: bool) -> None:
    assert tensors[0] is not None
    reaches, steps = _prepare(names, signature(tensors), settings, adds, machine_for(tensors[0].device))
    check_storage(tensors, reaches)
    named = dict(zip(names, tensors, strict=True))
    for step in steps:
        step(named)


@functools.lru_cache(maxsize=256)
def _prepare(
    names: Sequence[str], described: Any, settings: Settings, adds: bool, machine: Machine
) -> tuple[dict[int, tuple[str, int]], list[Step]]:
    layouts = layouts_from(names, described)
    shape = layouts["grad_result" if "grad_result" in layouts else "result"].shape
    check_projection(layouts, shape)
    if 0 in shape:
        return {}, [functools.partial(_clear, name) for name in filled_by_backward(layouts, adds)]
    binding = _Binding(layouts, shape, settings, machine)
    return reaches_of(names, layouts), binding.backward(adds) if "grad_result" in layouts else [binding.forward()]


def _clear(name: str, tensors: Mapping[str, Any]) -> None:
    tensors[name].zero_()


class _Binding:
    def __init__(
        self, layouts: Mapping[str, Layout], shape: Sequence[int], settings: Settings, machine: Machine
    ) -> None:
        self._layouts, self._settings, self._machine = layouts, settings, machine
        self._positions, self._width = math.prod(shape[:-1]), shape[-1]
        self._widths = {side: layouts[f"{side}_weight"].shape[1] for side in SIDES if f"{side}_weight" in layouts}
        self._moving = [name for name in MOVING if name in layouts]
        self._axes = merged(
            Axis(size, tuple([layouts[name].strides[n] for name in self._moving])) for n, size in enumerate(shape[:-1])
        )
        sources = [x.dtype for name, x in layouts.items() if name in ("value_source", "gate_source")]
        self._types = types_for(machine, settings.dtype, sources, layouts.values(), (), settings.precision or None)
        gate = self._branch("gate") if "gate" in self._widths else None
        self._projection = kernels.Projection(
            self._branch("value"),
            gate,
            self._view("gate_source" if "gate_source" in layouts else "value_source"),
            self._optional("mask"),
            self._view("grad_result" if "grad_result" in layouts else "result"),
            sizes_of(self._axes),
            self._width,
        )

    def forward(self) -> Step:
        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            programs = ceil_div(self._positions, tiling.rows) * ceil_div(self._width, tiling.columns)
            return programs, (self._projection, float(self._settings.eps), self._mode(tiling))

        return Launch(kernels.project, self._machine, self._tiling(64, 128), bind)

    def backward(self, adds: bool) -> list[Step]:
        shares = "gate" in self._widths and "gate_source" not in self._layouts
        steps: list[Step] = []
        if "grad_value_source" in self._layouts or "grad_mask" in self._layouts:
            steps.append(self._of_source("value", self._optional("grad_mask"), shares, adds))
        if "grad_gate_source" in self._layouts:
            steps.append(self._of_source("gate", None, True, adds))
        wanted = [side for side in SIDES if any(f"grad_{side}_{name}" in self._layouts for name in PARAMETERS)]
        return steps + list(map(self._of_parameters, wanted))

    def _of_source(self, side: str, grad_mask: View | None, of_gate: bool, adds: bool) -> Step:
        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            mode = self._mode(tiling)._replace(of_value=side == "value", of_gate=of_gate, adds=adds)
            outputs = self._optional(f"grad_{side}_source"), grad_mask
            return ceil_div(self._positions, tiling.rows), (self._projection, *outputs, float(self._settings.eps), mode)

        return Launch(kernels.source_gradient, self._machine, self._tiling(64, 32), bind)

    def _of_parameters(self, side: str) -> Step:
        wide, width, start = compute_type(self._settings.dtype), self._widths[side], self._tiling(64, 64)
        blocks = ceil_div(self._width, start.columns) * ceil_div(max(width, 1), start.depth)
        most = _PARTIAL_BYTES // (self._width * (width + 1) * wide.itemsize)
        chunks = max(1, min(2 * self._machine.processors // blocks, ceil_div(self._positions, start.rows), most))

        def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
            mode = self._mode(tiling)._replace(of_value=side == "value", of_gate=side == "gate")
            mode = mode._replace(types=self._types.summing(self._positions // chunks))
            slices = _slices(width, tiling)
            programs = chunks * ceil_div(self._width, tiling.columns) * slices.padded // slices.depth
            sums = View("moments", ()), View("totals", ())
            return programs, (self._projection, *sums, chunks, float(self._settings.eps), mode)

        launch = Launch(kernels.parameter_sums, self._machine, start, bind)

        def run(tensors: Mapping[str, Any]) -> None:
            moments, totals = (
                torch.empty(chunks, self._width, n, dtype=wide, device=self._machine.device) for n in (width, 1)
            )
            launch({**tensors, "moments": moments, "totals": totals})
            _add_gradients(side, tensors, moments.sum(0), totals.sum(0))

        return run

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
        source, norm_weight, norm_bias, _, bias = (self._optional(f"{side}_{name}") for name in BRANCH)
        return Branch(source, norm_weight, norm_bias, self._view(f"{side}_weight"), bias, self._widths[side])

    def _optional(self, name: str) -> View | None:
        return self._view(name) if name in self._layouts else None

    def _view(self, name: str) -> View:
        layout = self._layouts[name]
        if name in self._moving:
            feature = 0 if name.endswith("mask") else layout.strides[-1]
            return view_of(name, layout, Strides(strides_of(self._axes, self._moving.index(name)), 0, feature))
        return view_of(name, layout, Strides((), layout.strides[0], layout.strides[-1]))


def _slices(width: int, tiling: Tiling) -> Slices:
    depth = side(width, tiling.depth)
    return Slices(depth, max(1, ceil_div(width, depth)) * depth)


def _add_gradients(side: str, tensors: Mapping[str, Any], moments: Tensor, totals: Tensor) -> None:
    """The norm's weight and bias came between the unit source and the product, so they are applied to the sums."""
    norm_weight, norm_bias, weight, _ = (tensors[f"{side}_{name}"] for name in PARAMETERS)
    d_norm_weight, d_norm_bias, d_weight, d_bias = (tensors[f"grad_{side}_{name}"] for name in PARAMETERS)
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
