"""The conditions that make two calls comparable: the same random draws, and no luck with fresh memory."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
from torch import Tensor

Generator = torch.Generator | np.random.Generator | np.random.RandomState


def accelerators(tensors: Iterable[Tensor]) -> list[torch.device]:
    """The devices of these tensors that have a generator and a queue of their own."""
    return list(dict.fromkeys(x.device for x in tensors if x.device.type not in ("cpu", "meta")))


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.accelerator.synchronize(device)


@contextmanager
def same_draws(
    devices: Iterable[torch.device] = (), seed: int | None = None, generators: Iterable[Generator] = ()
) -> Iterator[Callable[[], bool]]:
    """Rewind every generator afterwards, so that each run of a random function draws alike.

    That is Python's, NumPy's, PyTorch's on the CPU and on `devices`, and `generators`. All start from any `seed`.
    Gives a function that tells whether any of PyTorch's has been drawn from.
    """
    with ExitStack() as rewind:
        rewind.callback(random.setstate, random.getstate())
        rewind.callback(np.random.set_state, np.random.get_state())
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
        states: list[Callable[[], Tensor]] = []
        for generator in (torch.default_generator, *generators):
            if not isinstance(generator, torch.Generator):
                _reseed(generator, seed, rewind)
                continue
            rewind.callback(generator.set_state, generator.get_state())
            states.append(generator.get_state)
            if seed is not None:
                generator.manual_seed(seed)
        for device in devices:
            module = torch.get_device_module(device)
            rewind.callback(module.set_rng_state, module.get_rng_state(device), device)
            states.append(partial(module.get_rng_state, device))
            if seed is not None:
                module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        start = [state() for state in states]
        yield lambda: not all(torch.equal(old, state()) for old, state in zip(start, states, strict=True))


def _reseed(generator: np.random.Generator | np.random.RandomState, seed: int | None, rewind: ExitStack) -> None:
    if isinstance(generator, np.random.RandomState):
        rewind.callback(generator.set_state, generator.get_state(legacy=False))
        if seed is not None:
            generator.seed(seed % 2**32)
    else:
        bits = generator.bit_generator
        rewind.callback(setattr, bits, "state", bits.state)
        if seed is not None:
            bits.state = type(bits)(seed % 2**32).state


@contextmanager
def fresh_memory_is_nan(fill: bool = True) -> Iterator[None]:
    """Fill what `torch.empty` gives with NaN, or the greatest integer, so that an unwritten result cannot pass.

    PyTorch does that only with its deterministic algorithms. They are on even without `fill`, so the kernels agree.
    """
    # torch.use_deterministic_algorithms would import the compiler, which takes longer than a whole check.
    switch = torch._C._set_deterministic_algorithms
    settings: Any = torch.utils.deterministic
    enabled = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = settings.fill_uninitialized_memory
    switch(True, warn_only=lenient or not enabled)
    settings.fill_uninitialized_memory = fill
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?s).*use_deterministic_algorithms")
            yield
    finally:
        switch(enabled, warn_only=lenient)
        settings.fill_uninitialized_memory = filled


def looks_fresh(x: Tensor) -> Tensor:
    """Where `x` holds what `fresh_memory_is_nan` fills with. True is too common to tell anything."""
    if x.is_floating_point() or x.is_complex():
        return x.isnan()
    return torch.zeros_like(x) if x.dtype == torch.bool else x == torch.iinfo(x.dtype).max


@contextmanager
def washed_memory(like: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Fill nothing, and leave zeros in the free blocks that the allocator is likely to give next for these sizes."""
    sizes = [size for x in like for size in [x.nbytes] * max(2, min(64, 2**24 // max(x.nbytes, 1)))]
    with fresh_memory_is_nan(fill=False):
        blocks = [torch.zeros(size, dtype=torch.uint8, device=device) for size in sizes]
        blocks.clear()
        yield
