"""Reading a call's tensors in machine code, through PyTorch's stable C interface.

A trace's inputs are the number of threads, the number of tensors, the caller's own numbers, and then for each tensor::

    kind  │  address  offset  bytes of storage  sizes...  strides...

The kind stands for the dtype, the rank and the lazy bits. It is 0 for None, which has nothing more.

Where the rules allow it, a NumPy array is read too, through Python's buffer protocol. Its address is that of its first
element, its strides are in elements and may be negative, and its offset and storage are 0.
"""

import enum
from array import array
from collections.abc import Callable

import numpy
import torch

from anystride.core import internals, versions
from anystride.core.operators import UNUSUAL_FOR_CPU, dispatch_keys
from anystride.jit import Value, Var, View, cases, local, loop, maximum, when, where
from anystride.jit.foreign import call

Rule = enum.IntEnum("Rule", "HANDLE KEYS NEGATIVE CONJUGATE REFUSED NONE TENSOR PARAMETER ARRAY", start=0)
_Field = enum.IntEnum("_Field", "ADDRESS OWNER BYTES ITEMSIZE RANK FORMAT SHAPE STRIDES SUBOFFSETS INTERNAL", start=0)
"""The words of a Py_buffer. The rank is the upper half of its word."""
_STRIDES_AND_FORMAT = 0x1C


def rules(plain: bool, arrays: bool = False) -> bytes:
    """What `read` needs to know of this process. If `plain`, it takes only what `are_plain` does."""
    keys = dispatch_keys("Negative"), dispatch_keys("Conjugate"), UNUSUAL_FOR_CPU if plain else 0
    objects = *map(id, (None, torch.Tensor, torch.nn.Parameter)), id(numpy.ndarray) if arrays else 0
    return array("q", [*internals.tensor_offsets(), *keys, *objects]).tobytes()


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
            with case(_type_of(x) == rules.get(Rule.ARRAY)):
                whole = _read_array(x, append)
                readable.value &= whole
            with case():
                readable.value = False
    return readable.value


def _read_array(x: Value, append: Callable[[Value], None]) -> Value:
    """Append an array's inputs. Returns whether each element lies at a multiple of its size."""
    buffer, whole = local(torch.int64, len(_Field)), Var(False)
    with cases() as case:
        with case(call("PyObject_GetBuffer", x, buffer.address, _STRIDES_AND_FORMAT, returns=torch.int32) != 0):
            call("PyErr_Clear")
        with case():
            address, itemsize, rank = buffer.get(0), buffer.get(_Field.ITEMSIZE), buffer.get(_Field.RANK) >> 32
            sizes, strides = (buffer.elsewhere(buffer.get(field)) for field in (_Field.SHAPE, _Field.STRIDES))
            # With the item size, two letters of the format tell the numeric dtypes apart. An even kind is no tensor's.
            letters = View(buffer.elsewhere(buffer.get(_Field.FORMAT)).pointer, (2,), None, torch.int16).get(0)
            append(rank << 32 | (itemsize & 0xFF) << 24 | (letters.to(torch.int64) & 0xFFFF) << 8 | 2)
            for number in (address, rank - rank, rank - rank):
                append(number)
            for axis in loop(0, rank):
                append(sizes.get(axis))
            places = Var(address)
            for axis in loop(0, rank):
                stride = where(sizes.get(axis) > 1, strides.get(axis), 0)
                places.value |= stride
                append(stride // maximum(itemsize, 1))
            whole.value = places.value & (itemsize - 1) == 0
            call("PyBuffer_Release", buffer.address)
    return whole.value


def _type_of(x: Value) -> Value:
    """A borrowed reference."""
    kind = call("PyObject_Type", x)
    call("Py_DecRef", kind)
    return kind


def _is_tensor(x: Value, rules: View) -> Value:
    kind, tensor = call("PyObject_Type", x), rules.get(Rule.TENSOR)
    found = Var((kind == tensor) | (kind == rules.get(Rule.PARAMETER)))
    with when(~found.value & (rules.get(Rule.REFUSED) == 0)):
        found.value = call("PyType_IsSubtype", kind, tensor, returns=torch.int32) != 0
    call("Py_DecRef", kind)
    return found.value
