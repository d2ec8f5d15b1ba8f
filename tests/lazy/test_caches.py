"""What one call leaves behind serves the next, and changes no answer."""

import math
import weakref

import pytest
import torch
from torch.testing import assert_close

import anystride
from anystride import LazyTensor, Pm, Vi, Vj
from anystride.expr import graph
from anystride.lazy import tensor
from anystride.runtime import program

REDUCTIONS = {
    "sum": (lambda f: f.exp().sum(1), lambda f: f.exp().sum(1, True)),
    "logsumexp": (lambda f: f.logsumexp(1), lambda f: f.logsumexp(1, True)),
    "Kmin": (lambda f: f.Kmin(2, 1), lambda f: f.topk(2, largest=False)[0]),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_new_sizes_and_floats_are_planned_for_a_few_buckets(name, fresh_plans):
    lazily, densely = REDUCTIONS[name]

    def run(M, N):
        x, y, bandwidth = torch.randn(M, 3), torch.randn(N, 3), 1 + N / 7
        expected = densely(-(x[:, None] - y).square().sum(-1) / bandwidth)
        assert_close(lazily(-Vi(x).sqdist(Vj(y)) / bandwidth), expected)

    run(9, 33)
    traces, parsed = program.traces, graph.from_text.cache_info().misses
    for M in range(9, 17):
        for N in range(33, 129):
            run(M, N)
    assert program.traces - traces <= 4 and graph.from_text.cache_info().misses == parsed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("M", "N"), [(5, 7), (1, 5000), (0, 3), (3, 0)])
@pytest.mark.parametrize("side", [1, 2])
def test_a_sum_that_needs_no_gradient_goes_the_short_way_to_the_same_bits(side, M, N, dtype, monkeypatch):
    x, y, weights = (torch.randn(shape, dtype=dtype) for shape in ((2, 3, M), (N, 3), (3,)))
    formula = (-(LazyTensor(x.mT[:, :, None]) * Pm(weights)).sqdist(Vi(y).t()) / 0.7).exp() * Pm([1.5, -2.5])
    exponents = -((x.mT * weights)[:, :, None].double() - y).square().sum(-1, keepdim=True) / 0.7
    with torch.device("cpu"):  # which watches every call
        long = formula.sum(side)
    monkeypatch.setattr(tensor, "bind", None)
    with anystride.trace() as launches:
        short = formula.sum(side)
    assert torch.equal(short, long) and short.is_contiguous() and torch.equal(formula.sum(side), short)
    assert_close(short, (exponents.exp() * torch.tensor([1.5, -2.5])).sum(side).to(dtype))
    assert [(x.op, x.backend, x.copied) for x in launches] == [("lazy_sum", "cpu", 0)]


def test_a_function_keeps_no_argument_alive():
    function, x = (Vi(0, 3).sqdist(Vj(1, 3)) * 0.3).logsumexp(1), torch.randn(5, 3)
    function(x, x)
    watched = weakref.ref(x)
    del x
    assert watched() is None


def test_formulas_that_differ_in_the_sign_of_a_zero_are_apart():
    x, zero = Vi(torch.ones(2, 1)), LazyTensor(0)
    assert [(x / z).sum(1)[0].item() for z in (zero, -zero)] == [math.inf, -math.inf]


def test_numbers_keep_their_places_among_tensors():
    x, y = torch.randn(4, 2), torch.randn(4, 2)
    f = (Pm([0.5, 1.5]) * Vi(x) + 0.25) * Vj(y) + Pm([2.5, 3.5])
    dense = (torch.tensor([0.5, 1.5]) * x[:, None] + 0.25) * y + torch.tensor([2.5, 3.5])
    assert_close((f - f.t()).dense(), dense - dense.transpose(0, 1))
