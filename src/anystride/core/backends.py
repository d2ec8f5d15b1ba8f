"""The choice of back end."""

import platform
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from anystride.core.operators import evaluated_while_compiling

NAMES = ("cpu", "triton", "reference")


class _Default(threading.local):  # `torch.compile` can read this, and cannot read a ContextVar
    def __init__(self) -> None:
        self.name: str | None = None


_default = _Default()
_warned: set[str] = set()

unavailable: dict[str, str] = {"triton": "this release has no Triton kernels"}
"""For each back end that cannot run in this process, the reason."""
if platform.machine().lower() not in ("x86_64", "amd64", "aarch64", "arm64"):
    unavailable["cpu"] = f"there are no kernels for {platform.machine()} processors"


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
    outer, _default.name = _default.name, name
    try:
        yield
    finally:
        _default.name = outer


def named(name: str | None) -> str | None:
    """The back end that a call names, or else the thread's default."""
    return _default.name if name is None else name


def choose(name: str | None, device_type: str) -> str:
    """The back end for a call: the one it names, or else the thread's default, or else the device's own."""
    name = named(name)
    tuned = "cpu" if device_type == "cpu" else "triton" if device_type == "cuda" else "reference"
    if name is None:
        if tuned not in unavailable:
            return tuned
        _warn_once(f"anystride runs {device_type} tensors on its slow 'reference' back end: {unavailable[tuned]}")
        return "reference"
    _check_name(name)
    if name in unavailable:
        raise RuntimeError(f"backend is {name!r}, which cannot run this call: {unavailable[name]}")
    if name == "cpu" and device_type not in ("cpu", "meta"):
        raise RuntimeError(f"backend is 'cpu', which cannot run this call: the operands are on {device_type}")
    return name


def _check_name(name: object) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"backend is {name!r}, but 'cpu', 'triton', 'reference' or None is expected")


@evaluated_while_compiling
def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=4)
