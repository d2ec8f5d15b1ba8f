"""Formulas at extremes: above all, softmax at a low temperature.

A value that is computed in two passes has the same bits in both, so that f - max f is 0 however large f is.
"""

import pytest
import torch
from torch.testing import assert_close

import anystride
from anystride import LazyTensor, Vi, Vj

# Each is a score of two points, for lazy tensors and for dense ones alike. Some end in a product, which invites fusing.
SCORES = {
    "distance": lambda x, y, t: -((x - y) ** 2).sum(-1) / t,
    "scaled distance": lambda x, y, t: ((x - y) ** 2).sum(-1) * (-1 / t),
    "potential": lambda x, y, t: (x * x).sum(-1) * (0.3 / t) - ((x - y) ** 2).sum(-1) * (0.7 / t),
    "dot product": lambda x, y, t: (x * y).sum(-1) / t,
    "with a step in its gradient": lambda x, y, t: -(x - y).abs().sum(-1) / t,
    "exponential": lambda x, y, t: (-((x - y) ** 2).sum(-1) / 300).exp() / t,
}
CASES = [*((name, 3) for name in SCORES), ("distance", 20), ("dot product", 20), ("dot product", 300)]


@pytest.fixture(params=["cpu", "reference", "triton"])
def backend(request):
    if reason := anystride.core.backends.obstacle(request.param, "cpu", None):
        pytest.skip(reason)
    with anystride.use_backend(request.param), anystride.trace() as launches:
        yield request.param
    assert {launch.backend for launch in launches} <= {request.param}


def points(width, batch=()):
    return [torch.randn(*batch, count, width, requires_grad=True) for count in (20, 50)]


def lazily(score, x, y, t):
    return score(LazyTensor(x[..., None, :]), LazyTensor(y[..., None, :, :]), t)


def densely(score, x, y):
    return score(x.double()[..., None, :], y.double()[..., None, :, :], 1.0)


@pytest.mark.parametrize(("name", "width"), CASES)
def test_the_gradient_of_a_soft_maximum_is_that_of_the_maximum(backend, name, width):
    (x, y), grad_output = points(width), torch.randn(20)
    expected = torch.autograd.grad(densely(SCORES[name], x, y).amax(1), (x, y), grad_output.double())
    for t in (1e-8, 1e-10, 3e-17):
        found = t * lazily(SCORES[name], x, y, t).logsumexp(1)[:, 0]
        assert_close(torch.autograd.grad(found, (x, y), grad_output), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("width", [3, 300])
def test_gradients_that_are_planned_otherwise_than_forward(backend, width):
    """Those of a shared point and of a parameter have other axes in the lanes, so a wide sum is formed another way."""
    if (backend, width) == ("triton", 300) and not torch.cuda.is_available():
        pytest.skip("the interpreter's product and its multiply-add do not round as a GPU's do")
    x, y, gain = torch.randn(33, 20, width), torch.randn(1, 50, width), torch.tensor([1.3], requires_grad=True)
    dots = lazily(SCORES["dot product"], x, y.requires_grad_(), 1e-9)
    found = torch.autograd.grad(1e-9 * (dots * LazyTensor(gain)).logsumexp(2).sum(), (y, gain))
    expected = torch.autograd.grad((densely(SCORES["dot product"], x, y) * gain).amax(2).sum(), (y, gain))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["distance", "scaled distance", "potential"])
def test_a_reduction_cancels_in_a_later_formula(backend, name):
    f = lazily(SCORES[name], *[x.detach() for x in points(3)], 1e-8)
    ones = torch.ones(20, 1)
    for shift in (f.max(1), f.logsumexp(1)):
        assert_close((f - Vi(shift)).exp().sum(1), ones, rtol=0, atol=0)
        assert_close((f == Vi(shift)).sum(1), ones, rtol=0, atol=0)


@pytest.mark.parametrize("width", [3, 20])
def test_a_softmax_along_the_last_axis(backend, width):
    f = Vi(torch.randn(20, width)) * Vj(torch.randn(50, width)) * 1e9
    assert_close((f - f.max(-1)).exp().sum(-1).sum(1), torch.full((20, 1), 50.0), rtol=0, atol=0)


