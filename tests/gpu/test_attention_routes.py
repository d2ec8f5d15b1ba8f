"""The quick loop, the panels and split-K, which only long calls take."""

import itertools
import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

import anystride
from anystride.attention.gpu import launches, panels, plan
from anystride.testing.verify import assert_close
from tests.attention.cases import check_vast_hidden, formula, qkv, randn, subject
from tests.testing.layouts import LAYOUTS

HALF = torch.float16


def check(operands, **options):
    subject(operands, "triton", **options).verify(operands, measure=False)


def long(batch=(), queries=150, keys=200, width=16, dtype=HALF, **options):
    assert min(queries, keys) >= launches.QUICK_LENGTH
    return qkv(batch, queries, keys, width, width, dtype, **options)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (200, 30)}, {"scale": -0.3}, {"scale": 0.0}, {"dropout_p": 0.3}]
)
def test_the_quick_loop_between_edges(options):
    check(long(queries=400, keys=390, width=24), **options)


def test_the_quick_loop_with_terms_and_shared_keys():
    operands = long((2,), key_batch=(1,)) | {"bias": randn(2, 150, 200, dtype=HALF)}
    check(operands | {"attn_mask": torch.rand(150, 200) > 0.2})
    check(operands | {"attn_mask": (torch.arange(200) > 70) & (torch.arange(200) % 7 > 0)})


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_rows_that_are_hidden_at_first_or_altogether(fill):
    operands, mask = long(queries=300), torch.zeros(300, 200)
    mask[:, :140], mask[290] = fill, fill
    if fill == -math.inf:
        return check(operands | {"attn_mask": mask})
    found = anystride.scaled_dot_product_attention(**operands, attn_mask=mask, backend="triton")
    assert_close(found[:290], formula(*[x.double() for x in operands.values()], mask.double())[:290], 3e-3)
    assert_close(found[290], operands["value"].double().mean(0), 3e-3)
    (gradient,) = torch.autograd.grad(found[290].sum(), operands["value"])
    assert_close(gradient, torch.full_like(gradient, 1 / 200), 3e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_vast_scores_give_one_key_all_the_weight(sign, dtype):
    query, key, value = long(dtype=dtype).values()
    query, key = (sign * 1e6 * query.abs()).detach().requires_grad_(), 1e6 * key.detach().abs()
    found = anystride.scaled_dot_product_attention(query, key, value, scale=0.3, backend="triton")
    chosen = (query.double() @ key.double().T).argmax(1)
    d_query, d_value = torch.autograd.grad(found, (query, value), torch.ones_like(found))
    assert torch.equal(found, value[chosen]) and not d_query.any()
    assert torch.equal(d_value[:, 0], chosen.bincount(minlength=200).to(dtype))


def test_a_hidden_key_may_hold_anything_and_a_seen_nan_spoils_only_its_row():
    (query, key, value), mask = long().values(), torch.zeros(150, 200, dtype=HALF)
    mask[:, 5] = -math.inf
    spoilt = key.detach().index_fill(0, torch.tensor([5]), math.nan)
    found = anystride.scaled_dot_product_attention(query.detach(), spoilt, value, mask, backend="triton")
    expected = formula(query.double(), key.double(), value.double(), mask.double())
    assert_close(found, expected, 3e-3)
    assert_close(*[torch.autograd.grad(x, value, query.detach().to(x.dtype))[0] for x in (found, expected)], 3e-3)
    mask[7, 9] = math.nan
    found = anystride.scaled_dot_product_attention(query, key, value, mask, backend="triton")
    assert found.isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize(("queries", "hide"), [(21, "band"), (150, "bias")])
def test_vast_hidden_keys_and_values_change_no_gradient(queries, hide):
    check_vast_hidden("triton", queries, 200, hide, torch.bfloat16)


@pytest.fixture
def cuts(monkeypatch, fresh_plans):
    """The strips, and those of a panel, for each sweep that is planned in panels during a test."""
    found, launch = [], panels.launch_in_panels

    def noted(*call):
        found.append((int(call[1].strips), int(call[1].per_panel)))
        launch(*call)

    monkeypatch.setattr(panels, "LEAST_SCORES", 0)
    monkeypatch.setattr(panels, "launch_in_panels", noted)
    return found


@pytest.mark.parametrize(
    ("shape", "order", "scratch", "expected"),
    [
        ((1, 2, 150, 200), (0, 2, 3, 1), 1 << 18, [(1, 1), (1, 1), (1, 1), (2, 1)]),
        ((1, 2, 150, 200), (0, 3, 2, 1), 1 << 17, [(2, 1), (2, 1), (2, 1)]),
        ((3, 2, 150, 200), (0, 2, 3, 1), 1 << 19, [(3, 2), (3, 2), (3, 2), (3, 1)]),
    ],
)
def test_a_mask_with_heads_innermost_passes_through_panels(shape, order, scratch, expected, cuts, monkeypatch):
    monkeypatch.setattr(panels, "SCRATCH_BYTES", scratch)
    mask = torch.empty_permuted(shape, order, dtype=HALF).normal_().requires_grad_()
    check(long((shape[0], 2), key_batch=(shape[0], 1)) | {"attn_mask": mask}, enable_gqa=True, is_causal=True)
    assert cuts == expected


def test_two_packed_terms_of_other_types(cuts):
    mask = (torch.rand(40, 50, 2) > 0.3).movedim(-1, 0)
    bias = LAYOUTS["negative bit"](torch.randn(40, 50)).requires_grad_()
    check(qkv((4, 2), 40, 50) | {"attn_mask": mask, "bias": bias}, dropout_p=0.2)
    assert len(cuts) == 4


def test_a_gradient_that_is_summed_over_the_queries_beside_a_packed_term(cuts):
    check(qkv((2,), 40, 50) | {"attn_mask": torch.randn(40, 50, 2).movedim(-1, 0), "bias": randn(50)})
    assert len(cuts) == 3


@pytest.mark.parametrize("score", [-712, -709, 709, 712])
def test_the_greatest_score_on_either_side_of_the_moderate_ones(score):
    query, key = torch.zeros(1, 1, 128, 16, dtype=HALF), torch.zeros(1, 1, 256, 16, dtype=HALF)
    query[..., 0], key[..., 0], wanted = score, 1, AuxRequest(lse=True, max_scores=True)
    _, found = anystride.flex_attention(query, key, key, scale=1.0, return_aux=wanted, backend="triton")
    assert_close(found.max_scores, torch.full_like(found.lse, score), 1e-6)
    assert_close(found.lse, torch.full_like(found.lse, score + math.log(256)), 1e-6)


@pytest.fixture
def splits(monkeypatch, fresh_plans):
    """For each gradient that is planned with split-K during a test: what is cut, and into how many splits."""
    found, machine_for = {}, launches.machine_for

    def noted(*call):
        sweep = plan.with_split_k(*call)
        for name, counter in itertools.product(sweep.partials, plan.SPLIT_COUNTERS):
            if counter in sweep.space.operands:
                found[name.removeprefix("grad_")] = counter.removesuffix("_split"), int(sweep.splits)
        return sweep

    monkeypatch.setattr(launches, "machine_for", lambda device: machine_for(device)._replace(processors=6))
    monkeypatch.setattr(launches, "with_split_k", noted)
    return found


@pytest.mark.parametrize(
    "options", [{}, {"window": (None, 500)}, {"dropout_p": 0.3}, {"attn_mask": torch.arange(900) > 200}]
)
def test_a_few_queries_share_out_their_keys_in_backward(options, splits):
    terms = {"bias": randn(2, 9, 900)} | {name: x for name, x in options.items() if name == "attn_mask"}
    check(qkv((2,), 9, 900) | terms, **{name: x for name, x in options.items() if name not in terms})
    assert splits == {"query": ("walk", 3)}


@pytest.mark.parametrize(("keys", "options"), [(20, {"window": (600, None)}), (130, {})])
def test_a_few_keys_share_out_their_queries_in_backward(keys, options, splits):
    query, key, value = qkv((), 800, keys, 24, 24, HALF).values()
    check({"query": query, "key": LAYOUTS["transposed"](key.detach()).requires_grad_(), "value": value}, **options)
    assert splits == dict.fromkeys(("key", "value"), ("walk", 3))


def test_operands_that_a_batch_shares_are_summed_in_splits(splits):
    check({"query": randn(5, 8), "key": randn(13, 7, 8), "value": randn(7, 3), "bias": randn(5, 7)}, dropout_p=0.2)
    assert splits == dict.fromkeys(("query", "value", "bias"), ("point", 3))


@pytest.mark.parametrize("shape", [(1, 1), (130, 1), (140,)])
def test_a_small_bias_is_summed_in_splits(shape, splits):
    check(qkv((3,), 130, 140) | {"bias": randn(*shape)}, is_causal=True)
    assert splits["bias"][1] > 1


def test_the_splits_of_a_bias_have_quick_and_careful_points(splits, monkeypatch):
    monkeypatch.setattr(plan, "_SHORTEST_PART", 64)
    operands, mask = long((5,), 128, 128), torch.ones(5, 128, 1, dtype=torch.bool)
    mask[3, 70] = False
    check({name: x.detach() for name, x in operands.items()} | {"attn_mask": mask, "bias": randn(128, 128, dtype=HALF)})
    assert splits == {"bias": ("point", 3)}


def test_a_gradient_of_no_elements_may_be_split(splits):
    check(qkv((), 1, 900, 0, 3), scale=1.0)
    assert splits == {"query": ("walk", 3)}


def test_splits_of_a_sweep_in_panels(cuts, splits):
    check(qkv((2,), 9, 900) | {"attn_mask": torch.randn(9, 900, 2).movedim(-1, 0).requires_grad_()})
    assert splits == {"query": ("walk", 3)} and len(cuts) == 4
