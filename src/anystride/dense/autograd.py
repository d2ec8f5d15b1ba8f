"""A layer: its operator, which only the CPU has, and the ways from a public function's arguments to its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.allocation import CPU
from anystride.core.layouts import Layout
from anystride.core.operands import FLOATING, autocast_type, check_operands
from anystride.core.operators import Operator, Results, Tensors, are_plain, is_jit_tracing, one_by_one
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.sharding import is_sharded
from anystride.dense.problem import SCHEMA, Settings, backend_for, common_type
from anystride.runtime import Program
from anystride.runtime.fused import Definition, register


@backends.imported_once
def _steps(_: str) -> ModuleType:
    from anystride.dense.cpu import steps

    return steps


def _batch(
    operator: Operator, size: int, axes: Sequence[int | None], tensors: Tensors, settings: Sequence[Any]
) -> Results:
    """Forward, samples that share their weights are just more rows."""
    (x, *others), (axis, *other_axes) = tensors, axes
    if x is None or axis is None or len(settings) > len(Settings._fields) or any(n is not None for n in other_axes):
        return one_by_one(operator, size, axes, tensors, settings)
    results = operator((x.movedim(axis, 0), *others), settings)
    return tuple([y if y.ndim == x.ndim else y.expand(size, 0) for y in results])


@dataclass
class Layer:
    name: str
    """Of the operator, and of its planning functions in `cpu/steps.py`."""
    operands: Sequence[str]
    required: int
    """The operands after so many may be None."""
    saved: Sequence[str]
    options: Callable[..., Settings]
    """Checks them, after the result's dtype."""
    shapes: Callable[[Sequence[Any]], object]
    """Checks those of the operands."""
    layouts: Callable[[Sequence[Layout | None], Settings], tuple[Layout, ...]]
    formula: Callable[[Tensors, Settings], Tensors]
    gradient_formula: Callable[[Tensors, Tensor, Settings], Tensors]
    composed: Callable[[Tensors, Settings], Tensor]
    """For the other back ends."""
    unread: Callable[[Sequence[bool], Any], Sequence[int]] | None = None
    follows_autocast: bool = True

    def __post_init__(self) -> None:
        self.short = Program(self._plan_inference, names=self.operands).shortcut(self.options)
        """Takes what `run` does, and may give None."""
        definition = Definition(
            name=self.name,
            operands=self.operands,
            saved=self.saved,
            settings=Settings,
            schema=SCHEMA,
            layouts=self.layouts,
            formula=self.formula,
            gradient_formula=self.gradient_formula,
            plan=self._plan,
            plan_backward=lambda *call: getattr(_steps("cpu"), f"{self.name}_backward")(*call),
            saves_on_demand=bool(self.saved),
            batch=_batch,
            unread=self.unread,
        )
        self._operator = register(definition)

    def run(self, operands: list[Any], backend: str | None, *options: Any, recomputes: bool = False) -> Tensor:
        """For any tensors. If it `recomputes`, backward forms again what forward would have saved for it."""
        if plain := are_plain(operands, self.required):
            device = CPU
        else:
            named = zip(self.operands, operands, strict=True)
            device = check_operands(
                {name: x for n, (name, x) in enumerate(named) if n < self.required or x is not None}
            )
        autocast = autocast_type("cpu" if plain else device.type) if self.follows_autocast else None
        dtype = common_type(self.operands, operands, autocast)
        recorded = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in operands])  # noqa: C419
        settings = self.options(dtype, *options, not recomputes and (recorded or (not plain and is_jit_tracing())))
        backend = backend_for(dtype, backend, device)
        if dtype not in FLOATING and settings.activation:
            raise TypeError(f"input has dtype {dtype}, but a floating one is expected beside an activation")
        fused = backend == "cpu" and dtype in FLOATING
        if plain and fused:
            return self._operator.direct(operands, settings)[0]  # Its plan checks the shapes.
        self.shapes(operands)
        if fused and not is_sharded(*operands):
            return self._operator(operands, settings)[0]
        return self.composed(operands, settings._replace(backend=backend))

    def _plan(self, plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
        getattr(_steps("cpu"), self.name)(plan, operands, results, settings)

    def _plan_inference(self, plan: Plan, operands: Buffers, settings: Settings) -> Buffer | None:
        """The settings have autocast's dtype, or None. A call that does not fit is left to `run`."""
        if None in operands[: self.required]:
            return None
        try:
            dtype = common_type(self.operands, operands, settings.dtype if self.follows_autocast else None)
            layout = self.layouts(operands, settings := settings._replace(dtype=dtype))[0]
        except (TypeError, ValueError):
            return None
        if dtype not in FLOATING:
            return None
        result = plan.empty(layout)
        self._plan(plan, operands, (result, *[None] * len(self.saved)), settings)
        plan.record(self.name, "cpu", self.operands, operands)
        return result
