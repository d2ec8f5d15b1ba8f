"""Integers that record the arithmetic done on them.

A planning function is ordinary Python. It is run once on `Symbol`s in place of sizes and strides, and leaves a trace:
a list of instructions that computes the same numbers from any other sizes. Wherever Python looks at a symbol's value,
as `if`, `min`, `sorted` and `range` do, the trace gets a guard, and holds only for sizes that give the same answer.

So any planning code is right, and code with few guards is traced seldom. `sym_min` and `sym_max` add none, and
`bucket` gives a plain int that stands for a whole range of sizes.

To a type checker a symbol is an int, as PyTorch's `SymInt` is.
"""

from __future__ import annotations

import enum
import math
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

Op = enum.IntEnum("Op", "ADD SUBTRACT MULTIPLY DIVIDE MINIMUM MAXIMUM LESS EQUAL BUCKET END", start=0)

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE  # An enum is slow to look in.

Operand: TypeAlias = tuple[int, int]
"""A register, and a constant that is added to it."""
ZERO = -1
"""The register that holds 0. Registers are numbered downwards: after this one the inputs, and then each result."""


class Instruction(NamedTuple):
    op: Op
    a: Operand
    b: Operand
    expected: int | None = None
    """For a guard, the result that it must have."""


class Trace:
    def __init__(self, first_result: int) -> None:
        self.instructions: list[Instruction] = []
        self._first_result = first_result
        self._registers: dict[tuple[Op, Operand, Operand], int] = {}
        self._fixed: set[int] = set()

    @property
    def next_register(self) -> int:
        return self._first_result - len(self.instructions)

    def operand(self, x: Any) -> Operand:
        if type(x) is not Symbol:
            return ZERO, operator.index(x)
        if x.trace is not self:
            raise RuntimeError("a size has outlived the trace that it belongs to: is a planning function cached?")
        return (ZERO, x.value) if x.register in self._fixed else (x.register, x.offset)

    def apply(self, op: Op, a: Operand, b: Operand, value: int, guarded: bool = False) -> Any:
        """Record an instruction that gives this value now. A guard's value is fixed, and so is returned as an int."""
        if a[0] == b[0] == ZERO:
            return value
        if not -(2**63) <= value < 2**63:
            raise torch.OutOfMemoryError("the operands' sizes multiply to more than a 64-bit index can count")
        if (register := self._registers.get((op, a, b))) is None or (guarded and register not in self._fixed):
            register = self._registers[op, a, b] = self.next_register
            self.instructions.append(Instruction(op, a, b, value if guarded else None))
            if guarded:
                self._fixed.add(register)
        return value if guarded else Symbol(self, register, 0, value)

    def fix(self, x: Symbol) -> int:
        self.apply(Op.ADD, self.operand(x), (ZERO, 0), x.value, guarded=True)
        self._fixed.add(x.register)
        return x.value


def _value(x: Any) -> Any:
    return x.value if type(x) is Symbol else x


def _arithmetic(op: Op, a: Any, b: Any) -> Any:
    """At least one is a symbol. Planning spends most of its time here."""
    if not isinstance(a, _INTEGERS) or not isinstance(b, _INTEGERS):
        return NotImplemented
    if op is _DIVIDE and not b:
        raise ZeroDivisionError("integer division by zero")
    trace = a.trace if type(a) is Symbol else b.trace
    left, right = trace.operand(a), trace.operand(b)
    if left[0] == ZERO and (op is _ADD or op is _MULTIPLY):
        a, b, left, right = b, a, right, left
    known = a.value if type(a) is Symbol else a
    value = _IN_PYTHON[op](known, b.value if type(b) is Symbol else b)
    if left[0] == ZERO or right[0] != ZERO:
        return trace.apply(op, left, right, value)
    if op is _ADD or op is _SUBTRACT:
        return Symbol(trace, left[0], left[1] + value - known, value)
    if right[1] == 1 and (op is _MULTIPLY or op is _DIVIDE):
        return a
    return 0 if op is _MULTIPLY and right[1] == 0 else trace.apply(op, left, right, value)


