"""Large K, long formulas, long reductions and many formulas."""

import gc
import math

import pytest
import torch
from torch.testing import assert_close

from anystride import LazyTensor, Vi, Vj
from anystride.expr import cpu
from anystride.jit import compiler, kernel, slices, threads
from anystride.lazy import picks
from anystride.lazy.cpu.kernel import kernel_for
from anystride.runtime import program
from anystride.testing.memory import allocations
from tests.lazy.cases import check, distance, points

INF, NAN = math.inf, math.nan


def ranges_of(blocks, counts, met):
    """With j never kept."""
    none = torch.zeros(0, 2, dtype=torch.int64)
    return torch.tensor(blocks), torch.tensor(counts), torch.tensor(met), none, none[:, 0], none


@pytest.mark.parametrize(
    ("K", "width", "dtype"), [(33, 2, torch.float64), (128, 1, torch.float32), (700, 1, torch.float32)]
)
def test_a_large_top_k_is_a_stable_sort(K, width, dtype):
    special = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1e-40, -3e38, 1.0], dtype=dtype)
    for N in (K, K + 1, 3001):
        x = torch.randn(37, N, width, dtype=dtype)
        x[:9] = x[:9].round()
        x[9:18] = special[torch.randint(8, (9, N, width))]
        x[18], x[19], x[20], x[21] = NAN, INF, x[20].sort(0)[0], x[21].sort(0, descending=True)[0]
        expected = [y[:, :K].squeeze(-1) for y in x.double().sort(dim=1, stable=True)]
        values, indices = LazyTensor(x).Kmin_argKmin(K, 1)
        assert_close([values.double(), indices], expected, rtol=0, atol=0, equal_nan=True)


def test_a_large_top_k_takes_ties_in_the_order_of_the_ranges():
    x, y = torch.ones(3, 1), torch.randint(3, (400, 1)).float()
    ranges = ranges_of([[0, 1], [1, 2], [2, 3]], [3, 4, 4], [[250, 400], [0, 200], [100, 120], [5, 15]])
    values, indices = (Vi(x) * Vj(y)).Kmin_argKmin(150, 1, ranges=ranges)
    for row, visited in enumerate([[*range(250, 400), *range(200), *range(100, 120)], range(5, 15), []]):
        expected = sorted(visited, key=y.flatten().tolist().__getitem__)[:150]
        assert indices[row].tolist() == expected + [0] * (150 - len(expected))
        assert values[row].tolist() == y[expected, 0].tolist() + [INF] * (150 - len(expected))


def test_a_long_formula_calls_its_functions(monkeypatch):
    def chain(x, y, b, p):
        f = x * y
        for _ in range(100):
            f = f.sin()
        return f

    texts, build = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda text, target: texts.append(text) or build(text, target))
    operands = points(9, 5, D=1, dtype=torch.float64)
    operands["y"] = (operands["y"] * 1e6).detach()
    check(chain, operands | {"b": operands["b"].detach(), "p": operands["p"].detach()}, slack=10)
    assert max([text.count('call double @"anystride_c_') for text in texts], default=0) < 100


@pytest.mark.parametrize("width", [2, 9])
def test_a_called_function_gives_the_bits_of_an_inlined_one(monkeypatch, width):
    x, y = torch.randn(20, width) * 30, torch.randn(20, width)
    x[:4, 0] = torch.tensor([INF, NAN, 0, 1e30])
    inlined = Vi(x).atan2(Vj(y)).exp().dense()
    monkeypatch.setattr(cpu, "_MOST_INLINED", -1)
    called = -(-Vi(x).atan2(Vj(y)).exp()).abs().dense()  # another formula, and so another kernel
    assert_close(-called, inlined, rtol=0, atol=0, equal_nan=True)


def test_a_root_that_is_used_twice():
    def matern(x, y, b, p):
        r = distance(x, y).sqrt() * p.abs()
        return (1 + r + r * r / 3) * (-r).exp()

    check(matern, {name: x.detach() for name, x in points(70, 411).items()})


@pytest.mark.usefixtures("fresh_plans")
def test_no_bit_depends_on_steps_or_slices(monkeypatch):
    x, y, shared = torch.randn(2, 40, 3), torch.randn(2, 14_000, 3), torch.randn(40, 3, requires_grad=True)
    ranges = ranges_of([[0, 9], [9, 20], [20, 40]], [3, 3, 4], [[700, 14_000], [5, 5], [0, 300], [1, 2]])

    def results():
        f = Vi(x).sqdist(Vj(y))
        (over_two_axes,) = torch.autograd.grad(Vi(shared).sqdist(Vj(y)).sum(2).sum(), shared)
        return f.sum(2), f.sum(2, ranges=ranges), f.logsumexp(2), f.argKmin(40, 2), over_two_axes

    whole, launches, launch = results(), [], threads.run
    program.forget()
    monkeypatch.setattr(kernel, "_SLICE", 100_000)
    monkeypatch.setattr(slices, "NANOSECONDS", 0)
    monkeypatch.setattr(threads, "run", lambda *arguments: launches.append(launch(*arguments)))
    assert all(map(torch.equal, results(), whole)) and len(launches) > 100
    assert_close(whole[0], torch.cdist(x.double(), y.double()).square().sum(2, True).float())


@pytest.mark.usefixtures("fresh_plans")
def test_a_kernel_is_unloaded_when_nothing_refers_to_it():
    x = torch.randn(5, 1)

    def run(n):
        assert_close((Vi(x) * Vj(x) + n).sum(1), (x * x.T + n).sum(1, True))

    def loaded():
        return {symbol for symbol in compiler._kernels if symbol.startswith("reduce_formula")}

    kernel_for.cache_clear()
    gc.collect()
    run(11)
    first = loaded()
    kernel_for.cache_clear()
    run(12)
    assert len(first) == 1 and first < loaded(), "its trace keeps it"
    run(11)
    program.forget()
    run(13)
    assert not first & loaded() and not first & compiler._compiled.keys()
    run(11)


@pytest.mark.parametrize("N", [7, 5000])
def test_the_gradient_of_picks_is_not_copied(monkeypatch, N):
    monkeypatch.setattr(picks, "_TILE", 2000)
    x, indices = torch.randn(1, N, 64, requires_grad=True), torch.randint(N, (3, 900))
    grad_output = torch.randn(64, 900, 3).permute(2, 1, 0)
    picked = picks.pick(x, indices)
    with allocations() as backward:
        (gradient,) = torch.autograd.grad(picked, x, grad_output)
    expected = torch.zeros(N, 64, dtype=torch.float64).index_add(
        0, indices.flatten(), grad_output.flatten(0, 1).double()
    )
    assert_close(gradient[0], expected.float())
    sums = 8 * 64 * min(N, indices.numel())
    assert backward.peak < x.nbytes + sums + grad_output.nbytes / 4
