"""The child process, which alone runs the user's code. It reports every step before taking it."""

import faulthandler
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

from anystride.cli.targets import Target, WrongCall
from anystride.testing.examination import Examination
from anystride.testing.findings import Verdict
from anystride.testing.options import Options


@dataclass(frozen=True)
class Loaded:
    title: str
    prelude: str
    """Source that defines `fn`, `args` and `kwargs`."""


@dataclass(frozen=True)
class Planned:
    names: list[str]
    cases: list[tuple[str, str]]
    """Each one's operand and layout."""
    opening: list[Verdict]
    notes: list[str]


@dataclass(frozen=True)
class Entering:
    """The operator is about to be called, and this is the verdict if nothing more is heard."""

    verdict: Verdict
    printed: int
    """The bytes of output so far."""


Message = Loaded | Planned | Entering | Verdict | WrongCall


def work(pipe: Connection, log: str, target: Target, options: Options, done: Sequence[Verdict]) -> None:
    """Send `Loaded`, `Planned`, and then a verdict for each case after those that are `done`."""
    _redirect_output(log)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        examination = _begin(pipe, target, options)
    except WrongCall as error:
        pipe.send(error)
        return
    for verdict in examination.verdicts(done):
        pipe.send(verdict)


def _begin(pipe: Connection, target: Target, options: Options) -> Examination:
    try:
        call, prelude = target.load(options.seed)
    except WrongCall:
        raise
    except Exception as error:
        raise WrongCall(f"loading {target} failed:\n{_users_traceback(error)}") from None
    pipe.send(Loaded(call.name, prelude))
    try:
        examination = Examination(call, options, lambda verdict: pipe.send(Entering(verdict, os.fstat(2).st_size)))
    except ValueError as error:
        raise WrongCall(f"{error}\n{_users_traceback(error.__cause__)}" if error.__cause__ else str(error)) from None
    cases = [(case.name, case.layout) for case in examination.cases]
    pipe.send(Planned(examination.names, cases, examination.opening, examination.notes))
    return examination


def _users_traceback(error: BaseException) -> str:
    """Without the frames of this package and of the import system that lead to the user's code."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(("anystride.", "importlib")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def _redirect_output(log: str) -> None:
    """Whatever the operator prints, even from C, must not get into the report. Its last words may explain a crash."""
    with open(log, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
    faulthandler.enable(all_threads=False)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
