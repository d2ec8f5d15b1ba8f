"""Tensors and axes, in the form in which a kernel takes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch

from anystride.core.axes import Axis
from anystride.core.layouts import Shape
from anystride.core.plan import Buffer, Pointer
from anystride.core.segments import Integers


class View(NamedTuple):
    """A flag is 1 or None, since only None stays a constant wherever a kernel passes it."""

    pointer: Any
    """A complex tensor's points to its parts, and its strides count those."""
    strides: Any
    """Each kernel has its own named tuple of them."""
    negated: int | None = None
    complex: int | None = None
    conjugated: int | None = None


Slot: TypeAlias = View | Any
"""A view or None. A kernel is compiled for the slots that are filled, and trusts its launch to fill those it needs."""


def view_of(x: Buffer, strides: tuple[Any, ...]) -> View:
    return View(Pointer(x), strides, *(1 if flag else None for flag in (x.negated, x.dtype.is_complex, x.conjugated)))


def sizes_of(group: Sequence[Axis]) -> Shape:
    """A group of axes is walked as one, by a number whose lowest digit is the first axis's index."""
    return tuple([axis.size for axis in group]) or (1,)


def strides_of(group: Sequence[Axis], tensor: int) -> Shape:
    return tuple([axis.strides[tensor] for axis in group]) or (0,)


def on_device(table: Integers, device: torch.device) -> torch.Tensor:
    """Without waiting for the device."""
    host = torch.from_numpy(numpy.ascontiguousarray(table, numpy.int64))
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)
