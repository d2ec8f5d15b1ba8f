"""Running one function on several threads at once."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from anystride.core import process
from anystride.jit import compiler
from anystride.jit.foreign import address_of, builtin, call, callback
from anystride.jit.routine import call_at
from anystride.jit.values import Value, where
from anystride.jit.views import View


def _without_lock(address: Value, *numbers: Value) -> None:
    """Call a function with three integers and a zero, while other Python threads run."""
    state = call("PyEval_SaveThread")
    call_at(address, *numbers, 0)
    call("PyEval_RestoreThread", state)


def _invoke(none: Value, arguments: View) -> Value:
    _without_lock(*[call("PyLong_AsLongLong", arguments.get(n)) for n in range(4)])
    call("Py_IncRef", none)
    return none


def run_natively(entry: Value, argument: Value, threads: Value, parallel: Value) -> None:
    """`run`, from generated code, in a process that has a pool."""
    alone = threads == 1
    _without_lock(where(alone, entry, parallel), where(alone, argument, entry), argument, threads)


@functools.cache
def _invoker() -> Callable[[int, int, int, int], Any]:
    return builtin(_invoke)


def _task(thread: Value, bound: Value, entry: Value, argument: Value) -> None:
    call_at(entry, argument)


def _fork(entry: Value, argument: Value, threads: Value) -> None:
    """`GOMP_parallel`, for Intel's library on Windows, which lacks it."""
    call("__kmpc_push_num_threads", 0, call("__kmpc_global_thread_num", 0), threads)
    call("__kmpc_fork_call", 0, 2, address_of(callback(_task)), entry, argument)


@functools.cache
def openmp() -> int | None:
    """The way into PyTorch's own pool. A second pool would fight its spinning workers for the cores."""
    with contextlib.suppress(LookupError):
        return compiler.c_function("GOMP_parallel")
    with contextlib.suppress(LookupError):
        return compiler.link(callback(_fork))
    return None


def has_pool() -> bool:
    return not process.forked and openmp() is not None


def run(entry: int, argument: int, threads: int) -> None:
    """Call `entry(argument)` on up to `threads` threads, without the interpreter lock, and wait for all of them."""
    if threads == 1:
        _invoker()(entry, argument, 0, 0)
    elif not process.forked and (parallel := openmp()):  # a forked child would hang in the pool that it inherited
        _invoker()(parallel, entry, argument, threads)
    else:
        _run_on_plain_threads(functools.partial(_invoker(), entry, argument, 0, 0), threads)


def _run_on_plain_threads(entry: Callable[[], None], threads: int) -> None:
    # A helper works only while it holds its lock, and only until `done`. So once each lock has been taken here, no
    # helper can touch the launch's memory, even if Ctrl-C came between starting it and noting that.
    locks, done = [threading.RLock() for _ in range(threads - 1)], threading.Event()

    def work(lock: threading.RLock) -> None:
        with lock:
            if not done.is_set():
                entry()

    try:
        for lock in locks:
            threading.Thread(target=work, args=(lock,), daemon=True).start()
        entry()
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
