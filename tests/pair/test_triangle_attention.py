import math

import pytest
import torch

import anystride
from anystride.core.operands import FLOATING
from anystride.jit import scratch
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.pair.cases import attention_formula, attention_operands, attention_scores, attention_subject

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def check(operands, backend="cpu", slack=1, **options):
    attention_subject(operands, backend, **options).verify(operands, slack=slack)


def test_every_layout():
    operands = attention_operands()
    attention_subject(operands).verify_layouts(operands)


@both
@pytest.mark.parametrize("dtype", FLOATING)
def test_wholly_masked_rows_are_those_of_eager_code(backend, dtype):
    operands = attention_operands(dtype=dtype)
    operands["mask"][:, 3:] = False
    check(operands, backend, slack=1e6 if dtype == torch.float64 else 1, scale=0.3)  # 1e9 leaves float64 seven digits


@pytest.mark.parametrize("sizes", [{"N": 19, "Q": 50, "K": 50, "D": 32}, {"N": 9, "H": 1, "Q": 53, "K": 301, "D": 24}])
def test_boltz_s_layouts_on_every_target(target, sizes):
    torch.set_num_threads(3)
    given = attention_operands(**sizes)
    orders = {"bias": (0, 1, 3, 4, 2), "mask": (0, 4, 2, 3, 1)}
    operands = {
        name: torch.empty_permuted(x.shape, orders.get(name, (0, 1, 3, 2, 4)), dtype=x.dtype)
        .copy_(x.detach())
        .requires_grad_(x.requires_grad)
        for name, x in given.items()
    }
    check(operands)
    assert anystride.triangle_attention(**operands).transpose(2, 3).is_contiguous()


@both
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_lengths(backend, dtype):
    operands = attention_operands(B=1, K=300)
    del operands["mask"]
    operands["kv_lengths"] = torch.tensor([0, 1, 257, 300, 999], dtype=dtype).view(1, 5, 1, 1, 1)
    check(operands, backend)
    assert not anystride.triangle_attention(**operands, backend=backend)[0, 0].any()


def test_what_lies_past_a_length_is_never_scored():
    operands = attention_operands(B=1) | {"mask": None, "kv_lengths": torch.full((1, 5, 1, 1, 1), 6)}
    operands["k"].data[..., 6:, :] = math.nan
    assert anystride.triangle_attention(**operands).isfinite().all()


@both
def test_four_axes_give_five_and_the_auxiliaries(backend):
    operands = {name: x[0] for name, x in attention_operands(B=1).items()}
    result, log_sum, peak = anystride.triangle_attention(**operands, return_aux=True, backend=backend)
    scores = attention_scores(operands["q"], operands["k"], operands["bias"], operands["mask"])[None]
    assert_close(result, attention_formula(**operands), 1e-5)
    assert_close(log_sum, scores.logsumexp(-1), 1e-5)
    assert_close(peak, scores.amax(-1), 1e-5)
    assert result.ndim == 5 and result.requires_grad and not log_sum.requires_grad and peak.is_contiguous()


@both
def test_a_bias_that_varies_along_the_rows(backend):
    check(attention_operands() | {"bias": torch.randn(2, 5, 3, 7, 11, requires_grad=True)}, backend)


def test_a_bfloat16_bias_shared_by_256_rows_is_rounded_once():
    operands = attention_operands(B=1, N=256, dtype=torch.bfloat16)
    exact = {name: x.detach().double().requires_grad_(x.requires_grad) for name, x in operands.items()}
    grad_output = torch.rand(1, 256, 3, 7, 4).bfloat16()
    (found,) = torch.autograd.grad(anystride.triangle_attention(**operands), operands["bias"], grad_output)
    (expected,) = torch.autograd.grad(attention_formula(**exact), exact["bias"], grad_output.double())
    assert_close(found, expected, 2**-7)


def test_768_tokens_take_quadratic_memory():
    torch.set_num_threads(2)
    operands = attention_operands(1, 768, 1, 768, 768, 8)
    with allocations() as measured:
        anystride.triangle_attention(**operands).sum().backward()
    q = operands["q"].nbytes  # the result, three gradients, and a quarter each for statistics and the bias's gradient
    assert measured.total < 4.5 * q + 2 * scratch.LIMIT_PER_THREAD < 768**3 / 3
