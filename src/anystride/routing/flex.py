"""Giving PyTorch's `flex_attention` the hook for function modes that it lacks.

Callers hold the function itself, and it refuses a CPU tensor that needs a gradient before any mode can see the call.
So for as long as some thread is within `accelerate`, its code is one that asks the modes first.
"""

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention as module

PUBLIC: Any = module.flex_attention
stock: Any = types.FunctionType(PUBLIC.__code__, PUBLIC.__globals__, PUBLIC.__name__, PUBLIC.__defaults__)
stock.__kwdefaults__ = PUBLIC.__kwdefaults__
_lock, _users = threading.Lock(), 0


def _hooked(*arguments: Any, **keywords: Any) -> Any:
    return _anystride_dispatch(arguments, keywords)  # type: ignore[name-defined]  # noqa: F821


def _dispatch(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.Tensor)][:1]
    if torch.overrides.has_torch_function(tensors):
        return torch.overrides.handle_torch_function(stock, tensors, *arguments, **keywords)
    return stock(*arguments, **keywords)


@contextlib.contextmanager
def hooked() -> Iterator[None]:
    global _users
    with _lock:
        vars(module)["_anystride_dispatch"] = _dispatch  # The code keeps its function's globals.
        PUBLIC.__code__, _users = _hooked.__code__, _users + 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            PUBLIC.__code__ = _hooked.__code__ if _users else stock.__code__
