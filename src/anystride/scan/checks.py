"""The checks that the scans' public functions share."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.operands import FLOATING, INTEGERS, check_operands, check_writable, is_hashable, refuse_jit_tracing
from anystride.core.operators import is_recorded

_TABLE_TYPES = {"cu_seqlens": (INTEGERS[:2], "int32 or int64"), "seq_idx": (INTEGERS, "an integer type")}


def check(backend: str | None, required: int, **operands: tuple[Any, str]) -> tuple[str, Mapping[str, int]]:
    """Give the back end, and the size of each axis.

    Each tensor comes with the names of its axes. `|` parts the forms that it may have, which differ in rank. After the
    first few, which are `required`, any tensor may be None.
    """
    refuse_jit_tracing("scans")
    given = {name: x for n, (name, (x, _)) in enumerate(operands.items()) if x is not None or n < required}
    device = check_operands(given)
    described = tuple([(name, x.dtype, x.shape, operands[name][1]) for name, x in given.items()])
    plain = not torch.compiler.is_compiling() and is_hashable(described)  # PyTorch's symbolic sizes are not.
    return _choose(backend, device), (_remembered_sizes if plain else _sizes)(described)


def _sizes(described: Sequence[tuple[str, torch.dtype, torch.Size, str]]) -> Mapping[str, int]:
    sizes: dict[str, int] = {}
    for name, dtype, shape, spelled in described:
        allowed, words = _TABLE_TYPES.get(name, (FLOATING, "float32, float64, bfloat16 or float16"))
        if dtype not in allowed:
            raise TypeError(f"{name} has dtype {dtype}, but {words} is expected")
        _match(name, shape, spelled, sizes)
    return sizes


_remembered_sizes = functools.lru_cache(maxsize=256)(_sizes)


def _match(name: str, shape: torch.Size, spelled: str, sizes: dict[str, int]) -> None:
    forms, known = [form.split() for form in spelled.split("|")], dict(sizes)
    for form in forms:
        if len(form) == len(shape) and all(sizes.setdefault(x, n) == n for x, n in zip(form, shape, strict=True)):
            return
    expected = " or ".join(
        "(" + ", ".join(f"{axis} = {known[axis]}" if axis in known else axis for axis in form) + ")" for form in forms
    )
    raise ValueError(f"{name} has shape {tuple(shape)}, but {expected} is expected")


def _choose(backend: str | None, device: torch.device) -> str:
    if backends.named(backend) == "triton":
        raise RuntimeError("backend is 'triton', which cannot run this call: the scans have no Triton kernels")
    if device.type == "cuda" and backends.named(backend) is None:
        backends.warn_of_reference(device.type, "the scans have no Triton kernels")
        return "reference"
    return backends.choose(backend, device)


def check_groups(heads: int, groups: int, name: str, of: str) -> None:
    if heads % groups if groups else heads:
        raise ValueError(f"{name} has {groups} groups, but a divisor of the {heads} {of} is expected")


def check_packing(sizes: Mapping[str, int], states: str) -> None:
    """With `cu_seqlens` there is a state for each sequence, and otherwise one for each entry of the batch."""
    count = sizes["batch"]
    if "offsets" in sizes:
        if count != 1 or sizes["offsets"] < 2:
            raise ValueError(
                f"cu_seqlens has {sizes['offsets']} entries beside a batch of {count}, "
                "but at least 2 entries and a batch of 1 are expected"
            )
        count = sizes["offsets"] - 1
    if sizes.get("sequences", count) != count:
        raise ValueError(
            f"{states} holds {sizes['sequences']} states, but one for each of {count} sequences is expected"
        )


def before_update(name: str, state: Tensor, others: Mapping[str, Tensor | None]) -> Tensor:
    """A state that is about to be overwritten. Backward will need a copy."""
    given = {other: x for other, x in others.items() if x is not None}
    check_writable(name, state, given)
    return state.clone() if torch.compiler.is_compiling() or is_recorded([state, *given.values()]) else state
