"""Functions in the kernel language that are compiled once and called, where a plain Python function is inlined."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple, ParamSpec, TypeAlias

import torch
from llvmlite import ir

from anystride.jit import compiler
from anystride.jit.bounds import Bounds
from anystride.jit.function import INDEX, POINTER, VOID, Function, builder, current
from anystride.jit.target import Target
from anystride.jit.values import TYPES, Number, Value, lift
from anystride.jit.views import Region, View

_P = ParamSpec("_P")


class ViewType(NamedTuple):
    """What a routine is specialised on in a view."""

    dtype: torch.dtype
    strides: tuple[int | None, ...]
    """Those known when compiling; None for the others."""
    bounded: bool


ArgumentType: TypeAlias = ViewType | torch.dtype


def view_type(dtype: torch.dtype, rank: int, target: Target, dense: bool = True) -> ViewType:
    """Its strides arrive at run time, but for the last if it is `dense`."""
    return ViewType(dtype, (*[None] * (rank - 1), dtype.itemsize if dense else None), target.checked)


class Routine(Generic[_P]):
    """A decorator. Positional arguments are views and scalars, passed at run time; keywords are constants.

    There is one compiled version for each combination of argument types and constants.
    """

    def __init__(self, source: Callable[_P, None]) -> None:
        self._source: Callable[..., None] = source
        functools.update_wrapper(self, source)

    def __call__(self, *arguments: _P.args, **constants: _P.kwargs) -> None:
        caller = current()
        given: Sequence[View | Number] = arguments  # type: ignore[assignment]
        symbol = self.compile(tuple(map(_type_of, given)), caller.target, **constants)
        if symbol not in caller.callees:
            caller.callees.append(symbol)
        caller.call(symbol, VOID, flatten(given))

    def compile(self, types: Sequence[ArgumentType], target: Target, **constants: object) -> str:
        """Make sure that this version exists, and return its symbol."""

        def write(function: Function) -> None:
            words = iter(function.definition.args)
            self._source(*(_receive(kind, words) for kind in types), **constants)

        symbol = compiler.symbol_for(self._source, (types, sorted(constants.items())), target)
        parameters = [word for kind in types for word in _words_of(kind)]
        return compiler.obtain(symbol, parameters, write, target).symbol


def call_at(address: Value, *arguments: Region | Number) -> None:
    """Call a routine whose address is known only at run time. It must have been compiled for these arguments."""
    words = flatten(arguments)
    signature = ir.FunctionType(VOID, [word.type for word in words])
    builder().call(builder().inttoptr(address.ir, signature.as_pointer()), words)


def flatten(arguments: Sequence[Region | Number]) -> list[ir.Value]:
    """The machine-level arguments of a call."""
    words = []
    for argument in arguments:
        if isinstance(argument, Region):
            unknown = [stride for stride in argument.strides if isinstance(stride, Value)]
            words += [argument.pointer, *(value.ir for value in (*unknown, *(argument.bounds or ())))]
        else:
            words.append(lift(argument).ir)
    return words


def _type_of(argument: View | Number) -> ArgumentType:
    if isinstance(argument, View):
        return ViewType(
            argument.dtype, tuple(None if isinstance(s, Value) else s for s in argument.strides), bool(argument.bounds)
        )
    return lift(argument).dtype


def _words_of(kind: ArgumentType) -> list[ir.Type]:
    if isinstance(kind, ViewType):
        return [POINTER] + [INDEX] * (kind.strides.count(None) + 2 * kind.bounded)
    return [TYPES[kind]]


def _receive(kind: ArgumentType, words: Iterator[ir.Value]) -> View | Value:
    if not isinstance(kind, ViewType):
        return Value(next(words))
    pointer = next(words)
    strides = tuple(Value(next(words)) if stride is None else stride for stride in kind.strides)
    bounds = Bounds(Value(next(words)), Value(next(words))) if kind.bounded else None
    return View(pointer, strides, bounds, kind.dtype)
