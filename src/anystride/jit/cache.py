"""Machine code on disk. A missing, damaged or unwritable cache costs only time.

An entry is a file named after its symbol: a SHA-256 digest of that name and of the rest, a line of JSON, and an
object file. The digest catches damage but not forgery, so an entry is run only if no other ordinary user could have
written it. Its time of modification is that of its last use.
"""

import contextlib
import hashlib
import json
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from anystride.core.process import warn_once

MOST_BYTES = 256 << 20
"""Beyond this, the entries that were used longest ago are dropped."""

_OURS = re.compile(r"\w+_[0-9a-f]{32}(\.[0-9a-f]+\.draft)?")  # The folder may hold other files too.
_UNUSABLE = OSError, RuntimeError  # the latter: no home folder
_room = 0
"""The bytes that may be written before the folder is measured again."""


@dataclass(frozen=True)
class Code:
    """One compiled function."""

    symbol: str
    """Its name, which ends in a digest of everything that its code depends on."""
    image: bytes
    callees: list[str]


def directory() -> Path:
    if named := os.environ.get("ANYSTRIDE_CACHE_DIR"):
        return Path(named).expanduser()
    import platformdirs  # which need not be installed if the directory is named

    return Path(platformdirs.user_cache_dir("anystride"))


def read(symbol: str) -> Code | None:
    try:
        folder = directory()
        with (folder / symbol).open("rb") as file:
            if not (_is_trusted(folder.stat(), folder) and _is_trusted(os.fstat(file.fileno()), folder)):
                return None
            entry = file.read()
    except _UNUSABLE:
        return None
    seal, content = entry[:32], entry[32:]
    if seal != _seal(symbol, content):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / symbol)
    header, _, image = content.partition(b"\n")
    return Code(symbol, image, json.loads(header))


def write(code: Code) -> None:
    content = json.dumps(code.callees).encode() + b"\n" + code.image
    with contextlib.suppress(*_UNUSABLE):
        folder = directory()
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700, parents=True)
            folder.chmod(0o755)  # whatever the umask, so that a cache that root has filled serves everyone
        if not _is_trusted(folder.stat(), folder):
            return
        draft = folder / f"{code.symbol}.{os.urandom(8).hex()}.draft"
        try:
            draft.touch(mode=0o600, exist_ok=False)
            size = draft.write_bytes(_seal(code.symbol, content) + content)
            draft.chmod(0o644)
            draft.replace(folder / code.symbol)
        finally:
            draft.unlink(missing_ok=True)
        _keep_within_bounds(folder, size)


def _seal(symbol: str, content: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + content).digest()


def _is_trusted(status: os.stat_result, folder: Path) -> bool:
    """Whether only this user and the superuser can write to a file or folder. Windows doesn't say."""
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if os.name != "posix" or (status.st_uid in (0, os.geteuid()) and not shared):
        return True
    warn_once(
        f"another user can write to anystride's kernel cache, {folder}, or to files in it, so kernels are compiled "
        "afresh. Set ANYSTRIDE_CACHE_DIR to a folder that is yours or root's, and that only its owner can write to"
    )
    return False


def _keep_within_bounds(folder: Path, written: int) -> None:
    """Other processes write too, so the folder is measured at the first write, and again every so often."""
    global _room
    _room -= written
    if _room >= 0:
        return
    _room, kept = MOST_BYTES // 16, 0
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):
            if _OURS.fullmatch(entry.name):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > MOST_BYTES - _room:
            Path(path).unlink(missing_ok=True)
