"""Very few queries, for which keys and values are read where they lie."""

import pytest
import torch

import anystride
from anystride.attention.cpu import few
from anystride.core.operands import FLOATING
from tests.attention.cases import check, qkv, randn, subject
from tests.attention.test_keywords import formula


@pytest.fixture
def routines(monkeypatch, fresh_plans):
    """A list that is not empty once a plan has taken this route."""
    asked, address = [], few.address
    monkeypatch.setattr(few, "address", lambda *kind: asked.append(kind) or address(*kind))
    return asked


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize(("queries", "width", "value_width"), [(1, 64, 40), (3, 5, 77), (7, 72, 1)])
def test_every_height_and_width(queries, width, value_width, dtype, routines):
    operands = qkv((2, 3), queries, 301, width, value_width, dtype) | {"bias": randn(3, 1, 301, dtype=dtype)}
    check(operands, dropout_p=0.1, window=(-17, 250))
    assert routines


def test_every_target(target, routines):
    operands = {name: x.detach().transpose(1, 2).requires_grad_() for name, x in qkv((2, 37), 6, 6, 24, 24).items()}
    check(operands | {"query": randn(2, 12, 1, 24)}, enable_gqa=True)
    assert routines


def test_every_layout():
    operands = qkv((2, 2), 1, 19, 8, 9, key_batch=(2, 1))
    subject(operands).verify_layouts(operands)


@pytest.mark.parametrize("heads", [1, 8, 16])
def test_backward_rounds_the_scores_as_forward_did(heads):
    """Expanded keys make the heads one query each in backward, and rows of one tile in forward."""
    query, key, value = randn(1, heads, 1, 40), randn(1, 1, 70, 40), randn(1, 1, 70, 24)
    shared = [x.expand(-1, heads, -1, -1) for x in (key, value)]
    anystride.scaled_dot_product_attention(query, *shared, scale=1e8).sin().sum().backward()
    assert not query.grad.any() and not key.grad.any() and value.grad.isfinite().all() and value.grad.any()


@pytest.mark.parametrize("page", [1, 5, 16])
def test_decoding_from_pages(page, routines):
    q, (k, v), lengths = randn(3, 4, 16), randn(2, 90, page, 2, 16), [29, 1, 30]
    table = torch.randperm(90).view(3, 30)
    paging = {"key_lengths": torch.tensor(lengths), "block_table": table, "enable_gqa": True}
    found = anystride.ragged.varlen_attention(q, k, v, torch.arange(4), None, **paging)
    own = [[x[table[n]].flatten(0, 1)[:length].transpose(0, 1) for x in (k, v)] for n, length in enumerate(lengths)]
    expected = torch.stack([formula(q[n, :, None], *x)[0][:, 0] for n, x in enumerate(own)])
    torch.testing.assert_close(*[[y, *torch.autograd.grad(y.sin().sum(), (q, k, v))] for y in (found, expected)])
    assert routines


def transposed(x):
    return x.detach().mT.contiguous().mT.requires_grad_()


@pytest.mark.parametrize("names", [["key"], ["key", "value"]])
@pytest.mark.parametrize(
    ("queries", "width", "value_width", "dtype"), [(1, 64, 40, torch.float32), (7, 5, 77, torch.bfloat16)]
)
def test_a_cache_that_is_dense_along_the_sequence(queries, width, value_width, dtype, names, routines):
    operands = qkv((2, 3), queries, 601, width, value_width, dtype)
    check(operands | {name: transposed(operands[name]) for name in names}, dropout_p=0.1, window=(-17, 550))
    assert {kind[:2] for kind in routines} == {(False, True), (True, "value" in names)}


@pytest.mark.parametrize("width", [40, 256, 300])
def test_backward_rounds_transposed_keys_as_forward_did(width):
    query, key, value = randn(1, 2, 1, width), transposed(randn(1, 2, 70, width)), transposed(randn(1, 2, 70, 24))
    anystride.scaled_dot_product_attention(query, key, value, scale=1e8).sin().sum().backward()
    assert not query.grad.any() and not key.grad.any() and value.grad.isfinite().all() and value.grad.any()
