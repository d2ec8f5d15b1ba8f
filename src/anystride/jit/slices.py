"""Running a long launch in slices of time, since Python answers Ctrl-C only between them.

Each thread looks at the clock between programs. When the time is up it leaves a bookmark, and the next slice goes on
from there with the same scratch. The programs and their order within a task are those of a launch in one piece, so no
result depends on where a slice ends.
"""

import enum
import functools
import os
import time
from array import array
from collections.abc import Callable

import torch

from anystride.jit import compiler
from anystride.jit.foreign import call, callback
from anystride.jit.values import Value
from anystride.jit.views import local

NANOSECONDS = 500_000_000
"""The length of a slice."""

Bookmark = enum.IntEnum("Bookmark", "TASK STOP_TASK STEP PAUSED UNTIL_LOOK BEGAN LENGTH", start=0)
"""A thread's place in the tasks that it has claimed, and the programs that it may run before it looks at the clock."""
BOOKMARK_WORDS = 16  # so that two threads' share no cache line

_CLOCK, _UTC = "_timespec64_get" if os.name == "nt" else "timespec_get", 1


def _look(address: Value) -> None:
    """Pause the thread with this bookmark if its time is up, or if the clock has been set back."""
    now = local(torch.int64, 2)
    bookmark = now.elsewhere(address)
    call(_CLOCK, now.address, _UTC, returns=torch.int32)
    nanoseconds = now.get(1).to(torch.int32).to(torch.int64)  # which has only 32 bits on Windows
    elapsed = now.get(0) * 10**9 + nanoseconds - bookmark.get(Bookmark.BEGAN)
    bookmark.set(Bookmark.PAUSED, ((elapsed >= bookmark.get(Bookmark.LENGTH)) | (elapsed < 0)).to(torch.int64))


@functools.cache
def clock() -> int:
    """The address of the function by which a thread looks at the clock."""
    return compiler.link(callback(_look))


def run(threads: int, run_slice: Callable[[int], None]) -> None:
    """Call `run_slice` with the address of the threads' bookmarks, until none has paused."""
    bookmarks = array("q", [0]) * (threads * BOOKMARK_WORDS)
    while True:
        for word, number in ((Bookmark.PAUSED, 0), (Bookmark.BEGAN, time.time_ns()), (Bookmark.LENGTH, NANOSECONDS)):
            bookmarks[word::BOOKMARK_WORDS] = array("q", [number]) * threads
        run_slice(bookmarks.buffer_info()[0])
        if not any(bookmarks[Bookmark.PAUSED :: BOOKMARK_WORDS]):
            return
