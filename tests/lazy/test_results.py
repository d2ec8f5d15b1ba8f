"""Where results go and what they look like: `out`, empty shapes, and PyTorch's default device and type."""

import contextlib
import math

import numpy
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import anystride
from anystride import LazyTensor, Pm, Vi, Vj
from anystride.lazy import clusters
from anystride.lazy.arrays import NumpyLazyTensor

X, Y, V = torch.randn(19, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64).split([5, 7, 7])
WRITERS = {
    "sum": (lambda K, v, **out: K.sum(1, **out), lambda K: K.sum(1, keepdim=True)),
    "logsumexp": (lambda K, v, **out: K.logsumexp(0, **out), lambda K: K.logsumexp(0)[:, None]),
    "argKmin": (lambda K, v, **out: K.argKmin(2, 1, **out), lambda K: K.topk(2, largest=False)[1]),
    "complex": (lambda K, v, **out: (K * (1 + 2j)).sum(1, **out), lambda K: (K * (1 + 2j)).sum(1, keepdim=True)),
    "@ matrix": (lambda K, v, **out: K.__matmul__(v, **out), lambda K: K @ V),
    "@ vector": (lambda K, v, **out: K.__matmul__(v[:, 0], **out), lambda K: K @ V[:, 0]),
    "@ nothing": (lambda K, v, **out: K.__matmul__(v[:, :0], **out), lambda K: K @ V[:, :0]),
    "called later": (lambda K, v, **out: K.__matmul__(v[:, 0], call=False)(**out), lambda K: K @ V[:, 0]),
}
TENSORS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "stepped": lambda x: torch.stack([x, x], -1)[..., 1],
    "negative": lambda x: x._neg_view(),
    "conjugate": lambda x: x.conj(),
    "conjugate and negative": lambda x: x.conj()._neg_view(),
}


def in_records(x):
    records = numpy.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    return records["value"]


ARRAYS = {
    "plain": lambda x: x,
    "Fortran": numpy.asfortranarray,
    "reversed": numpy.flip,
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "a field of records": in_records,
    "unaligned": lambda x: numpy.zeros(x.nbytes + 1, "u1")[1:].view(x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_of_out_is_written(name):
    (write, formula), kernel = WRITERS[name], Vi(X) | Vj(Y)
    expected = formula(X @ Y.T)
    with anystride.trace() as launches:
        for layout, make in TENSORS.items():
            out = make(torch.zeros_like(expected))
            assert write(kernel, V, out=out) is out
            torch.testing.assert_close(out.clone(), expected, msg=layout)
        for layout, make in ARRAYS.items():
            out = make(numpy.zeros_like(expected.numpy()))
            assert write(NumpyLazyTensor(kernel), V.numpy(), out=out) is out
            numpy.testing.assert_allclose(out, expected.numpy(), err_msg=layout)
    assert {launch.backend for launch in launches} == {"cpu"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", TENSORS)
def test_out_passes_gradients_on(layout, dtype):
    x, v = torch.tensor([[1.0], [2]], dtype=dtype), torch.tensor([[3.0, 4], [5, 6]], dtype=dtype, requires_grad=True)
    out = TENSORS[layout](torch.zeros(2, 2, dtype=dtype))
    (Vi(x) * Vj(x)).__matmul__(v, out=out, backend="reference").sum().backward()
    assert out.tolist() == [[13, 16], [26, 32]] and v.grad.tolist() == [[3, 3], [6, 6]]


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (numpy.frombuffer(bytes(40)), ValueError, "out is a read-only array"),
        (as_strided(numpy.zeros(1), (5,), (0,)), ValueError, "overlaps itself"),
        (as_strided(numpy.zeros(1, ">f8"), (5,), (0,)), ValueError, "overlaps itself"),
        (numpy.zeros(5, "f4")[::-1], ValueError, "out is torch.float32"),
        (numpy.zeros((5, 1)), ValueError, r"shape \(5, 1\), but .* \(5,\)"),
        ([0.0] * 5, TypeError, "out is of type list"),
        (X.numpy()[:, 0], ValueError, "out overlaps variable 0"),
        (torch.zeros(5, dtype=torch.float64, requires_grad=True), ValueError, "out is a leaf that requires"),
    ],
)
def test_an_out_that_cannot_be_written_is_refused(out, error, message):
    with anystride.trace() as launches, pytest.raises(error, match=message):
        NumpyLazyTensor(Vi(X) | Vj(Y)).__matmul__(V[:, 0], out=out)
    assert not launches


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("batch", "M", "N", "of_v"),
    [
        ((), 5, 7, (7, 0)),
        ((), 5, 1, (1, 0)),
        ((2,), 5, 7, (3, 1, 7, 0)),
        ((), 0, 7, (7, 2)),
        ((), 5, 0, (0, 2)),
        ((), 5, 0, (0,)),
        ((), 0, 0, (0, 0)),
        ((0,), 5, 7, (7, 2)),
    ],
)
def test_empty_products(backend, batch, M, N, of_v):
    x, y, v = (torch.randn(shape, requires_grad=True) for shape in ((*batch, M, 1, 2), (1, N, 2), of_v))
    found, expected = (LazyTensor(x) | LazyTensor(y)).__matmul__(v, backend=backend), (x * y).sum(-1) @ v
    torch.testing.assert_close(*((z, *torch.autograd.grad(z.sum(), (x, y, v))) for z in (found, expected)))


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda x, y: (Vi(x[:0]) | Vj(y)).Kmin(2, 1), (0, 2)),
        (lambda x, y: (Vi(x[:0]) * Vj(y)).Kmin(3, 1), (0, 3, 2)),
        (lambda x, y: (Vi(x[:0]) * Vj(y)).max(1), (0, 2)),
        (lambda x, y: (Vi(x[:0]) | Vj(y)).logsumexp(1), (0, 1)),
        (lambda x, y: (Vi(x[:0]) | Vj(y)).sumsoftmaxweight(Vj(y), 1), (0, 2)),
        (lambda x, y: (Vi(x[:0]) * Vj(y)).exp1j().sum(1).real, (0, 2)),
        (lambda x, y: ((Vi(x) | Vj(y)).exp1j() @ y[:, :0]).real, (5, 0)),
        (lambda x, y: (Vi(x[:0].long()) * Vj(y)).dense(), (0, 7, 2)),
        (lambda x, y: (Vi(x[:0]) | Vj(x[:0])).solve(y[:0]), (0, 2)),
        (lambda x, y: (Vi(x) | Vj(x)).solve(x[:, :0]), (5, 0)),
        (lambda x, y: (Vi(x) | Vj(x)).solve(x.expand(0, 5, 2)), (0, 5, 2)),
        (lambda x, y: torch.vmap((Vi(x) | Vj(x)).solve)(x.expand(0, 5, 2)), (0, 5, 2)),
        (lambda x, y: clusters.cluster_ranges_centroids(x[:0], clusters.grid_cluster(x[:0], 1.0))[1], (0, 2)),
    ],
)
def test_other_empty_results(call, shape):
    x, y = X.clone().requires_grad_(), Y.clone().requires_grad_()
    found = call(x, y)
    assert found.shape == shape and found.dtype == torch.float64
    assert not any(z.any() for z in torch.autograd.grad(found.sum(), (x, y), materialize_grads=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int8, torch.complex64])
