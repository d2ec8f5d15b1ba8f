import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.attention import test_tracer as tracer
from tests.attention.cases import qkv, randn
from tests.attention.mods import CASES, flex_case
from tests.attention.test_keywords import dense, packed, slopes

SMALL = {"batch": (2, 2), "key_batch": (1, 1), "queries": 19, "keys": 40}


@pytest.mark.parametrize("name", CASES)
def test_every_case(name):
    subject, operands = flex_case(name, "triton", **SMALL)
    subject.verify(operands, measure=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_one_query_of_grouped_heads(dtype):
    subject, operands = flex_case("t5", "triton", dtype, **SMALL | {"queries": 1})
    subject.verify(operands, measure=False, may_cancel=True)


def test_a_block_mask_and_a_captured_gradient_alone(device):
    def through(mask_mod):
        return {"block_mask": create_block_mask(mask_mod, None, None, 19, 40, device, BLOCK_SIZE=8)}

    subject, operands = flex_case("undefined where hidden", "triton", through=through, **SMALL)
    subject.verify({name: x.detach().requires_grad_(name == "u") for name, x in operands.items()}, measure=False)


@pytest.mark.parametrize(("queries", "keys"), [(21, 43), (1, 600)])
def test_slopes_sinks_and_the_lse(queries, keys):
    operands = qkv((1, 2), queries, keys, key_batch=(1, 1)) | {"alibi_slopes": slopes(2), "sinks": randn(2)}
    dense("triton", softcap=2.0).verify(operands, measure=False, may_cancel=True)


@pytest.mark.parametrize("page", [None, 11])
def test_packed_and_paged(page):
    subject, operands = packed("triton", page, window=(30, 40))
    subject.verify(operands | {"alibi_slopes": slopes(5, 4), "sinks": randn(4)}, measure=False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its captured tensors are on the CPU")
@pytest.mark.parametrize("name", ["float64", "shift out", "real quotient", "logarithms", "bytes"])
def test_the_arithmetic_of_masks(name):
    tracer.check_mask(name, "triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="its captured tensors are on the CPU")
@pytest.mark.parametrize("name", ["float64", "near zero", "ties", "remainder"])
def test_the_arithmetic_of_scores(name):
    tracer.check_score(name, "triton")
