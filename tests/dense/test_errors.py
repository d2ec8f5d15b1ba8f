import pytest
import torch
from torch import ones

import anystride
from anystride import gated_mlp, linear, matmul

X, W, DOWN = ones(2, 3), ones(4, 3), ones(5, 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: matmul(x, W), ValueError, r"shapes \(2, 3\) and \(4, 3\)"),
        (lambda x: matmul(x, ones(())), ValueError, "shapes"),
        (lambda x: matmul(x.expand(2, 2, 3), ones(3, 3, 1)), ValueError, "broadcast"),
        (lambda x: matmul(x, W.T.double()), TypeError, "other has dtype torch.float64"),
        (lambda x: matmul(x, [1, 2, 3]), TypeError, "other is of type list"),
        (lambda x: matmul(x, W.T, backend="gpu"), ValueError, "backend"),
        (lambda x: linear(x, DOWN), ValueError, r"\(N, K\)"),
        (lambda x: linear(x, None), TypeError, "weight is of type NoneType"),
        (lambda x: linear(x, W, ones(3)), ValueError, "bias has shape"),
        (lambda x: linear(x, W, activation="tanh"), ValueError, "activation is 'tanh'"),
        (lambda x: linear(x, W, activation=torch.relu), ValueError, "activation"),
        (lambda x: linear(x.half(), W), TypeError, "weight has dtype torch.float32"),
        (lambda x: linear(x, W.to("meta")), ValueError, "weight is on meta"),
        (lambda x: linear(x.long(), W.long(), activation="relu"), TypeError, "floating"),
        (lambda x: gated_mlp(x, DOWN, W, DOWN), ValueError, "gate_weight has shape"),
        (lambda x: gated_mlp(x, W, W[:1], DOWN), ValueError, "up_weight has shape"),
        (lambda x: gated_mlp(x, W, W, W), ValueError, "down_weight has shape"),
        (lambda x: gated_mlp(x, W, W, DOWN, activation=None), ValueError, "activation"),
        (lambda x: gated_mlp(x, W, W, DOWN, norm="batch"), ValueError, "norm is 'batch'"),
        (lambda x: gated_mlp(x, W, W, DOWN, norm_bias=ones(3)), ValueError, "norm is None"),
        (lambda x: gated_mlp(x, W, W, DOWN, norm="rms", norm_weight=ones(4)), ValueError, "norm_weight has shape"),
        (lambda x: gated_mlp(x, W, W, DOWN, norm="rms", eps=-1), ValueError, "eps"),
    ],
)
@pytest.mark.parametrize("wanted", [False, True])
def test_bad_input_is_refused_before_any_kernel(call, error, words, wanted):
    with anystride.trace() as launches, pytest.raises(error, match=words):
        call(X.clone().requires_grad_(wanted))
    assert not launches