def test_a_centroid_is_summed_in_a_wide_dtype(dtype):
    x, labels = torch.randint(50, 120, (2049, 2)).to(dtype), (torch.arange(2049) == 0).int()
    x = x * (1 + 0.5j) if dtype.is_complex else x
    _, centroids, counts = clusters.cluster_ranges_centroids(x, labels)
    exact = x.to(torch.promote_types(dtype, torch.float64))
    torch.testing.assert_close(centroids, torch.stack([exact[1:].mean(0), exact[0]]).to((x / 1).dtype))
    assert counts.tolist() == [2048, 1] and torch.equal(clusters.cluster_centroids(x, labels), centroids)


def test_a_cluster_of_no_weight_has_a_centroid_in_float16():
    x, weights = torch.rand(3, 2).half(), torch.tensor([1, 1, 0]).half()
    assert torch.equal(clusters.cluster_ranges_centroids(x, torch.tensor([0, 0, 1]), weights)[1][1], x[2])


@pytest.mark.parametrize(("scalar", "others"), [(torch.float64, torch.float32), (torch.float16, torch.float64)])
def test_a_single_number_has_no_say_in_a_formula_s_dtype(scalar, others):
    x = torch.randn(5, 2, dtype=others)
    formula = (-LazyTensor(torch.tensor([2.0], dtype=scalar)) * Vi(x).sqdist(Vj(x))).exp()
    assert formula.dtype == torch.sum(formula, 1, dtype=others).dtype == others
    assert formula.solve(torch.ones(5, 1, dtype=torch.int64), alpha=1).dtype == others


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


RANGES = [numpy.array(x)[::-1] for x in ([[0, 5]], [1], [[0, 4]], [[0, 4]], [1], [[0, 5]])]
LABELS = torch.tensor([[2**30], [2**30 + 1], [2**30], [0], [0]])
CALLS = {
    "sum": lambda x, y: (-Vi(x).sqdist(Vj(y)) / 0.3).exp() @ y,
    "logsumexp": lambda x, y: (Vi(x) | Vj(y)).logsumexp(1),
    "Kmin": lambda x, y: (Vi(x) | Vj(y)).Kmin(2, 1),
    "a number for a placeholder": lambda x, y: (Vi(0, 2) * Vj(y) * Pm(1, 1)).sum(1)(x, math.pi),
    "integers": lambda x, y: ((Vi(LABELS) == Vj(LABELS)) * Vj(x)).sum(1),
    "ranges of arrays": lambda x, y: (Vi(x) | Vj(y)).sum(1, ranges=RANGES),
    "ranges of tensors": lambda x, y: (Vi(x) | Vj(y)).min(1, ranges=[torch.from_numpy(z.copy()) for z in RANGES]),
    "solve": lambda x, y: (Vi(x) | Vj(x)).solve(x, alpha=1.0),
    "clusters": lambda x, y: clusters.cluster_ranges_centroids(x, clusters.grid_cluster(x, [0.5, 1]))[1],
}
DEFAULTS = {"meta": lambda: torch.device("meta"), "bfloat16": lambda: default_dtype(torch.bfloat16)}


@pytest.mark.parametrize("default", DEFAULTS)
@pytest.mark.parametrize("name", CALLS)
def test_the_default_device_and_type_change_nothing(name, default):
    def results():
        found = CALLS[name](x, y)
        return found, *torch.autograd.grad(found.sum(), x), NumpyLazyTensor(x, 0).dtype.itemsize

    x, y = X.clone().requires_grad_(), Y
    with DEFAULTS[default](), anystride.trace() as launches:
        found = results()
    assert {launch.backend for launch in launches} <= {"cpu"}
    torch.testing.assert_close(found, results(), atol=0, rtol=0)
