"""Check an operator on every memory layout.

The target is a function of no arguments that returns the operator and its arguments:

    def attention():
        q, k, v = (torch.randn(2, 3, 7, 8, requires_grad=True) for _ in range(3))
        return F.scaled_dot_product_attention, (q, k, v), {"is_causal": True}

It runs in a child process, so a crash or a hang is a finding like any other.
The exit status is 0 if nothing is found, 1 for findings, and 2 for a wrong call.
"""

import argparse
import json
import math
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from anystride.cli.supervisor import supervise
from anystride.cli.targets import Target, WrongCall
from anystride.testing.options import Options
from anystride.testing.report import MARKS, Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", help="module:function, or path/to/file.py:function")
    add("--json", action="store_true", help="print the report as JSON")
    add("--measure", action="store_true", help="also measure each layout's time and memory against contiguous")
    add("--operand", action="append", type=_operand, help="vary only this position or name; may be repeated")
    add("--layout", action="append", help="try only this layout; may be repeated")
    add("--skip", action="append", metavar="LAYOUT", help="leave this layout out; may be repeated")
    add("--in-place", action="append", type=_operand, metavar="OPERAND", help="an argument that is meant to be written")
    add("--tolerance", type=float, help="the relative error to allow, in place of each dtype's own")
    add("--seed", type=int, default=0, help="for the target, the gradients and the operator's draws (default: 0)")
    add("--timeout", type=_seconds, default=60.0, metavar="SECONDS", help="after which a call has hung (default: 60)")


def run(arguments: argparse.Namespace) -> int:
    try:
        report = _check(Target.parse(arguments.target), _options(arguments), arguments.timeout)
    except WrongCall as error:
        print(f"anystride check: error: {error}", file=sys.stderr)
        if arguments.json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        return 2
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        Console().print(_coloured(report), soft_wrap=True)
    return 0 if report.ok else 1


def _options(arguments: argparse.Namespace) -> Options:
    try:
        return Options(
            operands=arguments.operand,
            layouts=arguments.layout,
            skip=arguments.skip or (),
            in_place=arguments.in_place or (),
            tolerance=arguments.tolerance,
            seed=arguments.seed,
            measure=arguments.measure,
        )
    except ValueError as error:
        raise WrongCall(str(error)) from error


def _check(target: Target, options: Options, timeout: float) -> Report:
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(f"loading {target}", total=None)

        def show(done: int, total: int | None, doing: str) -> None:
            progress.update(task, completed=done, total=total, description=doing)

        return supervise(target, options, timeout, show)


def _coloured(report: Report) -> Text:
    text = Text(str(report))
    text.highlight_regex(r"\A.*", "bold green" if report.ok else "bold red")
    text.highlight_regex(r"(?m)(?<=  )ok(?=  |$)", "green")
    text.highlight_regex(r"(?m)(?<=  )(skipped|-)(?=  |$)", "dim")
    text.highlight_regex(rf"(?<=  )({'|'.join(MARKS.values())})( backward)?\b", "bold red")
    text.highlight_regex(r"(?m)^\S.* in (forward|backward)$", "bold")
    return text


def _operand(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"got {text!r}, but expected a number of seconds above 0 and up to 1000000")
    return seconds
