"""The choice of back end."""

import functools
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from anystride.core import process
from anystride.core.allocation import CPU
from anystride.core.operators import evaluated_while_compiling

NAMES = ("cpu", "triton", "reference")

_Backend = TypeVar("_Backend")


class _Default(threading.local):  # `torch.compile` can read this, and cannot read a ContextVar
    def __init__(self) -> None:
        self.name: str | None = None


default = _Default()

_MACHINE = platform.machine()
HAS_CPU_KERNELS = _MACHINE.lower() in ("x86_64", "amd64", "aarch64", "arm64")
"""Triton's launches need them too, since their plans are replayed by machine code."""
_why_not = f"there are no kernels for {_MACHINE} processors"


def disable_kernels(reason: str) -> None:
    global HAS_CPU_KERNELS, _why_not
    HAS_CPU_KERNELS, _why_not = False, reason


@contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Set this thread's default back end: "cpu", "triton", "reference", or None for the automatic choice.

    >>> import anystride, torch
    >>> x = torch.randn(2, 5, 8)
    >>> with anystride.use_backend("reference"), anystride.trace() as launches:
    ...     _ = anystride.scaled_dot_product_attention(x, x, x)
    >>> launches[0].backend
    'reference'

    Backward runs on the back end that forward ran on, even after the block has ended.
    """
    _check_name(name)
    outer, default.name = default.name, name
    try:
        yield
    finally:
        default.name = outer


def named(name: str | None) -> str | None:
    """The back end that a call names, or else the thread's default."""
    return default.name if name is None else name


def tuned_for(device_type: str) -> str:
    return "cpu" if device_type == "cpu" else "triton" if device_type == "cuda" else "reference"


def untuned(device: torch.device) -> str | None:
    """Why a call that names no back end would run on `reference` without having asked for it, or could not run."""
    name = default.name or tuned_for(device.type)
    if name == "reference" and default.name is None:
        return f"there are no kernels for {device.type} tensors"
    return obstacle(name, device.type, device.index)


def choose(name: str | None, device: torch.device) -> str:
    """The back end for a call: the one it names, or else the thread's default, or else the device's own."""
    name = named(name)
    if name in (None, "cpu") and HAS_CPU_KERNELS and device == CPU:
        return "cpu"
    device_type = device.type
    if name is None:
        tuned = tuned_for(device_type)
        reason = obstacle(tuned, device_type, device.index)
        if reason is None and (tuned != "reference" or device_type == "meta"):
            return tuned
        warn_of_reference(device_type, reason or "it has no kernels for that device")
        return "reference"
    _check_name(name)
    if (reason := obstacle(name, device_type, device.index)) is not None:
        raise RuntimeError(f"backend is {name!r}, which cannot run this call: {reason}")
    return name


@evaluated_while_compiling
def obstacle(name: str, device_type: str, index: int | None) -> str | None:
    """Why a back end cannot run on a device, or None if it can."""
    if name == "reference" or device_type == "meta":
        return None
    if not HAS_CPU_KERNELS:
        return _why_not
    if name == "triton":
        return _against_triton(device_type, index)
    return None if device_type == "cpu" else f"the operands are on {device_type}"


@functools.cache
def _against_triton(device_type: str, index: int | None) -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton is not installed, or is broken ({error}). On Linux it comes with anystride's 'triton' extra"
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"Triton {triton.__version__} is installed, but 3.6 or later is needed"
    if triton.knobs.runtime.interpret and device_type in ("cpu", "cuda"):
        return None
    if device_type != "cuda":
        hint = ", and TRITON_INTERPRET is not 1: set it before Python starts"
        return f"the operands are on {device_type}" + hint * (device_type == "cpu")
    try:
        with torch.cuda.device(index):
            target = triton.runtime.driver.active.get_current_target()
    except Exception as error:  # It builds its launcher with a C compiler, and that fails in many ways.
        return f"Triton cannot use this device: {error}"
    if target.backend == "cuda" and target.arch < 80:
        return f"this GPU has compute capability {target.arch / 10}, but Triton needs 8.0 or more"
    return None


def imported_once(load: Callable[[str], _Backend]) -> Callable[[str], _Backend]:
    """A decorator for a family's function that imports its `cpu` or its `triton` back end."""

    @functools.cache
    def loaded(name: str) -> _Backend:
        with process.without_collections():
            backend = load(name)
        process.note_changes()
        return backend

    return loaded


def _check_name(name: object) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"backend is {name!r}, but 'cpu', 'triton', 'reference' or None is expected")


@evaluated_while_compiling
def warn_of_reference(device_type: str, reason: str) -> None:
    slow = "its slow 'reference' back end, where attention takes quadratic memory"
    process.warn_once(f"anystride runs {device_type} tensors on {slow}: {reason}", stacklevel=4)
