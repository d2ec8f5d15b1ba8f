"""`patch`'s rows for Protenix."""

import os
import sys
from typing import Any

import torch
from torch import Tensor

from anystride import routing
from anystride.compat._folding import building, openfold
from anystride.compat._folding.recognising import Table, additive, linear, matrix, norm, own_linear, stock
from anystride.compat._rebinding import rebound
from anystride.compat._rows import replacing
from anystride.contraction.api import einsum
from anystride.folding import blocks
from anystride.folding.layers import Linear, pair_bias

TABLE = Table(
    "protenix.model", "chunk_size inplace_safe _inplace_chunk_size triangle_multiplicative triangle_attention"
)
ROWS = TABLE.rows
ROWS.append(
    replacing(TABLE.knows("modules.primitives.Linear", "triangular.layers.OpenfoldLinear"), own_linear, "linear")
)


@TABLE.fuses(
    "modules.primitives.Transition",
    children="layernorm1 linear_no_bias_a linear_no_bias_b linear_no_bias",
    runs="gated_mlp",
)
def transition(module: Any, x: Tensor) -> Tensor:
    layers = module.linear_no_bias_a, module.linear_no_bias_b, module.linear_no_bias
    return blocks.transition(x, norm(module.layernorm1), *map(matrix, layers))


@TABLE.fuses(
    "modules.transformer.ConditionedTransitionBlock",
    children="adaln linear_nobias_a1 linear_nobias_a2 linear_nobias_b linear_s",
    runs="gated_mlp",
)
def conditioned_transition(module: Any, a: Tensor, s: Tensor) -> Tensor:
    weights = [matrix(x) for x in (module.linear_nobias_a1, module.linear_nobias_a2, module.linear_nobias_b)]
    return linear(module.linear_s)(s, "sigmoid") * blocks.transition(module.adaln(a, s), None, *weights)


@TABLE.fuses(
    "triangular.triangular.TriangleMultiplicativeUpdate",
    children=openfold.UPDATE_CHILDREN + openfold.SEPARATE,
    runs="triangle_multiplicative_update",
)
def triangle_update(
    module: Any,
    z: Tensor,
    mask: Tensor | None = None,
    inplace_safe: bool = False,
    _add_with_inplace: bool = False,
    *_: Any,
    **__: Any,
) -> Tensor:
    return openfold.triangle_update(module, z, mask, inplace_safe and _add_with_inplace)


@TABLE.fuses("triangular.triangular.TriangleAttention", children="layer_norm linear mha", runs="triangle attention")
def triangle_attention(module: Any, x: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return openfold.triangle_attention(module, module.linear, x, mask)


@TABLE.fuses(
    "triangular.layers.OuterProductMean", children="layer_norm linear_1 linear_2 linear_out", runs="outer_product_mean"
)
def outer_product(module: Any, m: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return openfold.outer_product(module, m, mask)


@TABLE.fuses(
    "modules.pairformer.MSAPairWeightedAveraging",
    children="layernorm_m layernorm_z linear_no_bias_mv linear_no_bias_z linear_no_bias_mg linear_no_bias_out "
    "softmax_w",
    runs="pair-weighted averaging",
)
def weighted_average(module: Any, m: Tensor, z: Tensor) -> Tensor:
    stock(module.softmax_w, "Softmax")
    layers = [linear(x) for x in (module.linear_no_bias_mv, module.linear_no_bias_mg, module.linear_no_bias_out)]
    logits = pair_bias(z, norm(module.layernorm_z), linear(module.linear_no_bias_z))
    return blocks.weighted_average(m, logits, norm(module.layernorm_m), *layers)


def _scaled_already(q: Tensor, k: Tensor, v: Tensor, attn_bias: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return routing.attention(q, k, v, None if attn_bias is None else additive(attn_bias), scale=1.0)


@TABLE.fuses(
    "modules.primitives.Attention", children="linear_q linear_k linear_v linear_o linear_g? sigmoid?", runs="attention"
)
def attention(
    module: Any,
    q_x: Tensor,
    kv_x: Tensor,
    attn_bias: Tensor | None = None,
    trunked_attn_bias: Tensor | None = None,
    n_queries: int | None = None,
    n_keys: int | None = None,
    inf: float = 1e10,
    *_: Any,
    **__: Any,
) -> Tensor:
    """Its own code cuts the atoms into windows."""
    windowed = rebound(sys.modules["protenix.model.modules.primitives"]._local_attention, _attention=_scaled_already)
    forward = rebound(type(module).forward, _attention=_scaled_already, _local_attention=windowed)
    result: Tensor = forward(module, q_x, kv_x, attn_bias, trunked_attn_bias, n_queries, n_keys, inf)
    return result


@TABLE.fuses(
    "modules.transformer.AttentionPairBias",
    children="layernorm_a layernorm_kv? attention layernorm_z linear_nobias_z linear_a_last?",
    runs="attention with a pair bias",
)
def attention_pair_bias(
    module: Any,
    a: Tensor,
    s: Tensor | None,
    z: Tensor,
    n_queries: int | None = None,
    n_keys: int | None = None,
    inplace_safe: bool = False,
    chunk_size: int | None = None,
    enable_efficient_fusion: bool = False,
) -> Tensor:
    windowed = bool(n_queries and n_keys)
    normalise, to_bias, given = norm(module.layernorm_z), matrix(module.linear_nobias_z), [s] * module.has_s
    if enable_efficient_fusion and not windowed:  # z is normalised already, and its channels come first.
        bias = einsum("hc,...cij->...hij", to_bias * module.layernorm_z.weight, z)
    else:
        bias = pair_bias(z, normalise, Linear(to_bias))
    a = module.layernorm_a(a, *given)
    keys = module.layernorm_kv(a, *given) if module.cross_attention_mode else a
    terms = (None, bias.transpose(-3, -4), n_queries, n_keys) if windowed else (bias,)
    update: Tensor = module.attention(a, keys, *terms)
    return module.linear_a_last(s).sigmoid() * update if module.has_s else update


def install() -> None:
    if not torch.cuda.is_available():
        os.environ.setdefault("LAYERNORM_TYPE", "torch")  # Its default compiles a CUDA extension on import.
    building.patch_when_built(TABLE)
