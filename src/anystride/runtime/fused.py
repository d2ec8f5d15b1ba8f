"""Operators with a kernel for forward and one for backward, whose other derivatives come from plain formulas."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
from torch import Tensor

from anystride.core import tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import NO_GRADIENT, Layout, gradient_layout, gradient_layouts, layout_of
from anystride.core.operands import cast_bytes, compute_type, without_autocast
from anystride.core.operators import (
    Call,
    Operator,
    Results,
    Rules,
    Tensors,
    one_by_one,
    pull_back,
    push_forward,
    settings_from,
    unwatched,
)
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.runtime.program import Program, device_of


class _Common(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def backend(self) -> str: ...


_Settings = TypeVar("_Settings", bound=_Common)


@dataclass(frozen=True)
class Definition(Generic[_Settings]):
    """A fused operator. Its first result is differentiable, and backward is handed the others."""

    name: str
    operands: Sequence[str]
    saved: Sequence[str]
    settings: Callable[..., _Settings]
    schema: str
    """The settings', for the dispatcher. The last may have the defaults that their fields have."""
    layouts: Callable[[Sequence[Layout | None], _Settings], tuple[Layout, ...]]
    formula: Callable[[Tensors, _Settings], Tensors]
    gradient_formula: Callable[[Tensors, Tensor, _Settings], Tensors]
    plan: Callable[[Plan, Buffers, Buffers, _Settings], None]
    """From the operands, plans the filling of the results, on any back end but `reference`."""
    plan_backward: Callable[[Plan, Buffers, Buffers, Buffer, Buffers, _Settings], None]
    """From the operands, the saved results and the result's gradient, plans that of the gradients that are not None."""
    run_time: Sequence[str] = ()
    """The settings that may change from call to call."""
    keeps_result: bool = False
    """Whether backward is handed the first result too, before the others."""
    saves_on_demand: bool = False
    """Whether `plan` takes None for the constant results, which it is then given where no derivative can follow."""
    saved_gradient: bool = False
    """Whether the first saved result is differentiable too. Its gradient, or None, then follows the saved results that
    `plan_backward` is given, and the operands that `gradient_formula` is given."""
    unread_results: tuple[int, ...] = ()
    """The positions of saved results that backward is not handed. The caller may change those in place."""
    held: tuple[int, ...] = ()
    batch: Callable[[Operator, int, Sequence[int | None], Tensors, Sequence[Any]], Results] = one_by_one
    """The rule for `vmap`, of forward and of backward."""
    unread: Callable[[Sequence[bool], Any], Sequence[int]] | None = None
    waits: bool = False
    """These two are as in `Rules`."""
    copied: Callable[[Tensors, _Settings], int] | None = None
    """The bytes of operands that the formulas copy, beyond casting them."""
    traced_as: str = ""
    """What `anystride.trace` calls it, if not by its name."""


def register(definition: Definition[_Settings]) -> Operator:
    fields = list(inspect.signature(definition.settings).parameters)
    if (named := re.findall(r" (\w+)(?:=[^,]*)?(?:,|$)", definition.schema)) != fields:
        raise ValueError(f"the schema has the settings {named}, but {fields} are expected, in that order")
    if missing := {"dtype", "backend", *definition.run_time}.difference(fields):
        raise ValueError(f"the settings are {fields}, but {sorted(missing)} are expected among them")
    return _Fused(definition).forward


