"""What can be written, against the same in dense PyTorch."""

import math
import os
import random

import pytest
import torch

from anystride import LazyTensor, Pm, Vi, Vj
from anystride.testing.verify import assert_close
from tests.lazy.cases import check, randn
from tests.testing.layouts import layouts

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def last(function):
    return lambda *x: function(*x).unsqueeze(-1)


def paired(x, y):
    return torch.broadcast_tensors(x, y)


def outer(x, y):
    return (x[..., None] * y[..., None, :]).flatten(-2)


def matrix(x, rows):
    return x.unflatten(-1, (rows, -1))


SAME = [
    lambda x, y: (2 - x) / (y * y + 1) - 3 / (x * x + 1.5) + (-y) ** 3 + (x * x + 1) ** -2 + x**0,
    lambda x, y: (x * x + 1) ** y + 2**y + abs(x - y) ** 1.7,
    lambda x, y: torch.exp(x) * y.cos() + (x * y).sin() + (x * x + y * y).log() + torch.sqrt(x * x + y * y),
    lambda x, y: (x * y).tanh() + torch.sigmoid(x - y) + (x + y).erf() + (x * x + y * y).rsqrt(),
    lambda x, y: (x * y).tanh().asin() + (x - y).tanh().acos() + (x + y).atan() + x.atan2(y),
    lambda x, y: (x * y).sinc() + (x - y).relu() + (x + y).sign() * x + (x * y).clamp(-0.5, 0.3) + (x * 3 + y).round(),
    lambda x, y: x * (x < y) + y * (x >= 0.5) + (x != y) * 2 + (x == x) * y + (x > y) * x + (y <= 0) * x,
    lambda x, y: x[..., 1:] * y[..., :-1] + x[..., :1] * y[..., -1:] + (x * y)[..., ::2][..., :1],
]
DIFFERENT = [
    (lambda x, y: (x * x * y * y).xlogx(), lambda x, y: torch.xlogy(x * x * y * y, x * x * y * y)),
    (lambda x, y: (x - y).ifelse(x, y * y) + (x * y).step(), lambda x, y: torch.where(x >= y, x, y * y) + (x * y >= 0)),
    (lambda x, y: (x * y).mod(0.7, -0.2), lambda x, y: (x * y + 0.2) % 0.7 - 0.2),
    (lambda x, y: x.clamp(y, y + 1) + (x * y).round(1), lambda x, y: x.clamp(y, y + 1) + (x * y).round(decimals=1)),
    (lambda x, y: (x * y).min(-1) + (x + y).max(), lambda x, y: (x * y).amin(-1, True) + (x + y).amax(-1, True)),
    (
        lambda x, y: (x * y).argmin(-1) * x + (x + y).argmax(2),
        lambda x, y: (x * y).argmin(-1, True) * x + (x + y).argmax(-1, True),
    ),
    (
        lambda x, y: (x - y).normalize() + (x + y).norm(-1),
        lambda x, y: (x - y) / (x - y).norm(dim=-1, keepdim=True) + (x + y).norm(dim=-1, keepdim=True),
    ),
    (
        lambda x, y: x.weightedsqdist(y, y) + x.weightedsqnorm(y[0]),
        last(lambda x, y: (y * (x - y) ** 2 + y[..., :1] * x * x).sum(-1)),
    ),
    (lambda x, y: x.weightedsqnorm(y.tensorprod(x)), last(lambda x, y: (x * y).sum(-1) * (x * x).sum(-1))),
    (lambda x, y: x.tensorprod(y).sin(), lambda x, y: outer(x, y).sin()),
    (lambda x, y: x.matvecmult(y[:2]), lambda x, y: (x.unflatten(-1, (-1, 2)) * y[..., None, :2]).sum(-1)),
    (lambda x, y: y[:2].vecmatmult(x), lambda x, y: (matrix(x, 2) * y[..., :2, None]).sum(-2)),
    (
        lambda x, y: LazyTensor.cat((x * y, y, x.elem(1)), -1),
        lambda x, y: torch.cat([x * y, paired(x, y)[1], paired(x, y)[0][..., 1:2]], -1),
    ),
    (lambda x, y: (x * y).argmin(-1).one_hot(x.ndim) * y, lambda x, y: (x * y == (x * y).amin(-1, True)) * y),
    (
        lambda x, y: x.keops_tensordot(y, (2, x.ndim // 2), (2, x.ndim // 2), (1,), (1,), (1, 0)),
        lambda x, y: (matrix(x, 2) @ matrix(y, 2).mT).mT.flatten(-2),
    ),
    (
        lambda x, y: x.keops_kron(y[:2], (2, x.ndim // 2), (2, 1)),
        lambda x, y: (matrix(x, 2)[..., None, :] * y[..., None, :2, None]).flatten(-3),
    ),
    (lambda x, y: (x | y).sin().grad(x, y[0]), lambda x, y: (x * y).sum(-1, True).cos() * y * y[..., :1]),
    (lambda x, y: (x * y).sin().diff(y, x), lambda x, y: (x * y).cos() * x * x),
]


def compare(lazily, densely, operands, backend="cpu"):
    def formula(**x):
        return (lazily if isinstance(x["x"], LazyTensor) else densely)(*x.values())

    check(formula, operands, backend=backend, slack=100)


@both
@pytest.mark.parametrize("width", [4, 10])
@pytest.mark.parametrize(("lazily", "densely"), [*((f, f) for f in SAME), *DIFFERENT])
def test_real_formulas(backend, width, lazily, densely):
    compare(
        lazily,
        densely,
        {"x": randn(5, 1, width, dtype=torch.float64), "y": randn(1, 7, width, dtype=torch.float64)},
        backend,
    )


COMPLEX = [
    (lambda x, y, r: (x * y.conj() + r) / (x - 2j * y) - r / y + (x * r).exp() + x**3 / 2,) * 2,
    (lambda x, y, r: (x + y).abs() * x.real + (x * y).angle() * y.imag,) * 2,
    (
        lambda x, y, r: r.exp1j() * x + r.real2complex() - r.imag2complex(),
        lambda x, y, r: (1j * r).exp() * x + r - 1j * r,
    ),
    (lambda x, y, r: (x * y).sum(-1) + x[1], lambda x, y, r: (x * y).sum(-1, True) + x[..., 1:]),
]


@both
@pytest.mark.parametrize(("lazily", "densely"), COMPLEX)
def test_complex_formulas(backend, lazily, densely):
    x, y = randn(5, 1, 2, dtype=torch.complex128), torch.randn(2, 7, 1, dtype=torch.complex128).permute(2, 1, 0).conj()
    compare(lazily, densely, {"x": x, "y": y.requires_grad_(), "r": randn(1, 7, 1, dtype=torch.float64)}, backend)


UNARY = [
    torch.sin,
    torch.tanh,
    torch.neg,
    torch.square,
    torch.sigmoid,
    lambda x: (x * x + 1).sqrt(),
    lambda x: (x * x + 1).log(),
]
BINARY = [torch.add, torch.sub, torch.mul, torch.mul, lambda a, b: a / (b * b + 1), lambda a, b: a * (-b * b).exp()]


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 10))))
def test_properties(seed):
    """Random formulas of random variables in random layouts, to the second derivative."""
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    torch.set_num_threads(draw.randint(1, 4))
    sizes, width = [draw.choice([1, 2, 7]), draw.choice([1, 5, 40]), draw.choice([1, 9, 210])], draw.choice([1, 3, 9])
    tensors = []
    for _ in range(4):
        shape = [size if draw.random() < 0.55 else 1 for size in (*sizes, width)]
        arranged = [x for name, x in layouts(torch.randn(shape, dtype=torch.float64)) if "2**31" not in name]
        tensors.append(draw.choice(arranged).requires_grad_())
    steps = [(draw.choice(BINARY), [n, -1]) for n in range(3)]
    for count in range(4):
        function = draw.choice([*UNARY, *BINARY, *BINARY, "sum"])
        steps.insert(draw.randrange(4), (function, [-1, draw.randrange(4 + count) % 4][: 1 + (function in BINARY)]))
    name, axis = draw.choice(["sum", "sum", "logsumexp"]), draw.choice([1, 2])

    def derivatives(values, options):
        for function, picks in steps:
            values.append(values[-1].sum(-1, **options) if function == "sum" else function(*(values[n] for n in picks)))
        result = getattr(values[-1], name)(axis)
        first = torch.autograd.grad(result.sin().sum(), tensors, create_graph=True)
        return result, *first, *torch.autograd.grad(sum(x.sin().sum() for x in first), tensors, materialize_grads=True)

    found, expected = derivatives(list(map(LazyTensor, tensors)), {}), derivatives(list(tensors), {"keepdim": True})
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-9)


