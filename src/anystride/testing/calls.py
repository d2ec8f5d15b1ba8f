"""A function with its arguments, seen as a list of tensors that can be exchanged for others."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from anystride.testing.conditions import accelerators
from anystride.testing.tensors import has_strides
from anystride.testing.trees import leaves, replaced

GRADIENT = "grad"
ALL = "all"


@dataclass(frozen=True)
class Slot:
    """A place where a tensor enters the function or its backward."""

    path: str
    """The expression for it, such as `args[0]['mask']`. An incoming gradient has that of its result."""
    operand: int | str
    name: str
    """What the report calls it."""
    role: Literal["argument", "parameter", "buffer", "gradient"]


def gradient_slot(result: str) -> Slot:
    return Slot(result, GRADIENT, GRADIENT + result.removeprefix("result"), "gradient")


class Call:
    """The tensors given are only ever read, and so are a module's parameters and buffers."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"fn is a {type(fn).__name__}, but must be callable: pass the function, then its arguments")
        self.fn, self.args, self.kwargs = fn, tuple(args), dict(kwargs)
        self.name: str = getattr(fn, "__name__", type(fn).__name__)
        found = self._arguments() | self._state()
        tensors = {slot: x for slot, x in found.items() if isinstance(x, Tensor)}
        self.tensors = {slot: x for slot, x in tensors.items() if has_strides(x)}
        self.opaque = [slot for slot in tensors if slot not in self.tensors]
        """Tensors that are passed as they are."""
        self.generators = [x for x in found.values() if isinstance(x, torch.Generator)]
        self.accelerators = accelerators(self.tensors.values())
        if not self.tensors:
            raise ValueError(f"the arguments of {self.name} hold no dense or nested tensor, but at least one is needed")

    def __call__(self, tensors: Mapping[Slot, Tensor]) -> dict[str, Tensor]:
        """Call with these tensors in their slots. Gives every tensor, array and number in the result, by its path."""
        by_path = {slot.path: x for slot, x in tensors.items()}
        args, kwargs = replaced(self.args, "args", by_path), replaced(self.kwargs, "kwargs", by_path)
        state = {slot.path.removeprefix("fn."): x for slot, x in tensors.items() if slot.role != "argument"}
        if state and isinstance(self.fn, torch.nn.Module):
            result = torch.func.functional_call(self.fn, state, args, kwargs)
        else:
            result = self.fn(*args, **kwargs)
        return {path: x for path, leaf in leaves(result, "result") if (x := _as_tensor(leaf)) is not None}

    def _arguments(self) -> dict[Slot, Any]:
        names = _positional_names(self.fn)
        roots: list[tuple[int | str, str, str, Any]] = [
            (n, f"args[{n}]", names[n] if n < len(names) else f"args[{n}]", x) for n, x in enumerate(self.args)
        ]
        roots += [(key, f"kwargs[{key!r}]", key, x) for key, x in self.kwargs.items()]
        return {
            Slot(root + steps, operand, (root if name in (GRADIENT, ALL) else name) + steps, "argument"): leaf
            for operand, root, name, tree in roots
            for steps, leaf in leaves(tree, "")
        }

    def _state(self) -> dict[Slot, Any]:
        module = self.fn
        if not isinstance(module, torch.nn.Module) or isinstance(
            module, torch.jit.ScriptModule | torch.nn.DataParallel
        ):
            return {}  # PyTorch cannot exchange the tensors of those two.
        state: dict[Slot, Any] = {}
        for name, x in module.named_parameters():
            state[Slot(f"fn.{name}", f"self.{name}", f"self.{name}", "parameter")] = x
        for name, y in module.named_buffers():
            state[Slot(f"fn.{name}", f"self.{name}", f"self.{name}", "buffer")] = y
        return state


def _positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):  # Most functions written in C have no signature.
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def _as_tensor(leaf: object) -> Tensor | None:
    if isinstance(leaf, bool | int | float | complex | np.ndarray | np.generic):
        array = np.array(leaf)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    return leaf if isinstance(leaf, Tensor) else None
