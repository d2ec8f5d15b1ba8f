"""Calling C from the kernel language, and calling the kernel language from Python with no `ctypes` between."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir

from anystride.jit import compiler
from anystride.jit.function import INDEX, POINTER, VOID, Function, current
from anystride.jit.target import Target, runnable
from anystride.jit.values import TYPES, Number, Value, lift
from anystride.jit.views import View

_FASTCALL = 0x80


def call(name: str, *arguments: Number, returns: torch.dtype = torch.int64) -> Value:
    """Call a function of the C library, of Python's C API or of PyTorch's stable one. A pointer is an integer."""
    function, symbol = current(), compiler.FOREIGN + name
    if symbol not in function.callees:
        function.callees.append(symbol)
    return Value(function.call(symbol, TYPES[returns], [lift(x).ir for x in arguments]))


def callback(source: Callable[..., None]) -> str:
    """Compile a function of integers for C to call, and give its symbol."""
    target = _host()
    symbol, parameters = compiler.symbol_for(source, (), target), [INDEX] * source.__code__.co_argcount
    compiler.obtain(symbol, parameters, lambda function: source(*map(Value, function.definition.args)), target)
    return symbol


def address_of(symbol: str) -> Value:
    function = current()
    function.callees.append(symbol)
    return Value(function.builder.ptrtoint(ir.Function(function.module, ir.FunctionType(VOID, []), symbol), INDEX))


def _host() -> Target:
    return dataclasses.replace(next(iter(runnable().values())), checked=False)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@functools.cache
def _definition(source: Callable[[Value, View], Value]) -> _MethodDef:
    target = _host()

    def write(function: Function) -> None:
        bound, arguments, _ = function.definition.args
        function.returned = source(Value(bound), View(arguments, (8,), None, torch.int64)).ir

    symbol = compiler.symbol_for(source, (), target)
    compiler.obtain(symbol, [INDEX, POINTER, INDEX], write, target, INDEX)
    return _MethodDef(source.__name__.encode(), compiler.link(symbol), _FASTCALL)


def builtin(source: Callable[[Value, View], Value], bound: object = None) -> Callable[..., Any]:
    """A built-in Python function, which costs a tenth of a call through `ctypes`.

    `source` is given the addresses of the `bound` object and of each argument, and returns a new reference. It holds
    the interpreter lock. Nothing checks the arguments, so only our own code may call it.
    """
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = new(ctypes.addressof(_definition(source)), bound, None)
    return function
