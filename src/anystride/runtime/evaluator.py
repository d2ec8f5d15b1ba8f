"""Replaying traces, in machine code.

The traces of one function form a tree. Two calls follow the same instructions up to the first guard on which they
differ, so a guard that fails jumps to the branch that another call recorded there. At the end of a branch lies a plan.

::

    ├─ keys > 1? yes ─ bucket(keys) = 64 ─ ... ─ plan
    │                  └ bucket(keys) = 128 ─ ... ─ plan
    └─ keys > 1? no ─ ... ─ plan

A call's frame holds the plan's words from its start, and the registers from its end backwards.
"""

import enum
import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anystride.core.symbolic import ZERO, Instruction, Op, Operand, Real, Trace, word_of
from anystride.jit import Routine, Value, Var, View, cases, local, loop, maximum, minimum, repeat, when, where
from anystride.jit.foreign import builtin, call
from anystride.runtime import inputs

_Word = enum.IntEnum("_Word", "OP A_REGISTER A_OFFSET B_REGISTER B_OFFSET GUARDED EXPECTED OTHERWISE", start=0)
"""An instruction. OTHERWISE is the address of the next branch to try, or 0. After END come the words' operands."""

END_NOTE = _Word.B_OFFSET
"""The word of an END that is free for the caller's use."""
UNREADABLE = -1
_LEAF_BYTES = 8000  # about what the Python objects of a plan take
_BUFFER_WORDS = 10  # of a Py_buffer, whose first is its address and whose third is its length


@Routine
def replay(frame: View, capacity: Value, root: Value, rules: View, numbers: Value, tensors: Value, end: View) -> None:
    """Read the inputs into a frame of so many words, and follow the tree from its root.

    `end` gets the address of the END that is reached, or 0 if there is none, or UNREADABLE.
    """
    registers, free = frame.at(capacity), Var(ZERO - 1)
    registers.set(ZERO, 0)

    def append(number: Value) -> None:
        with when(capacity + free.value >= 0):
            registers.set(free.value, number)
        free.value -= 1

    readable, code = inputs.read(rules, numbers, tensors, append), Var(root)
    going = Var(readable & (code.value != 0))
    with repeat(lambda: going.value):
        words, room = frame.elsewhere(code.value), capacity + free.value
        with cases() as case:
            with case(room < 0):  # The frame was made for other ranks, or the tree has grown since.
                code.value, going.value = 0, False
            with case(words.get(_Word.OP) == Op.END):
                count = words.get(_Word.A_OFFSET)
                for n in loop(0, where(room < count, 0, count)):
                    frame.set(n, _read(registers, words.at(len(_Word) + 2 * n)))
                code.value, going.value = where(room < count, 0, code.value), False
            with case():
                a, b = (_read(registers, words.at(operand)) for operand in (_Word.A_REGISTER, _Word.B_REGISTER))
                value = _compute(words.get(_Word.OP), a, b)
                registers.set(free.value, value)
                # A branch, so that the processor runs ahead. With `where`, each instruction would wait for the last.
                with cases() as outcome:
                    with outcome((words.get(_Word.GUARDED) == 0) | (value == words.get(_Word.EXPECTED))):
                        code.value, free.value = code.value + 8 * len(_Word), free.value - 1
                    with outcome():
                        code.value = words.get(_Word.OTHERWISE)
                        going.value = code.value != 0
    end.set(0, where(readable, code.value, UNREADABLE))


def _find(rules: Value, arguments: View) -> Value:
    """find(frame, root, numbers, tensors) is `replay` for a Python array, and returns the end."""
    buffer, end = local(torch.int64, _BUFFER_WORDS), local(torch.int64, 1)
    call("PyObject_GetBuffer", arguments.get(0), buffer.address, 1, returns=torch.int32)
    frame, capacity = buffer.elsewhere(buffer.get(0)), buffer.get(2) >> 3
    call("PyBuffer_Release", buffer.address)
    root, known = call("PyLong_AsLongLong", arguments.get(1)), frame.elsewhere(call("PyBytes_AsString", rules))
    replay(frame, capacity, root, known, arguments.get(2), arguments.get(3), end)
    return call("PyLong_FromLongLong", end.get(0))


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
def finder(plain: bool, arrays: bool = False) -> Callable[["array[int]", int, bytes, list[Any]], int]:
    return builtin(_find, inputs.rules(plain, arrays))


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
    """The traces of a function."""

    def __init__(self) -> None:
        self._root: _Branch | None = None
        self.address, self.size = 0, 0
        self.capacity = 1
        """The length of a frame that serves them all."""
        self.noted = False
        """Whether any trace has a note."""
        self.leaves: dict[int, Any] = {}
        """What was stored with each trace, by the address of its END."""

    def add(self, trace: Trace, words: Sequence[Any], leaf: Any, note: int) -> None:
        """The caller holds a lock. Other threads may be in `find`, so the branch is linked last."""
        end = Instruction(Op.END, (ZERO, len(words)), (ZERO, note))
        code = array("q", [word for x in (*trace.instructions, end) for word in _encoded(x)])
        code.extend([number for word in words for number in _operand(trace, word)])
        parent, number = self._divergence(code, len(trace.instructions))
        if number > len(trace.instructions):
            return
        branch = _Branch(code, number)
        self.leaves[branch.address(len(trace.instructions))] = leaf
        self.capacity = max(self.capacity, len(words) - trace.next_register)
        self.noted |= note != 0
        self.size += 8 * len(branch.code) + _LEAF_BYTES
        if parent is None:
            self._root, self.address = branch, branch.address(0)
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
