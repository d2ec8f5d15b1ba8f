import math

import pytest
import torch

import anystride
from anystride.core.operands import FLOATING
from anystride.jit import scratch
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.pair.cases import pair_bias, pair_bias_formula, pair_bias_operands, pair_bias_subject
from tests.testing.layouts import LAYOUTS

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def check(operands, backend="cpu", **options):
    pair_bias_subject(operands, 0, backend, **options).verify(operands)
    pair_bias_subject(operands, 1, backend, **options | {"inf": 3.0}).verify(operands)  # so that errors show beside it


def without(operands, *names):
    return {name: x for name, x in operands.items() if name not in names}


def test_the_founding_case():
    shapes = {name: x.shape for name, x in pair_bias_operands(1, 1, 248, 248, 384, 16, 32, 128, 384).items()}
    operands = {name: torch.rand(shape, requires_grad=True) for name, shape in without(shapes, "mask").items()}
    exact = {name: x.detach().double().requires_grad_() for name, x in operands.items()}
    mask = torch.rand(1, 248) < 0.5
    with anystride.trace() as launches:
        output, proj_z = anystride.attention_pair_bias(**operands, mask=mask, num_heads=16, multiplicity=1)
        output.sum().backward()
    assert {(launch.backend, launch.copied) for launch in launches} == {("cpu", 0)}
    assert {"pair_bias", "pair_bias_backward", "attention", "attention_backward"} <= {x.op for x in launches}
    expected, expected_z = pair_bias_formula(**exact, mask=mask)
    expected.sum().backward()
    assert_close(output, expected, 1e-5)
    torch.testing.assert_close(proj_z, expected_z.float())
    for name, x in operands.items():
        # Softmax ignores a shift, so the gradients of z's two biases are sums that cancel, of terms like its weight's.
        size = exact["w_proj_z"].grad.abs().max().item() * 10 if name in ("b_ln_z", "b_proj_z") else 0
        assert_close(x.grad, exact[name].grad, 2e-4, name, size)


@pytest.mark.parametrize("result", [0, 1])
def test_every_layout(result):
    operands = pair_bias_operands(M=2)
    pair_bias_subject(operands, result, inf=3.0, eps=0.1).verify_layouts(operands)


@pytest.mark.parametrize("layout", ["padded rows", "transposed", "expanded scalar"])
def test_gradients_for_both_results_at_once(layout):
    operands = pair_bias_operands(M=3, dtype=torch.float64)
    leaves = [x for x in operands.values() if x.requires_grad]
    found, expected = pair_bias(**operands), pair_bias_formula(**operands)
    grad_output = [LAYOUTS[layout](torch.randn_like(x)) for x in expected]
    for a, b in zip(*(torch.autograd.grad(x, leaves, grad_output) for x in (found, expected)), strict=True):
        assert_close(a, b, 1e-11)


@both
@pytest.mark.parametrize("dtype", FLOATING)
def test_types(backend, dtype):
    operands = pair_bias_operands(M=3, dtype=dtype)
    check(operands, backend)
    output, proj_z = pair_bias(**operands, backend=backend)
    assert (output.dtype, proj_z.dtype) == (dtype, torch.float64 if dtype == torch.float64 else torch.float32)
    assert proj_z.isfinite().all() and proj_z.min() < -9e5


@pytest.mark.parametrize(
    "sizes", [{"C": 1}, {"C": 37, "H": 17, "U": 20, "V": 33}, {"C": 128, "H": 16, "DH": 24, "V": 101}]
)
def test_sizes_on_every_target(target, sizes):
    check(pair_bias_operands(**sizes))


@pytest.mark.parametrize("size", ["B", "M", "U", "V", "D", "H", "DH", "Dout"])
def test_empty(size):
    operands = pair_bias_operands(**{size: 0})
    check(without(operands, "mask") if size == "M" else operands)


@both
@pytest.mark.parametrize(
    "change",
    [
        lambda x: without(x, "mask"),
        lambda x: without(x, "w_ln_z", "b_proj_z", "b_proj_o"),
        lambda x: without(x, "b_ln_z", "b_proj_g"),
        lambda x: x | {"mask": x["mask"][:2]},
        lambda x: x | {"mask": x["mask"].long()},
        lambda x: x | {"z": x["z"].detach()},
        lambda x: {name: y if name in ("z", "w_ln_z") else y.detach() for name, y in x.items()},
    ],
)
def test_optional_operands(backend, change):
    check(change(pair_bias_operands(M=3)), backend, eps=0.1, attn_scale=0.7)


@both
def test_a_soft_mask_and_its_gradient(backend):
    check(pair_bias_operands(M=3) | {"mask": torch.rand(2, 11, requires_grad=True)}, backend, inf=2.0)


@both
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("option", [{"compute_pair_bias": False}, {"is_cached_z_proj": True}])
def test_a_given_projection(backend, masked, copies, option):
    operands = without(
        pair_bias_operands(M=copies, C=3), "w_proj_z", "w_ln_z", "b_ln_z", "b_proj_z", *["mask"] * (not masked)
    )
    if "is_cached_z_proj" in option:
        operands["z"] = operands["z"].detach().movedim(-1, 1).requires_grad_()
    check(operands, backend, **option)
    assert all(x.is_contiguous() for x in pair_bias(**operands, **option))


@pytest.mark.parametrize("masked", [False, True])
def test_results_are_contiguous_whatever_the_layouts(masked):
    operands = {
        name: x if (y := LAYOUTS["axes reversed"](x)) is None else y for name, x in pair_bias_operands().items()
    }
    assert all(x.is_contiguous() for x in pair_bias(**operands | ({} if masked else {"mask": None})))


def test_a_large_mean_does_not_cancel():
    operands = pair_bias_operands(C=64)
    operands["z"] = (operands["z"].detach() + 300).requires_grad_()
    pair_bias_subject(operands, 1, inf=3.0).verify(operands, slack=10)


def test_nan_stays_at_its_position():
    operands = without(pair_bias_operands(), "mask")
    operands["z"].data[1, 2, 3, 4] = math.nan
    assert pair_bias(**operands)[1].isnan().nonzero().tolist() == [[1, head, 2, 3] for head in range(3)]


def test_autocast_casts_nothing():
    operands = pair_bias_operands()
    with torch.autocast("cpu"), anystride.trace() as launches:
        output, proj_z = pair_bias(**operands)
    assert (output.dtype, proj_z.dtype) == (torch.bfloat16, torch.float32) and not any(x.copied for x in launches)
    assert torch.equal(output, pair_bias(**operands)[0].bfloat16())


def test_768_tokens_allocate_nothing_the_size_of_z_but_its_gradient():
    torch.set_num_threads(2)
    operands = pair_bias_operands(1, 1, 768, 768, 384, 16, 24, 128, 384)
    z, projection = operands["z"].nbytes, 16 * 768**2 * 4
    with allocations() as forward:
        output, _ = pair_bias(**operands)
    with allocations() as backward:
        output.sum().backward()
    beside = 2 * scratch.LIMIT_PER_THREAD
    assert forward.total < 2 * projection + beside < z / 2 and backward.total < z + projection + beside


def test_nothing_is_repeated_for_the_samples_unless_it_is_returned():
    operands = pair_bias_operands(B=1, M=16, U=96, V=96, DH=1)
    pair_bias(**operands, return_z_proj=False)[0].sum().backward()
    with allocations() as measured:
        output, nothing = pair_bias(**operands, return_z_proj=False)
        output.sum().backward()
    assert nothing is None and measured.total < 16 * 3 * 96**2 * 4
