"""Integers that the floating type of the data cannot hold."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import anystride
from anystride import LazyTensor, Pm, Vi, Vj
from anystride.lazy.variables import Formulas, bind
from anystride.testing.memory import allocations

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
OFFSETS = torch.tensor([[0], [1], [2], [3], [1]])


def lazily(formula, ids, data, backend):
    with anystride.trace() as launches:
        found = formula(Vi(ids), Vj(ids), Vj(data)).sum(1, backend=backend)
    assert [launch.backend for launch in launches] == [backend]
    assert backend == "reference" or launches[0].copied == 0
    return found


def remainder(x, n):
    return x.mod(n) if isinstance(x, LazyTensor) else x % n


def grouped(i, j, b):
    return (i == j) * b


CASES = {
    "int64 from 2**24": (grouped, 2**24, torch.int64, torch.float32),
    "int64 across 2**24": (grouped, 2**24 - 2, torch.int64, torch.float32),
    "negative": (grouped, -(2**40), torch.int64, torch.float32),
    "just below 2**53": (grouped, 2**53 - 4, torch.int64, torch.float32),
    "int32": (grouped, 2**31 - 4, torch.int32, torch.float32),
    "bfloat16": (grouped, 2**24, torch.int64, torch.bfloat16),
    "float16": (grouped, 2**24, torch.int64, torch.float16),
    "int16 beside bfloat16": (grouped, 30_000, torch.int16, torch.bfloat16),
    "order": (lambda i, j, b: (i < j) * b, 2**30, torch.int64, torch.float32),
    "difference": (lambda i, j, b: (i - j) * b, 2**45, torch.int64, torch.float32),
    "remainder": (lambda i, j, b: remainder(i + j, 7) * b, 2**45, torch.int64, torch.float32),
    "a Python integer": (lambda i, j, b: (i == 2**24 + 1) * b, 2**24, torch.int64, torch.float32),
    "a Python offset": (lambda i, j, b: (i + 2**30 == j + 2**30) * b, 0, torch.int64, torch.float32),
    "a key of small parts": (lambda i, j, b: (i * 10**5 + j == i * 10**5 + i) * b, 5000, torch.int64, torch.float32),
}


@both
@pytest.mark.parametrize("name", CASES)
def test_integers_beside_floating_data(backend, name):
    formula, start, of_ids, of_data = CASES[name]
    ids, data = (OFFSETS + start).to(of_ids), (2.0 ** torch.arange(5.0))[:, None].to(of_data).requires_grad_()
    found, expected = lazily(formula, ids, data, backend), formula(ids[:, None], ids[None], data.double()[None]).sum(1)
    assert found.dtype == of_data and torch.equal(found.double(), expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), data)[0] for y in (found, expected)))


@both
def test_results_that_are_ids_or_indices(backend):
    ids, half = OFFSETS + 2**24, torch.ones(2, 400, dtype=torch.bfloat16).index_fill(1, torch.tensor([301]), 0)
    with anystride.use_backend(backend):
        for found, expected, dtype in (
            (Vj(ids).max(1), [[2**24 + 3]], torch.float64),
            (Vj(ids).Kmin(2, 1), [[2**24, 2**24 + 1]], torch.float64),
            (Vj(ids).clamp(min=0).max(1), [[2**24 + 3]], torch.float64),
            (Vj(ids).argmax(1), [[3]], torch.int64),
            (((Vi(half[:1, :1]) > 0) * Vj(OFFSETS + 300)).max(1), [[303]], torch.float32),
            (Vi(half).argmin(-1).dense(), [[301]] * 2, torch.float32),
            (Vi(half).argmin(-1).one_hot(400)[300:303].dense(), [[[0, 1, 0]]] * 2, torch.bfloat16),
            ((Vj(ids) - 2**24).one_hot(4).sum(1), [[1, 2, 1, 1]], torch.float32),
            ((Vj(ids) - 2**24).max(1), [[3]], torch.float32),
            ((Vi(ids) == Vj(ids)).sum(1), [[1], [2], [1], [1], [2]], torch.float32),
            ((Vj(OFFSETS) * 3).max(1), [[9]], torch.float32),
            ((Pm([2**24, 2**24 + 1]) == 2**24).dense(), [[[1, 0]]], torch.float32),
            ((Vj(0, 1) == Pm(1, 1)).sum(1)(ids, 2**24 + 1), [[2]], torch.float64),
        ):
            assert (found.tolist(), found.dtype) == (expected, dtype)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * (2**24 + 1) / 10**30,
        lambda x: x - (x > 0) * 10**20,
        lambda x: (Vi(OFFSETS * 10**6) == Vj(OFFSETS)) * x,
        lambda x: Vi(OFFSETS.bool()) * Vj(OFFSETS.byte()) * x,
    ],
)
def test_what_float32_holds_is_computed_in_it(formula):
    lazy = formula(Vi(torch.ones(5, 1)))
    bound = bind(Formulas(lazy._parts), lazy._sizes, {}, False)
    assert bound.compute_dtype == bound.dtype == torch.float32


@pytest.mark.parametrize(
    ("formula", "start", "message"),
    [
        (grouped, 2**53, "may reach 9.01e.15, but magnitudes below 2"),
        (grouped, -(2**63), "may reach 9.22e.18"),
        (lambda i, j, b: i + 2**60 == j + 2**60, 0, "may reach 1.15e"),
        (lambda i, j, b: (i * j).mod(7), 2**40, "may reach"),
    ],
)
def test_what_float64_cannot_hold_is_refused(formula, start, message):
    with anystride.trace() as launches, pytest.raises(ValueError, match=message):
        lazily(formula, OFFSETS + start, torch.ones(5, 1), "cpu")
    assert not launches


def counts(ids):
    return (Vi(ids) == Vj(ids)).sum(1)


TRANSFORMS = {
    "compile": lambda f: torch.compile(f, backend="aot_eager", fullgraph=True),
    "make_fx": lambda f: make_fx(f)(OFFSETS),
    "vmap": lambda f: lambda ids: torch.vmap(f)(torch.stack([OFFSETS, ids]))[1],
    "compiled vmap of grad": lambda f: TRANSFORMS["compile"](
        TRANSFORMS["vmap"](lambda ids: torch.func.grad(lambda w: (f(ids) * w).sum())(torch.ones(5, 1)))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_program_recorded_with_small_ids_holds_for_large_ones(fresh_compiler, name):
    function = TRANSFORMS[name](counts)
    for start in (0, 2**40):
        torch.testing.assert_close(function(OFFSETS + start), torch.tensor([[1.0], [2], [1], [1], [2]]))
    with pytest.raises((ValueError, RuntimeError), match="magnitudes below"):
        function(OFFSETS + 2**60)


def test_a_compiled_result_keeps_its_type_or_raises(fresh_compiler):
    greatest = TRANSFORMS["compile"](lambda ids: Vj(ids).max(1))
    torch.testing.assert_close(greatest(OFFSETS), torch.tensor([[3.0]]))
    with pytest.raises(RuntimeError, match="magnitudes below 16777216"):
        greatest(OFFSETS + 2**24)


def test_strided_ids_are_not_copied():
    ids = torch.arange(2**24, 2**24 + 4_000_000).view(-1, 2)[:, :1]
    with allocations() as measured:
        assert (Vj(ids) == 2**24 + 2).sum(1).item() == 1
    assert measured.peak < ids.numel()  # less than a byte for each


def packed_keys(high, low, data):
    return ((Vi(high) * 2**30 + Vi(low)) - (Vj(high) * 2**30 + Vj(low))).abs() @ data


@pytest.mark.parametrize("compiled", [False, True])
def test_a_difference_of_intermediates_is_exact_or_raises(compiled, fresh_compiler):
    function = torch.compile(packed_keys, fullgraph=True, backend="aot_eager") if compiled else packed_keys
    low, data = torch.tensor([[0], [1]]), torch.tensor([1.0, 2.0])
    assert function(torch.full((2, 1), 2**20), low, data).tolist() == [2, 1]
    with pytest.raises((ValueError, RuntimeError), match="magnitudes below"):
        function(torch.full((2, 1), 2**30), low, data)


@pytest.mark.parametrize("compiled", [False, True])
def test_huge_integers_may_be_scaled_to_floats(compiled, fresh_compiler):
    def scaled(times, data):
        return (Vi(times) * 1e-17 * Vj(data)).sum(1)

    times, data = torch.tensor([[17 * 10**17], [18 * 10**17]]), torch.tensor([[1.0], [2.0]])
    found = (torch.compile(scaled, fullgraph=True, backend="aot_eager") if compiled else scaled)(times, data)
    torch.testing.assert_close(found, torch.tensor([[51.0], [54.0]]))
