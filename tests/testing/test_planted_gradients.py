"""A gradient that is zero, or 5% off, fails the comparison that the tests use: for each operand, family and dtype."""

import math

import pytest
import torch

from anystride import ragged
from anystride.core.operands import FLOATING
from anystride.testing.comparison import TOLERANCES
from anystride.testing.verify import assert_close
from tests.attention import cases as attention
from tests.contraction import cases as contraction
from tests.lazy import cases as lazy
from tests.pair import cases as pair
from tests.ragged import cases as nested
from tests.ragged import test_packed_products as packed
from tests.ragged import test_varlen_attention as varlen
from tests.testing.subjects import Subject, assert_matches, differentiate

FAULTS = {"zero": 0, "5% more": 1.05, "5% less": 0.95}


def of_attention(dtype, keys=43):
    operands = attention.qkv(keys=keys, dtype=dtype) | {"attn_mask": attention.randn(3, 21, keys, dtype=dtype)}
    return attention.subject(operands), operands


def of_contraction(dtype):
    """The gradients' sizes are far apart, and all below 1."""
    operands = contraction.operands_for("bij,bjk->bki", {"b": 2, "i": 5, "j": 19, "k": 7}, dtype)
    scaled = zip(operands.items(), (1e-1, 1e-3), strict=True)
    return contraction.subject("bij,bjk->bki"), {name: (k * x).detach().requires_grad_() for (name, x), k in scaled}


def of_pair_bias(dtype):
    operands = pair.pair_bias_operands(dtype=dtype)
    return pair.pair_bias_subject(operands, inf=30.0), operands


def of_triangle_attention(dtype):
    operands = pair.attention_operands(dtype=dtype)
    return pair.attention_subject(operands), operands


def of_triangle_update(dtype):
    operands = pair.update_operands(D=6, dtype=dtype)
    return pair.update_subject(operands), operands


def of_segment_product(dtype):
    return packed.segment_subject(nested.offsets_of([3, 0, 18])), packed.segment_operands(21, 3, 7, 5, dtype)


def of_varlen_attention(dtype):
    operands, offsets = varlen.case(dtype=dtype)
    return varlen.subject(operands, offsets), operands


def of_lazy_reduction(dtype):
    return lazy.subject(lazy.gaussian), lazy.points(dtype=dtype)


# A maker of the subject and its operands, and the operands whose true gradient is zero.
FAMILIES = {
    "attention": (of_attention, ()),
    "attention to one key": (lambda dtype: of_attention(dtype, keys=1), ("query", "key", "attn_mask")),
    "contraction": (of_contraction, ()),
    "pair bias": (of_pair_bias, ("b_ln_z", "b_proj_z")),  # A softmax ignores a shift.
    "triangle attention": (of_triangle_attention, ()),
    "triangle update": (of_triangle_update, ()),
    "ragged product": (of_segment_product, ()),
    "ragged attention": (of_varlen_attention, ()),
    "lazy reduction": (of_lazy_reduction, ()),
}
CASES = [(family, dtype) for family in FAMILIES for dtype in FLOATING]
CASES += [("contraction", torch.complex64), ("contraction", torch.complex128)]


def scaled_gradient(x, factor):
    """The same values, whose gradient is multiplied on its way back."""
    x = x.clone()
    x.register_hook(lambda gradient: gradient * factor)
    return x


@pytest.mark.parametrize(("family", "dtype"), CASES, ids=str)
def test_each_gradient(family, dtype):
    make, cancelling = FAMILIES[family]
    subject, operands = make(dtype)
    result = subject.operator(**operands)
    gradient = torch.randn_like(result)
    sound = differentiate(result, operands, gradient)
    assert_matches(sound, subject.oracle, operands, gradient)

    for operand in (name for name, x in operands.items() if x.requires_grad):
        name = f"gradient of {operand}"
        planted = [sound[name] * FAULTS[fault] for fault in ("zero", "5% less")]
        if operand in cancelling:  # No multiple of zero is wrong, but more than the rounding of its terms is.
            planted = [sound[name] + 20 * TOLERANCES[dtype]]
        for wrong in planted:
            with pytest.raises(AssertionError, match=f"^{name}:"):
                assert_matches({"result": sound["result"], name: wrong}, subject.oracle, operands, gradient)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_no_slack_lets_a_fault_through_verify(dtype, fault):
    sound, operands = of_contraction(dtype)
    faulty = Subject(lambda x0, x1: sound.operator(x0=scaled_gradient(x0, FAULTS[fault]), x1=x1), sound.oracle)
    with pytest.raises(AssertionError, match=r"^gradient of x0:"):
        faulty.verify(operands, measure=False, slack=1e15)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_the_loop_over_components(dtype, fault):
    def faulty(x, weights, backend):
        return ragged.bmm(x, scaled_gradient(weights, FAULTS[fault]), backend=backend)

    x = nested.jagged([(1e-2 * torch.randn(n, 5)).to(dtype) for n in (2, 0, 9)])
    with pytest.raises(AssertionError, match=r"^gradient of x1:"):
        nested.check_by_component(faulty, torch.matmul, [x, torch.randn(3, 5, 4).to(dtype)])


def test_a_sensitive_formula_excuses_no_more_than_its_largest_tensor():
    def soft_minimum(x):
        return -1e-8 * (-x / 1e-8).logsumexp(-1)

    operands, gradient = {"x": torch.randn(5, 7, requires_grad=True)}, torch.randn(5)
    found = differentiate(operands["x"].amin(-1), operands, gradient)
    assert_matches(found, soft_minimum, operands, gradient)
    with pytest.raises(AssertionError, match=r"^gradient of x:"):
        assert_matches(found | {"gradient of x": 1.05 * found["gradient of x"]}, soft_minimum, operands, gradient)


@pytest.mark.parametrize("factor", [*FAULTS.values(), math.nan])
@pytest.mark.parametrize("size", [1e-30, 1e-3, 1, 1e30])
def test_assert_close_at_any_size(size, factor):
    expected = size * torch.randn(3, 5, dtype=torch.float64)
    assert_close(expected.bfloat16(), expected, 1.6e-2)
    with pytest.raises(AssertionError, match=r"^result:"):
        assert_close(factor * expected.bfloat16(), expected, 1.6e-2)
