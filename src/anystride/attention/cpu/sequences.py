"""Packed sequences on the attention kernels.

A program takes a whole sequence, for one head or one group of heads, from a table. So each gradient has one owner. The
few sequences that are too long for that, in scratch or beside the rest of the work, are planned as dense calls.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch

from anystride.attention import dropout
from anystride.attention.autograd import plan_attention
from anystride.attention.cpu.launches import launch
from anystride.attention.cpu.plan import Box, Output, Sweep
from anystride.attention.cpu.tiling import MEMBERS, Tiling, largest_tiling
from anystride.attention.problem import BACKWARD_TENSORS, RUN_TIME, Settings, outputs_among
from anystride.attention.space import ALONG_KEYS, Space, Strides, packed_space
from anystride.core.division import threads_for
from anystride.core.operands import compute_type
from anystride.core.plan import Buffers, Plan, by_name
from anystride.core.segments import Integers
from anystride.core.symbolic import bucket, sym_max
from anystride.jit.kernel import slice_work
from anystride.runtime import Program

_SPLIT_WORK = 20_000_000  # multiply-adds that repay a dense call
_CLASS = 32  # Sequences within this factor of one another's work share a launch, so that it can be sliced evenly.
_SHORT = 96  # queries, up to which a program takes several heads
_LONGEST = 1 << 14


class _Class(NamedTuple):
    """Attention's settings, and what a launch needs to know of its sequences."""

    scale: float | None
    softcap: float | None
    left: int | None
    right: int | None
    dropout_p: float
    dtype: torch.dtype
    backend: str
    penalty: float | None
    grouped: bool
    longest: tuple[int, int]
    """Queries and keys."""
    work: int


def attend_packed(tensors: Any, sequences: Integers, settings: Settings) -> None:
    sequences, heads = sequences[(sequences[:, 1] > 0) | (sequences[:, 3] > 0)], tensors[0].shape[1]
    long, classes = _divided(tensors, sequences, settings)
    for first_query, queries, first_key, keys in long.tolist():
        spans = dict.fromkeys(BACKWARD_TENSORS, (first_query, queries)) | dict.fromkeys(ALONG_KEYS, (first_key, keys))
        views = [
            dropout.skipping(x, first_query * heads)
            if name == "seed" or x is None
            else x.narrow(0, *spans[name]).transpose(0, 1)
            for name, x in zip(BACKWARD_TENSORS, tensors, strict=False)
        ]
        _dense(views, settings)
    for listed, work in classes:
        table = torch.from_numpy(numpy.concatenate([listed, listed[:, :1] * heads], 1))
        _listed((table, *tensors), _Class(*settings, tuple(listed[:, 1::2].max(0).tolist()), work))


def _divided(tensors: Any, sequences: Integers, settings: Settings) -> tuple[Integers, list[tuple[Integers, int]]]:
    """The long sequences; and the others in classes, longest first, each with its multiply-adds."""
    (_, heads, width), (_, shared, value_width) = tensors[0].shape, tensors[2].shape
    dtype, group, threads = compute_type(settings.dtype), heads // shared, torch.get_num_threads()
    backward = len(tensors) == len(BACKWARD_TENSORS)
    per_score = (width + value_width + 16) * (3 if backward else 1) * group
    work = (sequences[:, 1] + 8.0) * (sequences[:, 3] + 8.0) * per_score
    most = min(slice_work(dtype), max(work.sum() * shared / (2 * threads), _SPLIT_WORK if threads > 1 else numpy.inf))
    tiling = _tiling_of(width, value_width, group, dtype, backward, _LONGEST, _LONGEST)
    long = (work > most) | (sequences[:, 1] > (tiling.query_span if tiling.group == group else -1))
    order = numpy.flatnonzero(~long)[numpy.argsort(-work[~long], kind="stable")]
    return sequences[long], [(sequences[x], int(work[x].sum()) * shared) for x in _classes(order, work)]


def _classes(order: Any, work: Any) -> Iterator[Integers]:
    while len(order):
        count = int((work[order] * _CLASS >= work[order[0]]).sum())
        yield order[:count]
        order = order[count:]


@functools.lru_cache(maxsize=256)
def _tiling_of(width: int, value_width: int, group: int, dtype: torch.dtype, backward: bool, *lengths: int) -> Tiling:
    operands = {"query": Strides((), width), "value": Strides((), value_width)}
    operands |= {"grad_result": Strides(())} if backward else {}
    return largest_tiling(Space(lengths, operands, 0, 0), group, dtype)


def _plan_listed(plan: Plan, tensors: Buffers, given: _Class) -> None:
    (table, *others), settings = tensors, Settings(*given[:-2])
    assert table is not None
    named, count, threads = by_name(BACKWARD_TENSORS[: len(others)], others), table.shape[0], plan.threads
    queries, keys = (sym_max(length, 1) for length in given.longest)
    space = packed_space(named, (count, queries, keys), settings)
    widths = int(named["query"].shape[2]), int(named["value"].shape[2])

    def tiling_of(group: int) -> Tiling:
        lengths = bucket(sym_max(queries, _SHORT // 2)), bucket(sym_max(keys, _SHORT // 2))
        return _tiling_of(*widths, group, compute_type(settings.dtype), "grad_result" in named, *lengths)

    if len(space.sizes) == 5:  # A group of heads shares its keys' gradient, so one program takes all of it.
        group = int(space.sizes[MEMBERS])
    else:
        group = min(int(space.sizes[MEMBERS]), 8) if queries <= _SHORT and count >= 4 * threads else 1
        group = tiling_of(group).group if tiling_of(group).query_span >= queries else 1
    tiling = replace(tiling_of(group), group=group, query_span=queries, key_span=keys)
    sweep = Sweep(space, tiling, threads_for(given.work, threads), dict.fromkeys(outputs_among(named), Output()))
    launch(plan, sweep, Box((0,) * len(space.sizes), space.sizes), named | {"sequence": table}, settings)


_dense, _listed = Program(plan_attention, RUN_TIME), Program(_plan_listed, (*RUN_TIME, "longest", "work"))
