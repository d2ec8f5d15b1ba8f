"""Machine code on disk. A missing, damaged or unwritable cache costs only time.

An entry is a file named after its symbol: a SHA-256 digest of that name and of the rest, a line of JSON, and an
object file.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Code:
    """One compiled function."""

    symbol: str
    """Its name, which ends in a digest of everything that its code depends on."""
    image: bytes
    callees: list[str]
    slots: dict[str, int]


def directory() -> Path:
    if named := os.environ.get("ANYSTRIDE_CACHE_DIR"):
        return Path(named).expanduser()
    import platformdirs  # which a GPU can do without

    return Path(platformdirs.user_cache_dir("anystride"))


def _seal(symbol: str, content: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + content).digest()


def read(symbol: str) -> Code | None:
    try:
        entry = (directory() / symbol).read_bytes()
    except (OSError, RuntimeError):  # the latter: no home folder
        return None
    seal, content = entry[:32], entry[32:]
    if seal != _seal(symbol, content):
        return None
    header, _, image = content.partition(b"\n")
    return Code(symbol, image, **json.loads(header))


def write(code: Code) -> None:
    content = json.dumps({"callees": code.callees, "slots": code.slots}).encode() + b"\n" + code.image
    with contextlib.suppress(OSError, RuntimeError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".draft")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_seal(code.symbol, content) + content)
            os.replace(draft, folder / code.symbol)
        finally:
            Path(draft).unlink(missing_ok=True)
