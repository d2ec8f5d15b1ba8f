"""Every family under hard conditions."""

import concurrent.futures
import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import anystride
from tests.product.operators import OPERATORS, differentiated

FAMILIES = ["attention", "einsum", "triangle_multiplicative_update", "segment_matmul", "lazy_sum"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, mprotect or /proc")


def error_of(name, n=7):
    """Against the reference, with backward."""
    operands = OPERATORS[name].operands(n)
    found = differentiated(OPERATORS[name].function, operands)
    with anystride.use_backend("reference"):
        expected = differentiated(OPERATORS[name].function, operands)
    return max((a - b).abs().max().item() for a, b in zip(found, expected, strict=True))


def in_a_process(script, **environment):
    command = [sys.executable, "-c", f"from tests.product.test_conditions import *\n{script}"]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def output_of(process):
    try:
        printed = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return printed.split()


def test_calls_from_many_python_threads():
    calls = [(case.function, case.operands(n)) for case in OPERATORS.values() for n in (5, 9)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda call: differentiated(*call), calls * 4))
    assert_close(found, [differentiated(*call) for call in calls] * 4, rtol=0, atol=0)


class Errors(torch.utils.data.Dataset):
    def __len__(self):
        return len(FAMILIES)

    def __getitem__(self, number):
        return error_of(FAMILIES[number])


@linux
def test_data_loader_workers_forked_and_spawned():
    """They are forked once before anystride's first call, and once after its threads have run."""
    script = """
def errors(method):
    print(max(torch.utils.data.DataLoader(Errors(), num_workers=2, multiprocessing_context=method, timeout=200)).item())
torch.set_num_threads(2)
errors("fork")
x = torch.randn(4, 300, 16)
anystride.scaled_dot_product_attention(x, x, x)
errors("fork"), errors("spawn")
"""
    assert [float(x) < 1e-10 for x in output_of(in_a_process(script))] == [True] * 3


@linux
def test_a_child_forked_before_the_first_call_avoids_the_pool_it_inherited():
    script = """
import signal
torch.set_num_threads(2)
x = torch.randn(4, 300, 16)
(torch.ones(1 << 20) + 1).sum()
if not os.fork():
    signal.alarm(60)
    anystride.scaled_dot_product_attention(x, x, x)
    os._exit(0)
print(os.wait()[1])
"""
    assert output_of(in_a_process(script)) == ["0"]


