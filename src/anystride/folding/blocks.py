"""The layers that AlphaFold's relatives share. Each is differentiable, and runs on every back end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.attention import problem
from anystride.attention.autograd import attention
from anystride.contraction.api import einsum
from anystride.core.operators import unwatched
from anystride.dense import api as dense
from anystride.folding.layers import Linear, Norm, pair_bias, projected, stacked
from anystride.folding.pieces import in_pieces
from anystride.pair.checks import check_tensors


class Heads(NamedTuple):
    """The weights of gated attention."""

    number: int
    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    output: Linear


def transition(x: Tensor, norm: Norm | None, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """down(silu(gate(h)) · up(h)), with h = norm(x). Backward forms the hidden layer again."""
    operands = [gate, up, down, norm and norm.weight, norm and norm.bias]

    def mlp(rows: Tensor, weights: Any) -> Tensor:
        options = "silu", norm and "layer", norm.eps if norm else 0.0
        return dense.GATED_MLP.run([rows, *weights], None, *options, recomputes=True)

    return mlp(x, operands) if unwatched([x, *operands]) else in_pieces(mlp, [x], operands, len(gate))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, inf: float | None) -> Tensor:
    """Of (..., L, H, D) tensors, to (..., L, H·D). The mask is a penalty of `inf`, or with None one more bias."""
    dtype, backend = check_tensors({"q": q, "k": k, "v": v}, {"bias": bias, "mask": mask}, (), None)
    settings = problem.Settings(None, None, None, None, 0.0, dtype, backend, None if mask is None else inf)
    heads_first = [x.transpose(-2, -3) for x in (q, k, v)]
    return attention((*heads_first, mask, bias, None), settings)[0].transpose(-2, -3).flatten(-2)


def gated_attention(
    queries: Tensor, keys: Tensor, heads: Heads, mask: Tensor | None, bias: Tensor | None, inf: float | None = None
) -> Tensor:
    """From (..., L, C) and (..., S, C). The mask and the bias broadcast to (..., H, L, S)."""
    qkv = heads.query(queries), heads.key(keys), heads.value(keys)
    q, k, v = (x.unflatten(-1, (heads.number, -1)) for x in qkv)
    return heads.output(heads.gate(queries, "sigmoid") * attend(q, k, v, mask, bias, inf))


def _gated(values: Tensor, x: Tensor, norm: Norm, gate: Linear, output: Linear) -> Tensor:
    opening = projected(x, norm, gate).sigmoid_()
    return output(opening.mul_(values) if unwatched([opening, values]) else opening * values)


def triangle_attention(
    z: Tensor, mask: Tensor | None, norm: Norm, to_bias: Linear, heads: Heads, inf: float, transposes_bias: bool = False
) -> Tensor:
    """Gated attention within each row of (..., N, N, C), with a bias from the whole. The mask is (..., N, N)."""
    bias = pair_bias(z, norm, to_bias).unsqueeze(-4)

    def of_rows(rows: Tensor, *others: Any) -> Tensor:
        *keeps, (norm, qkv, gate, output, bias) = others
        q, k, v = projected(rows, norm, qkv).unflatten(-1, (3, heads.number, -1)).unbind(-3)
        attended = attend(q, k, v, keeps[0].mT.unsqueeze(-2) if keeps else None, bias, inf)
        return _gated(attended, rows, norm, gate, output)

    moving = [z] if mask is None else [z, mask.expand(z.shape[:-1]).unsqueeze(-1)]
    qkv = stacked(heads.query, heads.key, heads.value)
    shared = norm, qkv, heads.gate, heads.output, bias.mT if transposes_bias else bias
    return in_pieces(of_rows, moving, shared, len(qkv.weight))


def weighted_average(m: Tensor, logits: Tensor, norm: Norm, value: Linear, gate: Linear, output: Linear) -> Tensor:
    """Gated averages within each row of (..., S, N, C), whose weights are the softmax of (..., H, N, N)."""

    def of_rows(rows: Tensor, shared: Any) -> Tensor:
        weights, norm, value, gate, output = shared
        values = projected(rows, norm, value).unflatten(-1, (weights.shape[-3], -1))
        return _gated(einsum("...hij,...sjhd->...sihd", weights, values).flatten(-2), rows, norm, gate, output)

    weights = torch.softmax(logits, -1)
    m = m.expand(*torch.broadcast_shapes(m.shape[:-3], logits.shape[:-3]), *m.shape[-3:])
    return in_pieces(of_rows, [m], (weights, norm, value, gate, output), len(value.weight))
