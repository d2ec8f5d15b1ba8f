"""Run a program with some of anystride's adapters installed.

The program is a Python file, or a console script of this environment. It runs in this process, and its exit status is
passed on:

    anystride run --use boltz boltz predict input.yaml --accelerator cpu
    anystride run --use flash_attn --use transformers train.py --steps 100
"""

import argparse
import os
import runpy
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from anystride import compat
from anystride.runtime import program as programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --use ADAPTER [--use ADAPTER ...] PROGRAM [ARGUMENT ...]"
    parser.add_argument(
        "--use", action="append", required=True, choices=compat.ADAPTERS, help="an adapter; give it once for each"
    )
    parser.add_argument("line", nargs=argparse.REMAINDER, metavar="PROGRAM", help="and then its own arguments")


def run(arguments: argparse.Namespace) -> int:
    program, *rest = arguments.line or [""]
    if (path := _script(program)) is None:
        return _refuse(f"{program!r} is neither a .py file nor a console script. Give one, without `python` before it")
    # As Python would, and before the adapters import anything. Lightning starts its workers from these.
    sys.argv[:], sys.path[0] = [path, *rest], str(Path(path).resolve().parent)
    for name in arguments.use:
        try:
            compat.install(name)
        except ImportError as error:
            return _refuse(f"cannot use {name}: {error}")
    try:
        runpy.run_path(path, run_name="__main__")
    finally:
        if not programs.traces:
            print("anystride run: the program ran none of anystride's kernels in this process", file=sys.stderr)
    return 0


def _script(program: str) -> str | None:
    if program.endswith(".py"):
        return program if os.path.isfile(program) else None
    known = metadata.entry_points(group="console_scripts", name=Path(program).name)
    return (shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)) if known else None


def _refuse(reason: str) -> int:
    print(f"anystride run: {reason}", file=sys.stderr)
    return 2
