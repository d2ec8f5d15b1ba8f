"""Time anystride against its peers, and against the machine's ceilings."""

import argparse
import importlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import track

from anystride.jit.target import selected
from benchmarks import ceilings, report
from benchmarks.measure import measure_first_call, measure_row, measure_tenfold
from benchmarks.rows import Row

FAMILIES = ["dense", "attention", "contraction", "random_contractions", "pair", "folding", "ragged", "lazy", "scan"]
JOBS = ["jobs", "generation", "dmrg"]  # which download models, or compile with Numba
_QUICK_ROWS, _QUICK_ROUNDS, _ROUNDS = 2, 3, 11


def _run(name: str, part: str, rounds: int, quick: bool) -> dict[str, Any]:
    family = importlib.import_module(f"benchmarks.{name}").FAMILY
    chosen = [row for row in family.rows if part.lower() in row.name.lower()]
    if quick:
        chosen = [_quick(row) for row in (chosen if part else chosen[:_QUICK_ROWS])]
    machine = {
        "processor": llvm.get_host_cpu_name(),
        "threads": torch.get_num_threads(),
        "target": selected().name,
        "torch": torch.__version__,
        "peak": ceilings.peak(torch.float32),
        "bandwidth": ceilings.bandwidth(),
    }
    # The bar is redrawn between rows only: a thread that drew it would compete for the cores.
    rows = [figures for row in track(chosen, name, auto_refresh=False) for figures in measure_row(row, rounds)]
    tenfold = measure_tenfold(family.tenfold, min(rounds, 3)) if family.tenfold and family.tenfold[0] in chosen else []
    first_call = measure_first_call(family.first_call) if family.first_call and not quick else None
    run = {"machine": machine, "first_call": first_call, "rows": rows, "tenfold": tenfold}
    return run | {"summarised": True} if family.summarised else run


def _quick(row: Row) -> Row:
    """The row against its first peer alone, which needs no compiling, and in one layout."""
    first = next(iter(row.peers))
    return replace(row, peers={first: row.peers[first]}, peer_speedups={}, limit=None, taxed=False)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("family", nargs="?", choices=[*FAMILIES, *JOBS], help="the default is all of them")
    parser.add_argument("--rows", default="", metavar="TEXT", help="only the rows whose names contain this")
    parser.add_argument("--rounds", type=int, help=f"how often the contestants alternate; the default is {_ROUNDS}")
    parser.add_argument(
        "--quick", action="store_true", help="two rows of each kernel family, against one peer, in 3 rounds"
    )
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks.json"))
    parser.add_argument("--record", action="store_true", help="also replace these families' figures in the docs")
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = _QUICK_ROUNDS if arguments.quick else _ROUNDS
    if arguments.rounds < 1 or (arguments.record and (arguments.rows or arguments.quick)):
        parser.error("--rounds must be at least 1, and --record needs all rows")
    if selected().checked:
        parser.error("ANYSTRIDE_DEBUG is set, which makes kernels slow")

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler that measures memory is talkative
    torch.compiler.config.recompile_limit = 256  # or later rows' compiled peers would run eagerly
    names = [arguments.family] if arguments.family else FAMILIES if arguments.quick else [*FAMILIES, *JOBS]
    results = {name: _run(name, arguments.rows, arguments.rounds, arguments.quick) for name in names}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    Console().print(Markdown(report.markdown(results)))
    if arguments.record:
        recorded = report.DOCS / "benchmarks.json"
        results = (json.loads(recorded.read_text()) if recorded.exists() else {}) | results
        results = {name: results[name] for name in (*JOBS, *FAMILIES) if name in results}
        recorded.write_text(json.dumps(results, indent=1) + "\n")
        report.record(results)


main()
