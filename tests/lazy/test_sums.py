import gc
import weakref

import pytest
import torch

import anystride
from anystride import LazyTensor, Vi, Vj
from anystride.core.layouts import layout_of
from anystride.core.operands import FLOATING
from anystride.expr.graph import from_text
from anystride.jit import compiler
from anystride.lazy.plan import Varies, plan_reduction, variation
from anystride.lazy.problem import Settings
from anystride.lazy.variables import Formulas, bind
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.lazy.cases import check, distance, gaussian, points, randn, subject

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def founding(u, A, p, batch_first):
    (_, H, _), N = u.shape, A.shape[1]
    if batch_first:
        return (
            LazyTensor(u[:, :, None, :, None])
            * (LazyTensor(p.view(1, 1, 1, -1, 1)) * LazyTensor(A.view(1, H, N, 1, 1))).exp()
        )
    return (
        LazyTensor(u.permute(1, 2, 0)[:, None])
        * (LazyTensor(p.view(1, 1, -1, 1)) * LazyTensor(A.view(H, N, 1, 1))).exp()
    )


@both
@pytest.mark.parametrize("batch_first", [True, False])
def test_the_founding_case(backend, batch_first):
    u, A, p = randn(7, 5, 300), torch.randn(5, 40), torch.randn(300)
    with anystride.trace() as launches:
        result = founding(u, A, p, batch_first).sum(dim=3 if batch_first else 2, backend=backend)
        result.mean().backward()
    assert [(x.backend, x.copied) for x in launches] == [(backend, 0)] * 2
    exact = u.detach().double().requires_grad_()
    expected = torch.einsum("bhl,hnl->bhn", exact, (p.double() * A.double()[..., None]).exp())
    expected.mean().backward()
    assert_close(result[..., 0] if batch_first else result.permute(2, 0, 1), expected, 1e-5)
    assert_close(u.grad, exact.grad, 1e-5)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_planner_takes_the_exponential_once_for_the_whole_batch(batch_first):
    lazy = founding(*(torch.empty(x, device="meta") for x in ((32, 720, 4096), (720, 256), (4096,))), batch_first)
    bound = bind(Formulas(lazy._parts), lazy._sizes, {}, False)
    settings = Settings(
        bound.text, "sum", 1, bound.sizes, (len(bound.sizes) - 1,), (), torch.float32, torch.float32, "cpu"
    )
    plan = plan_reduction(settings, list(map(layout_of, bound.leaves)), 8, False)
    assert (plan.schedule.kind, plan.rows) == ("product", 0 if batch_first else None)
    assert [
        v for x, v in variation(from_text(plan.schedule.formula), plan.schedule.leaves).items() if x.op == "exp"
    ] == [Varies.PAIRS]


@pytest.mark.parametrize("sizes", [{"batch": (2,), "M": 9, "N": 11}, {"D": 11, "C": 9}])
def test_every_layout(sizes):
    operands = points(**sizes)
    operands["p"] = operands["p"].detach()
    subject(gaussian).verify_layouts(operands)


@both
@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("axis", [-2, -3])
def test_types(backend, dtype, axis):
    check(gaussian, points(dtype=dtype), lambda f: f.sum(axis), backend=backend)


@pytest.mark.parametrize("sizes", [{"M": 300, "N": 411}, {"M": 70, "N": 200, "D": 19, "C": 10}])
def test_on_every_target(target, sizes):
    torch.set_num_threads(3)
    check(gaussian, points(**sizes))


@pytest.mark.parametrize("width", [1, 2, 7, 8, 9, 16, 33, 127, 260])
def test_widths(width):
    check(lambda x, y, b, p: gaussian(x, y, b, p) + (x * y), points(D=width, C=1))
    operands = {"x": randn(37, 1, width), "y": randn(1, 53, width)}
    check(
        lambda x, y: (x | y).sin() if isinstance(x, LazyTensor) else (x * y).sum(-1, keepdim=True).sin(),
        operands,
        slack=4,
    )


