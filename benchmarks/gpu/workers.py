"""Preparing entries in many processes at once, and then timing them one at a time.

Compiling takes far longer than timing. An entry that raises is reported. One that crashes or hangs loses only the
entries of its own process.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.gpu.entries import Entry

_LONGEST_TIMING = 20  # seconds


def measured(entries: Sequence[Entry], seconds: float) -> Iterator[tuple[Entry, dict[str, Any]]]:
    """Each entry with its figures or its "error". Those that are not prepared after so many seconds are left out.

    The caller must not have used the GPU yet, since the workers are forked.
    """
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    taken, workers, missing = context.Value("i", 0), [], set(range(len(entries)))
    for _ in range(min(len(entries), os.cpu_count() or 1, 16)):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(entries, taken, deadline, theirs))
        process.start()
        theirs.close()
        workers.append((process, ours))
    try:
        for process, pipe in workers:
            if not _received(pipe, deadline + _LONGEST_TIMING - time.monotonic()):
                process.kill()
                process.join()
        for process, pipe in workers:
            if not process.is_alive():
                continue
            pipe.send("go")
            while (message := _received(pipe, _LONGEST_TIMING)) not in (None, "done"):
                missing.remove(message[0])
                yield entries[message[0]], message[1]
            process.kill()
    finally:
        for process, _ in workers:
            process.kill()
    for number in sorted(missing):
        yield entries[number], {"error": "its process crashed, or time ran out"}


def _received(pipe: Connection, seconds: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else None
    except EOFError:
        return None


def _work(entries: Sequence[Entry], taken: Any, deadline: float, pipe: Connection) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    signal.signal(signal.SIGALRM, _interrupt)
    signal.alarm(int(deadline - time.monotonic()) + _LONGEST_TIMING // 2)
    prepared = {}
    while time.monotonic() < deadline:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(entries):
            break
        prepared[number] = _tried(entries[number].prepare)
    signal.alarm(0)
    pipe.send("ready")
    pipe.recv()
    for number, measure in prepared.items():
        pipe.send((number, _tried(measure) if callable(measure) else measure))
    pipe.send("done")


def _interrupt(*_: object) -> None:
    raise TimeoutError("it was still compiling when time ran out")


def _tried(function: Any) -> Any:
    try:
        return function()
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0], "traceback": traceback.format_exc()}
