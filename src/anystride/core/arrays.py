"""NumPy arrays as tensors over the same memory.

A tensor cannot have a negative stride. So it views the array with those axes turned round, and travels with a list of
them, from which a plan restores the signs.
"""

import types
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from anystride.core.layouts import Layout, layout_of, may_overlap

Array: TypeAlias = NDArray[Any]

_NAMES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64", "complex128"
DTYPES: dict[numpy.dtype[Any], torch.dtype] = {numpy.dtype(name): getattr(torch, name) for name in _NAMES}
"""Those that PyTorch can compute with. All have the machine's byte order."""


class Viewed(NamedTuple):
    """An array's values are `tensor.flip(reversed)`."""

    tensor: Tensor
    reversed: tuple[int, ...] = ()
    copied: int = 0
    """The bytes of the copy that the tensor views, if it could not view the array."""

    @property
    def layout(self) -> Layout:
        """With the array's signed strides."""
        layout = layout_of(self.tensor)
        return replace(layout, strides=tuple([-x if n in self.reversed else x for n, x in enumerate(layout.strides)]))

    def resolved(self) -> "Viewed":
        """With no reversed axis, at the price of a copy."""
        if not self.reversed:
            return self
        return Viewed(self.tensor.flip(self.reversed), (), self.copied + self.tensor.nbytes)


def view(x: Array) -> Viewed | None:
    """None unless each element lies at a multiple of its size, in a dtype that PyTorch has.

    The tensor is writeable even if the array is not, since PyTorch has no other kind.
    """
    if x.dtype not in DTYPES:
        return None
    if not x.size:
        return Viewed(torch.empty(x.shape, dtype=DTYPES[x.dtype], device="cpu"))
    address = x.__array_interface__["data"][0]
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    if any(number % x.itemsize for number in (address, *strides)):
        return None
    backwards = tuple([axis for axis, stride in enumerate(strides) if stride < 0])
    lowest = address + sum((x.shape[axis] - 1) * strides[axis] for axis in backwards)
    interface = {"data": (lowest, False), "shape": x.shape, "strides": tuple(map(abs, strides)), "typestr": x.dtype.str}
    alias = numpy.asarray(types.SimpleNamespace(__array_interface__=interface, owner=x))
    return Viewed(torch.from_numpy(alias), backwards)


def view_or_copy(x: Array, fallback: numpy.dtype[Any]) -> Viewed:
    """A copy keeps the array's dtype if PyTorch has that, and otherwise takes the fallback."""
    if (viewed := view(x)) is not None:
        return viewed
    native = x.dtype.newbyteorder("=")
    copy = x.astype(native if native in DTYPES else fallback, order="C")
    return Viewed(torch.from_numpy(copy), (), copy.nbytes)


def check_writeable(out: Array) -> None:
    """An element's bytes count as one more axis."""
    if out.size and may_overlap((*out.shape, out.itemsize), (*map(abs, out.strides), 1)):
        layout = f"shape {out.shape} and strides {out.strides}"
        raise ValueError(f"out has {layout}, which overlaps itself, but distinct elements are expected")
    if not out.flags.writeable:
        raise ValueError("out is a read-only array, but a writeable one is expected")


def may_share_memory(a: Array, b: Array) -> bool:
    """Exact, so that interleaved views of one buffer pass, unless that would take long. It reads nothing."""
    try:
        return numpy.shares_memory(a, b, 100_000)  # type: ignore[arg-type]
    except numpy.exceptions.TooHardError:
        return True
