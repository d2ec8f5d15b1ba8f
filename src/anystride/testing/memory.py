"""Measuring what a piece of code allocates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class Allocations:
    """Bytes from PyTorch's CPU allocator, whoever asked for them."""

    total: int = 0
    peak: int = 0
    """The most held at once, over what was held at the start."""


@contextmanager
def allocations() -> Iterator[Allocations]:
    """Measure the block. The figures are filled in when it ends."""
    measured = Allocations()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield measured
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        measured.total += max(event.nbytes(), 0)
        measured.peak = max(measured.peak, held)
