import concurrent.futures

import pytest
import torch

import anystride
from anystride.core import backends, process


def attend(**options):
    x = torch.randn(5, 4, requires_grad=True)
    return anystride.scaled_dot_product_attention(x, x, x, **options).sum()


@pytest.mark.parametrize(("first", "later"), [("cpu", "reference"), ("reference", "cpu")])
def test_backward_runs_where_forward_ran(first, later):
    with anystride.trace() as launches:
        with anystride.use_backend(first):
            loss = attend()
        with anystride.use_backend(later):
            loss.backward()
    assert [launch.backend for launch in launches] == [first, first]


def test_the_argument_beats_the_default_which_nests_and_belongs_to_its_thread():
    with anystride.trace() as launches:
        with anystride.use_backend("reference"), concurrent.futures.ThreadPoolExecutor(1) as pool:
            attend(backend="cpu")
            pool.submit(attend).result()
            with pytest.raises(KeyError), anystride.use_backend(None):
                attend()
                raise KeyError
            attend()
        attend()
    assert [launch.backend for launch in launches] == ["cpu", "cpu", "cpu", "reference", "cpu"]


def test_an_unknown_default():
    with pytest.raises(ValueError, match="backend is 'fast'"), anystride.use_backend("fast"):
        pass


def test_a_fallback_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(process, "_warned", set())
    monkeypatch.setattr(backends, "_against_triton", lambda *_: "this GPU is too old")
    assert [backends.choose(None, torch.device(x)) for x in ("cuda", "cuda")] == ["reference"] * 2
    assert ["this GPU is too old" in str(warning.message) for warning in recwarn] == [True]


def test_a_named_back_end_does_not_fall_back():
    with pytest.raises(RuntimeError, match="the operands are on cuda"):
        backends.choose("cpu", torch.device("cuda"))
    with pytest.raises(RuntimeError, match="'triton', which cannot run this call"):
        backends.choose("triton", torch.device("mps"))


def test_triton_takes_cpu_tensors_only_under_its_interpreter(python):
    script = """
        import sys, torch, anystride
        assert "triton" not in sys.modules
        for _ in range(2):
            try:
                anystride.einsum("i->", torch.ones(3), backend="triton")
            except RuntimeError as error:
                print(error)
            sys.modules["triton"] = None
            anystride.core.backends._against_triton.cache_clear()
    """
    pytest.importorskip("triton")
    first, second = python(script, TRITON_INTERPRET="0").splitlines()
    assert "TRITON_INTERPRET is not 1" in first and "Triton is not installed" in second


def test_traces_nest_and_count_the_references_copies():
    x = torch.randn(5, 4).bfloat16()
    with anystride.trace() as outer:
        attend()
        with anystride.trace() as inner:
            anystride.scaled_dot_product_attention(x, x, x, backend="reference")
    attend()
    assert [launch.copied for launch in outer] == [0, 3 * 20 * 4] and inner == outer[1:]


def test_a_device_with_no_kernels_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(process, "_warned", set())
    assert [backends.choose(None, torch.device(name)) for name in ("mps", "mps", "meta")] == ["reference"] * 3
    assert backends.choose("reference", torch.device("xpu")) == "reference"
    (warning,) = recwarn
    assert "mps tensors" in str(warning.message) and "quadratic memory" in str(warning.message)
