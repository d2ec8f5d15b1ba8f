"""Calls that run wholly in machine code give what the Python steps do, and leave every other call to those."""

import gc
import sys
import weakref

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as stock

import anystride
from anystride import scaled_dot_product_attention as attention
from anystride.core import allocation
from anystride.core.layouts import dense
from anystride.jit import target as targets
from anystride.runtime import Program, program


@pytest.fixture(autouse=True)
def _unchecked():
    with targets.select(next(iter(targets.runnable().values()))):
        yield


@pytest.fixture
def in_python(monkeypatch, fresh_plans):
    """A list with an entry for each call whose steps Python took. A full cache would drop its traces midway."""
    calls, finder = [], program.finder
    monkeypatch.setattr(program, "finder", lambda *rules: calls.append(1) or finder(*rules))
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("threads", [1, 2])
def test_new_sizes_run_natively_with_the_same_bits(dtype, threads, in_python):
    torch.set_num_threads(threads)
    q, k, v = (torch.randn(2, 128, 8, 32).to(dtype).transpose(1, 2) for _ in range(3))
    for keys in range(128, 100, -1):
        operands = q[:, :, :3], k[:, :, :keys], v[:, :, :keys]
        with anystride.trace():
            expected = attention(*operands)
        in_python.clear()
        found = attention(*operands)
        assert not in_python and torch.equal(found, expected) and found.stride() == expected.stride()


@pytest.mark.parametrize("wanted", [(True, True), (False, True)])
@pytest.mark.parametrize("rows", [5, 1100])  # The larger result asks for huge pages.
def test_gradients_run_natively_with_the_same_bits(wanted, rows, in_python):
    operands = [torch.randn(shape).requires_grad_(w) for shape, w in zip([(rows, 9), (1000, 9)], wanted, strict=True)]
    leaves, grad = [x for x in operands if x.requires_grad], torch.randn(rows, 1000)

    def results():
        out = anystride.linear(*operands)
        return out, *torch.autograd.grad(out, leaves, grad)

    with anystride.trace():
        expected = results()
    in_python.clear()
    assert all(map(torch.equal, results(), expected)) and not in_python


def test_one_function_serves_every_rank_dtype_and_lazy_bit():
    for _ in range(2):
        for shape in [(5, 4), (2, 3, 1, 2, 1, 2, 5, 4), (3, 5, 4)]:
            for dtype in (torch.float32, torch.float64):
                x = torch.randn(shape, dtype=dtype)
                torch.testing.assert_close(attention(x, x, x), stock(x, x, x))
                torch.testing.assert_close(attention(x, x, torch._neg_view(x)), -stock(x, x, x))


def test_a_warm_call_still_checks_its_arguments():
    x = torch.randn(5, 4)
    for _ in range(2):
        attention(x, x, x, is_causal=1)
    with pytest.raises(TypeError, match="is_causal"):
        attention(x, x, x, is_causal=1.0)
    with pytest.raises(TypeError, match="key"):
        attention(x, 3, x, is_causal=1)
    with pytest.raises(TypeError, match="key"):
        attention(x, x.to_sparse(), x, is_causal=1)
    with pytest.raises(ValueError, match="key"):
        attention(x, x[:, :3], x, is_causal=1)
    freed = torch.randn(5, 4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        attention(x, freed, x, is_causal=1)


def test_a_warm_call_follows_the_thread_s_state():
    x = torch.randn(5, 4)
    for _ in range(2):
        attention(x, x, x)
    with torch.autocast("cpu"):
        assert attention(x, x, x).dtype == torch.bfloat16
    with torch.inference_mode():
        assert attention(x, x, x).is_inference()
    with anystride.use_backend("reference"), anystride.trace() as launches:
        attention(x, x, x)
    assert [launch.backend for launch in launches] == ["reference"]
    assert attention(x, x, x.clone().requires_grad_()).grad_fn is not None
    assert attention(*[x.to("meta")] * 3).is_meta


def test_no_reference_is_leaked_or_lost():
    x = torch.randn(5, 4)
    watched = x, torch.Tensor, torch.float32
    for _ in range(3):
        attention(x, x, x)
    gc.collect()
    before, blocks = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(2000):
        attention(x, x, x)
    assert list(map(sys.getrefcount, watched)) == before and sys.getallocatedblocks() < blocks + 500


def test_a_tuple_of_results_is_freed(in_python):
    tensors = [torch.randn(3)]
    pair = Program(lambda plan, given, _: (plan.empty(dense(given[0].shape, torch.float32)), None))
    allocation.tiles.reserve(0)
    pair(tensors)
    in_python.clear()
    made, nothing = pair(tensors)
    assert made.shape == (3,) and nothing is None and not in_python
    watched = weakref.ref(made)
    del made
    assert watched() is None


def test_a_tensor_with_no_memory_is_refused():
    with pytest.raises(RuntimeError, match="no memory of its own"):
        Program(lambda *_: None)([torch.eye(2).to_sparse()])
