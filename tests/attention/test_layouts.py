"""Every layout of every operand and of the incoming gradient."""

import itertools

import pytest
import torch

from anystride import scaled_dot_product_attention as attention
from anystride.core.operands import FLOATING
from tests.attention.cases import check, qkv, randn, subject
from tests.testing.layouts import layouts, permuted


def verify_layouts(operands, backend="cpu", **options):
    subject(operands, backend, **options).verify_layouts(operands)


def test_every_target(target):
    operands = qkv(width=19) | {"attn_mask": randn(2, 3, 21, 43), "bias": randn(1, 3, 21, 43)}
    verify_layouts(operands)


@pytest.mark.parametrize("dtype", FLOATING)
def test_every_type_with_every_option(dtype):
    operands = qkv((2, 6), key_batch=(2, 3), dtype=dtype)
    operands |= {"attn_mask": torch.rand(2, 1, 21, 43) > 0.3, "bias": randn(6, 21, 43, dtype=dtype)}
    verify_layouts(operands, dropout_p=0.25, window=(9, 25), softcap=3.0, enable_gqa=True)


def test_one_query():
    verify_layouts(qkv((2, 12), 1, 300, key_batch=(2, 3)) | {"bias": randn(12, 1, 300)}, enable_gqa=True)


def test_several_tiles():
    verify_layouts(qkv((9,), 101, 277, 17, 9) | {"attn_mask": randn(9, 101, 277)})


def test_reference():
    verify_layouts(qkv() | {"attn_mask": randn(2, 1, 21, 43)}, "reference", dropout_p=0.25, is_causal=True)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_every_dense_permutation(order):
    operands = qkv((3, 18), 17, 35, 20, 9) | {"attn_mask": randn(3, 18, 17, 35)}
    operands = {name: permuted(x, order).requires_grad_() for name, x in operands.items()}
    subject(operands).verify(operands, permuted(torch.randn(3, 18, 17, 9), order))


def test_aliased_operands():
    x = randn(2, 19, 19)
    aliased = subject({"query": x, "key": x, "value": x})
    operator, oracle = (
        lambda x, f=f: f(query=x, key=x.mT, value=x, bias=x) for f in (aliased.operator, aliased.oracle)
    )
    type(aliased)(operator, oracle).verify({"x": x}, measure=False)


def test_results_follow_the_query():
    operands = qkv()
    for name, query in layouts(operands["query"]):
        result = attention(**operands | {"query": query})
        if name in ("outer axes exchanged", "offsets past 2**31"):
            assert result.permute(sorted(range(4), key=query.stride, reverse=True)).is_contiguous(), name
        else:
            assert result.is_contiguous(), name


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_gradients_follow_dense_operands(backend):
    operands = qkv()
    dense = {"outer axes exchanged", "transposed", "axes reversed", "first axis innermost", "channels last"}
    for name, bias in layouts(randn(2, 3, 21, 43)):
        (gradient,) = torch.autograd.grad(
            attention(**operands, bias=bias.requires_grad_(), backend=backend).sum(), bias
        )
        assert gradient.stride() == bias.stride() if name in dense else gradient.is_contiguous(), name


def test_overlapping_query_shorter_than_it_is_wide():
    check(qkv((1, 2), width=8) | {"query": torch.randn(1, 2, 12).unfold(-1, 8, 1).requires_grad_()})
