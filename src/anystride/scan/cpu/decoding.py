"""The short way through `selective_state_update`: one lookup, and a kernel that writes the state where it lies."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from anystride.core.layouts import dense, may_overlap
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.symbolic import sym_max
from anystride.runtime import Program
from anystride.scan.cpu.launches import forward
from anystride.scan.problem import RECURRENCE, Recurrence, sizes_of

_OPERANDS = "initial", "value", "step", "rate", "key", "query", "skip", "z", "bias"  # in the public function's order
_REQUIRED = 6
_AXES = {name: RECURRENCE[name].lower().replace("n", "b") for name in _OPERANDS}


def _plan(plan: Plan, tensors: Buffers, settings: Recurrence) -> Buffer | None:
    """None leaves the call to the long way, which says what is wrong with it."""
    named = by_name(_OPERANDS, tensors)
    if not all(tensors[:_REQUIRED]):
        return None
    state, x = named["initial"], named["value"]
    lacking = "t" if len(state.shape) == 4 else "tgh"
    axes = {name: "".join(axis for axis in spelled if axis not in lacking) for name, spelled in _AXES.items()}
    try:
        sizes = sizes_of(axes, named)
    except (TypeError, ValueError):
        return None
    if 0 in sizes.values() or sizes.get("h", 1) % sizes.get("g", 1) or not _is_writable(plan, state, named):
        return None

    def whole(y: Buffer, name: str) -> Buffer:
        strides = dict(zip(axes[name], y.strides, strict=True))
        return y.strided(
            [strides.get(axis, 0) for axis in _AXES[name]], 0, [sizes.get(axis, 1) for axis in _AXES[name]]
        )

    result, operands = plan.empty(dense(x.shape, x.dtype)), {name: whole(y, name) for name, y in named.items()}
    results = whole(result, "value"), operands["initial"], None
    forward(plan, [*map(operands.get, RECURRENCE)], results, settings._replace(dtype=x.dtype))
    plan.record("recurrence", "cpu", _OPERANDS, tensors)
    return result


def _is_writable(plan: Plan, state: Buffer, others: dict[str, Buffer]) -> bool:
    def gap(a: Buffer, b: Buffer) -> Any:
        return plan.words[b.address] - plan.words[a.address] - a.nbytes

    apart = all(sym_max(gap(state, x), gap(x, state)) >= 0 for x in others.values() if x is not state)
    return apart and not state.negated and not may_overlap(state.shape, state.strides)


def _settings(autocast: object, softplus: object) -> Recurrence | None:
    return Recurrence(torch.float32, "cpu", softplus=softplus) if isinstance(softplus, bool) else None


_short = Program(_plan).shortcut(_settings)


def update(tensors: list[Any], backend: object, softplus: object) -> Tensor | None:
    """None unless the operands are plain CPU tensors that need no gradient, and nothing is wrong with them."""
    state = tensors[0]
    writable = not state.is_inference() or torch.is_inference_mode_enabled()
    result: Tensor | None = _short(tensors, backend, softplus) if writable else None
    if result is not None:
        increment_version(state)
    return result
