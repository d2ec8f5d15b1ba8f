"""Bad input is refused before any kernel runs, and no state is overwritten."""

import pytest
import torch

import anystride
from anystride import scan

ones = torch.ones
X, W, Q, U, A, B = ones(1, 3, 5), ones(3, 4), ones(1, 5, 2, 4), ones(1, 6, 5), ones(6, 4), ones(1, 4, 5)
G, HEADS = ones(1, 5, 2), ones(2)


def offsets(*numbers):
    return {"cu_seqlens": torch.tensor(numbers)}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: scan.causal_conv1d_fn(X, W.T), ValueError, r"weight has shape \(4, 3\), but \(channels = 3, width\)"),
        (lambda: scan.causal_conv1d_fn(X, None), TypeError, "weight is of type NoneType"),
        (lambda: scan.causal_conv1d_fn(X.long(), W), TypeError, "x has dtype torch.int64"),
        (lambda: scan.causal_conv1d_fn(X, W, activation="relu"), ValueError, "activation is 'relu'"),
        (lambda: scan.causal_conv1d_fn(X, W, dilation=0), ValueError, "dilation is 0"),
        (lambda: scan.causal_conv1d_fn(X, W, seq_idx=ones(1, 5)), TypeError, "seq_idx has dtype"),
        (lambda: scan.causal_conv1d_fn(X, W, backend="triton"), RuntimeError, "no Triton kernels"),
        (lambda: scan.causal_conv1d_update(X, ones(1, 3, 2), W), ValueError, "holds 2 steps"),
        (lambda: scan.causal_conv1d_update(X, X[..., 1:], W), ValueError, "conv_state overlaps x"),
        (lambda: scan.causal_conv1d_update(X, ones(1).expand(1, 3, 3), W), ValueError, "overlaps itself"),
        (lambda: scan.selective_scan_fn(U, U, A, B, B.mT), ValueError, "C has shape"),
        (lambda: scan.selective_scan_fn(U, U, A, ones(1, 4, 4, 5), B), ValueError, "a divisor of the 6 channels"),
        (lambda: scan.mamba_chunk_scan_combined(Q, G, HEADS, Q, Q, dt_limit=(2, 1)), ValueError, "dt_limit"),
        (
            lambda: scan.mamba_chunk_scan_combined(Q, G, HEADS, Q, Q, return_varlen_states=True),
            ValueError,
            "cu_seqlens",
        ),
        (lambda: scan.selective_state_update(ones(1, 6, 3), U[..., 0], U[..., 0], A, A, A), ValueError, "A has shape"),
        (lambda: scan.chunk_gated_delta_rule(Q, Q, ones(1, 5, 3, 4)), ValueError, "a divisor of the 3 heads"),
        (lambda: scan.chunk_gated_delta_rule(Q, Q, Q, Q), ValueError, "g has shape"),
        (lambda: scan.chunk_kda(Q, Q, Q, G), ValueError, "g has shape"),
        (lambda: scan.chunk_kda(Q, Q, Q, **offsets(0, 3, 2, 5)), ValueError, "do not decrease"),
        (lambda: scan.chunk_kda(Q, Q, Q, **offsets(0, 6)), ValueError, "no later than"),
        (lambda: scan.chunk_kda(Q, Q, Q, **offsets(1, 5)), ValueError, "all 5 from 0"),
        (lambda: scan.chunk_kda(Q, Q, Q, initial_state=ones(1, 2, 4, 4), **offsets(0, 1, 5)), ValueError, "each of 2"),
    ],
)
def test_refusals(call, error, words):
    with anystride.trace() as launches, pytest.raises(error, match=words):
        call()
    assert not launches and (X == 1).all()


def test_an_update_is_refused_or_seen_as_any_write_in_place_is():
    state, x, shared = torch.zeros(1, 6, 4), ones(1, 6), ones(1, 4)
    with pytest.raises(ValueError, match="state overlaps A"):
        scan.selective_state_update(state, x, x, state[0], shared, shared)
    with pytest.raises(ValueError, match="overlaps itself"):
        scan.selective_state_update(state[:, :1].expand(1, 6, 4), x, x, A, shared, shared)
    with torch.inference_mode():
        frozen = torch.zeros(1, 6, 4)
    with pytest.raises(RuntimeError, match="inference tensor"):
        scan.selective_state_update(frozen, x, x, A, shared, shared)
    assert not state.any() and not frozen.any()
    product = state * ones(1, requires_grad=True)
    scan.selective_state_update(state, x, x, A, shared, shared)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
