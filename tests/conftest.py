import dataclasses
import gc
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import textwrap

import numpy
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from anystride.jit import target as targets
from anystride.routing import calls
from anystride.runtime import program

os.environ.setdefault("ANYSTRIDE_DEBUG", "1")  # every access of every kernel is checked against its bounds
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    phases=[Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _targets():
    """All that this processor runs, with checks; the one it would choose, without; and the others' register shapes.

    LLVM splits a vector that is too long for the processor, so a shape that it lacks still runs our code for it.
    """
    widest = next(iter(targets.runnable().values()))
    found = {name: dataclasses.replace(target, checked=True) for name, target in targets.runnable().items()}
    for name, target in targets.TARGETS.items():
        if name not in found:
            shape = {"vector_bytes": target.vector_bytes, "registers": target.registers, "pairs_bfloat16": False}
            found[f"{name}-shaped"] = dataclasses.replace(widest, checked=True, **shape)
    return {**found, "unchecked": widest}


TARGETS = _targets()


@pytest.fixture(params=TARGETS)
def target(request):
    with targets.select(TARGETS[request.param]):
        yield TARGETS[request.param]


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Each run starts with an empty cache, which its workers share."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ.setdefault("ANYSTRIDE_CACHE_DIR", str(base / "kernels"))


@pytest.fixture(autouse=True, scope="session")
def _products_round_alike_everywhere():
    """Triton's interpreter multiplies with NumPy's BLAS. On some processors its rounding depends on an element's place
    in the tile, which a GPU's does not. Products that are formed in float64 round to the same float32 in every place.
    """
    matmul = numpy.matmul

    def widened(*operands, dtype=None, **options):
        if dtype != numpy.float32:
            return matmul(*operands, dtype=dtype, **options)
        return matmul(*operands, dtype=numpy.float64, **options).astype(dtype)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numpy, "matmul", widened)
        yield


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
            importlib.import_module("tests.interpreter").quicken(patch)
        yield


@pytest.fixture(autouse=True)
def _same_start():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fresh_plans():
    """For a test that changes a constant on which plans depend."""
    program.forget()
    yield
    program.forget()


@pytest.fixture
def routed_whatever_the_speed(monkeypatch):
    """`patch` and `accelerate` take every call that they can, however small, on any processor."""
    monkeypatch.setattr(calls, "SLOWER", frozenset())
    monkeypatch.setattr(calls, "_LEAST_WORK", (0, 0))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def python():
    """Run a script in a new process, with these environment variables, and return what it printed."""

    def run(script, **environment):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


_LEAST_TORCH = {
    "fresh_compiler|test_export": "2.11",  # Older compilers cannot trace all of our Python.
    "save_on_cpu|saved_tensor_hooks|test_jit_trace_does_not_freeze": "2.8",
    r"routed_or_left_alone\[ragged_product": "2.10",
}


def pytest_collection_modifyitems(items):
    """Skip what needs Triton, which exists only for Linux, or a later PyTorch."""
    needs = {pattern: f"PyTorch {least}" for pattern, least in _LEAST_TORCH.items() if torch.__version__ < least}
    needs |= {} if importlib.util.find_spec("triton") else {r"[\[-]triton[\]-]": "Triton"}
    for item, (pattern, missing) in itertools.product(items, needs.items()):
        if re.search(pattern, " ".join([item.name, *getattr(item, "fixturenames", ())])):
            item.add_marker(pytest.mark.skip(reason=f"it needs {missing}"))


def pytest_collection_finish():
    """The garbage collector need not walk all the libraries that the tests have imported, again and again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()
