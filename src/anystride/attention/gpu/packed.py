"""Packed sequences. The kernels read the offsets themselves, so the host only checks them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.attention.gpu.launches import Binding
from anystride.attention.mods import own_sums
from anystride.attention.problem import RUN_TIME, Settings, clear_uncovered, packed_keys, read_sequences
from anystride.attention.space import packed_space, unpaged
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.symbolic import bucket, sym_max
from anystride.gpu.segments import assert_on_device, check_on_device, is_capturing
from anystride.runtime.program import Program


def attend_packed(plan: Plan, tensors: Mapping[str, Buffer], settings: Settings) -> None:
    plan.then(_run, dict(tensors), settings)


def _run(tensors: Mapping[str, Any], settings: Settings) -> None:
    if is_capturing(tensors["query"]):
        covered, longest = (0, 0), _checked_on_device(tensors)
    else:
        lengths = read_sequences(tensors)[:, 1::2]
        covered, longest = lengths.sum(0), lengths.max(0).tolist()
    clear_uncovered(tensors, *covered)
    _program(tuple(tensors), *[bucket(n or 1) for n in longest])(list(tensors.values()), settings)


def _checked_on_device(tensors: Mapping[str, Tensor]) -> Sequence[int]:
    """Gives bounds on a sequence's queries and keys."""
    queries, keys = len(tensors["query"]), packed_keys(tensors)
    check_on_device(tensors["query_segments"], queries)
    lengths = check_on_device(tensors["key_segments"], keys)
    if (pages := tensors.get("pages")) is None:
        return queries, keys
    count, tokens = tensors["key"].shape[:2]
    unused = torch.arange(pages.shape[1], device=pages.device) * tokens >= lengths[:, None]
    assert_on_device(unused | ((pages >= 0) & (pages < count)), "pages")
    return queries, pages.shape[1] * tokens


@functools.cache
def _program(names: Sequence[str], *longest: int) -> Program[Settings]:
    def planned(plan: Plan, buffers: Buffers, settings: Settings) -> None:
        named = unpaged(by_name(names, buffers))
        space = packed_space(named, (1, named["query"].shape[0], sym_max(named["key"].shape[0], 1)), settings)
        Binding(plan, named, own_sums(named), space, settings, longest).launch()

    return Program(planned, RUN_TIME, names)