@both
def test_the_habits_of_keops(backend):
    x = torch.zeros(1, 2, requires_grad=True)
    lazy = Vi(x)
    found = LazyTensor.cat([lazy.rsqrt(), lazy.step(), lazy.ifelse(3, 4), lazy.xlogx(), lazy.sinc()]).sum(
        1, backend=backend
    )
    assert found[0, ::2].tolist() == [0, 1, 3, 0, 1]
    (lazy.sqrt() + lazy.norm2() + lazy.normalize() + lazy.sinxdivx()).sum(1, backend=backend).sum().backward()
    assert not x.grad.any()


def test_shapes_and_variables():
    x, y = torch.randn(2, 5, 1, 3), torch.randn(7, 3)
    lazy = LazyTensor(x) * LazyTensor(y, axis=1) + [1.0, 2, 3] + Pm(torch.ones(3)) * torch.tensor(2.0)
    summed = lazy.sum(-1)
    assert (lazy.shape, lazy.ndim, lazy.dim(), lazy.dtype) == ((2, 5, 7, 3), 3, 4, torch.float32)
    assert (summed.shape, summed._shape, summed.T.shape) == ((2, 5, 7), (2, 5, 7, 1), (2, 7, 5))
    dense, v = x * y + torch.tensor([3.0, 4, 5]), torch.randn(5, 4)
    torch.testing.assert_close([lazy.dense(), summed.t().dense()], [dense, dense.sum(-1).mT])
    torch.testing.assert_close(
        summed.T.__matmul__(v, backend="GPU_1D", sum_scheme="kahan_scheme"), dense.sum(-1).mT @ v
    )
    torch.testing.assert_close(summed @ y[:, 0], dense.sum(-1) @ y[:, 0])
    torch.testing.assert_close((y[None] / LazyTensor(x)).sum(2), (y / x).sum(2))
    assert (lazy.batchdims, lazy.ni, lazy.nj, (Vj(y) * Pm(torch.ones(1, 1))).shape) == ((2,), 5, 7, (1, 7, 3))
    assert repr(Vi(y).exp() - 0.5 * Vj(0, 1)) == "LazyTensor((exp(x0_i) - (arg0_j * 0.5)), shape=(7, 1, 3))"


def test_placeholders_and_calls_that_wait():
    x, y, p = torch.randn(5, 3), torch.randn(7, 3), torch.randn(2, 1)
    function = (Vi(0, 3) * Vj(1, 3) * Pm(2, 1)).sum(1)
    torch.testing.assert_close(function(x, y, p), p[:, None] * x * y.sum(0))
    torch.testing.assert_close(function(x, y, 2.0, backend="reference"), 2 * x * y.sum(0))
    torch.testing.assert_close((Vi(x) * Vj(y)).sum(0, call=False)(), y * x.sum(0))


def test_a_formula_at_the_limits():
    x = lazy = Vi(torch.full((3, 1), 0.5, dtype=torch.float64))
    for _ in range(400):
        lazy = lazy * x + x
    assert lazy.sum(1)[0].item() == pytest.approx(1) and len(repr(lazy)) < 400
    assert Vi(torch.ones(2, 1)).clamp(max=math.inf).sum(0).item() == 2