class _Fused(Generic[_Settings]):
    """Registers a definition as two operators. Backward's tensors are the operands, the saved results and the output's
    gradient, and its last setting says which gradients are wanted."""

    def __init__(self, definition: Definition[_Settings]) -> None:
        self._definition, self._count = definition, len(definition.operands)
        self._settings = partial(settings_from, definition.settings)
        name, saved = definition.name, definition.saved
        self._varying = 1 + definition.saved_gradient
        handed = [n for n in range(1 - definition.keeps_result, 1 + len(saved)) if n not in definition.unread_results]
        kept = *[("result", *saved)[n] for n in handed], *[f"grad_{name}" for name in saved[: self._varying - 1]]
        self._backward_names = (*definition.operands, *kept, "grad_result")
        self._programs = {
            saves: Program(partial(self._plan, saves), definition.run_time, definition.operands)
            for saves in (False, True)
        }
        self._backward_programs: dict[tuple[bool, ...], Program[_Settings]] = {}
        self.forward = Operator(
            name,
            ", ".join(f"Tensor? {x}" for x in definition.operands),
            definition.schema,
            results=1 + len(saved),
            rules=Rules(
                self._compute,
                self._fake,
                lambda *call: definition.batch(self.forward, *call),
                self._backward,
                self._tangents,
                kept_results=tuple(handed),
                held=definition.held,
                unread=definition.unread,
                alone=self._compute_alone if definition.saves_on_demand else None,
                constant_results=tuple(range(self._varying, 1 + len(saved))),
                waits=definition.waits,
            ),
        )
        self._gradients = Operator(
            f"{name}_backward",
            ", ".join(f"Tensor? {x}" for x in self._backward_names),
            re.sub("=[^,]*", "", definition.schema) + ", bool[] wanted",
            results=self._count,
            rules=Rules(
                self._compute_gradients,
                self._fake_gradients,
                lambda *call: definition.batch(self._gradients, *call),
                self._second_backward,
                self._gradient_tangents,
                waits=definition.waits,
            ),
        )

    def _fake(self, tensors: Tensors, settings: Sequence[Any]) -> Results:
        return _allocated(self._definition.layouts(_layouts(tensors), self._settings(settings)), tensors)

    def _plan(self, saves: bool, plan: Plan, operands: Buffers, settings: _Settings) -> Buffers:
        layouts = self._definition.layouts(operands, settings)
        results = tuple([plan.empty(x) if saves or n < self._varying else None for n, x in enumerate(layouts)])
        self._definition.plan(plan, operands, results, settings)
        return results

    def _compute_alone(self, tensors: Tensors, given: Sequence[Any]) -> Results:
        return self._compute(tensors, given, False)

    def _compute(self, tensors: Tensors, given: Sequence[Any], saves: bool = True) -> Results:
        settings = self._settings(given)
        if settings.backend != "reference":
            results: Results = self._programs[saves](tensors, settings)
        else:
            results = _filled(self._fake(tensors, given), self._formula(settings, tensors))
        if tracing.active:
            self._record("", settings.backend, tensors, settings)
        return results

    def _backward(self, call: Call, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
        grad_result, others = gradients[0], gradients[1 : self._varying]
        if grad_result is None:
            if not others or others[0] is None:
                return [None] * len(needed)
            result = self._definition.layouts(_layouts(call.tensors), self._settings(call.settings))[0]
            grad_result = others[0].new_zeros((), dtype=result.dtype).expand(result.shape)
        kept = [x.detach() for x in call.results] if torch.is_grad_enabled() else call.results
        tensors = *call.tensors, *kept, *others, grad_result
        if unwatched(tensors):
            return self._wanted_gradients(tensors, self._settings(call.settings), tuple(needed))
        found = self._gradients(tensors, (*cast(Any, self._settings(call.settings)), needed))
        return [gradient if want else None for gradient, want in zip(found, needed, strict=True)]

    def _tangents(self, call: Call, tangents: Tensors) -> Tensors:
        settings = self._settings(call.settings)
        self._record("_tangent", "reference", call.tensors, settings)
        found = push_forward(partial(self._formula, settings), call.tensors, tangents)
        return [x if n < self._varying else None for n, x in enumerate(found)]

    def _fake_gradients(self, tensors: Tensors, settings: Sequence[Any]) -> Results:
        return _allocated(gradient_layouts(_layouts(tensors[: self._count]), settings[-1]), tensors)

    def _plan_backward(self, wanted: Sequence[bool], plan: Plan, tensors: Buffers, settings: _Settings) -> Buffers:
        operands, (*saved, grad_result) = tensors[: self._count], tensors[self._count :]
        gradients = [
            plan.empty(gradient_layout(x)) if want and x is not None else None
            for x, want in zip(operands, wanted, strict=True)
        ]
        assert grad_result is not None
        self._definition.plan_backward(plan, operands, saved, grad_result, gradients, settings)
        return tuple(gradients)

    def _wanted_gradients(self, tensors: Tensors, settings: Any, wanted: tuple[bool, ...]) -> Tensors:
        if settings.backend == "reference":
            given = *settings, wanted
            found = _filled(self._fake_gradients(tensors, given), self._gradient_formula(given, tensors))
            gradients: Tensors = [x if want else None for x, want in zip(found, wanted, strict=True)]
        else:
            if wanted not in self._backward_programs:
                names, run_time = self._backward_names, self._definition.run_time
                self._backward_programs[wanted] = Program(partial(self._plan_backward, wanted), run_time, names)
            gradients = self._backward_programs[wanted](tensors, settings)
        if tracing.active:
            self._record("_backward", settings.backend, tensors, settings)
        return gradients

    def _compute_gradients(self, tensors: Tensors, given: Sequence[Any]) -> Results:
        found = self._wanted_gradients(tensors, self._settings(given[:-1]), tuple(given[-1]))
        return tuple([allocate(NO_GRADIENT, device_of(tensors)) if x is None else x for x in found])

    def _second_backward(self, call: Call, cotangents: Tensors, needed: Sequence[bool]) -> Tensors:
        self._record("_double_backward", "reference", call.tensors, self._settings(call.settings[:-1]))
        return pull_back(partial(self._gradient_formula, call.settings), call.tensors, cotangents, needed)

    def _gradient_tangents(self, call: Call, tangents: Tensors) -> Tensors:
        self._record("_backward_tangent", "reference", call.tensors, self._settings(call.settings[:-1]))
        found = push_forward(partial(self._gradient_formula, call.settings), call.tensors, tangents)
        zeros = (x.zero_() for x in self._fake_gradients(call.tensors, call.settings))
        return [zero if x is None else x for x, zero in zip(found, zeros, strict=True)]

    def _formula(self, settings: _Settings, tensors: Tensors) -> Tensors:
        with without_autocast(device_of(tensors).type):
            result, *saved = self._definition.formula(tensors, settings)
        assert result is not None
        return result.to(settings.dtype), *saved

    def _gradient_formula(self, given: Sequence[Any], tensors: Tensors) -> Tensors:
        """It works from the operands alone, so the saved results pass as constants."""
        operands, others, grad_output = tensors[: self._count], tensors[-self._varying : -1], tensors[-1]
        assert grad_output is not None
        with without_autocast(grad_output.device.type):
            found = self._definition.gradient_formula((*operands, *others), grad_output, self._settings(given[:-1]))
        rows = zip(found, operands, given[-1], strict=True)
        return [g.to(x.dtype) if want and g is not None and x is not None else None for g, x, want in rows]

    def _record(self, suffix: str, backend: str, tensors: Tensors, settings: _Settings) -> None:
        if tracing.active:
            copied = cast_bytes(tensors, compute_type(settings.dtype)) if backend == "reference" else 0
            if backend == "reference" and self._definition.copied:
                copied += self._definition.copied(tensors, settings)
            names = self._backward_names[: len(tensors)]
            tracing.record(
                (self._definition.traced_as or self._definition.name) + suffix, backend, names, tensors, copied
            )


def _layouts(tensors: Tensors) -> list[Layout | None]:
    return [None if x is None else layout_of(x) for x in tensors]


def _allocated(layouts: Sequence[Layout], beside: Tensors) -> Results:
    return tuple(allocate(layout, device_of(beside)) for layout in layouts)


def _filled(results: Results, values: Tensors) -> Results:
    for result, value in zip(results, values, strict=True):
        if value is not None:
            result.copy_(value)
    return results
