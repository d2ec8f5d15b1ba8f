import pytest
import torch

import anystride
from anystride.testing.verify import assert_close
from tests.pair import cases
from tests.testing.layouts import LAYOUTS
from tests.testing.subjects import Subject, assert_matches


def roomy(subject):
    """With room for the partial sums of the parameters' gradients."""
    return Subject(subject.operator, subject.oracle, "triton", subject.workspace + 60_000)


def test_the_founding_case():
    shapes = {name: x.shape for name, x in cases.pair_bias_operands(1, 1, 24, 24, 48, 2, 32, 16, 48).items()}
    operands = {name: torch.rand(shape, requires_grad=True) for name, shape in shapes.items() if name != "mask"}
    mask = cases.some_kept(1, 24)
    with anystride.trace() as launches:
        output, _ = anystride.attention_pair_bias(**operands, mask=mask, num_heads=2, multiplicity=1, backend="triton")
        output.sum().backward()
    assert {(launch.backend, launch.copied) for launch in launches} == {("triton", 0)}
    assert {"pair_bias", "pair_bias_backward", "attention", "attention_backward"} <= {x.op for x in launches}
    found = {"result": output, **{f"gradient of {name}": x.grad for name, x in operands.items()}}
    assert_matches(found, lambda **x: cases.pair_bias_formula(**x, mask=mask)[0], operands, torch.ones_like(output))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_the_update(layout):
    operands = cases.update_operands((1,), 3, 5, 2)
    operands["mask"] = torch.rand(1, 3, 3, requires_grad=True)
    moved = {name: x if (y := LAYOUTS[layout](x)) is None else y.requires_grad_() for name, x in operands.items()}
    gradient = LAYOUTS[layout](torch.randn(1, 3, 3, 5))
    roomy(cases.update_subject(operands, eps=0.1)).verify(moved, gradient)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_types(dtype):
    for operands, subject in (
        (cases.update_operands((), 4, 12, 9, dtype=dtype), lambda x: cases.update_subject(x, direction="incoming")),
        (cases.pair_bias_operands(B=1, M=2, H=1, dtype=dtype), lambda x: cases.pair_bias_subject(x, inf=30.0)),
        (cases.attention_operands(B=1, N=2, H=1, dtype=dtype), cases.attention_subject),
    ):
        roomy(subject(operands)).verify(operands, measure=False, slack=3)


@pytest.mark.parametrize("result", [0, 1])
def test_pair_bias_with_features_in_several_slices(result):
    operands = cases.pair_bias_operands(B=1, C=150, H=2)
    roomy(cases.pair_bias_subject(operands, result, inf=3.0)).verify(operands, measure=False)


def test_an_update_with_several_slices_blocks_and_chunks():
    operands = cases.update_operands((), 6, 130, 9)
    roomy(cases.update_subject(operands)).verify(operands, measure=False)


@pytest.mark.parametrize("wanted", ["x", "mask", "norm_in_bias", "g_out_weight"])
def test_one_gradient_of_an_update_without_options(wanted):
    operands = cases.update_operands((), 4) | {"mask": torch.rand(4, 4)}
    kept = {name: x for name, x in operands.items() if name in ("x", wanted) or name[1] == "_" and x.ndim == 2}  # noqa: RUF021
    kept = {name: x.detach().requires_grad_(name == wanted) for name, x in kept.items()}
    roomy(cases.update_subject(kept)).verify(kept, measure=False)


@pytest.mark.parametrize(("precision", "slack"), [("ieee", 1), ("tf32x3", 3), ("tf32", 1000), ("bfloat16", 4000)])
def test_precision(precision, slack):
    operands = cases.update_operands((), 9, 16, 16)
    roomy(cases.update_subject(operands, precision=precision)).verify(operands, measure=False, slack=slack)


def test_triangle_attention_with_lengths():
    operands = cases.attention_operands(B=1, N=3, H=2, K=70)
    operands["kv_lengths"] = torch.tensor([0, 70, 5]).view(1, 3, 1, 1, 1)
    del operands["mask"]
    cases.attention_subject(operands, "triton").verify(operands)


def test_autocast(device):
    operands = cases.update_operands(C=16, D=8)
    with torch.autocast(device.type, torch.bfloat16):
        found = anystride.triangle_multiplicative_update(**operands, backend="triton")
    assert found.dtype == torch.bfloat16
    assert_close(found, cases.update_formula(**operands), 3e-2)
