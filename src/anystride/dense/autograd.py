"""The three operators, which only the CPU has. Other back ends compose them of contractions."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from anystride.core.backends import imported_once
from anystride.core.operators import Operator, Results, Tensors, one_by_one
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.dense import problem, reference
from anystride.dense.problem import GATED_MLP, LINEAR, SCHEMA, Settings
from anystride.runtime.fused import Definition, register


@imported_once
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


class Layer:
    """An operator, and its plan for a call that needs no gradient."""

    def __init__(self, name: str, operands: Sequence[str], saved: Sequence[str], layouts: Callable[..., Any]) -> None:
        self.name, self.operands, self._saved, self._layouts = name, operands, saved, layouts
        definition = Definition(
            name=name,
            operands=operands,
            saved=saved,
            settings=Settings,
            schema=SCHEMA,
            layouts=layouts,
            formula=getattr(reference, name),
            gradient_formula=getattr(reference, f"{name}_gradients"),
            plan=self._plan,
            plan_backward=lambda *call: getattr(_steps("cpu"), f"{name}_backward")(*call),
            saves_on_demand=bool(saved),
            batch=_batch,
        )
        self.operator = register(definition)

    def _plan(self, plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
        getattr(_steps("cpu"), self.name)(plan, operands, results, settings)

    def plan_inference(self, plan: Plan, operands: Buffers, settings: Settings) -> Buffer:
        result = plan.empty(self._layouts(operands, settings)[0])
        self._plan(plan, operands, (result, *[None] * len(self._saved)), settings)
        plan.record(self.name, "cpu", self.operands, operands)
        return result


linear = Layer("linear", LINEAR, ("before",), problem.linear_layouts)
norm = Layer("norm", LINEAR, (), problem.norm_layouts)
gated_mlp = Layer("gated_mlp", GATED_MLP, ("gate", "up"), problem.mlp_layouts)
