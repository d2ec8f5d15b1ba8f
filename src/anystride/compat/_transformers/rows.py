"""`patch`'s rows for transformers."""

import functools
import inspect
import re
import sys
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from anystride import routing
from anystride.compat import _mlps
from anystride.compat._folding import esmfold
from anystride.compat._rows import Left, Row, defines_forward, has_stock_forward, library_of, replacing
from anystride.compat._torch import linear_of
from anystride.compat._transformers import install, packing, scans
from anystride.compat._transformers.switching import NAME, Switched
from anystride.core import internals

_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"


def _switch(config: Any, field: str, replaceable: tuple[str, ...]) -> None:
    before = getattr(config, field, None)
    if before != NAME:
        if before not in replaceable:
            raise Left(f"its implementation is {before!r}")
        install()
        setattr(config, field, Switched(before))


def _switch_back(field: str, module: Any) -> None:
    if isinstance(now := getattr(module.config, field, None), Switched):
        setattr(module.config, field, now.before)


@functools.cache
def _asks_for_sdpa(module: str) -> bool:
    return bool(re.search(r"""_attn_implementation\b[^:#]{0,80}["']sdpa["']""", inspect.getsource(sys.modules[module])))


def _switch_attention(model: PreTrainedModel) -> str:
    """Eager attention is left, since it is chosen for its weights, or because the model supports no other."""
    if not model._can_set_attn_implementation():
        raise Left("its attention takes no registered function")
    if any(
        _asks_for_sdpa(x.__module__)
        for x in type(model).__mro__
        if x not in PreTrainedModel.__mro__ and issubclass(x, PreTrainedModel)
    ):
        raise Left("its code depends on whether its attention is 'sdpa'")
    _switch(model.config, _ATTENTION, ("sdpa",))
    return "attention, in all its layers"


def _has_experts(module: Any) -> bool:
    """As transformers' decorator leaves them. Quantised experts go through a registry of their own."""
    return (
        hasattr(module, "is_concatenated")
        and hasattr(module, "config")
        and ".models." in type(module).forward.__module__
    )


def _switch_experts(module: Any) -> str:
    _switch(module.config, _EXPERTS, ("auto", "grouped_mm", "batched_mm", "eager"))
    return "ragged products"


def conv1d(module: Any, x: Tensor) -> Tensor:
    result = linear_of(module, x, None, transposed=True) if has_stock_forward(type(module)) else None
    return type(module).forward(module, x) if result is None else result


def gelu_tanh(module: Any, input: Tensor) -> Tensor:
    """The module spells it out in eight operators."""
    stock = has_stock_forward(type(module))
    return functional.gelu(input, approximate="tanh") if stock else type(module).forward(module, input)


def rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight = internals.parameters_of(module).get("weight") if has_stock_forward(type(module)) else None
    result = None if weight is None else routing.rms_norm(hidden_states, weight, module.variance_epsilon)
    return type(module).forward(module, hidden_states) if result is None else result


@functools.cache
def _is_rms_norm(forward: Any) -> bool:
    """Whether it computes one from `weight` and `variance_epsilon` alone. Many classes do, and many that look alike
    do not."""
    if library_of(forward) != "transformers" or forward.__code__.co_varnames[: forward.__code__.co_argcount] != (
        "self",
        "hidden_states",
    ):
        return False
    x = torch.linspace(-1, 2, 24, dtype=torch.float32, device="cpu").view(2, 3, 4)
    weight = torch.tensor([1.0, -2, 3, 5], dtype=torch.float32, device="cpu")
    try:
        found = forward(types.SimpleNamespace(weight=weight, variance_epsilon=0.25), x)
        return torch.allclose(found, functional.rms_norm(x, (4,), weight, 0.25))
    except Exception:  # It needs more of its module.
        return False


ROWS = [
    Row(lambda x: isinstance(x, PreTrainedModel), _switch_attention, functools.partial(_switch_back, _ATTENTION)),
    Row(_has_experts, _switch_experts, functools.partial(_switch_back, _EXPERTS)),
    replacing(lambda x: isinstance(x, Conv1D), conv1d, "linear", defines_forward(Conv1D)),
    replacing(lambda x: type(x) is NewGELUActivation, gelu_tanh, "PyTorch's gelu"),
    replacing(lambda x: hasattr(x, "variance_epsilon") and _is_rms_norm(type(x).forward), rms_norm, "norm"),
    *scans.ROWS,
    packing.ROW,
    *esmfold.TABLE.rows,
    *_mlps.rows_for("transformers"),
]
