"""Measuring what a piece of code allocates."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

MEASURABLE = ("cpu", "cuda")


@dataclass
class Allocations:
    """Bytes from PyTorch's allocator for one device, whoever asked for them."""

    total: int = 0
    peak: int = 0
    """The most held at once, over what was held at the start."""


def allocations(device: torch.device | str = "cpu") -> AbstractContextManager[Allocations]:
    """Measure the block. The figures are filled in when it ends. On CUDA this resets the device's peak statistics."""
    device = torch.device(device)
    if device.type not in MEASURABLE:
        raise ValueError(f"device is {device}, but allocations can be measured only on {' and '.join(MEASURABLE)}")
    return _on_cuda(device) if device.type == "cuda" else _on_cpu()


def is_profiling() -> bool:
    """Whether PyTorch's profiler is in use, so that CPU allocations cannot be measured."""
    return bool(torch._C._autograd._profiler_enabled())


@contextmanager
def _on_cpu() -> Iterator[Allocations]:
    measured = Allocations()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or else the profiler prints two lines each time.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield measured
    cpu = torch._C._autograd.DeviceType.CPU
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]" and x.device_type() == cpu]
    held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        measured.total += max(event.nbytes(), 0)
        measured.peak = max(measured.peak, held)


@contextmanager
def _on_cuda(device: torch.device) -> Iterator[Allocations]:
    """Counts the bytes requested, since those allocated are rounded up to blocks."""
    measured = Allocations()
    torch.cuda.synchronize(device)  # There are no statistics until the device has been initialised.
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)
    yield measured
    after = torch.cuda.memory_stats(device)
    measured.total = after["requested_bytes.all.allocated"] - before["requested_bytes.all.allocated"]
    measured.peak = after["requested_bytes.all.peak"] - before["requested_bytes.all.current"]
