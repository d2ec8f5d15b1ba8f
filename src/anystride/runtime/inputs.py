"""Reading a call's tensors in machine code, through PyTorch's stable C interface.

A trace's inputs are the number of threads, the number of tensors, the caller's own numbers, and then for each tensor::

    kind  │  address  offset  bytes of storage  sizes...  strides...

The kind stands for the dtype, the rank and the lazy bits. It is 0 for None, which has nothing more.
"""

import enum
from array import array
from collections.abc import Callable

import torch

from anystride.core import internals, versions
from anystride.core.operators import UNUSUAL_FOR_CPU, dispatch_keys
from anystride.jit import Value, Var, View, cases, local, loop, when
from anystride.jit.foreign import call

Rule = enum.IntEnum("Rule", "HANDLE KEYS NEGATIVE CONJUGATE REFUSED NONE TENSOR PARAMETER", start=0)


def rules(plain: bool) -> bytes:
    """What `read` needs to know of this process. If `plain`, it takes only what `are_plain` does."""
    keys = dispatch_keys("Negative"), dispatch_keys("Conjugate"), UNUSUAL_FOR_CPU if plain else 0
    return array(
        "q", [*internals.tensor_offsets(), *keys, *map(id, (None, torch.Tensor, torch.nn.Parameter))]
    ).tobytes()


def read(rules: View, numbers: Value, tensors: Value, append: Callable[[Value], None]) -> Value:
    """Append the inputs, from Python's bytes of numbers and its list of tensors. Returns whether all could be read."""
    out, readable, count = local(torch.int64, 1), Var(True), call("PyList_Size", tensors)

    def ask(name: str, *handle: Value) -> Value:
        out.set(0, 0)  # since some answers have 32 bits
        readable.value &= call(name, *handle, out.address, returns=torch.int32) == 0
        return out.get(0)

    def append_all(address: Value, length: Value) -> None:
        with when(readable.value):
            for n in loop(0, length):
                append(out.elsewhere(address).get(n))

    if versions.THREADS_IN_C:
        append(ask("torch_get_num_threads"))
    else:
        append(call(versions.THREADS_IN_CPP, returns=torch.int32).to(torch.int64))
    append(count)
    append_all(call("PyBytes_AsString", numbers), call("PyBytes_Size", numbers) >> 3)
    for position in loop(0, count):
        x = call("PyList_GetItem", tensors, position)
        with cases() as case:
            with case(x == rules.get(Rule.NONE)):
                append(x - x)
            with case(_is_tensor(x, rules)):
                handle = x + rules.get(Rule.HANDLE)
                keys = out.elsewhere(out.elsewhere(handle).get(0) + rules.get(Rule.KEYS)).get(0)
                readable.value &= keys & rules.get(Rule.REFUSED) == 0
                with when(readable.value):
                    bits = [(keys & rules.get(bit) != 0).to(torch.int64) for bit in (Rule.NEGATIVE, Rule.CONJUGATE)]
                    rank, dtype = (ask(f"aoti_torch_get_{name}", handle) for name in ("dim", "dtype"))
                    append(rank << 32 | dtype << 3 | bits[0] << 2 | bits[1] << 1 | 1)
                    for name in ("data_ptr", "storage_offset", "storage_size"):
                        append(ask(f"aoti_torch_get_{name}", handle))
                    for name in ("sizes", "strides"):
                        append_all(ask(f"aoti_torch_get_{name}", handle), rank)
            with case():
                readable.value = False
    return readable.value


def _is_tensor(x: Value, rules: View) -> Value:
    kind, tensor = call("PyObject_Type", x), rules.get(Rule.TENSOR)
    found = Var((kind == tensor) | (kind == rules.get(Rule.PARAMETER)))
    with when(~found.value & (rules.get(Rule.REFUSED) == 0)):
        found.value = call("PyType_IsSubtype", kind, tensor, returns=torch.int32) != 0
    call("Py_DecRef", kind)
    return found.value
