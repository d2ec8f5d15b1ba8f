"""The short way to a sum that needs no gradient: one lookup, and then machine code. See `Program.shortcut`."""

from typing import NamedTuple

import torch
from torch import Tensor

from anystride.core.allocation import CPU
from anystride.core.layouts import Shape, dense, padded
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.lazy.problem import Settings
from anystride.lazy.programs import plan_into
from anystride.lazy.variables import MOST_NODES, MOST_TENSORS, Formulas, with_numbers_last
from anystride.runtime import Program


class _Sum(NamedTuple):
    formula: str
    transposed: tuple[bool, ...]
    """For each tensor. A further leaf holds the formula's numbers."""
    sizes: Shape
    axis: int
    backend: str = "cpu"


def short_sum(formulas: Formulas, sizes: Shape, side: int, backend: str | None) -> Tensor | None:
    """None unless `bind` would have nothing to decide: the tensors are all float32 or all float64."""
    tensors: list[Tensor] = []
    numbers: list[float] = []
    kinds: list[bool | None] = []
    for source, part, transposed in formulas.variables:
        if part or source.is_large:
            return None
        if source.tensor is None:
            numbers += source.numbers
            kinds.append(None)
        else:
            tensors.append(source.tensor)
            kinds.append(transposed)
    if not 0 < len(tensors) <= MOST_TENSORS or len(formulas.nodes) > MOST_NODES or len(formulas.roots) > 1:
        return None
    if numbers:
        tensors.append(torch.tensor(numbers, dtype=torch.float64, device=CPU))
    result: Tensor | None = _short(tensors, backend, formulas.text, tuple(kinds), sizes, side)
    return result


def _settings(_: torch.dtype | None, text: str, kinds: tuple[bool | None, ...], sizes: Shape, side: int) -> _Sum:
    """A variable's kind is whether it is transposed, or None for numbers."""
    if None in kinds:
        text = with_numbers_last(text, tuple([kind is not None for kind in kinds]))
    return _Sum(text, tuple([kind for kind in kinds if kind is not None]), sizes, len(sizes) - 2 + side)


def _plan(plan: Plan, given: Buffers, call: _Sum) -> Buffer | None:
    leaves, rank, axis = list(filter(None, given)), len(call.sizes) + 1, call.axis
    dtype, *others = {x.dtype for x in leaves[: len(call.transposed)]}
    if others or dtype not in (torch.float32, torch.float64):
        return None
    for n, (x, transposed) in enumerate(zip(leaves, (*call.transposed, False), strict=False)):
        x = x.strided(padded(x.strides, rank, 0), 0, padded(x.shape, rank))
        leaves[n] = x.movedim(-3, -2) if transposed else x
    settings = Settings(call.formula, "sum", 1, call.sizes, (axis,), (), dtype, dtype, call.backend)
    (layout,) = settings.layouts
    result = plan.empty(dense((*layout.shape[:axis], *layout.shape[axis + 1 :]), dtype))
    plan_into(plan, leaves, [result.strided(layout.strides, 0, layout.shape)], settings)
    plan.record("lazy_sum", call.backend, [f"x{n}" for n in range(len(leaves))], leaves)
    return result


_short = Program(_plan, ("sizes",)).shortcut(_settings)
