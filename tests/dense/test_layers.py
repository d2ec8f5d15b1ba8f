"""`linear`, `gated_mlp` and the norm, against their formulas in float64."""

import pytest
import torch

import anystride
from anystride.core.operands import FLOATING, HALF
from anystride.dense.api import NORM
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.dense.cases import ACTIVATIONS, gated_mlp, linear, linear_operands, mlp_operands, randn
from tests.testing.subjects import Subject


@pytest.mark.parametrize("rows", [(3, 7), (2,)])
def test_every_layout_of_linear(rows):
    operands = linear_operands(rows, 21, 40)
    linear("silu", workspace=2 * 4 * 21 * 21).verify_layouts(operands)


def test_every_layout_of_gated_mlp():
    gated_mlp(norm="layer").verify_layouts(mlp_operands((2, 5), norm=True))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_every_activation(activation, backend):
    linear(activation, backend, 10**6).verify(linear_operands((2, 57), 70, 33))
    if activation:
        gated_mlp(activation, backend=backend).verify(mlp_operands((2, 30)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_of_extreme_numbers(activation):
    x = torch.tensor(
        [-1e30, -1e12, -100, -20.5, -19.5, -1e-30, 0, 1e-30, 19.5, 20.5, 100, 1e12, 1e30], requires_grad=True
    )
    exact = x.detach().double().requires_grad_()
    found, expected = (
        anystride.linear(x[:, None], torch.ones(1, 1), activation=activation)[:, 0],
        ACTIVATIONS[activation](exact),
    )
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), z)[0].float() for y, z in ((found, x), (expected, exact)))
    )
    assert anystride.linear(torch.tensor([torch.nan]), torch.ones(1, 1), activation=activation).isnan()


def test_gelu_keeps_its_digits_in_the_tail():
    x = torch.linspace(-12, 8, 20_001)
    found = anystride.linear(torch.ones(1), x[:, None], activation="gelu").double()
    exact = x.double() * torch.special.erfc(x.double() * -(0.5**0.5)) / 2
    assert ((found - exact).abs() <= 2e-7 * x.abs()).all()
    torch.testing.assert_close(found[x > -4], exact[x > -4], rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", FLOATING[1:])
def test_every_dtype(dtype):
    linear("gelu", workspace=10**6).verify(linear_operands((50,), 35, 66, dtype))
    gated_mlp(norm="rms").verify(mlp_operands((50,), dtype=dtype, norm=True), slack=2)


def test_every_target(target):
    linear("gelu", workspace=10**6).verify(linear_operands((50,), 35, 66))
    gated_mlp(norm="layer").verify(mlp_operands((3, 20), norm=True))


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("rows", [1, 9, 60])
def test_half_weights_beside_a_float32_input_lose_no_digits(dtype, rows):
    x, weight = torch.randn(rows, 200), torch.randn(300, 200).to(dtype)
    for stored in (weight, weight.T.contiguous().T):
        found = anystride.linear(x, stored, weight[:, 0])
        assert found.dtype == torch.float32
        assert_close(found, x.double() @ weight.double().T + weight[:, 0], 1e-6)


@pytest.mark.parametrize("bias", [(), (1,), (6, 1), (6, 9), (2, 1, 9)])
def test_a_bias_broadcasts(bias):
    linear().verify(linear_operands((2, 6), 9, 5) | {"bias": randn(*bias)})


@pytest.mark.parametrize(("rows", "n", "k"), [((), 9, 5), ((0,), 9, 5), ((3,), 0, 5), ((3,), 9, 0), ((3,), 1, 1)])
def test_vectors_and_empty_tensors(rows, n, k):
    linear("sigmoid", workspace=1000).verify(linear_operands(rows, n, k))
    gated_mlp().verify(mlp_operands(rows, k, n))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_in_short_runs_against_a_large_weight(dtype):
    operands = linear_operands((3, 4, 5), 90, 40, dtype)
    for x in (operands["input"].permute(2, 0, 1, 3), operands["input"][:, 1:]):
        linear().verify(operands | {"input": x.detach().requires_grad_()})
        linear().verify({"input": x.detach().requires_grad_(), "weight": operands["weight"]})


def test_a_deep_product_with_few_results_is_split():
    linear("silu", workspace=1000).verify(linear_operands((3,), 5, 40_000))


def test_a_weight_may_be_a_vector():
    linear().verify({"input": randn(4, 5), "weight": randn(5), "bias": randn()})


@pytest.mark.parametrize("norm", [None, "layer", "rms"])
def test_each_gradient_alone(norm):
    operands = mlp_operands((7,), norm=bool(norm))
    for name in operands:
        gated_mlp(norm=norm).verify({key: x.detach().requires_grad_(key == name) for key, x in operands.items()})


def test_the_norm_alone():
    def formula(input, weight):
        return torch.nn.functional.rms_norm(input, weight.shape, weight, 1e-3)

    subject = Subject(
        lambda input, weight: NORM.run([input, weight, None], None, "rms", 1e-3), formula, workspace=10**6
    )
    subject.verify_layouts({"input": randn(3, 5, 37), "weight": randn(37)})
    subject.verify({"input": randn(9, 5000), "weight": randn(5000)})


def test_a_layer_norm_of_rows_far_from_zero():
    operands = mlp_operands((5,), norm=True)
    gated_mlp(norm="layer").verify(operands | {"input": (operands["input"].detach() + 30).requires_grad_()}, slack=4)


@pytest.mark.parametrize("rows", [(9000,), (3, 3000), (1500, 6)])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_without_a_gradient_the_hidden_layer_is_never_whole(rows, backend):
    subject, operands = gated_mlp(norm="rms"), mlp_operands(rows, 8, 1024, 8, norm=True)
    with torch.no_grad(), anystride.use_backend(backend):
        subject.operator(**operands)
        with allocations() as measured:
            found = subject.operator(**operands)
        assert measured.peak < 9000 * 1024 * 4 / 3
        assert_close(found, subject.oracle(**{name: x.double() for name, x in operands.items()}), 1e-5)


def test_higher_derivatives():
    operands = mlp_operands((2,), 3, 2, 2, torch.float64, norm=True)

    def function(*tensors):
        y = anystride.gated_mlp(**dict(zip(operands, tensors, strict=True)), norm="layer", activation="gelu_tanh")
        return anystride.linear(y, tensors[3], tensors[4][:2], activation="gelu")

    assert torch.autograd.gradcheck(function, list(operands.values()), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, list(operands.values()), check_fwd_over_rev=True)


def test_backward_needs_no_warning():
    """Under vmap a tensor does not show that it needs a gradient, so forward keeps nothing."""
    subject, operands = gated_mlp(norm="rms"), mlp_operands((3, 4), dtype=torch.float64)
    x, *weights = (y.detach() for y in operands.values())

    def gradient(function):
        return torch.func.grad(lambda rows: torch.vmap(lambda row: function(row, *weights))(rows).sin().sum())(x)

    torch.testing.assert_close(gradient(subject.operator), gradient(subject.oracle))


def test_vmap_over_rows_is_one_launch():
    x, weight = torch.randn(5, 4, 3), torch.randn(6, 3)
    with anystride.trace() as launches:
        found = torch.vmap(lambda row: anystride.linear(row, weight), 1)(x)
    assert len(launches) == 1
    torch.testing.assert_close(found, x.transpose(0, 1) @ weight.T)
