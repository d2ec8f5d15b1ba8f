"""The contract's rules, and the inputs that break other implementations."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import anystride
from anystride import scaled_dot_product_attention as attention
from anystride.core.operands import FLOATING
from anystride.testing.verify import assert_close
from tests.attention.cases import check, check_vast_hidden, formula, qkv, randn

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def with_rows(fill, dtype=torch.float32):
    mask = torch.randn(21, 43, dtype=dtype)
    mask[[0, 7, 20]] = fill
    return mask.requires_grad_()


def padding(keys, *lengths):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


CASES = {
    "plain": lambda: (qkv(), {}),
    "rank 2": lambda: (qkv(()), {}),
    "rank 6": lambda: (qkv((2, 1, 3, 2), key_batch=(3, 1, 2)), {}),
    "query shared by the batch": lambda: (qkv((), key_batch=(2, 3)), {}),
    "keys shared by the batch": lambda: (qkv(key_batch=()), {}),
    "only values batched": lambda: (qkv(()) | {"value": randn(4, 43, 5)}, {"dropout_p": 0.5}),
    "grouped heads": lambda: (qkv((2, 6), key_batch=(2, 2)), {"enable_gqa": True}),
    "other groups for values": lambda: (qkv((8,), key_batch=(4,)) | {"value": randn(2, 43, 5)}, {"enable_gqa": True}),
    "one query on groups": lambda: (qkv((2, 8), 1, key_batch=(2, 2)), {"enable_gqa": True, "dropout_p": 0.3}),
    "one causal query on groups": lambda: (qkv((2, 8), 1, key_batch=(2, 2)), {"enable_gqa": True, "is_causal": True}),
    "one key": lambda: (qkv(keys=1), {}),
    "width 1": lambda: (qkv(width=1, value_width=1), {}),
    "width 576": lambda: (qkv((2,), 50, 170, 576, 512), {}),
    "width 20,000": lambda: (qkv((), 9, 40, 20_000, 20_001), {}),
    "mask for all heads": lambda: (qkv((2, 4), 8, 8) | {"attn_mask": randn(2, 1, 8, 8)}, {}),
    "3-D mask": lambda: (qkv() | {"attn_mask": randn(3, 21, 43)}, {}),
    "1-D mask": lambda: (qkv() | {"attn_mask": randn(43)}, {}),
    "0-D mask": lambda: (qkv() | {"attn_mask": randn()}, {}),
    "mask of one column": lambda: (qkv() | {"attn_mask": torch.rand(21, 1) > 0.5, "bias": randn(3, 21, 1)}, {}),
    "one-element mask": lambda: (qkv() | {"attn_mask": randn(1).as_strided((1, 1, 1, 1), (0, 0, 0, 0))}, {}),
    "float64 with float32 mask": lambda: (qkv(dtype=torch.float64) | {"attn_mask": randn(21, 43)}, {}),
    "half with float32 mask": lambda: (qkv(dtype=torch.float16) | {"attn_mask": randn(21, 43)}, {}),
    "rows of -inf": lambda: (qkv() | {"attn_mask": with_rows(-math.inf)}, {}),
    "rows of finfo.min": lambda: (qkv() | {"attn_mask": with_rows(torch.finfo().min)}, {}),
    "float64 rows of finfo.min": lambda: (
        qkv(dtype=torch.float64) | {"bias": with_rows(torch.finfo(torch.float64).min, torch.float64)},
        {},
    ),
    "all hidden": lambda: (qkv() | {"attn_mask": torch.tensor(False), "bias": randn(2, 3, 21, 43)}, {}),
    "padding over whole blocks": lambda: (
        qkv((3, 2), 70, 600) | {"attn_mask": padding(600, 0, 130, 600), "bias": randn(3, 2, 70, 600)},
        {},
    ),
    "padding on the left": lambda: (qkv((2, 2), 70, 600) | {"attn_mask": ~padding(600, 300, 599)}, {}),
    "causal, fewer queries": lambda: (qkv(queries=100, keys=300), {"is_causal": True}),
    "causal, more queries": lambda: (qkv(queries=300, keys=100), {"is_causal": True}),
    "causal with mask": lambda: (qkv((2,), 290, 290) | {"attn_mask": randn(2, 290, 290)}, {"is_causal": True}),
    "causal, zero scale": lambda: (qkv(), {"is_causal": True, "scale": 0.0}),
    "causal, negative scale": lambda: (qkv(), {"is_causal": True, "scale": -0.7}),
    "window": lambda: (qkv((2,), 400, 420), {"window": (70, 33)}),
    "window of one": lambda: (qkv(), {"window": (0, 0)}),
    "window on the left": lambda: (qkv((2,), 400, 100), {"window": (5, None)}),
    "window ahead": lambda: (qkv((2,), 9, 400), {"window": (-300, 391)}),
    "window out of reach": lambda: (qkv(), {"window": (-50, 60)}),
    "window ahead, but causal": lambda: (qkv(), {"window": (-2, 6), "is_causal": True}),
    "softcap": lambda: (qkv() | {"attn_mask": randn(21, 43), "bias": randn(43)}, {"softcap": 0.8, "scale": 1.0}),
    "vast softcap": lambda: (qkv(), {"softcap": 1e7}),
    "large scores": lambda: (qkv(dtype=torch.float64), {"scale": 30.0}),
    "dropout of everything": lambda: (qkv(), {"dropout_p": 1.0}),
    "no keys": lambda: (qkv(keys=0) | {"bias": randn(21, 1)}, {}),
    "no queries": lambda: (qkv(queries=0), {}),
    "no batch": lambda: (qkv((0, 3), key_batch=(1, 3)), {"dropout_p": 0.5}),
    "no heads": lambda: (qkv((2, 0)), {}),
    "no width": lambda: (qkv(width=0) | {"bias": randn(21, 43)}, {}),
    "no value width": lambda: (qkv(value_width=0), {}),
}


@both
@pytest.mark.parametrize("case", CASES)
def test_case(case, backend):
    operands, options = CASES[case]()
    check(operands, backend, **options)


@pytest.mark.parametrize("dtype", FLOATING)
def test_sizes_around_every_vector_and_tile(target, dtype):
    sizes = zip(
        [1, 2, 3, 5, 6, 7, 11, 47, 48, 49, 97],
        [257, 256, 255, 129, 128, 127, 17, 16, 15, 9, 7],
        [64, 1, 33, 3, 8, 17, 4, 24, 15, 65, 2],
        [129, 64, 31, 48, 9, 1, 72, 16, 5, 7, 32],
        strict=True,
    )
    for queries, keys, width, value_width in sizes:
        operands = qkv((2,), queries, keys, width, value_width, dtype) | {"bias": randn(queries, keys, dtype=dtype)}
        check(operands, softcap=5.0, dropout_p=0.1)


@pytest.mark.parametrize("wanted", ["query", "key", "value", "attn_mask", "bias"])
def test_one_gradient_alone(wanted):
    operands = qkv() | {"attn_mask": randn(21, 43), "bias": randn(2, 3, 21, 43)}
    check({name: x.requires_grad_(name == wanted) for name, x in operands.items()}, dropout_p=0.2, softcap=2.0)


@both
def test_a_large_finite_fill_is_an_ordinary_softmax(backend):
    operands = qkv()
    result = attention(**operands, attn_mask=torch.full((21, 43), -1e9), scale=0.1, backend=backend)
    gradient = torch.randn_like(result)
    result.backward(gradient)
    assert_close(result, operands["value"].mean(-2, keepdim=True).expand_as(result), 1e-6)
    assert_close(operands["value"].grad, (gradient.sum(-2, keepdim=True) / 43).expand(2, 3, 43, 13), 1e-6)


@both
def test_empty_rows_are_exactly_zero(backend):
    operands, mask = qkv(), torch.ones(21, 43, dtype=torch.bool)
    mask[4] = False
    result = attention(**operands, attn_mask=mask, backend=backend)
    result.square().sum(-1).sqrt().sum().backward()  # which sends NaN back to the empty row
    assert all(x.grad.isfinite().all() for x in operands.values())
    assert not result[..., 4, :].any() and not operands["query"].grad[..., 4, :].any()


@both
@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("key", [0, 260, 299])
def test_a_visible_nan_reaches_its_row_only(backend, special, key):
    bias = torch.zeros(21, 300)
    bias[5, key] = special
    nan = attention(**qkv(keys=300), bias=bias, backend=backend).isnan()
    assert nan[..., 5, :].all() and nan.sum() == nan[..., 5, :].numel()


@both
@pytest.mark.parametrize(
    "hide",
    [{"is_causal": True}, {"attn_mask": torch.arange(43) < 30}, {"bias": torch.log(1.0 * (torch.arange(43) < 30))}],
)
def test_a_hidden_nan_score_is_ignored(backend, hide):
    operands = qkv()
    poisoned = operands["key"].detach().clone()
    poisoned[..., 30:, :] = math.nan
    found = attention(**operands | {"key": poisoned}, **hide, softcap=4.0, backend=backend)
    assert torch.equal(found, attention(**operands, **hide, softcap=4.0, backend=backend))


@both
@pytest.mark.parametrize("keys", [43, 700])
@pytest.mark.parametrize("hide", ["band", "mask", "bias", "fill"])
def test_vast_hidden_keys_and_values_change_no_gradient(backend, keys, hide):
    check_vast_hidden(backend, 21, keys, hide)


@pytest.mark.parametrize("hide", [{"is_causal": True}, {"window": (None, 9)}, {"attn_mask": torch.arange(2000) < 100}])
def test_hidden_blocks_are_skipped(hide):
    """A value of NaN that was multiplied even by a weight of zero would show."""
    operands = qkv(keys=2000)
    operands["value"].detach()[..., 1000:, :] = math.nan
    result = attention(**operands, **hide)
    assert all(x.isfinite().all() for x in (result, *torch.autograd.grad(result.sum(), list(operands.values()))))


@both
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("queries", "keys"), [(21, 43), (43, 21), (1, 9)])
def test_causal_bias_objects(backend, queries, keys):
    operands = qkv(queries=queries, keys=keys)
    for make, diagonal in ((causal_upper_left, 0), (causal_lower_right, keys - queries)):
        expected = formula(**operands, attn_mask=torch.ones(queries, keys, dtype=torch.bool).tril(diagonal))
        assert_close(attention(**operands, attn_mask=make(queries, keys), backend=backend), expected, 1e-5)


def test_with_no_derivative_to_follow_the_result_is_the_same():
    for operands in (qkv(), qkv((), 1, 20_000, 64, 64)):  # the second has its keys dealt out
        with torch.no_grad():
            alone = attention(**operands)
        assert torch.equal(alone, attention(**operands))


def test_a_window_beyond_64_bits():
    operands = qkv()
    assert torch.equal(attention(**operands, window=(10**30, 10**30)), attention(**operands))


@pytest.mark.parametrize("loss", [torch.sum, lambda x: torch.cat([x, x.new_ones(x.shape)], -1).square().sum()])
def test_gradients_as_autograd_supplies_them(loss):
    operands = qkv(dtype=torch.float64)
    found, expected = (torch.autograd.grad(loss(f(**operands)), list(operands.values())) for f in (attention, formula))
    torch.testing.assert_close(found, expected)


def test_a_half_gradient_is_summed_in_float32():
    """Added up in bfloat16, 600 equal parts would stall at 256 of them."""
    query, key, value = (x.detach().expand(600, -1, -1) for x in qkv((1,), 5, 9, dtype=torch.bfloat16).values())
    bias = randn(5, 9, dtype=torch.bfloat16)
    (all_of_them,) = torch.autograd.grad(attention(query, key, value, bias=bias).sum(), bias)
    (one,) = torch.autograd.grad(attention(query[0], key[0], value[0], bias=bias).sum(), bias)
    assert_close(all_of_them, 600 * one.double(), 1e-2)


@both
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_changes_the_result_and_casts_no_operand(backend, half):
    operands = qkv() | {"value": randn(2, 3, 43, 13, dtype=half), "bias": randn(21, 43, dtype=half)}
    with torch.autocast("cpu", half), anystride.trace() as launches:
        result = attention(**operands, backend=backend)
        gradients = torch.autograd.grad(result.sum(), list(operands.values()))
        assert attention(**qkv(dtype=torch.float64), backend=backend).dtype == torch.float64
    assert result.dtype == half and launches[0].layouts["query"].dtype == torch.float32
    expected = formula(**{name: x.double() for name, x in operands.items()})
    assert_close(result, expected, torch.finfo(half).eps)
    for found, wanted in zip(gradients, torch.autograd.grad(expected.sum(), list(operands.values())), strict=True):
        assert_close(found, wanted, 3e-2)
