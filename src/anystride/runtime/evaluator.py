"""Replaying traces, in machine code.

The traces of one function form a tree. Two calls follow the same instructions up to the first guard on which they
differ, so a guard that fails jumps to the branch that another call recorded there. At the end of a branch lies a plan.

::

    ├─ keys > 1? yes ─ bucket(keys) = 64 ─ ... ─ plan
    │                  └ bucket(keys) = 128 ─ ... ─ plan
    └─ keys > 1? no ─ ... ─ plan

A call's frame holds the plan's words from its start, and the registers from its end backwards.
"""

import ctypes
import dataclasses
import enum
import functools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anystride.core.symbolic import ZERO, Instruction, Op, Operand, Real, Trace
from anystride.jit import Routine, Value, Var, View, cases, compiler, loop, maximum, minimum, repeat, when, where
from anystride.jit.routine import ViewType
from anystride.jit.target import runnable

_Word = enum.IntEnum("_Word", "OP A_REGISTER A_OFFSET B_REGISTER B_OFFSET GUARDED EXPECTED OTHERWISE", start=0)
"""An instruction. OTHERWISE is the address of the next branch to try, or 0. After END come the words' operands."""

_CODE, _CAPACITY = ZERO - 1, ZERO - 2
"""Two registers: the address of the root, which becomes that of the END reached, or 0; and the frame's length."""
_LEAF_BYTES = 8000  # about what the Python objects of a plan take
HEADER = 3
"""Registers before the inputs."""


@Routine
def _evaluate(registers: View) -> None:
    start = registers.at(-registers.get(_CAPACITY))
    code, result, going = Var(registers.get(_CODE)), Var(registers.get(ZERO)), Var(True)
    registers.set(ZERO, 0)  # It brought the number of the first result's register.
    with repeat(lambda: going.value):
        words = registers.elsewhere(code.value)
        a, b = (_read(registers, words.at(operand)) for operand in (_Word.A_REGISTER, _Word.B_REGISTER))
        op, room = words.get(_Word.OP), registers.get(_CAPACITY) + result.value
        with cases() as case:
            with case(room < where(op == Op.END, a, 0)):  # The tree has grown since the frame was made.
                registers.set(_CODE, 0)
                going.value = False
            with case(op == Op.END):
                for n in loop(0, a):
                    start.set(n, _read(registers, words.at(len(_Word) + 2 * n)))
                registers.set(_CODE, code.value)
                going.value = False
            with case():
                value = _compute(op, a, b)
                registers.set(result.value, value)
                # A branch, so that the processor runs ahead. With `where`, each instruction would wait for the last.
                with cases() as outcome:
                    with outcome((words.get(_Word.GUARDED) == 0) | (value == words.get(_Word.EXPECTED))):
                        code.value, result.value = code.value + 8 * len(_Word), result.value - 1
                    with outcome():
                        code.value = words.get(_Word.OTHERWISE)
                        going.value = code.value != 0
                        registers.set(_CODE, 0)


def _read(registers: View, operand: View) -> Value:
    return registers.get(operand.get(0)) + operand.get(1)


def _compute(op: Value, a: Value, b: Value) -> Value:
    result = Var(a + b)
    simple = {Op.SUBTRACT: a - b, Op.MULTIPLY: a * b, Op.MINIMUM: minimum(a, b), Op.MAXIMUM: maximum(a, b)}
    simple |= {Op.LESS: (a < b).to(torch.int64), Op.EQUAL: (a == b).to(torch.int64)}
    for code, value in simple.items():
        result.value = where(op == code, value, result.value)
    with when(op == Op.DIVIDE):  # It rounds down, as Python's does. A guard has made sure that b is not 0.
        result.value = a // b - ((a % b != 0) & ((a ^ b) < 0)).to(torch.int64)
    with when(op == Op.BUCKET):
        shift = Var(0)
        with repeat(lambda: (a > 0) & (a - 1 >> shift.value >> b != 0)):
            shift.value += 1
        result.value = (a - 1 >> shift.value) + 1 << shift.value
    return result.value


