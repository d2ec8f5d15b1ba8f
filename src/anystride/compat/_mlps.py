"""Fusing a library's MLPs, which are recognised by what they do and not by their names.

A class's `forward` is run once on stand-ins that note each call of a child. If it does nothing else, beyond one
product, it is a chain or a gated MLP. Whether the children can be fused is decided on every call, since any of them
may be wrapped or hooked at any time.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from anystride import routing
from anystride.compat._rows import Left, Row, has_stock_forward, is_pristine, library_of, replacing
from anystride.compat._torch import is_linear, linear_of
from anystride.core import internals, tracing
from anystride.core.operators import evaluated_while_compiling

_UNFUSED = "it is called with keywords, its forward is replaced, or a child has a hook or a wrapper or cannot be fused"
_ACTIVATIONS = {
    "torch.ReLU": "relu",
    "torch.SiLU": "silu",
    "torch.Sigmoid": "sigmoid",
    "transformers.SiLUActivation": "silu",
    "transformers.GELUActivation": "gelu",
    "transformers.GELUTanh": "gelu_tanh",
    "transformers.NewGELUActivation": "gelu_tanh",
    "timm.GELU": "gelu",
    "timm.GELUTanh": "gelu_tanh",
}


class _Structure(NamedTuple):
    """The names of children."""

    chain: tuple[str, ...]
    """They are called one after another, after the gate if there is one."""
    gated: tuple[str, ...] = ()
    """The gate, its activation, and the layer that it multiplies."""


@dataclass
class _Value:
    structure: _Structure

    def __mul__(self, other: "_Value") -> "_Value":
        up, gate = sorted((self.structure, other.structure), key=lambda x: len(x.chain))
        if up.gated or gate.gated or (len(up.chain), len(gate.chain)) != (1, 2):
            raise TypeError
        return _Value(_Structure((), (*gate.chain, *up.chain)))

    def __bool__(self) -> bool:
        raise TypeError


@dataclass
class _Child:
    name: str

    def __call__(self, x: _Value) -> _Value:
        return _Value(x.structure._replace(chain=(*x.structure.chain, self.name)))

    def __bool__(self) -> bool:
        raise TypeError


class _Parent:
    asked: list[str]

    def __init__(self) -> None:
        self.__dict__["asked"] = []

    def __getattr__(self, name: str) -> _Child:
        self.asked.append(name)
        return _Child(name)

    def __setattr__(self, name: str, _: object) -> None:
        raise TypeError


@evaluated_while_compiling
def _structure_of(kind: Any) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    return _traced(kind.forward) if has_stock_forward(kind) else None


@functools.cache
def _traced(forward: Any) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    parent = _Parent()
    try:
        chain, gated = forward(parent, _Value(_Structure(()))).structure
    except Exception:  # It does something else, which the stand-ins cannot.
        return None
    # A child that was looked at and not called may have decided a branch.
    plain = forward.__code__.co_argcount == 2 and sorted(parent.asked) == sorted((*chain, *gated))
    return (chain, gated) if plain else None


def _activation(module: Any) -> str | None:
    kind = type(module)
    if kind is nn.GELU:
        name = "gelu_tanh" if module.approximate == "tanh" else "gelu"
    else:
        name = _ACTIVATIONS.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}", "")
    return name if name and is_pristine(module) else None


def _is_idle(module: Any) -> bool:
    idle = type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.training and module.p))
    return idle and is_pristine(module)


def _weight(module: Any) -> Tensor | None:
    """Of a linear layer with no bias."""
    parameters = internals.parameters_of(module) if is_linear(module) else {}
    return parameters.get("weight") if parameters.get("bias", True) is None else None


def chain(module: Any, *arguments: Any, **keywords: Any) -> Any:
    """Each linear layer takes in the activation that follows it."""
    names, gate = _structure_of(type(module)) or ((), ())
    if not names or gate or len(arguments) != 1 or keywords:
        return type(module).forward(module, *arguments, **keywords)
    (x,), children = arguments, [getattr(module, name) for name in names]
    while children:
        child, *children = children
        name = _activation(children[0]) if children and is_linear(child) else None
        fused = linear_of(child, x, name) if name else None
        x, children = (child(x), children) if fused is None else (fused, children[1:])
    return x


def _gated_parts(module: Any) -> tuple[list[Tensor], str] | None:
    """The three weights and the activation's name, if the children are just that at present."""
    after, gated = _structure_of(type(module)) or ((), ())
    children = internals.children_of(module)
    if not gated:
        return None
    gate, activation, up = map(children.get, gated)
    weights = [
        _weight(x) for x in (gate, up, *[children.get(name) for name in after if not _is_idle(children.get(name))])
    ]
    present, name = [x for x in weights if x is not None], _activation(activation)
    return (present, name) if name and len(weights) == len(present) == 3 else None


def gated(module: Any, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) != 1 or keywords or (parts := _gated_parts(module)) is None:
        tracing.skip("gated_mlp", _UNFUSED)
    elif (result := routing.gated_mlp([*arguments, *parts[0]], parts[1])) is not None:
        return result
    return type(module).forward(module, *arguments, **keywords)


def _check_gated(module: Any) -> None:
    """Hooks, wrappers and dropout come and go, but a bias stays."""
    if any(isinstance(x, nn.Linear) and x.bias is not None for x in module.children()):
        raise Left("its layers have biases, so they run one by one")


def rows_for(library: str) -> list[Row]:
    def structure(module: Any) -> Any:
        """Only the library's own code is run on stand-ins, and only that of a module with a linear layer."""
        has_linear = any(isinstance(x, nn.Linear) for x in module.modules())
        return has_linear and library_of(type(module).forward) == library and _structure_of(type(module))

    def is_chain(module: Any) -> bool:
        found = structure(module)
        return bool(found) and not found[1] and any(_activation(getattr(module, x, None)) for x in found[0][1:])

    def is_gated(module: Any) -> bool:
        found = structure(module)
        return bool(found and found[0] and found[1])

    return [
        replacing(is_chain, chain, "linear with its activation"),
        replacing(is_gated, gated, "gated_mlp", _check_gated),
    ]
