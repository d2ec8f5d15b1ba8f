"""Running a check in child processes: when one crashes or hangs, that is a finding, and the next takes over."""

import multiprocessing.connection
import signal
import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anystride.cli.targets import Target, WrongCall
from anystride.cli.worker import Entering, Loaded, Message, Planned, work
from anystride.testing.findings import Problem, Verdict
from anystride.testing.options import Options
from anystride.testing.report import Report

Show = Callable[[int, int | None, str], None]
"""Takes the number of cases done, their total once it is known, and what is being run."""

_LEAST_SECONDS_TO_LOAD = 600


@dataclass(frozen=True)
class _Death:
    problem: Problem
    detail: str


def supervise(target: Target, options: Options, timeout: float, show: Show) -> Report:
    """`timeout` is for each call of the operator, forward or backward. Raises WrongCall."""
    loaded: Loaded | None = None
    plan: Planned | None = None
    done: list[Verdict] = []
    while plan is None or len(done) < len(plan.cases):
        pending: Verdict | None = None
        planned = False
        with closing(_child(target, options, done, timeout)) as messages:
            for message in messages:
                match message:
                    case WrongCall():
                        raise message
                    case Loaded():
                        loaded = message
                    case Planned():
                        if plan and plan.cases != message.cases:
                            raise WrongCall(f"{target} made other arguments in a new process, but must make the same")
                        plan, planned, pending = plan or message, True, None
                    case Entering():
                        pending = message.verdict
                        show(len(done), len(plan.cases) if plan else None, f"{pending.name}, {pending.layout}")
                    case Verdict():
                        done.append(message)
                        pending = None
                    case _Death():
                        if pending is None or loaded is None:
                            raise WrongCall(f"{target} stopped outside a call of its operator: {message.detail}")
                        done.append(_amended(pending, problem=message.problem, detail=message.detail))
                        if not planned:
                            note = "The contiguous call did not return, so the check could not go on."
                            return _report(loaded, plan or Planned([], [], [], []), done, note)
                if plan and len(done) == len(plan.cases):
                    break
    assert loaded
    return _report(loaded, plan, done)


def _amended(verdict: Verdict, **changes: Any) -> Verdict:
    """With these changes to its failure, if it has one."""
    return replace(verdict, failure=verdict.failure and replace(verdict.failure, **changes))


def _report(loaded: Loaded, plan: Planned, done: list[Verdict], *notes: str) -> Report:
    def standing_alone(verdict: Verdict) -> Verdict:
        if verdict.failure is None:
            return verdict
        (ours, body), (theirs, setup) = verdict.failure.reproducer.split("\n\n", 1), loaded.prelude.split("\n\n", 1)
        imports = "\n".join(dict.fromkeys([*theirs.splitlines(), *ours.splitlines()]))
        return _amended(verdict, reproducer=f"{imports}\n\n{setup}\n\n{body}")

    return Report(loaded.title, plan.names, map(standing_alone, [*plan.opening, *done]), [*plan.notes, *notes])


def _child(
    target: Target, options: Options, done: list[Verdict], timeout: float
) -> Generator[Message | _Death, None, None]:
    """Start a worker, and give what it says, and last how it died. It does not outlive the iterator."""
    context = _context()
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="anystride-") as folder, receiver:
        log = Path(folder, "output")
        log.touch()
        process = context.Process(target=work, args=(sender, str(log), target, options, list(done)))
        with sender:
            process.start()
        try:
            patience, start = max(timeout, _LEAST_SECONDS_TO_LOAD), 0
            # The sentinel tells of a death even if a process that the operator started still holds the pipe.
            while ready := multiprocessing.connection.wait([receiver, process.sentinel], patience):
                try:
                    message = receiver.recv() if receiver.poll() else None
                except (EOFError, OSError):
                    message = None
                if message is None:
                    process.join(timeout)
                    break
                if isinstance(message, Entering):
                    patience, start = timeout, message.printed
                else:
                    patience = max(timeout, _LEAST_SECONDS_TO_LOAD)
                yield message
            words = _last_words(log, start)
            if ready and process.exitcode is not None:
                yield _Death("crash", _cause(process.exitcode) + words)
            else:
                yield _Death("hang", f"no answer within {patience:g} s{words}")
        finally:
            process.kill()
            process.join()


def _context() -> Any:
    """A fork server has imported PyTorch, but started no threads and no GPU, so a new worker is quick and clean."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["anystride.cli.worker"])
    return context


def _cause(status: int) -> str:
    if status >= 0:
        return f"the process exited with status {status}"
    names = {x.value: x.name for x in signal.Signals}
    return f"the process was killed by {names.get(-status, f'signal {-status}')}"


def _last_words(log: Path, start: int) -> str:
    """The end of what the fatal call printed, and the line of Python that it was in."""
    with log.open("rb") as file:
        file.seek(start)
        printed, _, dump = file.read().decode(errors="replace").partition("Fatal Python error")
    frames = [line.strip() for line in dump.splitlines() if line.startswith("  File ")]
    return "".join(f"\n{line[:200]}" for line in [*printed.strip().splitlines()[-3:], *frames[:1]])
