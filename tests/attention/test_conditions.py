"""Memory, threads and processes."""

import concurrent.futures
import sys

import pytest
import torch

from anystride import scaled_dot_product_attention as attention
from tests.attention.cases import qkv, randn


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_length_16384_with_an_expanded_mask_needs_under_100_mb(python):
    """Measured on the whole process, so nothing can hide: scratch and compiled code count too."""
    grown = python(
        """
        import re, torch, anystride

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        torch.set_num_threads(2)
        q, k, v = (torch.randn(1, 1, 16384, 64, requires_grad=True) for _ in range(3))
        mask = (torch.rand(16384) > 0.1).expand(1, 1, 16384, 16384)
        before = peak()
        anystride.scaled_dot_product_attention(q, k, v, mask).sum().backward()
        print(peak() - before - 4 * q.nbytes)
        """,
        ANYSTRIDE_DEBUG="0",
    )
    assert int(grown) < 100e6


def run(operands):
    result = attention(**operands, is_causal=True)
    return result, *torch.autograd.grad(result, list(operands.values()), result)


@pytest.mark.parametrize("threads", [2, 5])
def test_shared_gradients_repeat_bit_for_bit(threads):
    torch.set_num_threads(threads)
    operands = qkv((7, 3), 200, 210, 32, 32, key_batch=(1, 1)) | {"bias": randn(200, 210)}
    first = run(operands)
    assert all(all(map(torch.equal, first, run(operands))) for _ in range(10))


def test_calls_from_many_python_threads():
    problems = [qkv((3,), 60 + n, 100 + 7 * n) for n in range(6)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = list(pool.map(run, problems * 5))
    torch.testing.assert_close(found, list(map(run, problems)) * 5)


def test_partial_results_first_needed_in_inference_mode():
    torch.set_num_threads(2)
    operands = qkv((), 1, 20_000, 64, 64)

    def in_a_new_thread():
        with torch.inference_mode():
            first = attention(**operands)
        return first, attention(**operands)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(*pool.submit(in_a_new_thread).result())


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_runs_on_several_threads(python):
    script = """
        import os, signal, torch, anystride
        torch.set_num_threads(2)
        x = torch.randn(4, 300, 16)
        expected = anystride.scaled_dot_product_attention(x, x, x).tolist()
        if not os.fork():
            signal.alarm(60)
            os._exit(anystride.scaled_dot_product_attention(x, x, x).tolist() != expected)
        print(os.wait()[1])
    """
    assert python(script) == "0"


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
def test_an_interrupt_ends_a_call_that_would_take_days(python):
    script = """
        import signal, torch, anystride
        x = torch.randn(1, 1)
        anystride.scaled_dot_product_attention(x, x, x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(1)
        try:
            anystride.scaled_dot_product_attention(x.expand(10**7, 1), x.expand(10**8, 1), x.expand(10**8, 1))
        except KeyboardInterrupt:
            print(anystride.scaled_dot_product_attention(x, x, x).item() == x.item())
    """
    assert python(script, ANYSTRIDE_DEBUG="0") == "True"
