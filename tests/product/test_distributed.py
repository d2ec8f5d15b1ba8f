"""Two gloo processes on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def test_every_sharding_and_wrapper(tmp_path):
    commands = [[sys.executable, "-m", "tests.product.shards", str(rank), str(tmp_path / "store")] for rank in range(2)]
    processes = [subprocess.Popen(x, cwd=ROOT, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE) for x in commands]
    try:
        outcomes = [json.loads(process.communicate(timeout=240)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    failures = [f"{name}: {failure}" for found in outcomes for name, failure in found.items() if failure]
    assert len(outcomes[0]) > 30 and not failures, "\n".join(failures)


def test_the_torchrun_example():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*launcher, *meeting, "examples/sharded_pairs.py", "--tokens", "17"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | ENVIRONMENT, text=True, timeout=240)
    assert "9 of 17 rows" in printed and float(printed.split()[-1]) < 1e-4
