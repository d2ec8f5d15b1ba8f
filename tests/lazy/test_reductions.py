import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacrev, jvp, vmap

import anystride
from anystride import LazyTensor, Pm, Vi, Vj
from anystride.lazy import clusters, reference
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.lazy.cases import check, distance, points, randn

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
SIZES = [{"batch": (2,)}, {"M": 300, "N": 411, "D": 10}, {"M": 2, "N": 3001}]
INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch, request):
    """So that the reference takes every size in several."""
    large = "sizes" in request.fixturenames and request.getfixturevalue("sizes") is SIZES[1]
    monkeypatch.setattr(reference, "_CHUNK", 1_000_000 if large else 50_000)


def scalar(x, y, b, p):
    return distance(x, y) * p + b[..., :1]


def vector(x, y, b, p):
    return x * y * p + b[..., :1]


@both
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("formula", [scalar, vector])
@pytest.mark.parametrize("axis", [-2, -3])
def test_logsumexp(backend, sizes, formula, axis):
    check(formula, points(**sizes, dtype=torch.float64), lambda f: f.logsumexp(axis), backend=backend)


@both
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("formula", [scalar, vector])
def test_weights(backend, sizes, formula):
    operands = points(**sizes)
    w = torch.rand(operands["y"].shape) + 0.1
    weighted = (lambda f: f.logsumexp(-2, weight=LazyTensor(w))), lambda f: (f + w.double().log()).logsumexp(-2)
    averaged = (lambda f: f.sumsoftmaxweight(LazyTensor(w), -2)), lambda f: (f.softmax(-2) * w).sum(-2)
    for reductions in (weighted, averaged):
        check(formula, operands, *reductions, backend=backend, slack=10)


