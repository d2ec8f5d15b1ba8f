import pytest
import torch

from anystride import outer_product_mean
from anystride.folding import outer
from tests.testing.subjects import Subject


def formula(a, b, weight, bias=None, count=None):
    sums = torch.einsum("...sic,...sjd->...ijcd", a, b).flatten(-2)
    return torch.nn.functional.linear(sums / (max(a.shape[-3], 1) if count is None else count[..., None]), weight, bias)


def operands(batch=(2,), rows=7, tokens=(9, 11), widths=(3, 5), dtype=torch.float32):
    shapes = {"weight": (4, widths[0] * widths[1]), "bias": (4,)}
    shapes |= {name: (*batch, rows, n, c) for name, n, c in zip("ab", tokens, widths, strict=True)}
    drawn = {name: torch.randn(shape) for name, shape in shapes.items()} | {"count": torch.rand(tokens) + 1}
    return {name: x.to(dtype).requires_grad_() for name, x in drawn.items()}


def subject(backend="cpu"):
    return Subject(outer_product_mean, formula, backend, 10**6)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(outer, "_BLOCK", (20**2,) * 2)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_every_dtype(dtype, backend, small_blocks):
    subject(backend).verify(operands(dtype=dtype))


def test_every_layout(small_blocks):
    subject().verify_layouts(operands())


@pytest.mark.parametrize("wanted", ["a", "b", "weight"])
def test_one_gradient_alone(wanted):
    subject().verify({name: x.detach().requires_grad_(name == wanted) for name, x in operands(batch=()).items()})


@pytest.mark.parametrize("shapes", [{"rows": 0}, {"tokens": (0, 3)}, {"widths": (2, 0)}, {"batch": (0,)}])
def test_empty_tensors(shapes):
    subject().verify(operands(**shapes), measure=False)


def test_a_sum_that_float16_cannot_hold():
    a, weight = torch.full((3000, 2, 2), 8, dtype=torch.float16), torch.ones(1, 4, dtype=torch.float16)
    with torch.no_grad():
        assert outer_product_mean(a, a, weight).eq(256).all()


def test_counts_may_be_integers():
    given = operands() | {"count": torch.randint(1, 9, (2, 9, 11))}
    subject().verify(given)


def test_higher_derivatives_and_forward_mode():
    given = operands((), 2, (2, 3), (2, 2), torch.float64)
    given = [given[name] for name in ("a", "b", "weight", "bias")]
    assert torch.autograd.gradcheck(outer_product_mean, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(outer_product_mean, given)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("a", torch.ones(2, 8, 9, 3), ValueError),
        ("b", torch.ones(11, 5), ValueError),
        ("weight", torch.ones(4, 14), ValueError),
        ("weight", None, TypeError),
        ("bias", torch.ones(5), ValueError),
        ("count", torch.ones(11, 9), ValueError),
        ("a", torch.ones(2, 7, 9, 3, dtype=torch.int64), TypeError),
    ],
)
def test_what_goes_wrong_is_named(name, value, error):
    with pytest.raises(error, match=name):
        outer_product_mean(**operands() | {name: value})
