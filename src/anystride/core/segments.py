"""Components that lie one after another along an axis.

The shape of their table says what it holds: (B + 1,) offsets, (B, 1) ends, or (B, 2) starts and lengths.
"""

from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from anystride.core.operators import on_host, read_once

Integers = NDArray[numpy.int64]
Sizes = int | list[int]
"""Along one axis: the size that all components have, or a size for each."""


def check_vector(name: str, indices: Any, count: int | None) -> None:
    """Require a tensor or a plan's buffer to be a vector of int32 or int64, with `count` entries if that is given."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {indices.dtype}, but int32 or int64 is expected")
    if len(indices.shape) != 1 or (count is not None and indices.shape[0] != count):
        expected = "one axis" if count is None else f"({count},)"
        raise ValueError(f"{name} has shape {tuple(indices.shape)}, but {expected} is expected")


def own_offsets(offsets: Tensor) -> Tensor:
    """A copy for backward to keep, since the caller may go on to change theirs."""
    return read_once(offsets.clone())


def count_segments(name: str, table: Any) -> int:
    """For a tensor, or a plan's buffer."""
    shape: tuple[int, ...] = tuple(table.shape)
    if table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"the offsets of {name} have dtype {table.dtype}, but int32 or int64 is expected")
    if shape[1:] not in ((1,), (2,)) and (len(shape) != 1 or shape[0] < 1):
        raise ValueError(f"the segments of {name} have shape {shape}, but (B + 1,), (B, 1) or (B, 2) is expected")
    return shape[0] - 1 if len(shape) == 1 else shape[0]


def starts_and_lengths(table: Tensor) -> tuple[Integers, Integers]:
    numbers = on_host(table)
    if numbers.shape[1:] == (2,):
        return numbers[:, 0], numbers[:, 1]
    offsets = numbers if numbers.ndim == 1 else numpy.append(0, numbers)
    return offsets[:-1], offsets[1:] - offsets[:-1]


def read_segments(name: str, table: Tensor, size: int) -> tuple[Integers, Integers]:
    """The starts and lengths, after checking that they lie in order and apart, within an axis of this size."""
    count_segments(name, table)
    starts, lengths = starts_and_lengths(table)
    limits = numpy.append(starts[1:], size)[: len(starts)]
    bad = (starts < 0) | (lengths < 0) | (starts > size) | (lengths > size - starts) | (starts + lengths > limits)
    if bad.any():
        n = int(bad.argmax())
        start, stop = int(starts[n]), int(starts[n]) + int(lengths[n])
        if start < 0:
            expected = "offsets that are not negative are"
        elif stop < start:
            expected = "offsets that do not decrease are"
        elif stop > size:
            expected = f"an end no later than the packed axis's, {size}, is"
        else:
            expected = f"an end no later than the next component's start, {limits[n]}, is"
        raise ValueError(f"component {n} of {name} runs from {start} to {stop}, but {expected} expected")
    return starts, lengths


def check_agree(sizes: Sizes, others: Sizes, what: str, names: tuple[str, str]) -> None:
    """Require two tensors to have the same size in every component."""
    if sizes == others:
        return
    differ = numpy.not_equal(sizes, others)
    if differ.any():
        n = int(differ.argmax())
        first, second = (numpy.broadcast_to(x, differ.shape).flat[n] for x in (sizes, others))
        raise ValueError(
            f"component {n} of {names[0]} has {what} {first}, but is expected to match that of {names[1]}, {second}"
        )


def numbered(counts: Integers) -> tuple[Integers, Integers]:
    """For owners with so many pieces each: every piece's owner, and its number among that owner's."""
    owners = numpy.repeat(numpy.arange(len(counts)), counts)
    return owners, numpy.arange(len(owners)) - (numpy.cumsum(counts) - counts)[owners]
