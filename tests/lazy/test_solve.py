"""`solve` with awkward right sides, and under saved-tensor hooks."""

import contextlib
import math

import pytest
import torch
from torch.autograd import graph
from torch.utils.checkpoint import checkpoint

import anystride
from anystride import Vi, Vj

pytestmark = pytest.mark.filterwarnings("error:solve did not converge")


def ours(x, b, **keywords):
    return (-Vi(x).sqdist(Vj(x))).exp().solve(b, alpha=1.0, **keywords)


def dense(x, b):
    x = x.double()
    kernel = (-(x[:, None] - x).square().sum(-1)).exp()
    return torch.linalg.solve(kernel + torch.eye(len(x), dtype=x.dtype), b.double())


def assert_each_entry_close(found, expected, tolerance):
    scale = expected.abs().amax((-2, -1), keepdim=True).clamp(min=1e-300)
    torch.testing.assert_close(found.double() / scale, expected.double() / scale, atol=tolerance, rtol=0)


SCALES = {
    torch.float32: ([0, 1e-36, 1e-25, 1, 1e20, 1e36], 1e-5),
    torch.float64: ([0, 1e-290, 1e-170, 1, 1e170, 1e300], 1e-5),
    torch.bfloat16: ([1e-30, 1, 1e30], 1e-2),
    torch.float16: ([1e-3, 1, 1e4], 2e-3),
}


@pytest.mark.parametrize(("dtype", "backend"), [*((x, "cpu") for x in SCALES), (torch.float32, "reference")])
def test_each_entry_of_a_batch_has_a_scale_of_its_own(dtype, backend):
    scales, tolerance = SCALES[dtype]
    scales, x = torch.tensor(scales, dtype=torch.float64).view(-1, 1, 1), torch.randn(20, 2).to(dtype)
    b, cotangent = ((torch.randn(len(scales), 20, 2) * y).to(dtype) for y in (scales, scales.flip(0)))
    with anystride.trace() as launches:
        found = ours(x, b.requires_grad_(), backend=backend)
        (gradient,) = torch.autograd.grad(found, b, cotangent)
    assert found.dtype == dtype and {launch.backend for launch in launches} == {backend}
    assert_each_entry_close(found, dense(x, b), tolerance)
    assert_each_entry_close(gradient, dense(x, cotangent), tolerance)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_points_gradient_at_any_scale(scale):
    x, b = torch.randn(20, 2, requires_grad=True), torch.randn(20, 2)
    for of_b, of_loss in ((scale, 1), (1, scale)):
        found, expected = (torch.autograd.grad(f(x, b * of_b).sum() * of_loss, x)[0] for f in (ours, dense))
        assert_each_entry_close(found, expected, 1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_right_side_that_is_not_finite_spoils_its_own_column_only(value):
    x, b = torch.randn(20, 2, requires_grad=True), torch.randn(2, 20, 2, requires_grad=True)
    spoiled = b.detach().clone()
    spoiled[0, 3, 1] = value
    of_x, of_b = torch.autograd.grad(ours(x, b), (x, b), spoiled)
    for found in (ours(x, spoiled), of_b):
        assert found[0, :, 1].isnan().all()
        assert_each_entry_close(found[0, :, :1], dense(x, b[0, :, :1]), 1e-5)
        assert_each_entry_close(found[1], dense(x, b[1]), 1e-5)
    assert of_x.isnan().all() and torch.autograd.grad(ours(x, spoiled).sum(), x)[0].isnan().all()


def test_a_right_side_of_integers():
    x, b = torch.randn(20, 2), torch.randint(2**40, (20, 2))
    assert_each_entry_close(ours(x, b), dense(x, b), 1e-5)


def test_the_settings_may_come_with_the_call():
    x, b = torch.randn(2, 20, 2)
    solve = (-Vi(x).sqdist(Vj(x))).exp().solve(b, call=False)
    assert_each_entry_close(solve(alpha=1.0, eps=0, max_iterations=torch.tensor(99)), dense(x, b), 1e-5)


@contextlib.contextmanager
def nested_hooks():
    packed = []
    with graph.save_on_cpu(), graph.saved_tensors_hooks(lambda x: packed.append(1) or [x.detach()], lambda x: x[0]):
        yield
        packed.clear()
        torch.ones(1, requires_grad=True).sin()
        assert packed  # The hooks are still in place, and in their order.


@pytest.mark.parametrize("hooks", [graph.save_on_cpu, nested_hooks, "checkpoint"])
def test_derivatives_under_saved_tensor_hooks(hooks):
    x, b = (torch.randn(6, 2, dtype=torch.float64, requires_grad=True) for _ in range(2))

    def gradients(solve):
        return torch.autograd.grad(solve(x, b).sin().sum(), (x, b), create_graph=True)

    def both_orders(first):
        return *first, *torch.autograd.grad(sum(y.square().sum() for y in first), (x, b))

    def solve(x, b):
        return ours(x, b, eps=1e-12)

    if hooks == "checkpoint":
        found = both_orders(checkpoint(gradients, solve, use_reentrant=False))
    else:
        with hooks():
            found = both_orders(gradients(solve))
    torch.testing.assert_close(found, both_orders(gradients(dense)))


def test_each_column_is_a_system_of_its_own():
    x = torch.randn(60, 2)
    b = torch.stack([torch.ones(60), 1e-12 * torch.randn(60), torch.full((60,), math.nan)], 1)
    found = ours(x, b)
    assert_each_entry_close(found[:, :2].T[..., None], dense(x, b[:, :2]).T[..., None], 1e-4)
    assert found[:, 2].isnan().all()


@pytest.mark.parametrize("shape", [(1, 3), (1,), (2, 1, 3)])
def test_a_right_side_of_one_row_does_not_broadcast(shape):
    with pytest.raises(ValueError, match="other has 1 row, but the operator is 60 × 60"):
        ours(torch.randn(60, 2), torch.randn(shape))
    x, b = torch.randn(1, 2), torch.randn(1, 3)
    assert_each_entry_close(ours(x, b), dense(x, b), 1e-5)
