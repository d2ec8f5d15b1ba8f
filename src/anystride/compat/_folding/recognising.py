"""Recognising another program's layers, and reading their weights."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from anystride import routing
from anystride.compat import PROGRAMS
from anystride.compat._rows import OWN_FORWARD, Left, Row, has_stock_forward, is_pristine, library_of, replacing
from anystride.compat._torch import linear_of
from anystride.core import internals
from anystride.core.operators import evaluated_while_compiling
from anystride.folding.blocks import Heads
from anystride.folding.layers import Linear, Norm

UNKNOWN = "anystride does not know this version of it"
_NORMS = "LayerNorm", "OpenFoldLayerNorm", "FusedLayerNorm"
_CHANGED = "a child has a hook or a wrapper, or has been replaced"


@functools.cache
def _adds_methods(kind: type) -> bool:
    own = [
        x
        for x in kind.__mro__
        if library_of(x) not in (*PROGRAMS, "transformers", "torch", "einops", "abc", "builtins")
    ]
    return any(callable(value) and name != "__init__" for x in own for name, value in vars(x).items())


@evaluated_while_compiling
def _is_unchanged(kind: Any) -> bool:
    """A user's subclass may override a method that `forward` calls."""
    return has_stock_forward(kind) and not _adds_methods(kind)


@evaluated_while_compiling
def _only_multiplies(kind: Any) -> bool:
    """Other libraries' subclasses may quantise."""
    return issubclass(kind, nn.Linear) and (kind.forward is nn.Linear.forward or library_of(kind.forward) in PROGRAMS)


def stock(module: Any, *names: str) -> Any:
    """A child whose work its parent is to do, after checking that it is of one of these classes and is unchanged."""
    if (names and type(module).__name__ not in names) or not (is_pristine(module) and _is_unchanged(type(module))):
        raise ValueError(_CHANGED)
    return module


def linear(module: Any) -> Linear:
    if not _only_multiplies(type(module)) or "weight" not in internals.parameters_of(stock(module)):
        raise ValueError(_CHANGED)
    if getattr(module, "precision", None) is not None:
        raise ValueError("a linear layer has a precision of its own")
    return Linear(module.weight, module.bias)


def matrix(module: Any) -> Tensor:
    weight, bias = linear(module)
    if bias is not None:
        raise ValueError("a linear layer has a bias that the fused layer lacks")
    return weight


def norm(module: Any) -> Norm:
    return Norm(stock(module, *_NORMS).weight, module.bias, module.eps)


def heads(module: Any) -> Heads:
    """Of OpenFold's attention module, from which the other programs' descend."""
    if module.linear_g is None:
        raise ValueError("its attention has no gate")
    stock(module.sigmoid, "Sigmoid")
    return Heads(module.no_heads, *[linear(getattr(module, f"linear_{x}")) for x in "qkvgo"])


def additive(bias: Tensor) -> Tensor:
    """The programs add a boolean one as 0 or 1."""
    return bias if bias.is_floating_point() else bias.float()


def own_linear(module: Any, input: Tensor) -> Tensor:
    """The programs' subclasses differ from PyTorch's only in the dtypes that they cast to."""
    usual = getattr(module, "precision", None) is None and has_stock_forward(type(module))
    result = linear_of(module, input, None) if usual else None
    return type(module).forward(module, input) if result is None else result


@dataclass
class Table:
    """One program's rows."""

    package: str
    idle: str
    """The parameters of its `forward` methods that choose kernels or chunks, and that ours may leave out."""
    rows: list[Row] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)

    def knows(self, *classes: str) -> Callable[[Any], bool]:
        """Whether a module is of one of these classes, or of a subclass."""
        names = {f"{self.package}.{name}" for name in classes}
        self.classes += names
        return lambda module: any(f"{x.__module__}.{x.__name__}" in names for x in type(module).__mro__)

    def fuses(self, *classes: str, children: str, runs: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorates our `forward`, which raises ValueError to leave a call to the program's own.

        A module is recognised if it has these children, of which those with a "?" may be absent, and our parameters.
        """

        def decorate(ours: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(ours)
            def forward(module: Any, *arguments: Any, **keywords: Any) -> Any:
                given = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
                reason = routing.reason_to_leave_layer(given) if has_stock_forward(type(module)) else "it is replaced"
                result = routing.tried(ours.__name__, reason, ours, (module, *arguments), keywords)
                return type(module).forward(module, *arguments, **keywords) if result is None else result

            def check(module: Any) -> None:
                if not _is_unchanged(type(module)):
                    raise Left(OWN_FORWARD)
                allowed = {name.rstrip("?") for name in children.split()}
                needed = {name for name in children.split() if not name.endswith("?")}
                if not needed <= internals.children_of(module).keys() <= allowed or not self._fits(module, ours):
                    raise Left(UNKNOWN)

            self.rows.append(replacing(self.knows(*classes), forward, runs, check))
            return forward

        return decorate

    def _fits(self, module: Any, ours: Callable[..., Any]) -> bool:
        theirs, named = (
            [x.name for x in inspect.signature(f).parameters.values() if x.kind == x.POSITIONAL_OR_KEYWORD][1:]
            for f in (type(module).forward, ours)
        )
        shared = min(len(theirs), len(named))
        return theirs[:shared] == named[:shared] and set(theirs[shared:]) <= set(self.idle.split())
