import pytest
import torch

import anystride
from anystride.core.operands import FLOATING
from tests.pair.cases import update_operands, update_subject

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
directions = pytest.mark.parametrize("direction", ["outgoing", "incoming"])


def check(operands, backend="cpu", **options):
    update_subject(operands, backend, **options).verify(operands)


def test_every_layout():
    operands = update_operands(dtype=torch.float64)
    update_subject(operands, eps=0.1).verify_layouts(operands)


@both
@directions
@pytest.mark.parametrize("dtype", FLOATING)
def test_types(backend, direction, dtype):
    check(update_operands(D=6, dtype=dtype), backend, direction=direction)


@directions
@pytest.mark.parametrize(
    "sizes", [{"batch": (), "N": 21, "C": 70, "D": 37}, {"batch": (2, 3), "N": 17, "C": 16, "D": 8}]
)
def test_sizes_on_every_target(target, direction, sizes):
    torch.set_num_threads(3)
    check(update_operands(**sizes), direction=direction)


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1), (2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_tiles_of_two_axes(order):
    operands = update_operands((), N=37, C=9, D=7)
    operands["x"] = torch.empty_permuted((37, 37, 9), order).normal_().requires_grad_()
    check(operands)


@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"N": 0}, {"C": 0}, {"D": 0}, {"N": 1}])
def test_empty_and_single(sizes):
    check(update_operands(**sizes), eps=0.1)


@both
@pytest.mark.parametrize("absent", ["mask", "bias", "norm"])
def test_optional_operands(backend, absent):
    check({name: x for name, x in update_operands().items() if absent not in name}, backend, eps=0.1)


@pytest.mark.parametrize("wanted", list(update_operands()))
def test_each_gradient_alone(wanted):
    operands = update_operands() | {"mask": torch.rand(2, 7, 7)}
    check({name: x.detach().requires_grad_(name == wanted) for name, x in operands.items()}, eps=0.1)


@both
def test_a_soft_mask_that_the_batch_shares(backend):
    operands = update_operands(C=70, D=40) | {"mask": torch.rand(7, 7, requires_grad=True)}
    update_subject(operands, backend).verify(operands, measure=False)


def test_the_result_may_be_changed_in_place():
    operands = update_operands()
    (expected,) = torch.autograd.grad(2 * anystride.triangle_multiplicative_update(**operands).sum(), operands["x"])
    (found,) = torch.autograd.grad(anystride.triangle_multiplicative_update(**operands).mul_(2).sum(), operands["x"])
    assert torch.equal(found, expected)


def test_the_cubic_step_is_the_contraction_kernel():
    with anystride.trace() as launches:
        anystride.triangle_multiplicative_update(**update_operands(), precision="IEEE").sum().backward()
    forward, backward = ["contraction", "triangle_update"], ["contraction"] * 2 + ["triangle_update_backward"]
    assert [(x.op, x.backend, x.copied) for x in launches] == [(op, "cpu", 0) for op in forward + backward]


def test_wide_weights_are_taken_in_parts_that_keep_scratch_small(python):
    operands = update_operands((), N=3, C=700, D=610) | {"mask": torch.rand(3, 3, requires_grad=True)}
    update_subject(operands, eps=0.1).verify(operands, measure=False)
    printed = python("""
        import torch, anystride
        from anystride.core import allocation
        torch.set_num_threads(1)
        x, w = torch.randn(3, 3, 1500, requires_grad=True), torch.randn(1500, 1500, requires_grad=True)
        weights = dict(p_in_weight=w, g_in_weight=w, p_out_weight=w[:, :750], g_out_weight=w)
        anystride.triangle_multiplicative_update(x, **weights).sum().backward()
        print(allocation.tiles.size)
    """)
    assert int(printed) < 8e6
