"""The `anystride` command.

A subcommand is a module in `COMMANDS`. It has `add_arguments(parser)`, and `run(arguments)`, which returns the exit
status. The first line of its docstring is its help.
"""

import argparse
import sys
from collections.abc import Sequence

import anystride
from anystride.cli import check, doctor, run

COMMANDS = {"check": check, "doctor": doctor, "run": run}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="anystride", description=anystride.__doc__)
    parser.add_argument("--version", action="version", version=f"anystride {anystride.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        formatter = argparse.RawDescriptionHelpFormatter
        module.add_arguments(
            commands.add_parser(name, help=summary, description=module.__doc__, formatter_class=formatter)
        )
    arguments = parser.parse_args(argv)
    try:
        status: int = COMMANDS[arguments.command].run(arguments)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return status