def _comparison(op: Op, a: Any, b: Any) -> bool:
    if not isinstance(a, _INTEGERS) or not isinstance(b, _INTEGERS):
        near = (x if type(x) is not Symbol else x.value if math.inf in (a, b) else int(x) for x in (a, b))
        return bool(_IN_PYTHON[op](*near))
    trace = a.trace if type(a) is Symbol else b.trace
    left, right, value = trace.operand(a), trace.operand(b), int(_IN_PYTHON[op](_value(a), _value(b)))
    return bool(value if left[0] == right[0] else trace.apply(op, left, right, value, guarded=True))


class Symbol:
    """A register of a trace plus an offset, and the value which that has in the call being traced."""

    __slots__ = ("offset", "register", "trace", "value")

    def __init__(self, trace: Trace, register: int, offset: int, value: int) -> None:
        self.trace, self.register, self.offset, self.value = trace, register, offset, value

    def __add__(self, other: Any) -> Any:
        return _arithmetic(_ADD, self, other)

    def __sub__(self, other: Any) -> Any:
        return _arithmetic(_SUBTRACT, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic(_SUBTRACT, other, self)

    def __mul__(self, other: Any) -> Any:
        return _arithmetic(_MULTIPLY, self, other)

    def __floordiv__(self, other: Any) -> Any:
        return _arithmetic(_DIVIDE, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _arithmetic(_DIVIDE, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Symbol) and _comparison(Op.EQUAL, self, other)

    def __lt__(self, other: Any) -> bool:
        return _comparison(Op.LESS, self, other)

    def __gt__(self, other: Any) -> bool:
        return _comparison(Op.LESS, other, self)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return self.trace.fix(self)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)


_INTEGERS: tuple[Any, ...] = int, Symbol


class Real(NamedTuple):
    """A float that arrives at run time. A plan can only pass it on, or its negative."""

    register: int
    sign_bit: int = 0

    def __neg__(self) -> Real:
        return Real(self.register, self.sign_bit ^ -(2**63))


def word_of(real: float) -> int:
    return int.from_bytes(struct.pack("<d", real), "little", signed=True)


def _bucket(size: int, bits: int) -> int:
    shift = max((size - 1).bit_length() - bits, 0)
    return size if size < 1 else ((size - 1 >> shift) + 1) << shift


_IN_PYTHON: dict[Op, Callable[[Any, Any], Any]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.floordiv,
    Op.MINIMUM: min,
    Op.MAXIMUM: max,
    Op.LESS: operator.lt,
    Op.EQUAL: operator.eq,
}


def _extreme(op: Op, of_torch: Callable[[Any, Any], Any], first: Any, others: tuple[Any, ...]) -> Any:
    for other in others:
        if isinstance(first, Symbol) or isinstance(other, Symbol):
            first = _arithmetic(op, first, other)
        else:
            first = of_torch(first, other)
    return first


def sym_min(first: int, *others: int) -> int:
    """The least, with no guard on ours or on PyTorch's symbolic sizes."""
    least: int = _extreme(Op.MINIMUM, torch.sym_min, first, others)
    return least


def sym_max(first: int, *others: int) -> int:
    greatest: int = _extreme(Op.MAXIMUM, torch.sym_max, first, others)
    return greatest


def bucket(size: Any, bits: int = 1) -> int:
    """The size, rounded up so that there are 2 ** (bits - 1) buckets from one power of two to the next.

    >>> [bucket(size, 2) for size in range(10)]
    [0, 1, 2, 3, 4, 6, 6, 8, 8, 12]
    """
    rounded = _bucket(_value(size), bits)
    if type(size) is Symbol:
        size.trace.apply(Op.BUCKET, size.trace.operand(size), (ZERO, bits), rounded, guarded=True)
    return rounded
