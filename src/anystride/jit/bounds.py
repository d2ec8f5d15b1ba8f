"""The debug mode, in which every access is checked against the bounds of the memory that it belongs to.

A stray access is sent to a harmless place and noted there, and the launch raises when the kernel returns.
"""

import ctypes
from typing import NamedTuple

from llvmlite import ir

from anystride.jit.function import INDEX, builder, current
from anystride.jit.values import Index, Value

_WIDEST_ACCESS = 256
# The first word counts stray accesses, and the rest receives them.
_strays = (ctypes.c_int64 * (1 + _WIDEST_ACCESS // 8))()
ADDRESS = ctypes.addressof(_strays)


class Bounds(NamedTuple):
    """The first address that may be touched, and the one after the last."""

    start: Value
    stop: Value


def guard(pointer: ir.Value, size: Index, bounds: Bounds) -> ir.Value:
    """`pointer` if `size` bytes from there are within bounds, and otherwise the harmless place."""
    b, function = builder(), current()
    address = Value(b.ptrtoint(pointer, INDEX))
    within = (address >= bounds.start) & (address + size <= bounds.stop)
    if not isinstance(size, int):
        within |= size == 0
    counter, harmless = function.strays
    b.store(b.add(b.load(counter), b.zext((~within).ir, INDEX)), counter)
    return b.select(within.ir, pointer, harmless)


def raise_on_strays(kernel: str) -> None:
    count, _strays[0] = _strays[0], 0
    if count:
        raise IndexError(f"the kernel {kernel} made {count} accesses outside its operands and scratch")