@both
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("formula", [scalar, vector])
@pytest.mark.parametrize("axis", [-2, -3])
def test_selections_and_their_gradients(backend, sizes, formula, axis):
    operands = points(**sizes, dtype=torch.float64)
    lazy, dense = formula(**{name: LazyTensor(x) for name, x in operands.items()}), formula(**operands).detach()

    def least(f):
        return [x.movedim(axis, -2).squeeze(-1) for x in f.topk(2, axis, largest=False)]

    check(formula, operands, lambda f: f.Kmin(2, axis), lambda f: least(f)[0], backend=backend)
    check(formula, operands, lambda f: f.max(axis), lambda f: f.amax(axis), backend=backend)
    with torch.no_grad(), anystride.use_backend(backend):
        torch.testing.assert_close(lazy.Kmin_argKmin(2, axis), least(dense))
        torch.testing.assert_close(lazy.min_argmin(axis), tuple(dense.min(axis)))
        torch.testing.assert_close(lazy.max_argmax_reduction(dim=axis), tuple(dense.max(axis)))
        torch.testing.assert_close([lazy.argmin(axis), lazy.argKmin(2, axis)], [dense.argmin(axis), least(dense)[1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("select", [lambda f: f.min(2), lambda f: f.Kmin(2, 2)], ids=["min", "Kmin"])
def test_a_selection_copies_no_variable_for_its_gradient(dtype, select):
    """The batch shares y. The imaginary part of a conjugate has PyTorch's lazy negative bit."""
    stored = torch.randn(3, 20_000, dtype=dtype).T
    y = (stored.conj().imag if dtype.is_complex else stored).requires_grad_()
    x = torch.randn(4, 20, 3, dtype=y.dtype)
    with allocations() as forward:
        found = select(Vi(x).sqdist(Vj(y)))
    with allocations() as backward:
        (gradient,) = torch.autograd.grad(found.sum(), y)
    assert forward.peak < y.nbytes / 2 and backward.peak < 1.5 * y.nbytes

    exact = y.detach().double().requires_grad_()
    nearest = Vi(x).sqdist(Vj(y)).argKmin(found.shape[-1], 2)
    expected = (x[:, :, None] - exact[nearest]).square().sum(-1)
    assert_close(found, expected, 2e-2)
    assert_close(gradient, torch.autograd.grad(expected.sum(), exact)[0], 2e-2)


@pytest.mark.parametrize("N", [2, 9])
def test_derivatives_of_picks_that_repeat(N):
    def least(x, y):
        return Vi(x).sqdist(Vj(y)).min(1).sin().sum()

    x, y = (0.01 * torch.randn(3, 2, dtype=torch.float64)).requires_grad_(), randn(N, 2, dtype=torch.float64)
    assert gradcheck(least, (x, y), check_forward_ad=True) and gradgradcheck(least, (x, y))
    batch = torch.stack([x, x + 1]).detach()
    each = [torch.autograd.grad(least(sample, y), y)[0] for sample in batch]
    torch.testing.assert_close(vmap(grad(least, 1), (0, None))(batch, y), torch.stack(each))


@pytest.mark.parametrize("N", [2, 20_000])
def test_many_picks_of_one_row_lose_no_digits(N):
    y = torch.arange(N, dtype=torch.float32)[:, None].requires_grad_()
    nearest = (Vi(torch.zeros(10_000, 1)) + Vj(y)).min(1)
    nearest.backward(torch.full_like(nearest, 0.1))
    assert y.grad[0].item() == pytest.approx(1000, rel=1e-6) and not y.grad[1:].any()


def test_on_every_target(target):
    operands = points(70, 411)
    check(scalar, operands, lambda f: f.logsumexp(1), slack=4)
    check(scalar, operands, lambda f: f.Kmin(9, 1), lambda f: f[..., 0].topk(9, 1, largest=False)[0])


@both
@pytest.mark.parametrize("padding", [0, 2000])
@pytest.mark.parametrize(
    "row", [[-INF, 0, 1], [-INF] * 3, [1, NAN, 0], [INF, 0, INF], [INF] * 3, [2, 1, 1], [-1e30, -1e30, -INF]]
)
def test_special_values_as_in_pytorch(backend, padding, row):
    x = torch.tensor(row + row[-1:] * padding, dtype=torch.float32)
    with anystride.use_backend(backend):
        lazy = Vj(x[:, None])
        found = lazy.logsumexp(1), *lazy.min_argmin(1), *lazy.max_argmax(1), *lazy.Kmin_argKmin(3, 1)
    expected = x.logsumexp(0), *x.min(0), *x.max(0), *(y[:3] for y in x.sort(stable=True))
    torch.testing.assert_close([y.flatten() for y in found], [y.flatten() for y in expected], equal_nan=True)


@both
def test_an_empty_axis(backend):
    lazy = LazyTensor(randn(2, 3, 1, 1)) * LazyTensor(randn(2, 1, 0, 1))
    with anystride.use_backend(backend):
        for found, expected in ((lazy.sum(2), 0), (lazy.logsumexp(2), -INF), (lazy.min(2), INF), (lazy.max(2), -INF)):
            assert torch.equal(found, torch.full((2, 3, 1), float(expected)))


def blocks(M, N):
    """Ranges that leave some rows out, and the mask that they stand for."""
    rows, columns = torch.tensor([[0, 3], [3, 3], [5, 290], [290, M]]), torch.tensor([[200, N], [0, 7], [8, 200]])
    keep = torch.tensor([[1, 0, 1], [1, 1, 1], [0, 1, 1], [0, 0, 0]]).bool()
    mask = torch.zeros(M, N, 1, dtype=torch.bool)
    for i, j in keep.nonzero():
        mask[slice(*rows[i]), slice(*columns[j])] = True
    return clusters.from_matrix(rows.int(), columns.int(), keep), mask


@both
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [2, 12])
def test_block_sparse_sums(backend, axis, width):
    ranges, mask = blocks(300, 411)
    reductions = (lambda f: f.sum(axis, ranges=ranges)), lambda f: (f * mask).sum(axis)
    check(
        lambda x, y, b, p: (-distance(x, y) * p * p).exp() * b, points(300, 411, C=width), *reductions, backend=backend
    )


@both
def test_other_block_sparse_reductions(backend):
    (ranges, mask), x, y = blocks(300, 411), torch.randn(300, 3), torch.randn(411, 3)
    lazy, dense = Vi(x).sqdist(Vj(y)), distance(x[:, None], y)
    lazy.ranges, lazy.backend = ranges, backend
    torch.testing.assert_close((-lazy).logsumexp(1), (-dense).masked_fill(~mask, -INF).logsumexp(1))
    torch.testing.assert_close(lazy.T.min_argmin(0), tuple(dense.masked_fill(~mask, INF).min(1)))
    torch.testing.assert_close(lazy.Kmin(250, 1), dense.masked_fill(~mask, INF)[..., 0].topk(250, largest=False)[0])


REDUCTIONS = {
    "sum": (lambda f: f.sum(1),) * 2,
    "logsumexp": (lambda f: f.logsumexp(0),) * 2,
    "min": (lambda f: f.min(1), lambda f: f.amin(1)),
}


@both
@pytest.mark.parametrize("name", REDUCTIONS)
def test_derivatives_of_any_order_and_torch_func(backend, name):
    def ours(x, y, p):
        with anystride.use_backend(backend):
            return REDUCTIONS[name][0]((distance(Vi(x), Vj(y)) * Pm(p)).sin()).square().sum()

    def dense(x, y, p):
        return REDUCTIONS[name][1]((distance(x[:, None], y) * p).sin()).square().sum()

    tensors = [randn(*shape, dtype=torch.float64) for shape in ((3, 2), (4, 2), (1,))]
    with anystride.trace() as launches:
        assert gradcheck(ours, tensors, check_forward_ad=True) and gradgradcheck(ours, tensors, fast_mode=True)
    assert {launch.backend for launch in launches} == {backend}
    x, y, p = (x.detach() for x in tensors)
    for transformed in (
        lambda f: vmap(grad(f, 1), (2, None, None))(torch.stack([x, -x], 2), y, p),
        lambda f: jvp(grad(f), (x, y, p), (x.cos(), y.cos(), p)),
        lambda f: jacrev(jacrev(grad(f, 2), 2), 2)(x, y, p),
    ):
        torch.testing.assert_close(transformed(ours), transformed(dense))


@both
def test_solve(backend):
    def ours(x, b):
        return (-Vi(x).sqdist(Vj(x))).exp().solve(Vi(b), alpha=0.1, eps=1e-13, backend=backend)

    def dense(x, b):
        return torch.linalg.solve(
            (-distance(x[..., None, :], x[..., None, :, :])[..., 0]).exp() + 0.1 * torch.eye(6), b
        )

    x, b = randn(6, 2, dtype=torch.float64), randn(6, 3, dtype=torch.float64)
    assert_close(ours(x, b), dense(x, b), 1e-6)
    assert gradcheck(ours, (x, b), check_forward_ad=True, fast_mode=True) and gradgradcheck(
        ours, (x, b), fast_mode=True
    )
    batch = torch.stack([x, 2 * x]).detach()
    assert_close(ours(batch, b), dense(batch, b), 1e-6)
    assert_close(*(vmap(grad(lambda x, f=f: f(x, b).sum()))(batch) for f in (ours, dense)), 1e-5)


def test_solve_with_placeholders_and_a_variable():
    x, b = torch.randn(30, 2).double(), torch.randn(30, 3).double()
    kernel, unknown = (-Vi(0, 2).sqdist(Vj(1, 2))).exp(), Vj(2, 3)
    expected = torch.linalg.solve((-torch.cdist(x, x).square()).exp() + torch.eye(30), b)
    assert_close(kernel.solve(Vi(2, 3), alpha=1.0)(x, x, b), expected, 1e-5)
    assert_close((kernel * unknown).solve(unknown, unknown, alpha=1.0)(x, x, b), expected, 1e-5)
    with pytest.warns(RuntimeWarning, match="did not converge within 2 iterations"):
        kernel.solve(Vi(2, 3), max_iterations=2)(x, x, b)


def test_solve_with_a_vector_and_a_small_gradient():
    x, b = torch.randn(30, 2).double(), randn(30, dtype=torch.float64)
    found = (-Vi(x).sqdist(Vj(x))).exp().solve(b, alpha=1.0)
    expected = torch.linalg.solve((-torch.cdist(x, x).square()).exp() + torch.eye(30), b)
    assert_close(found, expected, 1e-5)
    assert_close(*(1e9 * torch.autograd.grad(1e-9 * y.sum(), b)[0] for y in (found, expected)), 1e-5)


def test_a_row_that_ranges_leave_empty_sends_back_no_gradient():
    x, y = torch.tensor([[1.0], [3.0]], requires_grad=True), torch.tensor([[3.0]], requires_grad=True)
    ranges = [torch.tensor(x) for x in ([[0, 1]], [1], [[0, 1]]) * 2]
    Vi(x).sqdist(Vj(y)).log().reduction("Min", axis=1, ranges=ranges)[0].backward()
    assert x.grad.tolist() == [[-1], [0]] and y.grad.tolist() == [[1]]
