"""A record of what ran."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from anystride.core.layouts import Layout, layout_of


@dataclass(frozen=True)
class Record:
    """One launch of an operator."""

    op: str
    backend: str
    copied: int
    """Bytes of whole-operand copies: casts and repeats."""
    layouts: Mapping[str, Layout]
    reason: str | None = None
    """Why the call was left to PyTorch. Its back end is then "torch"."""

    def __repr__(self) -> str:
        if self.reason is not None:
            return f"{self.op} left to PyTorch: {self.reason}"
        operands = ", ".join(f"{name} {layout}" for name, layout in self.layouts.items())
        return f"{self.op} on {self.backend}, {self.copied} bytes copied: {operands}"


# Shared by all threads, because autograd may run backward on one of its own.
active: dict[tuple[object, bool], list[Record]] = {}


@contextmanager
def trace(*, skipped: bool = False) -> Iterator[list[Record]]:
    """Collect a record of each launch that the process makes during the block, those of backward included.

    >>> import anystride, torch
    >>> x = torch.randn(8, 5).T.requires_grad_()
    >>> with anystride.trace() as launches:
    ...     anystride.scaled_dot_product_attention(x, x, x).sum().backward()
    >>> [(launch.op, launch.backend, launch.copied) for launch in launches]
    [('attention', 'cpu', 0), ('attention_backward', 'cpu', 0)]
    >>> print(launches[0])  # doctest: +ELLIPSIS
    attention on cpu, 0 bytes copied: query float32[5, 8]:(1, 5), key ...

    With `skipped`, it also records each call that `accelerate` or a patched module left to PyTorch, with a `reason`.
    """
    token = object(), skipped
    active[token] = []
    try:
        yield active[token]
    finally:
        del active[token]


def record(op: str, backend: str, names: Sequence[str], tensors: Sequence[torch.Tensor | None], copied: int) -> None:
    layouts = {name: layout_of(x) for name, x in zip(names, tensors, strict=True) if x is not None}
    add(Record(op, backend, copied, layouts))


def add(launch: Record) -> None:
    for launches in list(active.values()):
        launches.append(launch)


def skip(op: str, reason: str) -> None:
    """Note a call that is left to PyTorch."""
    if not torch.compiler.is_compiling():
        for (_, skipped), launches in list(active.items()):
            launches += [Record(op, "torch", 0, {}, reason)] * skipped
