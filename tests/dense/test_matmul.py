"""The matrix-product kernel: every route, on every layout, dtype and target."""

import itertools
import random

import pytest
import torch

import anystride
from anystride.core import allocation
from anystride.core.operands import FLOATING
from anystride.jit import scratch
from anystride.runtime import program
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.dense.cases import matmul, randn

# For the routes in turn: plain, few rows, a streamed right factor, few columns, small items, and several blocks of K.
SIZES = [(1, 53, 70, 34), (1, 3, 50, 77), (1, 7, 300, 41), (1, 90, 2, 64), (37, 6, 9, 5), (2, 20, 33, 1101)]


def factors(batch, m, n, k, dtype, transposed=(False, False)):
    shapes = (batch, m, k), (batch, k, n)
    made = [
        randn(b, c, r, dtype=dtype).mT if t else randn(b, r, c, dtype=dtype)
        for (b, r, c), t in zip(shapes, transposed, strict=True)
    ]
    return {name: x.detach().requires_grad_() for name, x in zip(("input", "other"), made, strict=True)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", SIZES[:5])
def test_every_layout(sizes, dtype):
    matmul().verify_layouts(factors(*sizes, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_route_on_every_target(target, dtype):
    torch.set_num_threads(3)
    for sizes, transposed in itertools.product(SIZES, itertools.product((False, True), repeat=2)):
        matmul().verify(factors(*sizes, dtype, transposed), measure=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_count_of_few_rows(target, dtype):
    """Against columns that fill no whole group, and two blocks of K."""
    weight = randn(47, 4301, dtype=dtype)
    for rows in range(1, 23):
        x = randn(rows, 4301, dtype=dtype)
        with anystride.trace() as launches:
            found = anystride.matmul(x, weight.T)
        expected = (x.double() @ weight.double().T).to(dtype)
        torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=1e-3)
        assert [launch.backend for launch in launches] == ["cpu"]


@pytest.mark.parametrize("dtype", FLOATING)
def test_random_sizes_and_threads(dtype):
    draw = random.Random(0)
    for _ in range(40):
        torch.set_num_threads(draw.randint(1, 5))
        sizes = [round(2 ** draw.uniform(0, most)) for most in (3, 8.5, 9.5, 9)]
        operands = factors(*sizes, dtype, (draw.random() < 0.5, draw.random() < 0.5))
        matmul().verify(operands, measure=False, may_cancel=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(7,), (7,)],
        [(7,), (2, 7, 6)],
        [(2, 6, 7), (7,)],
        [(3, 1, 6, 7), (2, 7, 9)],
        [(6, 7), (2, 3, 7, 9)],
        [(2, 3, 6, 7), (7, 9)],
        [(6, 1), (1, 9)],
        [(6, 0), (0, 9)],
        [(0, 6, 7), (7, 9)],
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_broadcasting_and_vectors(shapes, backend):
    operands = {"input": randn(*shapes[0]), "other": randn(*shapes[1])}
    matmul(backend).verify(operands)
    with torch.no_grad():
        torch.testing.assert_close(anystride.matmul(**operands), torch.matmul(**operands))


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
def test_other_dtypes(dtype):
    a, b = (torch.randint(-9, 9, shape).to(dtype) for shape in ((2, 5, 6), (6, 3)))
    assert torch.equal(anystride.matmul(a, b), a @ b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", SIZES)
def test_infinities_meet_no_padding(sizes, dtype):
    for transposed in itertools.product((False, True), repeat=2):
        a, b = (x.detach().abs_().add_(1) for x in factors(*sizes, dtype, transposed).values())
        a[0, 0, 0] = a[-1, -1, -1] = b[0, 0, 0] = b[-1, -1, -1] = torch.inf
        assert_close(anystride.matmul(a, b), a.double() @ b.double(), 1e-2)


@pytest.mark.parametrize("rows", [1, 8, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_long_sum_keeps_its_digits(rows, transposed):
    weight = torch.full((300, 70_000), 0.1) if not transposed else torch.full((70_000, 300), 0.1).T
    found = anystride.linear(torch.ones(rows, 70_000), weight, torch.zeros(300))
    assert_close(found, weight.double().sum(1).expand(rows, -1), 1e-5)


def test_a_large_product_takes_only_bounded_scratch():
    torch.set_num_threads(2)
    a, b = torch.randn(9000, 1100).bfloat16().T, torch.randn(9000, 700).bfloat16()
    allocation.tiles.size = -1  # so that it is allocated afresh, and counted
    with allocations() as measured:
        result = anystride.matmul(a, b)
    assert measured.total - result.nbytes < scratch.LIMIT_PER_THREAD < a.nbytes
    assert_close(result, a.float() @ b.float(), 1e-2)


def test_sizes_that_all_vary_need_few_plans(fresh_plans):
    torch.set_num_threads(2)
    draw, before = random.Random(0).randint, program.traces
    for _ in range(1000):
        batch, m, n, k = draw(2, 9), draw(5, 90), draw(5, 90), draw(5, 90)
        anystride.matmul(torch.empty(batch, m, k), torch.empty(batch, n, k).mT)
    assert program.traces - before < 100
