"""Run a program with some of anystride's adapters installed.

The program is a Python file, or a console script of this environment. It runs in this process, and its exit status is
passed on:

    anystride run --use boltz boltz predict input.yaml --accelerator cpu
    anystride run --use flash_attn --use transformers train.py --steps 100
"""

import argparse
import os
import runpy
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from anystride import compat
from anystride.runtime import program as programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--use", action="append", required=True, choices=compat.ADAPTERS, help="an adapter; give it once for each"
    )
    parser.add_argument("program", help="a Python file or a console script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")


def run(arguments: argparse.Namespace) -> int:
    start = _entry_of(arguments.program)
    if start is None:
        print(f"anystride run: {arguments.program} is neither a file nor a console script", file=sys.stderr)
        return 2
    for name in arguments.use:
        try:
            compat.install(name)
        except ImportError as error:
            print(f"anystride run: cannot use {name}: {error}", file=sys.stderr)
            return 2
    sys.argv[:] = arguments.program, *arguments.arguments
    try:
        sys.exit(start())
    finally:
        if not programs.traces:
            print("anystride run: the program ran none of anystride's kernels in this process", file=sys.stderr)


def _entry_of(program: str) -> Callable[[], Any] | None:
    """A file that is not Python's, or a folder, may have a console script's name."""
    scripts = metadata.entry_points(group="console_scripts", name=program)
    if scripts:
        return lambda: scripts[program].load()()
    return partial(_run_file, program) if os.path.isfile(program) else None


def _run_file(path: str) -> None:
    sys.path.insert(0, str(Path(path).resolve().parent))
    runpy.run_path(path, run_name="__main__")
