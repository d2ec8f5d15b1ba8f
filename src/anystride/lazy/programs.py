"""Planning a reduction on either back end. A long one with few results uses split-K."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anystride.core.plan import Buffer, Buffers, Plan
from anystride.lazy.backend import backend_named
from anystride.lazy.problem import SELECTING, Partial, Settings, check, clear, copy, joined, merge, shifted
from anystride.lazy.ranges import Blocks
from anystride.runtime.program import Program, run_once


def reduce(leaves: Sequence[Tensor], blocks: Blocks | None, settings: Settings) -> Sequence[Tensor]:
    if blocks is None:
        return _dense(leaves, settings)  # type: ignore[no-any-return]
    return run_once(_plan, leaves, settings, blocks)  # type: ignore[no-any-return]


def _plan(plan: Plan, given: Buffers, settings: Settings, blocks: Blocks | None = None) -> tuple[Buffer, ...]:
    results = tuple(map(plan.empty, settings.layouts))
    plan_into(plan, list(filter(None, given)), results, settings, blocks)
    return results


def plan_into(
    plan: Plan, leaves: Sequence[Buffer], results: Sequence[Buffer], settings: Settings, blocks: Blocks | None = None
) -> None:
    backend = backend_named(settings.backend)
    check(leaves, settings, plan.device)
    if blocks is not None or 0 in settings.sizes:
        plan.then(clear, results, settings.kind)
    if 0 in settings.sizes or (blocks is not None and not len(blocks.kept)):
        return
    sizes, splits = settings.sizes, 1
    if blocks is None and settings.reduced:
        axis = max(settings.reduced, key=sizes.__getitem__)
        kept = tuple([size for n, size in enumerate(sizes) if n not in settings.reduced])
        terms = math.prod([sizes[n] for n in settings.reduced])
        splits = backend.splits(plan, kept, terms, settings.keep, sizes[axis], math.prod(results[0].shape))
    if splits > 1:
        _plan_split_k(plan, leaves, results, settings, axis, splits)
    else:
        backend.reduce(plan, leaves, results, blocks, settings)


def _plan_split_k(
    plan: Plan, leaves: Sequence[Buffer], results: Sequence[Buffer], settings: Settings, axis: int, splits: int
) -> None:
    """The axis becomes two: a kept one that numbers the splits, and a reduced one within each.

    The splits are of one length. Each entry that this leaves over is a split of its own, in a second launch.
    """
    size, found = settings.sizes[axis], []
    for start, count, length in ((0, splits, size // splits), (size // splits * splits, size % splits, 1)):
        if not count:
            continue
        divided = settings._replace(
            sizes=(*settings.sizes[:axis], count, length, *settings.sizes[axis + 1 :]),
            reduced=tuple([n + (n >= axis) for n in settings.reduced]),
            order=(),
            dtype=settings.compute_dtype,
        )
        views, partial = [_cut(x, axis, start, count, length) for x in leaves], list(map(plan.empty, divided.layouts))
        backend_named(settings.backend).reduce(plan, views, partial, None, divided)
        found.append((partial, start, length))
    plan.then(_merge, results, found, axis, settings.kind, settings.keep)


def _cut(x: Buffer, axis: int, start: int, count: int, length: int) -> Buffer:
    stride, sizes = (0, (1, 1)) if x.shape[axis] == 1 else (x.strides[axis], (count, length))
    strides = *x.strides[:axis], stride * length, stride, *x.strides[axis + 1 :]
    return x.strided(strides, start * stride, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _merge(results: Partial, found: Sequence[tuple[Partial, int, int]], axis: int, kind: str, keep: int) -> None:
    splits = []
    for partial, start, length in found:
        if kind in SELECTING:
            starts = start + length * torch.arange(partial[0].shape[axis], device=partial[0].device)
            partial = shifted(partial, starts.view(-1, *[1] * (partial[0].ndim - axis - 1)))
        splits.append([x.squeeze(axis + 1) for x in partial])
    copy(results, merge(joined(splits, axis), axis, kind, keep))


_dense = Program(_plan, ("sizes",))
