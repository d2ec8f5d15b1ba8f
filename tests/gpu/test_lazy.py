import math

import pytest
import torch

import anystride
from anystride import LazyTensor
from anystride.expr.functions import FUNCTIONS
from anystride.expr.graph import Node, apply, leaf, to_text
from anystride.lazy.autograd import reduce as operator
from anystride.lazy.gpu.formula import source_of
from anystride.lazy.plan import Schedule, Varies
from anystride.lazy.problem import Settings
from anystride.testing.verify import assert_close
from tests.lazy import cases
from tests.lazy.cases import distance, gaussian, points, randn


def check(formula, operands, *reductions, **options):
    cases.check(formula, operands, *reductions, backend="triton", **options)


def agree(reduce, *tensors):
    """With the reference, which the other tests hold to dense formulas."""
    found = []
    for backend in ("triton", "reference"):
        with anystride.use_backend(backend), anystride.trace() as launches:
            result = reduce(*map(LazyTensor, tensors))
            results = result if isinstance(result, tuple) else (result,)
            wanted = [x for x in tensors if x.requires_grad]
            found.append((*results, *(torch.autograd.grad(results[0], wanted, results[0].detach()) if wanted else ())))
        assert {launch.backend for launch in launches} == {backend}
    torch.testing.assert_close(*found, equal_nan=True)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_founding_case(batch_first):
    u, A, p = randn(7, 2, 70), torch.randn(2, 20), torch.randn(70)
    views = (
        (u[:, :, None, :, None], A[None, :, :, None, None], p[None, None, None, :, None])
        if batch_first
        else (u.permute(1, 2, 0)[:, None], A[..., None, None], p[None, None, :, None])
    )
    u_j, A_i, p_j = map(LazyTensor, views)
    with anystride.trace() as launches:
        result = (u_j * (p_j * A_i).exp()).sum(dim=2 + batch_first, backend="triton")
        result.mean().backward()
    assert [(x.backend, x.copied) for x in launches] == [("triton", 0)] * 2
    exact = u.detach().double().requires_grad_()
    expected = torch.einsum("bhl,hnl->bhn", exact, (p.double() * A.double()[..., None]).exp())
    expected.mean().backward()
    assert_close(result[..., 0] if batch_first else result.permute(2, 0, 1), expected, 1e-5)
    assert_close(u.grad, exact.grad, 1e-5)


def test_every_layout(verify_layouts):
    operands = {"x": randn(5, 1, 2), "y": randn(1, 7, 2).detach()}
    verify_layouts(cases.subject(lambda x, y: (x * y).sin(), backend="triton", workspace=2000), operands)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types(dtype):
    check(gaussian, points(C=6, dtype=dtype))


@pytest.mark.parametrize(("D", "C", "axis"), [(1, 1, -3), (9, 5, -2), (18, 1, -3), (2, 70, -2)])
def test_widths(D, C, axis):
    check(gaussian, points(18, 35, D, C), lambda f: f.sum(axis))


def test_a_wide_dot_product_and_a_variable_of_pairs():
    operands = {"x": randn(18, 1, 37), "y": randn(1, 35, 37).detach(), "w": randn(18, 35, 1)}
    dense = lambda x, y, w: ((x * y).sum(-1, keepdim=True) / 6).tanh() * w  # noqa: E731
    check(lambda x, y, w: ((x | y) / 6).tanh() * w if isinstance(x, LazyTensor) else dense(x, y, w), operands)


def test_batches_that_broadcast():
    check(gaussian, points(5, 7, batch=(2, 3)) | {"y": randn(1, 3, 1, 7, 3), "x": randn(2, 1, 5, 1, 3)})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function(name):
    row = torch.tensor([0, 1e-40, -0.5, 0.5, 1, 2.5, -3, 40, math.inf, -math.inf, math.nan])
    count = 1 + sum(f"{{{n}}}" in FUNCTIONS[name].triton for n in (1, 2))
    leaves = [row.view(-1, 1, 1), row.view(1, -1, 1), row.flip(0).view(-1, 1, 1)][:count]
    text, _ = to_text([Node(name, tuple(leaf(n, 1) for n in range(count)), 1)])
    settings = Settings(text, "sum", 1, (11, 11), (), (), torch.float32, torch.float32, "triton")
    expected = FUNCTIONS[name].reference(*leaves).expand(11, 11, 1)
    torch.testing.assert_close(operator(leaves, (), settings)[0], expected, equal_nan=True, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x[2:7] * y[::3][0] + (x * y).min(-1),
        lambda x, y: x.concat(y).sin() * (x - y).argmax(-1),
        lambda x, y: x.matvecmult(y[:4]).exp(),
        lambda x, y: (x[:3].tensorprod(y) * x[1]).sin(),
    ],
)
def test_moving_entries(formula):
    agree(lambda x, y: formula(x, y).sum(1), randn(5, 1, 12, dtype=torch.float64), randn(1, 7, 12, dtype=torch.float64))


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x, y: (-distance(x, y)).logsumexp(1),
        lambda x, y: (x * y).logsumexp(0),
        lambda x, y: (x | y).sumsoftmaxweight(y.concat(y), 1),
        lambda x, y: (x - y).max_argmax(1),
        lambda x, y: distance(x, y).Kmin_argKmin(5, 1),
    ],
)
@pytest.mark.parametrize("sizes", [(20, 70, 2), (2, 3000, 1), (3, 5, 17)])
def test_reductions(reduce, sizes):
    M, N, D = sizes
    agree(reduce, randn(M, 1, D, dtype=torch.float64), randn(1, N, D, dtype=torch.float64).detach())


@pytest.mark.parametrize(
    "reduce",
    [
        lambda f: f.min_argmin(1),
        lambda f: f.Kmin_argKmin(3, 1),
        lambda f: f.Kmin_argKmin(70, 1),
        lambda f: f.logsumexp(1),
    ],
)
def test_ties_and_special_values(reduce):
    values = torch.randint(-3, 4, (5, 70, 1)).float()
    values[0, 5], values[1, 66], values[2], values[3, :68], values[4] = (
        math.nan,
        -math.inf,
        -math.inf,
        math.nan,
        math.inf,
    )
    agree(reduce, values)


@pytest.mark.parametrize("name", ["sum", "logsumexp", "min_argmin"])
def test_ranges(name):
    rows, columns = torch.tensor([[0, 3], [3, 40]]), torch.tensor([[0, 30], [30, 35], [35, 110]])
    ranges = rows, torch.tensor([2, 3]), columns[[0, 2, 1]], columns, torch.tensor([1, 2, 3]), rows[[0, 1, 0]]
    x, y = randn(40, 1, 2, dtype=torch.float64), randn(1, 110, 2, dtype=torch.float64)
    agree(lambda x, y: getattr(distance(x, y), name)(1, ranges=ranges), x, y)


def test_a_formula_deeper_than_pythons_stack():
    node = leaf(0, 20)
    for _ in range(2000):
        node = apply("sin", node)
    assert source_of(Schedule(to_text([node])[0], "sum", 1, (Varies.PAIRS,)), 1).count("tl.sin") == 2000
