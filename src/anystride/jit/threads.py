"""Running one function on several threads at once."""

import ctypes
import functools
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from anystride.core import process

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The way into PyTorch's own pool. A second pool would fight its spinning workers for the cores."""
    for path in Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"):
        try:  # The search covers what this library links against, whichever OpenMP that is.
            parallel = ctypes.CDLL(str(path)).GOMP_parallel
        except (OSError, AttributeError):
            continue
        parallel.argtypes, parallel.restype = [Entry, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
        return parallel
    return None


def has_pool() -> bool:
    return not process.forked and _openmp() is not None


def run(entry: Callable[[int], None], argument: int, threads: int) -> None:
    """Call `entry(argument)` on up to `threads` threads, without the interpreter lock, and wait for all of them."""
    if threads == 1:
        entry(argument)
    elif not process.forked and (parallel := _openmp()):  # a forked child would hang in the pool that it inherited
        parallel(entry, argument, threads, 0)
    else:
        _run_on_plain_threads(entry, argument, threads)


def _run_on_plain_threads(entry: Callable[[int], None], argument: int, threads: int) -> None:
    # A helper works only while it holds its lock, and only until `done`. So once each lock has been taken here, no
    # helper can touch the launch's memory, even if Ctrl-C came between starting it and noting that.
    locks, done = [threading.RLock() for _ in range(threads - 1)], threading.Event()

    def work(lock: threading.RLock) -> None:
        with lock:
            if not done.is_set():
                entry(argument)

    try:
        for lock in locks:
            threading.Thread(target=work, args=(lock,), daemon=True).start()
        entry(argument)
    finally:
        interrupted = None
        while locks:
            try:
                done.set()
                with locks[-1]:
                    locks.pop()
            except BaseException as error:
                interrupted = error
        if interrupted:
            raise interrupted
