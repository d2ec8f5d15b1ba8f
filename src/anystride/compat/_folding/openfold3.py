"""`patch`'s rows for OpenFold3."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anystride.compat._folding import building, openfold
from anystride.compat._folding.recognising import Table, additive, heads, linear, matrix, norm, own_linear, stock
from anystride.compat._rows import replacing
from anystride.folding import blocks
from anystride.folding.layers import Norm, pair_bias

TABLE = Table(
    "openfold3.core.model",
    "chunk_size ckpt_chunk_size inplace_safe _inplace_chunk_size use_deepspeed_evo_attention use_cueq_triangle_kernels "
    "use_triton_triangle_kernels use_lma lma_q_chunk_size lma_kv_chunk_size use_high_precision use_softmax_kernel "
    "use_high_precision_attention",
)
ROWS = TABLE.rows
ROWS.append(replacing(TABLE.knows("primitives.linear.Linear"), own_linear, "linear"))


def _swiglu(module: Any, x: Tensor, normalise: Norm | None) -> Tensor:
    stock(stock(module.swiglu, "SwiGLU").swish, "SiLU")
    return blocks.transition(
        x, normalise, *map(matrix, (module.swiglu.linear_a, module.swiglu.linear_b, module.linear_out))
    )


@TABLE.fuses("layers.transition.SwiGLUTransition", children="layer_norm swiglu linear_out", runs="gated_mlp")
def transition(module: Any, x: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    update = _swiglu(module, x, norm(module.layer_norm))
    return update if mask is None else update * mask[..., None]


@TABLE.fuses(
    "layers.transition.ConditionedTransitionBlock",
    children="layer_norm swiglu sigmoid linear_g linear_out",
    runs="gated_mlp",
)
def conditioned_transition(module: Any, a: Tensor, s: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    stock(module.sigmoid, "Sigmoid")
    update = linear(module.linear_g)(s, "sigmoid") * _swiglu(module, module.layer_norm(a, s), None)
    return update if mask is None else update * mask[..., None]


@TABLE.fuses(
    "layers.triangular_multiplicative_update.TriangleMultiplicativeUpdate",
    "layers.triangular_multiplicative_update.FusedTriangleMultiplicativeUpdate",
    children=openfold.UPDATE_CHILDREN + " linear_a_p? linear_a_g? linear_b_p? linear_b_g? linear_ab_p? linear_ab_g?",
    runs="triangle_multiplicative_update",
)
def triangle_update(
    module: Any,
    z: Tensor,
    mask: Tensor | None = None,
    inplace_safe: bool = False,
    use_cueq_triangle_kernels: bool = False,
    use_triton_triangle_kernels: bool = False,
    _add_with_inplace: bool = False,
    *_: Any,
    **__: Any,
) -> Tensor:
    return openfold.triangle_update(
        module, z, mask, inplace_safe and _add_with_inplace and not use_cueq_triangle_kernels
    )


@TABLE.fuses(
    "layers.triangular_attention.TriangleAttention", children="layer_norm linear_z mha", runs="triangle attention"
)
def triangle_attention(
    module: Any, x: Tensor, mask: Tensor | None = None, transpose_bias: bool = False, *_: Any, **__: Any
) -> Tensor:
    return openfold.triangle_attention(module, module.linear_z, x, mask, transpose_bias)


@TABLE.fuses(
    "layers.outer_product_mean.OuterProductMean",
    children="layer_norm linear_1 linear_2 linear_out",
    runs="outer_product_mean",
)
def outer_product(module: Any, m: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return openfold.outer_product(module, m, mask)


@TABLE.fuses(
    "layers.msa.MSAPairWeightedAveraging",
    children="layer_norm_m layer_norm_z linear_z linear_v linear_o linear_g sigmoid",
    runs="pair-weighted averaging",
)
def weighted_average(module: Any, m: Tensor, z: Any = None, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    stock(module.sigmoid, "Sigmoid")
    layers = [linear(x) for x in (module.linear_v, module.linear_g, module.linear_o)]
    logits = pair_bias(z, norm(module.layer_norm_z), linear(module.linear_z))
    logits = logits if mask is None else logits + (mask.unsqueeze(-3) - 1) * module.inf
    return blocks.weighted_average(m, logits, norm(module.layer_norm_m), *layers)


@TABLE.fuses(
    "primitives.attention.Attention",
    children="linear_q linear_k linear_v linear_o linear_g? sigmoid",
    runs="gated attention",
)
def attention(
    module: Any, q_x: Tensor, kv_x: Tensor, biases: Sequence[Tensor] | None = None, *_: Any, **__: Any
) -> Tensor:
    terms = [additive(x) for x in biases or ()]
    others, last = terms[:-1], terms[-1] if terms else None
    return blocks.gated_attention(q_x, kv_x, heads(module), sum(others[1:], others[0]) if others else None, last)


@TABLE.fuses(
    "layers.attention_pair_bias.AttentionPairBias",
    children="layer_norm_a layer_norm_z linear_z mha sigmoid",
    runs="attention with a pair bias",
)
def attention_pair_bias(module: Any, a: Tensor, z: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    weights, bias = heads(stock(module.mha)), pair_bias(z, norm(module.layer_norm_z), linear(module.linear_z))
    a = module.layer_norm_a(a)
    return blocks.gated_attention(a, a, weights, None if mask is None else mask[..., None, None, :], bias, module.inf)


def install() -> None:
    building.patch_when_built(TABLE)
