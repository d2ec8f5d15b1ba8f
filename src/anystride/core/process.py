"""What has happened to this process since anystride was imported. The kernels, imported later, cannot tell."""

import contextlib
import gc
import hashlib
import importlib.resources
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VERSION = "0.1.0"

_NO_CPU_CODE = ("__pycache__", "cli", "compat", "gpu", "testing")
_MODULES = (".py", ".pyc")
_warned: set[str] = set()

forked = False
"""Whether this is a forked child, which would hang in the pool of threads that it inherited."""


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def warn_once(message: str, stacklevel: int = 1) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=stacklevel + 1)


def _stamps(folder: str) -> list[tuple[str, int, int]]:
    """Empty for a package that is zipped or frozen, and so cannot change piece by piece."""
    found = []
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            if entry.name.endswith(_MODULES):
                found.append((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
            elif entry.name not in _NO_CPU_CODE and entry.is_dir():
                found += _stamps(entry.path)
    return sorted(found)


_PACKAGE = str(Path(__file__).parent.parent)
_AT_IMPORT = _stamps(_PACKAGE)

salt = ""
"""Part of every kernel's name. It is random once the process may hold modules of two versions."""


def note_changes() -> None:
    """Call it after importing or reading some of the package, which may have been upgraded in the meantime."""
    global salt
    if not salt and _stamps(_PACKAGE) != _AT_IMPORT:
        salt = os.urandom(16).hex()


def _sources(folder: Any) -> Iterator[bytes]:
    with contextlib.suppress(OSError):  # which the check for changes then notices
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.name.endswith(_MODULES):
                yield entry.read_bytes()
            elif entry.name not in _NO_CPU_CODE and entry.is_dir():
                yield from _sources(entry)


def identity_of_package() -> str:
    """Its version and a digest of its source. A frozen program holds no source, so its executable stands in."""
    source = b"".join(_sources(importlib.resources.files("anystride")))
    note_changes()
    if source:
        return f"{VERSION} {hashlib.sha256(source).hexdigest()}"
    program = os.stat(sys.executable)
    return f"{VERSION} {sys.executable} {program.st_size} {program.st_mtime_ns}"


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector, for an import or a kernel that is being written. Their many new objects would set
    off a pass over all of PyTorch's, which takes longer than the work itself."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
