"""What one call leaves behind serves the next, and changes no answer."""

import math
import weakref

import pytest
import torch
from torch.testing import assert_close

from anystride import LazyTensor, Pm, Vi, Vj
from anystride.expr import graph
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