@functools.cache
def _evaluator() -> Callable[[int], None]:
    target = dataclasses.replace(next(iter(runnable().values())), checked=False)
    symbol = _evaluate.compile([ViewType(torch.int64, (8,), False)], target)
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(compiler.link(symbol))  # too short to be worth releasing the GIL


class Diverged(Exception):
    """Two traces differ with no guard between them, as after a random search for a contraction's order."""


class _Branch:
    """The instructions of a trace from one of them on."""

    def __init__(self, code: "array[int]", first: int) -> None:
        self.code, self.first = code[first * len(_Word) :], first
        self.others: dict[int, _Branch] = {}

    def address(self, number: int) -> int:
        return self.code.buffer_info()[0] + 8 * len(_Word) * (number - self.first)

    def instruction(self, number: int) -> "array[int]":
        start = len(_Word) * (number - self.first)
        return self.code[start : start + _Word.OTHERWISE]


class Tree:
    """The traces of a function, for inputs with these formats: "q" for an integer and "d" for a float."""

    def __init__(self, formats: str) -> None:
        self.first_input, self.size = -HEADER - len(formats), 0
        self._pack, self._evaluate = struct.Struct(f"{formats}{HEADER}q").pack_into, _evaluator()
        self._root: _Branch | None = None
        self._address, self._frame = 0, array("q")
        self._leaves: dict[int, Any] = {}

    def find(self, inputs: Sequence[int | float]) -> tuple[Any, "array[int]"]:
        """What was stored with the trace that holds for these inputs, or None; and a frame with its words."""
        frame, first = self._frame[:], self.first_input
        start, capacity = frame.buffer_info()
        self._pack(frame, 8 * first, *inputs, capacity, self._address, first - 1)
        self._evaluate(start + 8 * capacity)
        return self._leaves.get(frame[_CODE]), frame

    def add(self, trace: Trace, words: Sequence[Any], leaf: Any) -> None:
        """The caller holds a lock. Other threads may be in `find`, so the branch is linked last."""
        end = Instruction(Op.END, (ZERO, len(words)), (ZERO, 0))
        code = array("q", [word for x in (*trace.instructions, end) for word in _encoded(x)])
        code.extend([number for word in words for number in _operand(trace, word)])
        parent, number = self._divergence(code, len(trace.instructions))
        if number > len(trace.instructions):
            return
        branch = _Branch(code, number)
        self._leaves[branch.address(len(trace.instructions))] = leaf
        self._frame = max(self._frame, array("q", bytes(8 * (len(words) - trace.next_register))), key=len)
        self.size += 8 * len(branch.code) + _LEAF_BYTES
        if parent is None:
            self._root, self._address = branch, branch.address(0)
        else:
            parent.others[number] = branch
            parent.code[len(_Word) * (number - parent.first) + _Word.OTHERWISE] = branch.address(number)

    def _divergence(self, code: "array[int]", last: int) -> tuple[_Branch | None, int]:
        """The branch and the instruction at which this code leaves the tree. It is past the last if it never does."""
        branch, number = self._root, 0
        while branch is not None and number <= last:
            start = len(_Word) * number
            own, known = code[start : start + _Word.OTHERWISE], branch.instruction(number)
            if own == known:
                number += 1
            elif own[: _Word.EXPECTED] != known[: _Word.EXPECTED]:
                raise Diverged
            elif number in branch.others:
                branch = branch.others[number]
            else:
                break
        return branch, number


def _encoded(x: Instruction) -> tuple[int, ...]:
    return x.op, *x.a, *x.b, x.expected is not None, x.expected or 0, 0


def _operand(trace: Trace, word: Any) -> Operand:
    if isinstance(word, float):
        return ZERO, word_of(word)
    return (word.register, word.sign_bit) if isinstance(word, Real) else trace.operand(word)


def word_of(real: float) -> int:
    return int.from_bytes(struct.pack("<d", real), "little", signed=True)
