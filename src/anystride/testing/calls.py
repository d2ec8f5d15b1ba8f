"""A function with its arguments, seen as a list of tensors that can be exchanged for others."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from anystride.testing.arrays import as_array, as_tensor, copied_result, is_plain_array
from anystride.testing.conditions import Generator, accelerators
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
    is_array: bool = False
    """Whether the function is given a NumPy array over the tensor's memory."""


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
        found |= {slot: as_tensor(x) for slot, x in found.items() if slot.is_array}
        tensors = {slot: x for slot, x in found.items() if isinstance(x, Tensor | numpy.ndarray)}
        self.tensors = {slot: x for slot, x in tensors.items() if isinstance(x, Tensor) and has_strides(x)}
        self.opaque = [slot for slot in tensors if slot not in self.tensors]
        """Tensors and arrays that are passed as they are."""
        self.generators = [x for x in found.values() if isinstance(x, Generator)]
        self.accelerators = accelerators(self.tensors.values())
        if not self.tensors:
            raise ValueError(
                f"the arguments of {self.name} hold no dense or nested tensor and no numeric array in native byte "
                "order, but one is needed"
            )

    def __call__(self, tensors: Mapping[Slot, Tensor]) -> dict[str, Tensor]:
        """Call with these tensors in their slots. Gives every tensor, array and number in the result, by its path."""
        by_path = {slot.path: as_array(x) if slot.is_array else x for slot, x in tensors.items()}
        args, kwargs = replaced(self.args, "args", by_path), replaced(self.kwargs, "kwargs", by_path)
        state = {slot.path.removeprefix("fn."): x for slot, x in tensors.items() if slot.role != "argument"}
        if state and isinstance(self.fn, torch.nn.Module):
            result = torch.func.functional_call(self.fn, state, args, kwargs)
        else:
            result = self.fn(*args, **kwargs)
        passed = {id(by_path[slot.path]): x for slot, x in tensors.items()}  # A returned argument stays itself.
        found = {path: passed.get(id(leaf), leaf) for path, leaf in leaves(result, "result")}
        tensors_found = {path: x if isinstance(x, Tensor) else copied_result(x) for path, x in found.items()}
        return {path: x for path, x in tensors_found.items() if x is not None}

    def _arguments(self) -> dict[Slot, Any]:
        names = _positional_names(self.fn)
        roots: list[tuple[int | str, str, str, Any]] = [
            (n, f"args[{n}]", names[n] if n < len(names) else f"args[{n}]", x) for n, x in enumerate(self.args)
        ]
        roots += [(key, f"kwargs[{key!r}]", key, x) for key, x in self.kwargs.items()]
        found = {}
        for operand, root, name, tree in roots:
            label = root if name in (GRADIENT, ALL) else name
            for steps, leaf in leaves(tree, ""):
                found[Slot(root + steps, operand, label + steps, "argument", is_plain_array(leaf))] = leaf
        return found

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
