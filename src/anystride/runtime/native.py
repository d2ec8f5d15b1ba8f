"""A whole call in machine code: replay the trace, allocate and launch.

Between two calls a model streams its weights through the caches, and each Python frame then costs microseconds.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anystride.core import internals
from anystride.core.allocation import CPU, USE_HUGE_PAGES, huge_page_advice
from anystride.core.plan import Buffer, Native, Plan
from anystride.core.symbolic import sym_max
from anystride.jit import Value, Var, View, cases, local, loop, threads, when, where
from anystride.jit.foreign import builtin, call
from anystride.jit.kernel import launch_natively
from anystride.runtime import inputs
from anystride.runtime.evaluator import END_NOTE, replay

_SCRATCH, _RESULTS, _IS_TUPLE, _RESULT_COUNT, _COUNT, _STEPS = range(6)
"""The words that describe a plan. Each step has the fields of a `Native`."""
_STEP_WORDS = 6


def describe(plan: Plan, returned: object) -> int:
    """Add the words that `run` needs, and return their position. It is 0 if the plan needs Python."""
    steps = plan.natives
    made = [step.slot for step in steps if step.slot is not None]
    results: Any = returned if type(returned) is tuple else [returned]
    whole = all(x is None or (isinstance(x, Buffer) and x.whole and x.slot in made) for x in results)
    if len(steps) < len(plan.steps) or not whole or returned is None or plan.device != CPU or not threads.has_pool():
        return 0
    scratch = sym_max(0, *[step.scratch for step in steps])
    numbers = plan.place(*[-1 if x is None else made.index(x.slot) for x in results])
    words = [word for step in steps for word in _encoded(step)]
    return plan.place(scratch, numbers, type(returned) is tuple, len(results), len(steps), *words)


def _encoded(step: Native) -> Sequence[int]:
    return step.slot is None, *step.words, *[0] * (_STEP_WORDS - 1 - len(step.words))


def _run(bound: Value, arguments: View) -> Value:
    """run(root, capacity, numbers, tensors, scratch's address, its size) gives the result, or None if nothing ran."""
    rules = arguments.elsewhere(call("PyBytes_AsString", bound))
    root, capacity, scratch, size = (call("PyLong_AsLongLong", arguments.get(n)) for n in (0, 1, 4, 5))
    memory, made, result = call("PyMem_Malloc", 8 * capacity), call("PyList_New", 0), Var(0)
    frame, end, described = arguments.elsewhere(memory), local(torch.int64, 1), Var(0)
    with when((memory != 0) & (made != 0)):
        replay(frame, capacity, root, rules, arguments.get(2), arguments.get(3), end)
        with when(end.get(0) > 0):
            described.value = frame.elsewhere(end.get(0)).get(END_NOTE)
    with when(described.value != 0), when(frame.get(described.value + _SCRATCH) > size):
        described.value = 0
    with cases() as case:
        with case(described.value == 0):
            result.value = rules.get(inputs.Rule.NONE)
            call("Py_IncRef", result.value)
        with case():
            plan, allocated = frame.at(described.value), Var(True)
            for number in loop(0, plan.get(_COUNT)):
                step = plan.at(_STEPS + number * _STEP_WORDS)
                with when(allocated.value), cases() as kind:
                    with kind(step.get(0) != 0):
                        launch_natively(frame.at(step.get(1)), step.get(2), step.get(3), scratch)
                    with kind():
                        allocated.value = _allocate(frame, step.at(1), rules, made)
            with when(allocated.value):
                result.value = _returned(frame.at(plan.get(_RESULTS)), plan, rules, made)
    call("Py_DecRef", made)
    call("PyMem_Free", memory)
    return result.value


def _returned(numbers: View, plan: View, rules: View, made: Value) -> Value:
    """A new reference to one of the tensors that were made, or to a tuple of them and None."""
    is_tuple, count, result = plan.get(_IS_TUPLE) != 0, plan.get(_RESULT_COUNT), Var(0)
    with when(is_tuple):
        result.value = call("PyTuple_New", count)
    for position in loop(0, where(is_tuple & (result.value == 0), 0, count)):
        item = Var(rules.get(inputs.Rule.NONE))
        with when(numbers.get(position) >= 0):
            item.value = call("PyList_GetItem", made, numbers.get(position))
        call("Py_IncRef", item.value)
        with when(is_tuple):
            call("PyTuple_SetItem", result.value, position, item.value)
        result.value = where(is_tuple, result.value, item.value)
    return result.value


def _allocate(frame: View, words: View, rules: View, made: Value) -> Value:
    """As the step of `Plan.empty`. If that raises, the exception is left set, and the answer is false."""
    first, rank, address, dtype, huge_bytes = map(words.get, range(5))
    arguments = call("PyTuple_New", 3)
    for part in loop(0, 2):
        numbers = call("PyTuple_New", rank)
        for axis in loop(0, rank):
            call("PyTuple_SetItem", numbers, axis, call("PyLong_FromLongLong", frame.get(first + part * rank + axis)))
        call("PyTuple_SetItem", arguments, part, numbers)
    call("Py_IncRef", dtype)
    call("PyTuple_SetItem", arguments, 2, dtype)
    tensor = call("PyObject_CallObject", rules.get(len(inputs.Rule)), arguments)
    call("Py_DecRef", arguments)
    with when(tensor != 0):
        call(
            "aoti_torch_get_data_ptr",
            tensor + rules.get(inputs.Rule.HANDLE),
            frame.at(address).address,
            returns=torch.int32,
        )
        if USE_HUGE_PAGES is not None:
            with when(huge_bytes > 0):
                call("madvise", *huge_page_advice(frame.get(address), huge_bytes))
        call("PyList_Append", made, tensor)
        call("Py_DecRef", tensor)
    return tensor != 0


@functools.cache
def runner(arrays: bool = False) -> Callable[[int, int, bytes, list[Any], int, int], Any]:
    return builtin(_run, inputs.rules(True, arrays) + array("q", [id(internals.EMPTY_STRIDED_CPU)]).tobytes())