def test_processes_fill_one_cache_which_is_then_damaged_and_read_only(tmp_path):
    script, cache = "print(max(map(error_of, ['einsum', 'lazy_sum'])))", tmp_path / "kernels"

    def all_agree(count, prefix=""):
        processes = [in_a_process(prefix + script, ANYSTRIDE_CACHE_DIR=str(cache)) for _ in range(count)]
        return all(float(*output_of(process)) < 1e-10 for process in processes)

    assert all_agree(3)
    whole = {path: path.read_bytes() for path in sorted(cache.iterdir())}
    assert len(whole) > 4 and not list(cache.glob("*.draft"))
    damage = [lambda x: x[: len(x) // 2], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:], lambda x: b""]
    for number, (path, content) in enumerate(whole.items()):
        path.write_bytes(damage[number % 3](content))
    damaged = {path: path.read_bytes() for path in whole}

    # Permissions don't bind the superuser, so writing is also refused by a limit on the size of files.
    refuse = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n" * (os.name == "posix")
    cache.chmod(0o500)
    assert all_agree(1, refuse)
    cache.chmod(0o700)
    assert {path: path.read_bytes() for path in cache.iterdir()} == damaged
    assert all_agree(1) and {path: path.read_bytes() for path in cache.iterdir()} == whole


def ones(*shape):
    return torch.ones(()).expand(shape)


LONG_CALLS = [
    lambda n: anystride.scaled_dot_product_attention(*[ones(50 * n, 1)] * 3),
    lambda n: anystride.einsum("ij,ij->", ones(30 * n, 30 * n), ones(30 * n, 30 * n)),
    lambda n: anystride.ragged.grouped_mm(ones(n // 4, n), ones(1, n, 1000), offs=torch.tensor([n // 4])),
    lambda n: (anystride.Vi(ones(30 * n, 1)) * anystride.Vj(ones(30 * n, 1))).sin().sum(1),
]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
def test_ctrl_c_ends_a_kernel_that_would_take_minutes_or_days():
    """The second timer kills a process that stays deaf. It counts processor time, so a busy machine doesn't trip it."""
    script = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
for call in LONG_CALLS:
    before = call(20)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    signal.setitimer(signal.ITIMER_VIRTUAL, 4 * torch.get_num_threads())
    try:
        call(200_000)
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(torch.equal(call(20), before))
"""
    assert output_of(in_a_process(script, ANYSTRIDE_DEBUG="0")) == ["True"] * 4


def guarded(x, at_end, transposed):
    """The values of `x`, in memory that ends, or begins, at a page that may not be touched."""
    pages = -(-x.nbytes // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.data_ptr() + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = (pages + 1) * mmap.PAGESIZE - x.nbytes if at_end else mmap.PAGESIZE
    flat = memory[start : start + x.nbytes].view(x.dtype)
    placed = anystride.transpose(flat.view(x.shape[::-1])) if transposed else flat.view(x.shape)
    return placed.copy_(x.detach()).requires_grad_(x.requires_grad)


def run_beside_unreadable_pages():
    for dtype in (torch.float32, torch.bfloat16):
        for name, case in OPERATORS.items():
            operands = case.operands(11, dtype)
            result = case.function(*operands)
            grad_output = torch.randn_like(result)
            expected = torch.autograd.grad(result, [x for x in operands if x.requires_grad], grad_output)
            for place in ((True, False), (True, True), (False, False)):
                *moved, gradient = (guarded(x, *place) for x in (*operands, grad_output))
                found = torch.autograd.grad(case.function(*moved), [x for x in moved if x.requires_grad], gradient)
                assert all((a - b).norm() <= 0.05 * b.norm() for a, b in zip(found, expected, strict=True)), name
    return len(OPERATORS)


@linux
def test_operands_that_end_at_an_unreadable_page():
    process = in_a_process("print(run_beside_unreadable_pages())", ANYSTRIDE_DEBUG="0")
    assert output_of(process) == [str(len(OPERATORS))]


def call_with_changing_sizes(count):
    """Each call has sizes that are all but certain to be new."""
    for number in range(count):
        a, b, c = torch.randint(2, 60, (3,)).tolist()
        x, y = torch.ones(a, c), torch.ones(b, c)
        if number % 5 == 0:
            anystride.scaled_dot_product_attention(x, y, y)
        elif number % 5 == 1:
            anystride.einsum("ac,bc->ba", x, y)
        elif number % 5 == 2:
            anystride.ragged.grouped_mm(x, y.T.expand(2, c, b), offs=torch.tensor([1, a]))
        elif number % 5 == 3:
            (anystride.Vi(x[:, :2]) | anystride.Vj(y[:, :2])).exp().sum(1)
        else:
            weights = {
                "p_in_weight": x[:2],
                "g_in_weight": x[:2],
                "p_out_weight": x.T[:, :1],
                "g_out_weight": x[0].expand(c, c),
            }
            anystride.triangle_multiplicative_update(y[0].expand(b // 4 + 1, b // 4 + 1, c), **weights)


@linux
def test_ten_thousand_calls_with_changing_sizes():
    script = """
from anystride.jit import compiler
torch.manual_seed(0), torch.set_num_threads(1)
for count in (6000, 4000):
    call_with_changing_sizes(count)
    print(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE, len(compiler._compiled))
"""
    memory, kernels, later_memory, later_kernels = map(int, output_of(in_a_process(script, ANYSTRIDE_DEBUG="0")))
    assert later_memory - memory < 8e6 and later_kernels == kernels < 60
