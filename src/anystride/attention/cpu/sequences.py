"""Packed sequences on the attention kernels.

A cell takes a whole sequence, for one head or one group of heads, from a table. So each gradient has one owner. The
few sequences that are too long for that, in scratch or beside the rest of the work, are planned as dense calls.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.cpu.launches import run_into
from anystride.attention.cpu.plan import Box, Output, Sweep
from anystride.attention.cpu.stage import Stage
from anystride.attention.cpu.tiling import MEMBERS, largest_tiling
from anystride.attention.problem import (
    BACKWARD_TENSORS,
    FORWARD_TENSORS,
    Settings,
    outputs_among,
    read_sequences,
)
from anystride.attention.space import ALONG_KEYS, packed_space
from anystride.core.layouts import Layout, layouts_from, signature
from anystride.core.operands import check_storage, compute_type, reaches_of
from anystride.core.operators import Results, Tensors
from anystride.core.segments import Integers
from anystride.jit.launch import slice_work
from anystride.jit.target import Target, selected

_THREAD_WORK, _SPLIT_WORK = 100_000, 20_000_000  # multiply-adds that repay waking a thread, and planning a dense call
_CLASS = 32  # Sequences within this factor of one another's work share a launch, so that it can be sliced evenly.
_SHORT = 96  # queries, up to which a cell takes several heads


def packed_forward(operands: Tensors, results: Results, settings: Settings) -> None:
    _run((*operands[:3], None, None, operands[3], *results), read_sequences(operands), settings)


def packed_backward(
    operands: Tensors, saved: Results, incoming: Tensor, gradients: Tensors, settings: Settings
) -> None:
    tensors = (*operands[:3], None, None, operands[3], *saved, incoming, *gradients[:3], None, None)
    _run(tensors, read_sequences(operands), settings)


def _run(tensors: Tensors, sequences: Integers, settings: Settings) -> None:
    names, described = _names(len(tensors)), signature(tensors)
    layouts = layouts_from(names, described)
    check_storage(tensors, reaches_of(names, layouts))
    heads, empty = layouts["query"].shape[1], 0 in layouts["result"].shape or 0 in layouts["value"].shape
    for name in outputs_among(layouts):
        output, covered = tensors[names.index(name)], sequences[:, 3 if name in ALONG_KEYS else 1].sum()
        if output is not None and (empty or covered < len(output)):
            output.zero_()
    if empty:
        return

    sequences = sequences[(sequences[:, 1] > 0) | (sequences[:, 3] > 0)]
    threads, target = torch.get_num_threads(), selected()
    long, classes = _divided(sequences, layouts, settings, threads, target)
    for first_query, queries, first_key, keys in long.tolist():
        spans = dict.fromkeys(names, (first_query, queries)) | dict.fromkeys(ALONG_KEYS, (first_key, keys))
        views = [
            dropout.skipping(x, first_query * heads)
            if name == "seed" or x is None
            else x.narrow(0, *spans[name]).transpose(0, 1)
            for name, x in zip(names, tensors, strict=True)
        ]
        run_into(views, settings)
    for listed, work in classes:
        table = torch.from_numpy(numpy.concatenate([listed, listed[:, :1] * heads], 1))
        sizes = len(listed), *(_rounded_up(int(listed[:, n].max())) for n in (1, 3))
        _stage(described, sizes, settings, max(1, min(threads, work // _THREAD_WORK)), target).run((*tensors, table))


def _names(count: int) -> tuple[str, ...]:
    return BACKWARD_TENSORS if count == len(BACKWARD_TENSORS) else FORWARD_TENSORS


def _rounded_up(length: int) -> int:
    """To a multiple of 16, so that batches of similar lengths share a plan."""
    return max(16, -(-length // 16) * 16)


def _divided(
    sequences: Integers, layouts: Mapping[str, Layout], settings: Settings, threads: int, target: Target
) -> tuple[Integers, list[tuple[Integers, int]]]:
    """The long sequences; and the others in classes, longest first, each with its multiply-adds."""
    (_, heads, width), (_, shared, value_width) = layouts["query"].shape, layouts["value"].shape
    dtype, group = compute_type(settings.dtype), heads // shared
    per_score = (width + value_width + 16) * (3 if "grad_result" in layouts else 1) * group
    work = (sequences[:, 1] + 8.0) * (sequences[:, 3] + 8.0) * per_score
    most = min(
        slice_work(dtype, target), max(work.sum() * shared / (2 * threads), _SPLIT_WORK if threads > 1 else numpy.inf)
    )
    long = (work > most) | (sequences[:, 1] > _longest_span(tuple(layouts.items()), settings))
    order = numpy.flatnonzero(~long)[numpy.argsort(-work[~long], kind="stable")]
    return sequences[long], [(sequences[x], int(work[x].sum()) * shared) for x in _classes(order, work)]


def _classes(order: Any, work: Any) -> Iterator[Integers]:
    while len(order):
        count = int((work[order] * _CLASS >= work[order[0]]).sum())
        yield order[:count]
        order = order[count:]


@functools.lru_cache(maxsize=256)
def _longest_span(layouts: tuple[tuple[str, Layout], ...], settings: Settings) -> int:
    """The most queries that a cell holds in scratch, for a whole group of heads."""
    space = packed_space(dict(layouts), (1, 1 << 14, 1 << 14), settings)
    group = space.sizes[MEMBERS] if len(space.sizes) == 5 else 1
    tiling = largest_tiling(space, group, compute_type(settings.dtype))
    return tiling.query_span // 16 * 16 if tiling.group == group else -1


@functools.lru_cache(maxsize=256)
def _stage(described: Any, sizes: tuple[int, int, int], settings: Settings, threads: int, target: Target) -> Stage:
    layouts, dtype = layouts_from(_names(len(described)), described), compute_type(settings.dtype)
    space = packed_space(layouts, sizes, settings)
    count, queries, keys = sizes
    if len(space.sizes) == 5:  # A group of heads shares its keys' gradient, so one cell takes all of it.
        group = space.sizes[MEMBERS]
    else:
        group = min(space.sizes[MEMBERS], 8) if queries <= _SHORT and count >= 4 * threads else 1
        group = group if largest_tiling(space, group, dtype).query_span == queries else 1
        group = largest_tiling(space, group, dtype).group
    tiling = replace(largest_tiling(space, group, dtype), group=group, query_span=queries, key_span=keys)
    sweep = Sweep(space, tiling, threads, dict.fromkeys(outputs_among(layouts), Output()))
    return Stage(sweep, Box((0,) * len(space.sizes), space.sizes), layouts, settings, target, listed=True)
