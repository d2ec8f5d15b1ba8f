"""The processor that kernels are compiled for."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import llvmlite.binding as llvm
import torch

from anystride.core.versions import cpu_capabilities


@dataclass(frozen=True, eq=False)  # hashed by identity, since it is in the key of every plan
class Target:
    """Everything, beside a routine's source, that its machine code depends on."""

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_float16: bool
    pairs_bfloat16: bool = False
    """Whether one instruction multiplies two bfloat16 by two more, and adds both products to a float32."""
    cache_bytes: int = 512 << 10
    """Of the second-level cache."""
    checked: bool = False
    """Whether every access is checked against its operand's bounds."""

    @property
    def pairs_int16(self) -> bool:
        """Whether products of int16 are summed, two at a time, faster than those of float32."""
        return self.name == "avx2" and self.vector_bytes == 32

    def lanes(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2_FEATURES = ("avx2", "fma", "f16c")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl")


def _x86(name: str, features: tuple[str, ...], vector_bytes: int, registers: int) -> Target:
    flags = ",".join(f"+{feature}" for feature in features)
    return Target(name, _X86, "x86-64", flags, vector_bytes, registers, "f16c" in features)


TARGETS = {
    "avx512": _x86("avx512", _AVX512_FEATURES, 64, 32),
    "avx2": _x86("avx2", _AVX2_FEATURES, 32, 16),
    "baseline": _x86("baseline", (), 16, 16),
    "neon": Target("neon", _ARM, "generic", "+neon", 16, 32, True),
}


@functools.cache
def runnable() -> dict[str, Target]:
    """The targets that this processor runs, widest first. The widest is tuned for this very model."""
    triple, reported = llvm.get_process_triple(), cpu_capabilities().get("l2_cache_size")
    own: dict[str, Any] = {"triple": triple, "cache_bytes": min(max(reported or 0, 256 << 10), 2 << 20)}
    if triple.startswith(("aarch64", "arm64")):
        return {"neon": replace(TARGETS["neon"], **own)}
    features = llvm.get_host_cpu_features()
    needs = {"avx512": _AVX512_FEATURES, "avx2": _AVX2_FEATURES, "baseline": ()}
    names = [name for name, needed in needs.items() if all(map(features.get, needed))]
    targets = {name: replace(TARGETS[name], **own) for name in names}
    pairs = names[0] == "avx512" and bool(features.get("avx512bf16"))
    model = llvm.get_host_cpu_name()
    targets[names[0]] = replace(targets[names[0]], cpu=model, features=features.flatten(), pairs_bfloat16=pairs)
    return targets


@functools.cache
def _from_environment() -> Target:
    targets = runnable()
    name = os.environ.get("ANYSTRIDE_CPU", "").strip().lower() or next(iter(targets))
    if name not in targets:
        raise ValueError(f"ANYSTRIDE_CPU is {name!r}, but this processor runs only {', '.join(map(repr, targets))}")
    checked = os.environ.get("ANYSTRIDE_DEBUG", "").strip() not in ("", "0")
    return replace(targets[name], checked=checked)


_overrides: list[Target] = []


@functools.cache
def selected() -> Target:
    """The target of new launches: the widest, unless `ANYSTRIDE_CPU` narrows it."""
    return _overrides[-1] if _overrides else _from_environment()


@contextmanager
def select(target: Target) -> Iterator[None]:
    """Replace the environment's choice in every thread, so that one process can test several targets."""
    _overrides.append(target)
    selected.cache_clear()
    try:
        yield
    finally:
        _overrides.pop()
        selected.cache_clear()