@pytest.mark.parametrize("width", [3, 128])
def test_a_point_is_at_distance_zero_from_itself(width):
    x = torch.randn(100, width) + torch.tensor([100.0, -100]).repeat(50)[:, None]
    found = Vi(x).sqdist(Vj(x)).dense()
    assert not found.diagonal().any()
    torch.testing.assert_close(found, distance(x[:, None].double(), x.double())[..., 0].float())


@both
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 1, 9, 1, 3), (1, 4, 1, 11, 3), (2, 4, 1, 11, 2), (1,)],
        [(9, 1, 3), (1, 11, 3), (1, 11, 2), (5, 1, 1, 1)],  # a batch on the parameter only
        [(4, 1, 1, 3), (1, 1, 11, 3), (1, 1, 11, 2), (1,)],  # M = 1
        [(9, 1, 3), (9, 11, 3), (9, 11, 1), (1,)],  # dense operands
        [(9, 1, 3), (1, 11, 3), (60, 1, 11, 2), (1,)],  # a kernel that the batch shares
        [(9, 1, 3), (1, 11, 3), (7, 1, 1, 1), (1,)],
        [(1, 1, 3), (1, 5003, 3), (1, 5003, 2), (1,)],  # too few results for the lanes
        [(1, 1, 3), (1, 1, 3), (1, 1, 2), (1,)],
        [(4, 9, 1, 3), (4, 1, 0, 3), (4, 1, 0, 2), (1,)],
        [(0, 9, 1, 3), (1, 1, 11, 3), (1, 11, 2), (1,)],
    ],
)
def test_broadcasting(backend, shapes):
    check(gaussian, dict(zip("xybp", (randn(*shape) for shape in shapes), strict=True)), backend=backend)


def test_100_000_tiny_batches():
    check(gaussian, points(2, 3, batch=(100_000,)))


def test_a_scalar_over_a_vector_and_the_reverse():
    operands = {"x": randn(9, 1, 1), "y": (torch.rand(1, 11, 3) + 1).requires_grad_()}
    check(lambda x, y: x / y + y / (x * x + 1), operands)


def test_a_long_sum_is_accurate_and_repeats():
    torch.set_num_threads(4)
    y = torch.rand(3_000_001, 1)
    for M, width in ((1, 1), (64, 1), (64, 9)):
        sums = [(Vi(torch.ones(M, width)) * Vj(y)).sum(1) for _ in range(2)]
        assert torch.equal(*sums) and sums[0][0, 0].item() == pytest.approx(y.double().sum().item(), rel=1e-5)
    assert Vj(y).sum(1, dtype_acc="float64").item() == y.double().sum().float().item()


def test_a_new_bandwidth_size_or_layout_compiles_nothing():
    def kernel(x, y, bandwidth):
        return (-Vi(x).sqdist(Vj(y)) / bandwidth).exp().sum(1)

    kernel(torch.randn(50, 3), torch.randn(60, 3), 0.3)
    before = len(compiler._compiled)
    kernel(torch.randn(3, 500).T, torch.randn(77, 6)[:, ::2], 0.7)
    assert len(compiler._compiled) == before


@both
def test_memory_is_linear(backend):
    x, y = randn(4000, 3), randn(5000, 3)
    with allocations() as measured:
        (-Vi(x).sqdist(Vj(y))).exp().sum(1, backend=backend).sum().backward()
    assert measured.peak < 4000 * 5000 * (2 if backend == "reference" else 0.1)


def test_nothing_waits_for_the_garbage_collector():
    alive = weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(1000):
            x = randn(5, 3)
            alive.add(x)
            (-Vi(x).sqdist(Vj(x))).logsumexp(1).sum().backward()
        assert len(alive) == 1
    finally:
        gc.enable()


def test_out():
    x, y, out = torch.randn(9, 3), torch.randn(11, 3), torch.zeros(3, 9).T
    assert (Vi(x) * Vj(y)).sum(1, out=out) is out
    torch.testing.assert_close(out, x * y.sum(0))
