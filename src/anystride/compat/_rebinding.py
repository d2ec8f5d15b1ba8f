"""Running a library's own function with our attention in place of PyTorch's, and no function mode."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from anystride import routing

ATTENTION = "scaled_dot_product_attention"


def _with(module: types.ModuleType, **changes: Any) -> types.ModuleType:
    changed = types.ModuleType(module.__name__)
    vars(changed).update(changes, __getattr__=functools.partial(getattr, module))
    return changed


_FUNCTIONAL = _with(functional, **{ATTENTION: routing.attention})
_NN = _with(torch.nn, functional=_FUNCTIONAL)
_STAND_INS = {functional: _FUNCTIONAL, torch.nn: _NN, torch: _with(torch, nn=_NN)}


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that it uses."""
    return function.__code__.co_names if isinstance(function, types.FunctionType) else ()


@functools.cache
def rebound(function: Any, **others: Any) -> Callable[..., Any]:
    """A copy with other globals: stand-ins for PyTorch's modules, and these."""
    used = {name: function.__globals__.get(name) for name in names_in(function)}
    changes = {name: _STAND_INS[x] for name, x in used.items() if isinstance(x, types.ModuleType) and x in _STAND_INS}
    names = function.__globals__ | changes | others
    del names["__name__"]  # or `torch.compile` would look them up in the original's module
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
