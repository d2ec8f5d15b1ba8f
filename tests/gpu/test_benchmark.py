"""The GPU's benchmark, rehearsed under the interpreter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the benchmark itself runs here")


def test_a_rehearsal(tmp_path):
    options = ["--rehearse", "128", "--rows", "adb", "--tiles", "--output", tmp_path / "figures"]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", *options], cwd=Path(__file__).parents[2])
    figures = list(map(json.loads, (tmp_path / "figures").read_text().splitlines()))
    assert b"eager" in printed and len(figures) > 2 and all(x["seconds"] > 0 for x in figures)


def test_an_entry_that_raises_costs_no_other(python):
    script = """
        from benchmarks.gpu import workers
        from benchmarks.gpu.entries import Entry

        entries = [Entry("adb,cd->cba", how, device="cpu", shrink=128) for how in ("absent", "absent", "eager")]
        print(sorted(x.get("error", "timed") for _, x in workers.measured(entries, 60)))
    """
    assert python(script) == str(["KeyError: 'absent'"] * 2 + ["timed"])
