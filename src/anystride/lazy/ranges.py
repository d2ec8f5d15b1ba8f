"""Block sparsity, in KeOps's form of six arrays.

The first three say, for blocks of i, which ranges of j each meets: (I, 2) starts and ends, (I,) running counts of
ranges, and (R, 2) starts and ends. The last three say the same with i and j exchanged.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from anystride.core.operands import INTEGERS
from anystride.core.operators import Tensors, on_host
from anystride.core.segments import Integers, numbered
from anystride.lazy.problem import RANGES


class Blocks(NamedTuple):
    kept: Integers
    """For each block: its start and end, and the first and the last but one of its ranges."""
    ranges: Integers

    @property
    def most_terms(self) -> int:
        """The most entries that the ranges of one block hold."""
        before = numpy.concatenate([[0], numpy.cumsum(self.ranges[:, 1] - self.ranges[:, 0])])
        return int((before[self.kept[:, 3]] - before[self.kept[:, 2]]).max(initial=0))

    def cut(self, most: int) -> Integers:
        """The rows of `kept`, with long blocks cut."""
        owners, numbers = numbered(-((self.kept[:, 0] - self.kept[:, 1]) // most))
        tiles = numpy.ascontiguousarray(self.kept[owners])
        tiles[:, 0] += numbers * most
        tiles[:, 1] = numpy.minimum(tiles[:, 1], tiles[:, 0] + most)
        return tiles


def as_tensors(ranges: object) -> tuple[Tensor, ...]:
    if not isinstance(ranges, tuple | list) or len(ranges) != RANGES:
        raise TypeError(
            f"ranges is of type {type(ranges).__name__}, but a tuple of {RANGES} integer arrays is expected"
        )
    tensors: list[Any] = [_from_array(x) if isinstance(x, numpy.ndarray) else x for x in ranges]
    for n, x in enumerate(tensors):
        if not isinstance(x, Tensor) or x.dtype not in INTEGERS:
            raise TypeError(f"ranges[{n}] is not an array of integers, but one is expected")
    return tuple([x.cpu() for x in tensors])  # read from a device once, and not again in backward


def _from_array(x: Any) -> Tensor | None:
    """By way of a copy, since PyTorch cannot view every array: a reversed one, for example."""
    if torch.compiler.is_dynamo_compiling():  # where an array is a tensor already
        return torch.from_numpy(x)
    return torch.from_numpy(x.astype(numpy.int64)) if x.dtype.kind in "iu" else None


def are_equal(a: Any, b: Any) -> bool:
    return a is b or all(
        x is y or torch.equal(x.long(), y.long()) for x, y in zip(*map(as_tensors, (a, b)), strict=True)
    )


def swap_axes(ranges: Any) -> Any:
    return None if ranges is None else (*ranges[3:], *ranges[:3])


def blocks_of(ranges: Tensors, sizes: Sequence[int], kept: int) -> Blocks:
    """The blocks along i (0) or j (1), after checking all six arrays against the two sizes."""
    return [_checked(ranges, side, sizes[side], sizes[1 - side]) for side in range(2)][kept]


def _checked(ranges: Tensors, side: int, size: int, other_size: int) -> Blocks:
    names = [f"ranges[{3 * side + n}]" for n in range(3)]
    own, counts, met = (on_host(x) for x in ranges[3 * side : 3 * side + 3] if x is not None)
    for name, spans, limit in ((names[0], own, size), (names[2], met, other_size)):
        if spans.ndim != 2 or spans.shape[1] != 2:
            raise ValueError(f"{name} has shape {spans.shape}, but (count, 2) is expected")
        for n in numpy.flatnonzero((spans[:, 0] < 0) | (spans[:, 1] < spans[:, 0]) | (spans[:, 1] > limit))[:1]:
            raise ValueError(
                f"{name}[{n}] is {spans[n].tolist()}, but a start and an end from 0 to {limit} are expected"
            )
    if counts.shape != (len(own),):
        raise ValueError(f"{names[1]} has shape {counts.shape}, but ({len(own)},) is expected")
    bounds = numpy.concatenate([[0], counts])
    if (numpy.diff(bounds) < 0).any() or bounds[-1] > len(met):
        raise ValueError(f"{names[1]} is expected to rise from 0 to at most {len(met)}, the length of {names[2]}")
    blocks = numpy.column_stack([own, bounds[:-1], bounds[1:]])[own[:, 0] < own[:, 1]]
    blocks = blocks[numpy.argsort(blocks[:, 0], kind="stable")]
    if (blocks[1:, 0] < blocks[:-1, 1]).any():
        raise ValueError(f"{names[0]} has blocks that overlap, but separate ones are expected")
    return Blocks(blocks, numpy.ascontiguousarray(met))
