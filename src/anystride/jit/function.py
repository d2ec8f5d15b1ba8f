"""The LLVM function that the kernel language is writing into."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from llvmlite import ir

from anystride.jit.target import Target

VOID, BIT, BYTE, INT32, INDEX = ir.VoidType(), ir.IntType(1), ir.IntType(8), ir.IntType(32), ir.IntType(64)
# Typed pointers parse in every supported LLVM; opaque ones fail in LLVM 15.
POINTER = BYTE.as_pointer()
STRAYS = "anystride_stray_accesses"
"""The symbol of the memory in which `bounds` counts them."""


class Function:
    """One function, alone in its module."""

    def __init__(self, symbol: str, parameters: Sequence[ir.Type], target: Target, result: ir.Type = VOID) -> None:
        self.target = target
        self.module = ir.Module(symbol)
        self.module.triple = target.triple
        self.definition = ir.Function(self.module, ir.FunctionType(result, parameters), symbol)
        self.definition.attributes.add("nounwind")
        # Keeps LLVM from turning loops into calls of memset, which nothing links in. llvmlite's `add` knows no
        # string attributes.
        set.add(self.definition.attributes, '"no-builtins"')
        self.prologue = ir.IRBuilder(self.definition.append_basic_block())
        self.builder = ir.IRBuilder(self.definition.append_basic_block())
        self.callees: list[str] = []
        self.returned: ir.Value | None = None
        self.dtype = torch.float32
        """For a kernel, the one computed in."""

    def call(self, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
        """Call an intrinsic or another routine, declaring it at first use."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [argument.type for argument in arguments]), name)
        return self.builder.call(self.module.globals[name], arguments)

    @functools.cached_property
    def strays(self) -> tuple[ir.Value, ir.Value]:
        """For the debug mode: this call's count of stray accesses, and the place that receives them."""
        counter = self.prologue.alloca(INDEX)
        self.prologue.store(INDEX(0), counter)
        return counter, self.prologue.gep(ir.GlobalVariable(self.module, BYTE, STRAYS), [INDEX(8)])

    def finish(self) -> str:
        """Close the function, and return its module as text."""
        if STRAYS in self.module.globals:
            b, count = self.builder, self.builder.load(self.strays[0])
            with b.if_then(b.icmp_signed("!=", count, INDEX(0)), likely=False):
                b.atomic_rmw("add", b.bitcast(self.module.globals[STRAYS], INDEX.as_pointer()), count, "monotonic")
        self.builder.ret_void() if self.returned is None else self.builder.ret(self.returned)
        self.prologue.branch(self.definition.blocks[1])
        return str(self.module)


_current: ContextVar[Function] = ContextVar("function")


def current() -> Function:
    return _current.get()


def computed_in() -> torch.dtype:
    """The dtype of the kernel that is being written."""
    return _current.get().dtype


def builder() -> ir.IRBuilder:
    return _current.get().builder


@contextmanager
def writing(function: Function) -> Iterator[None]:
    token = _current.set(function)
    try:
        yield
    finally:
        _current.reset(token)
