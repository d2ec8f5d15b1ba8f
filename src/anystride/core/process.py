"""What has happened to this process since anystride was imported. The kernels, imported later, cannot tell."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path

_NO_CPU_CODE = ("__pycache__", "cli", "compat", "gpu", "testing")

forked = False
"""Whether this is a forked child, which would hang in the pool of threads that it inherited."""


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _stamps(folder: str) -> list[tuple[str, int, int]]:
    found = []
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".pyc")):
            found.append((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
        elif entry.name not in _NO_CPU_CODE and entry.is_dir():
            found += _stamps(entry.path)
    return sorted(found)


_PACKAGE = str(Path(__file__).parent.parent)
_AT_IMPORT = _stamps(_PACKAGE)

sources = [path for path, _, _ in _AT_IMPORT]
salt = ""
"""Part of every kernel's name. It is random once the process may hold modules of two versions."""


def note_changes() -> None:
    """Call it after importing or reading some of the package, which may have been upgraded in the meantime."""
    global salt
    try:
        changed = _stamps(_PACKAGE) != _AT_IMPORT
    except OSError:
        changed = True
    if changed and not salt:
        salt = os.urandom(16).hex()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector. Our many new objects would set off a pass over all of PyTorch's, which takes longer
    than the import itself."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
