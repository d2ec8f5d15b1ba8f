import pytest
import torch

import anystride
from tests.dense.cases import gated_mlp, linear, linear_operands, matmul, mlp_operands, randn

DTYPES = [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("shapes", [((2, 1, 9, 20), (3, 20, 7)), ((20,), (3, 20, 7)), ((9, 20), (20,))])
def test_matmul(shapes):
    matmul("triton").verify({"input": randn(*shapes[0]), "other": randn(*shapes[1])}, measure=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, "gelu"])
def test_linear(activation, dtype):
    linear(activation, "triton").verify(linear_operands((2, 9), 21, 40, dtype), measure=False)


def test_a_half_weight_beside_a_float32_input():
    operands = linear_operands((9,), 21, 40, torch.bfloat16) | {"input": randn(40, 9).detach().T.requires_grad_()}
    linear("silu", "triton").verify(operands, measure=False)


@pytest.mark.parametrize("norm", [None, "layer", "rms"])
def test_gated_mlp(norm):
    gated_mlp("silu", norm, "triton").verify(mlp_operands((2, 5), norm=bool(norm)), measure=False)


def test_patch_takes_a_gpus_products_only_when_a_back_end_is_named():
    layer, x = torch.nn.Linear(256, 256), torch.randn(2, 40, 256)
    expected = layer(x)
    anystride.patch(layer)
    with anystride.trace(skipped=True) as launches:
        layer(x)
        with anystride.use_backend("triton"):
            torch.testing.assert_close(layer(x), expected)
    assert [launch.backend for launch in launches] == ["torch" if x.is_cuda else "cpu", "triton"]
