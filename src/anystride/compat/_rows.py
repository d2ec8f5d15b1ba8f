"""The rows of `patch`'s tables, and the means by which most of them work: a `forward` that belongs to one module."""

import copy
import functools
import inspect
import pydoc
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from anystride.compat import PROGRAMS
from anystride.core import internals
from anystride.core.operators import evaluated_while_compiling

OWN_FORWARD = "its class has its own forward"
_forwards: dict[Callable[..., Any], str] = {}
"""All of ours, with the methods that they replace. `torch.compile` cannot tell a `Method` from another partial."""


class Left(Exception):
    """Why a module is not patched."""


@dataclass(frozen=True)
class Row:
    knows: Callable[[Module], bool]
    apply: Callable[[Any], str]
    """Returns what the module now runs, or raises `Left`."""
    undo: Callable[[Any], object] | None = None
    """For a change other than to the module's `forward`."""


def library_of(x: Any) -> str:
    """The package that defines a class or a function. A wrapper can claim a `__module__`, but not the globals."""
    module = x.__globals__.get("__name__") if isinstance(x, types.FunctionType) else getattr(x, "__module__", "")
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _is_stock(forward: Any) -> bool:
    return library_of(forward) in ("torch", "transformers", "timm", "diffusers", "einops", *PROGRAMS)


@evaluated_while_compiling
def has_stock_forward(kind: type[Module]) -> bool:
    """Whether a class's `forward` is a library's own. Users replace it at any time, so this is asked on every call."""
    return _is_stock(kind.forward)


class _Later:
    """Pickles as a call, whose result takes its place."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> Any:
        return self._call

    def __call__(self) -> None:
        raise TypeError("this stands for a function only within a pickle")


def ours_or(ours: Any, otherwise: Any) -> _Later:
    """Unpickles as one of our functions or classes where anystride is installed, and as the other one elsewhere."""
    found = _Later(pydoc.locate, f"{ours.__module__}.{ours.__qualname__}")
    return _Later(next, _Later(filter, None, (found, otherwise)))


class Method(functools.partial):  # type: ignore[type-arg]
    """Our function, bound to a module in place of one of its class's methods."""

    def __reduce__(self) -> Any:
        (module,) = self.args
        helpers = {_replicate: getattr(Module, internals.REPLICATE), restore: functools.partial(typing.cast, Module)}
        stock = helpers.get(self.func) or getattr(type(module), _forwards.get(self.func, "forward"))
        return ours_or(Method, functools.partial), (ours_or(self.func, stock), module)

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries read a model's inputs from it."""
        (module,) = self.args
        return inspect.signature(
            types.MethodType(getattr(type(module), _forwards.get(self.func, ""), self.func), module)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Method":
        return Method(self.func, copy.deepcopy(self.args[0], memo))


def _replicate(module: Module) -> Module:
    """`DataParallel` copies a module's attributes, and ours would still be bound to the original."""
    replica: Module = getattr(type(module), internals.REPLICATE)(module)
    return restore(replica)


def restore(module: Module) -> Module:
    """Another library may have wrapped our `forward` since, and keep it under a name of its own."""
    for name in [name for name, x in vars(module).items() if isinstance(x, Method)]:
        if name in ("forward", *_forwards.values(), *_HELPERS):
            delattr(module, name)
        else:
            setattr(module, name, types.MethodType(type(module).forward, module))
    return module


_HELPERS = {internals.REPLICATE: _replicate, "__prepare_scriptable__": restore}
"""The other methods that a patched module gets. TorchScript compiles only a class's own `forward`."""


def replacing(
    knows: Callable[[Any], bool],
    forward: Callable[..., Any],
    what: str,
    check: Callable[[Any], None] | None = None,
    method: str = "forward",
) -> Row:
    """A row that gives a module this `forward`, or this other method. `check` may raise `Left`."""

    def apply(module: Module) -> str:
        if not isinstance(vars(module).get(method, Method(forward)), Method):
            raise Left(f"its {method} has been replaced")
        if check:
            check(module)
        vars(module).update({name: Method(x, module) for name, x in {method: forward, **_HELPERS}.items()})
        return what

    _forwards[forward] = method
    return Row(knows, apply)


def defines_forward(base: type[Module]) -> Callable[[Module], None]:
    """A check that no subclass has overridden it."""

    def check(module: Module) -> None:
        if type(module).forward is not base.forward or not has_stock_forward(base):
            raise Left(OWN_FORWARD)

    return check


def is_patched(module: Module) -> bool:
    own = module.__dict__.get("forward")
    return isinstance(own, functools.partial) and own.func in _forwards


def is_pristine(module: Module) -> bool:
    """Whether calling it runs nothing but its library's `forward`, or ours. A parent may then do its work for it."""
    ours = "forward" not in module.__dict__ or is_patched(module)
    return ours and has_stock_forward(type(module)) and not internals.has_hooks(module)
