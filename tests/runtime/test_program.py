"""Traced plans: they compute what the Python would have, and new sizes seldom need a new one."""

import concurrent.futures
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anystride
from anystride import Vi, Vj, ragged, scan
from anystride.core.symbolic import bucket, sym_max, sym_min
from anystride.jit import compiler
from anystride.runtime import program
from anystride.runtime.program import cached_by_shape

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: 3 - a + 0 * b,
    lambda a, b: a * b % 1009,
    lambda a, b: a // b if b else 1 * a,
    lambda a, b: a % b if b else -a,
    lambda a, b: 100 // b if b else a // 1,
    lambda a, b: sym_min(a, b, 7),
    lambda a, b: sym_max(a + 1, b),
    lambda a, b: min(a, b),
    lambda a, b: a + 1 if a + 1 == b else b - 2,
    lambda a, b: a if a >= 2.5 else b,
    lambda a, b: bucket(a, 2) + b,
    lambda a, b: len(range(a % 3)) + a,
]


def computed(steps, shapes):
    numbers = list(shapes[0])
    for operation, a, b in steps:
        numbers.append(OPERATIONS[operation](numbers[a % len(numbers)], numbers[b % len(numbers)]))
    return tuple(numbers)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(OPERATIONS) - 1), st.integers(0, 20), st.integers(0, 20)), max_size=12))
def test_a_trace_gives_what_the_function_does(steps):
    draw = random.Random(0).randint
    for _ in range(40):
        shapes = [(draw(-9, 9), draw(-3, 40), draw(0, 2))]
        assert cached_by_shape(computed, tuple(steps), shapes) == computed(steps, shapes)


def test_threads_share_a_tree_while_it_grows(fresh_plans):
    def longer_each_time(_, shapes):
        ((n, m),) = shapes
        return tuple([m * (k + 2) for k in range(n)])

    shapes = [[(n % 150, n)] for n in range(1500)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda x: cached_by_shape(longer_each_time, None, x), shapes))
    assert found == [longer_each_time(None, x) for x in shapes]


def test_a_function_that_changes_its_mind_is_traced_afresh():
    factors = iter(range(2, 9))

    def impure(_, shapes):
        return shapes[0][0] * next(factors) > 100

    assert [cached_by_shape(impure, None, [(n,)]) for n in (1, 1000, 2000)] == [False, True, True]


def test_traces_take_bounded_memory(monkeypatch, fresh_plans):
    monkeypatch.setattr(program, "_MOST_BYTES", 50_000)

    def specialised(_, shapes):
        return int(shapes[0][0])

    assert [cached_by_shape(specialised, None, [(n,)]) for n in range(500)] == list(range(500))
    assert sum(tree.size for tree in program._trees.values()) < 60_000


def new(*shape):
    return torch.ones(shape, requires_grad=True)


def update(n):
    weights = {"p_in_weight": new(4, 2), "g_in_weight": new(4, 2), "p_out_weight": new(2, 2), "g_out_weight": new(2, 2)}
    return anystride.triangle_multiplicative_update(new(n, 2, 2, 2), **weights)


# Each takes a number that is never the same twice.
CALLS = {
    "a growing cache": lambda n: anystride.scaled_dot_product_attention(
        new(1, 2, 2, 8), new(1, 2, n, 8), new(1, 2, n, 8), window=(None, n - 2), scale=1 / n
    ),
    "einsum": lambda n: anystride.einsum("bij,bkj->bik", new(2, 3, 8), new(2, n, 8), alpha=1 / n),
    "a chain": lambda n: anystride.einsum("ij,jk,kl->il", new(3, 8), new(8, 4), new(4, n)),
    "triangle update": update,
    "experts": lambda n: ragged.grouped_mm(new(n, 8), new(3, 8, 4), offs=torch.tensor([n // 3, n // 2, n])),
    "packed attention": lambda n: ragged.varlen_attention(
        new(5, 1, 4), *[new(n, 1, 4)] * 2, torch.tensor([0, 2, 5]), torch.tensor([0, n // 3, n])
    ),
    "scan": lambda n: scan.selective_scan_fn(new(1, 2, n), new(1, 2, n), -new(2, 3), new(1, 3, n), new(1, 3, n)),
    "ragged softmax": lambda n: ragged.softmax(
        torch.nested.nested_tensor_from_jagged(new(n, 4), torch.tensor([0, n // 3, n])), 1
    ).values(),
    "lazy": lambda n: (-Vi(new(20, 3)).sqdist(Vj(new(n, 3))) / (n + 0.5)).exp().sum(1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_thousand_new_shapes_need_only_a_few_plans(name, fresh_plans):
    """Forward and backward, over a range of sizes that spans a few buckets."""
    torch.set_num_threads(1)
    before = program.traces
    for n in range(200, 1200):
        CALLS[name](n).sum().backward()
        if n == 200:
            kernels, programs = len(compiler._compiled), program.traces - before
    assert program.traces - before <= 10 * programs
    assert len(compiler._compiled) <= kernels + 2 * (name == "lazy")


def test_the_bits_do_not_depend_on_earlier_calls(fresh_plans):
    def results(sizes):
        program.forget()
        return {n: anystride.einsum("ij,kj->ik", x[:7, :n], x[:, :n]) for n in sizes}

    x, sizes = torch.randn(9, 40_000), [39_999, 33_000, 700, 513, 1024]
    torch.testing.assert_close(results(sizes), results(sizes[::-1]), rtol=0, atol=0)
