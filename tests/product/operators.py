"""One small call of every public operator, as a function of ordinary tensors. `n` varies the sizes that may vary."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nested import nested_tensor_from_jagged

import anystride
from anystride import LazyTensor, ragged


class Case(NamedTuple):
    function: Callable
    shapes: Callable
    """From n. A list stands for offsets, and a tuple for a random tensor."""

    def operands(self, n=7, dtype=torch.float64):
        return [
            torch.tensor(x) if isinstance(x, list) else torch.randn(x, dtype=dtype, requires_grad=True)
            for x in self.shapes(n)
        ]


def _with_sinks(q, k, slopes, sinks):
    result, lse = anystride.scaled_dot_product_attention(q, k, k, alibi_slopes=slopes, sinks=sinks, return_lse=True)
    return result + lse[..., None].to(result.dtype)


def _pair_bias(s, q, z, w_z, w_g, w_o):
    return anystride.attention_pair_bias(s, q, q * 2, q + 1, z, None, 2, w_z, w_g, w_o)[0]


def _update(x, w_in, w_out):
    weights = {"p_in_weight": w_in, "g_in_weight": -w_in, "p_out_weight": w_out[:, :3], "g_out_weight": w_out}
    return anystride.triangle_multiplicative_update(x, **weights)


def _delta_rule(k, v, state, offsets):
    result, final = anystride.scan.chunk_gated_delta_rule(
        k.cos(), k, v, -v[..., 0].exp(), v[..., 1].sigmoid(), None, state, True, True, offsets
    )
    return result + final.mean()


def _distances(x, y):
    return ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)


def _points(n):
    return (n, 3), (n + 4, 3), (n + 4, 2)


def _rows(n):
    return (n + 2, 4), [0, 2, 2, n + 2]


OPERATORS = {
    "attention": Case(
        lambda q, k, v, bias: anystride.scaled_dot_product_attention(q, k, v, bias, is_causal=True),
        lambda n: [(2, n, 4), (2, n + 2, 4), (2, n + 2, 3), (n, n + 2)],
    ),
    "attention_with_sinks": Case(_with_sinks, lambda n: [(2, n, 4), (2, n + 2, 4), (2,), (2, n)]),
    "einsum": Case(lambda *x: anystride.einsum("iaj,jk,ka->ai", *x), lambda n: [(n, 2, 3), (3, 4), (4, 2)]),
    "tensordot": Case(lambda a, b: anystride.tensordot(anystride.transpose(a), b, 1), lambda n: [(n, 2, 3), (n, 4)]),
    "ncon": Case(lambda *x: anystride.ncon(x, [[-2, 1], [1, -1]]), lambda n: [(3, n), (n, 4)]),
    "matmul": Case(anystride.matmul, lambda n: [(2, 1, n, 3), (4, 3, 5)]),
    "linear": Case(lambda *x: anystride.linear(*x, activation="gelu"), lambda n: [(2, n, 3), (5, 3), (5,)]),
    "gated_mlp": Case(
        lambda x, gate, up, down, scale: anystride.gated_mlp(
            x, gate / 4, up / 4, down / 4, norm="layer", norm_weight=scale
        ),
        lambda n: [(n, 12), (20, 12), (20, 12), (9, 20), (12,)],
    ),
    "attention_pair_bias": Case(_pair_bias, lambda n: [(1, n, 5), (1, 2, n, 3), (1, n, n, 4), (2, 4), (6, 5), (4, 6)]),
    "triangle_attention": Case(
        lambda q, bias: anystride.triangle_attention(q, q * 2, q + 1, bias),
        lambda n: [(1, n, 2, n, 3), (1, 1, 2, n, n)],
    ),
    "triangle_multiplicative_update": Case(_update, lambda n: [(n, n, 4), (6, 4), (4, 4)]),
    "outer_product_mean": Case(anystride.outer_product_mean, lambda n: [(4, n, 2), (4, n + 1, 3), (5, 6), (5,)]),
    "segment_matmul": Case(ragged.segment_matmul, lambda n: [*_rows(n), (3, 4, 5), (3, 5)]),
    "grouped_mm": Case(
        lambda x, offsets, w: ragged.grouped_mm(x, w, offs=offsets[1:]), lambda n: [*_rows(n), (3, 4, 5)]
    ),
    "varlen_attention": Case(
        lambda x, offsets: ragged.varlen_attention(x, x * 2, x + 1, offsets, offsets),
        lambda n: [(n + 2, 2, 4), _rows(n)[1]],
    ),
    "bmm": Case(
        lambda x, offsets, w: ragged.bmm(nested_tensor_from_jagged(x, offsets), w).values(),
        lambda n: [*_rows(n), (3, 4, 5)],
    ),
    "softmax": Case(lambda x, offsets: ragged.softmax(nested_tensor_from_jagged(x, offsets), 1).values(), _rows),
    "to_padded_tensor": Case(
        lambda x, offsets: ragged.to_padded_tensor(nested_tensor_from_jagged(x, offsets), 0.5, (3, 12, 4)), _rows
    ),
    "scan_convolution": Case(
        lambda x, w, b: anystride.scan.causal_conv1d_fn(x, w, b, activation="silu"), lambda n: [(2, 3, n), (3, 4), (3,)]
    ),
    "scan_mamba": Case(
        lambda u, A, B: anystride.scan.selective_scan_fn(u, u / 2, -A.exp(), B, B.cos(), z=u, delta_softplus=True),
        lambda n: [(2, 5, n), (5, 3), (2, 3, n)],
    ),
    "scan_delta_rule": Case(_delta_rule, lambda n: [(1, n + 2, 2, 3), (1, n + 2, 4, 5), (3, 4, 3, 5), _rows(n)[1]]),
    "lazy_sum": Case(lambda x, y, b: (-_distances(x, y) / 2.5).exp() @ b, _points),
    "lazy_logsumexp": Case(lambda x, y, b: (LazyTensor(b[None])[0] - _distances(x, y)).logsumexp(0), _points),
    "lazy_softmax": Case(lambda x, y, b: (-_distances(x, y)).sumsoftmaxweight(anystride.Vj(b), 1), _points),
    "lazy_least": Case(lambda x, y: _distances(x, y).Kmin(3, 1), lambda n: _points(n)[:2]),
}
JAGGED = ("bmm", "softmax", "to_padded_tensor")


def differentiated(function, operands):
    """The result, and the gradients of a loss that is not linear in it."""
    result = function(*operands)
    return result, *torch.autograd.grad(result.sin().sum(), [x for x in operands if x.requires_grad])