@pytest.mark.parametrize("scores", [1, 2])
def test_a_softmax_average_takes_the_nearest_weight_and_does_not_move(backend, scores):
    (x, y), weights = points(3), torch.randn(50, 2, requires_grad=True)
    f = lazily(SCORES["distance"], x, y, 1e-8) * LazyTensor([1.0, 1.7][:scores])
    found, expected = f.sumsoftmaxweight(Vj(weights), 1), weights[densely(SCORES["distance"], x, y).argmax(1)]
    assert_close(found, expected)
    gradients = (torch.autograd.grad(z.sin().sum(), (x, y, weights), materialize_grads=True) for z in (found, expected))
    assert_close(*gradients)


def test_forward_mode(backend):
    (x, y), direction = [x.detach() for x in points(3)], torch.randn(20, 3)
    found = torch.func.jvp(lambda x: 1e-9 * lazily(SCORES["distance"], x, y, 1e-9).logsumexp(1), (x,), (direction,))
    expected = torch.func.jvp(lambda x: densely(SCORES["distance"], x, y).amax(1, True).float(), (x,), (direction,))
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_attention_at_a_vast_scale(backend):
    query, key, value, bias = torch.randn(20, 8), torch.randn(50, 8), torch.randn(50, 2), torch.randn(20, 50) * 1e7
    found = anystride.scaled_dot_product_attention(query, key, value.requires_grad_(), bias, scale=1.3e8)
    expected = value[(query.double() @ key.double().T * 1.3e8 + bias).argmax(1)]
    assert_close(*((z, torch.autograd.grad(z.sin().sum(), value)) for z in (found, expected)))


@pytest.mark.parametrize("weights", [1, 2])
def test_a_term_of_weight_zero_does_not_drown_the_others(backend, weights):
    scores = torch.tensor([[500.0], [3.0], [1.0], [0.0]], requires_grad=True)
    weight = torch.tensor([[0, 0], [0, 1], [2, 0], [1, 3.0]])[:, :weights].requires_grad_()
    found = Vj(scores).logsumexp(1, weight=Vj(weight))
    expected = (weight[1:].double() * scores[1:].double().exp()).sum(0, keepdim=True).log().float()
    assert_close(found, expected)
    ours, exact = (torch.autograd.grad(z.sum(), (scores, weight)) for z in (found, expected))
    assert_close((ours[0], ours[1][1:]), (exact[0], exact[1][1:]))
    assert (ours[1][0] > 1e25).all()


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize(("infinite", "nan"), [(0, 1), (1, 0), (0, -1), (-1, 0), (0, None), (-1, None)])
def test_infinity_does_not_hide_a_nan(backend, rows, infinite, nan):
    scores = torch.randn(1100 if backend == "triton" else 20_000, 1)
    scores[infinite] = torch.inf
    if nan is not None:
        scores[nan] = torch.nan
    found = (Vi(torch.zeros(rows, 1)) + Vj(scores)).logsumexp(1)
    assert_close(found, scores.logsumexp(0).expand(rows, 1), equal_nan=True)


def test_a_temperature_of_any_sign_for_each_row(backend):
    temperatures = torch.tensor([1e-9, -1e-9, 0.7, -3.0, 0.0, -0.0, torch.inf, -torch.inf, torch.nan])[:, None]
    plain = torch.randn(500, 1)
    special = [plain.index_fill(0, torch.tensor([300]), x) for x in (0, torch.inf, -torch.inf, torch.nan)]
    for scores in (plain, plain.abs(), torch.full_like(plain, -torch.inf), *special):
        numerators = Vi(torch.zeros_like(temperatures)) + Vj(scores)
        found = (numerators / Vi(temperatures)).logsumexp(1)
        assert_close(found, (scores.T / temperatures).logsumexp(1, True), equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.complex64, 1e30), (torch.complex64, 1e-30), (torch.complex128, 1e200)]
)
def test_complex_moduli_and_quotients_whose_squares_are_out_of_range(backend, dtype, size):
    z, w = (torch.randn(count, 1, dtype=dtype) * size for count in (5, 6))
    assert_close(Vi(z).abs().dense(), z.abs(), rtol=1e-6, atol=0)
    assert_close((Vi(z) / Vj(w)).dense(), z / w.T)
