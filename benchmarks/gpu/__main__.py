"""Time the Triton back end on a GPU, in bfloat16 and with backward: `python -m benchmarks.gpu`.

Each figure is appended to the output as it comes, so a run that is cut short keeps what it has.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy
import torch

from benchmarks.gpu import tiles, workers
from benchmarks.gpu.entries import Entry
from benchmarks.gpu.rows import OURS, ROWS

Results = Sequence[tuple[Entry, dict[str, Any]]]
_DISAGREES = "ITS VALUES DIFFER FROM OURS"


def _agree(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> bool:
    """Some gradients are sums that cancel to nothing, so each may also be off by a little of the largest."""
    sizes, errors = (numpy.linalg.norm(x, axis=1) for x in (theirs, numpy.subtract(ours, theirs)))
    return bool((errors <= 0.05 * sizes + 2e-3 * sizes.max()).all())


def report(row: str, results: Results) -> Iterator[str]:
    ours = next(figures for entry, figures in results if entry.contestant == OURS and not entry.tiles)
    if "error" in ours:
        yield f"{row}: FAILED ({ours['error']})"
        return
    yield f"{row}: {ours['seconds'] * 1e3:.3f} ms, host {ours['host'] * 1e3:.3f} ms; target {ROWS[row].target}×"
    for entry, figures in results:
        if "error" in figures or not _agree(ours["samples"], figures["samples"]):
            yield f"  {entry.contestant}: {figures.get('error', _DISAGREES)}"
        elif entry.contestant != OURS:
            yield f"  {figures['seconds'] / ours['seconds']:.2f}× {entry.contestant}"
    for kernel, seconds in ours["kernels"].items():
        tried = [
            (sum(x["kernels"][kernel]), *entry.tiles[kernel].values())
            for entry, x in results
            if kernel in entry.tiles and kernel in x.get("kernels", ())
        ]
        if sum(seconds) > 0.02 * ours["seconds"]:
            best = f"; best tried {min(tried)[0] * 1e3:.3f} ms with {min(tried)[1:]}" if tried else ""
            yield f"    {kernel}: {sum(seconds) * 1e3:.3f} ms{best}"


def run(entries: Sequence[Entry], seconds: float, output: Path) -> bool:
    """Whether all of ours ran, and agreed with their peers."""
    output.parent.mkdir(parents=True, exist_ok=True)
    results = []
    with output.open("w", buffering=1) as file:
        for entry, figures in workers.measured(entries, seconds):
            results.append((entry, figures))
            print(json.dumps(asdict(entry) | {k: x for k, x in figures.items() if k != "samples"}), file=file)
    rows = dict.fromkeys(entry.row for entry in entries)
    text = "\n".join(line for row in rows for line in report(row, [x for x in results if x[0].row == row]))
    print(text)
    return "FAILED" not in text and _DISAGREES not in text


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], metavar="TEXT", help="only rows whose names contain one")
    parser.add_argument("--tiles", action="store_true", help="also try other tilings of each kernel")
    parser.add_argument("--seconds", type=float, default=180, help="after which nothing more is compiled")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.jsonl"))
    parser.add_argument("--rehearse", type=int, metavar="N", help="on CPU tensors, with lengths divided by N")
    arguments = parser.parse_args()
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # The usual check cannot be followed by a fork.
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.set_num_threads(1)
    place = {"device": "cpu", "shrink": arguments.rehearse} if arguments.rehearse else {}
    ours = [Entry(row, **place) for row in ROWS if any(x.lower() in row.lower() for x in arguments.rows)]
    peers = [replace(entry, contestant=peer) for entry in ours for peer in ROWS[entry.row].peers]
    searched = [replace(entry, tiles=x) for x in tiles.trials() for entry in ours] if arguments.tiles else []
    raise SystemExit(not run([*ours, *peers, *searched], arguments.seconds, arguments.output))


if __name__ == "__main__":
    main()
