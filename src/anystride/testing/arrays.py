"""NumPy arguments. The checker works on tensors, and hands a NumPy function arrays over their memory.

What a tensor cannot be, reversed or read-only, is noted on it as its `Form`, and takes effect in `as_array`.
"""

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from anystride.core.arrays import DTYPES, Array, view_or_copy

_ATTRIBUTE = "_anystride_form"
_WIDE_UNSIGNED = tuple(map(numpy.dtype, ("uint16", "uint32", "uint64")))


class Form(NamedTuple):
    reversed: tuple[int, ...] = ()
    """The axes along which the tensor holds the array's values backwards."""
    read_only: bool = False


def form_of(x: Tensor) -> Form:
    return getattr(x, _ATTRIBUTE, Form())


def with_form(x: Tensor, form: Form) -> Tensor:
    setattr(x, _ATTRIBUTE, form)
    return x


def is_plain_array(x: object) -> bool:
    """False for subclasses, whose memory may mean anything, and for dtypes that no tensor has."""
    return type(x) is numpy.ndarray and (x.dtype in DTYPES or x.dtype in _WIDE_UNSIGNED)


def as_tensor(x: Array) -> Tensor:
    """The same values, at the same strides as far as a tensor can have them. It is only to be read."""
    if x.dtype in _WIDE_UNSIGNED:
        return as_tensor(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
    return view_or_copy(x, x.dtype).resolved().tensor


def as_array(x: Tensor) -> Array:
    """Over the same memory."""
    form = form_of(x)
    array = numpy.flip(x.numpy(), form.reversed) if form.reversed else x.numpy()
    if form.read_only:
        array.flags.writeable = False
    return array


def unreversed(x: Tensor) -> Tensor:
    """The values of `as_array(x)`."""
    return torch.from_numpy(as_array(x).copy()) if form_of(x).reversed else x


def copied_result(x: object) -> Tensor | None:
    """An array or a number that a function returned, or None for anything else. Long doubles are rounded."""
    if not isinstance(x, bool | int | float | complex | numpy.ndarray | numpy.generic):
        return None
    array = numpy.asarray(x)
    if array.dtype.kind not in "biufc":
        return None
    size = min(array.itemsize, 16 if array.dtype.kind == "c" else 8)
    return torch.from_numpy(array.astype(f"{array.dtype.kind}{size}", order="C"))
