"""`patch`'s rows for Boltz-1 and Boltz-2."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.compat._folding import building, openfold
from anystride.compat._folding.recognising import Table, linear, matrix, norm, own_linear, stock
from anystride.compat._rows import is_patched, is_pristine, replacing
from anystride.core.operands import autocast_type
from anystride.core.operators import is_eager
from anystride.folding import blocks
from anystride.folding.layers import Linear, pair_bias
from anystride.folding.outer import outer_product_mean
from anystride.folding.pieces import in_pieces

TABLE = Table(
    "boltz.model",
    "chunk_size chunk_heads chunk_heads_pwa chunk_size_transition_z chunk_size_transition_msa chunk_size_outer_product "
    "chunk_size_tri_attn use_kernels use_cuequiv_mul use_cuequiv_attn",
)
ROWS = TABLE.rows
ROWS.append(replacing(TABLE.knows("layers.triangular_attention.primitives.Linear"), own_linear, "linear"))

_MULTIPLYING = {"children": "norm_in norm_out p_in g_in p_out g_out", "runs": "triangle_multiplicative_update"}
_ATTENDING = "proj_q proj_k proj_v proj_g proj_z proj_o"
_PAIR_LAYERS = "tri_mul_out tri_mul_in tri_att_start tri_att_end transition_z"


@TABLE.fuses("layers.transition.Transition", children="norm fc1 fc2 fc3 silu", runs="gated_mlp")
def transition(module: Any, x: Tensor, *_: Any, **__: Any) -> Tensor:
    stock(module.silu, "SiLU")
    return blocks.transition(x, norm(module.norm), *map(matrix, (module.fc1, module.fc2, module.fc3)))


@TABLE.fuses(
    "modules.transformers.ConditionedTransitionBlock",
    "modules.transformersv2.ConditionedTransitionBlock",
    children="adaln swish_gate a_to_b b_to_a output_projection",
    runs="linear, in pieces",
)
def conditioned_transition(module: Any, a: Tensor, s: Tensor) -> Tensor:
    """Its hidden layer is the product of three projections."""
    both, swish = stock(module.swish_gate, "Sequential")
    stock(swish, "SwiGLU")
    layers = *map(Linear, matrix(both).chunk(2)), linear(module.a_to_b), linear(module.b_to_a)

    def of_rows(rows: Tensor, layers: Any) -> Tensor:
        first, gate, second, down = layers
        result: Tensor = down(gate(rows, "silu") * first(rows) * second(rows))
        return result

    update = in_pieces(of_rows, [module.adaln(a, s)], layers, len(layers[0].weight))
    result: Tensor = module.output_projection(s) * update
    return result


def _multiplied(module: Any, x: Tensor, mask: Tensor, outgoing: bool) -> Tensor:
    layers = [linear(layer) for layer in (module.p_in, module.g_in, module.p_out, module.g_out)]
    return openfold.multiplied(x, mask, outgoing, (module.norm_in, module.norm_out), layers)


@TABLE.fuses("layers.triangular_mult.TriangleMultiplicationOutgoing", **_MULTIPLYING)
def outgoing(module: Any, x: Tensor, mask: Tensor, *_: Any, **__: Any) -> Tensor:
    return _multiplied(module, x, mask, True)


@TABLE.fuses("layers.triangular_mult.TriangleMultiplicationIncoming", **_MULTIPLYING)
def incoming(module: Any, x: Tensor, mask: Tensor, *_: Any, **__: Any) -> Tensor:
    return _multiplied(module, x, mask, False)


@TABLE.fuses(
    "layers.triangular_attention.attention.TriangleAttention",
    children="layer_norm linear mha",
    runs="triangle attention",
)
def triangle_attention(module: Any, x: Tensor, mask: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    return openfold.triangle_attention(module, module.linear, x, mask)


@TABLE.fuses(
    "layers.outer_product_mean.OuterProductMean", children="norm proj_a proj_b proj_o", runs="outer_product_mean"
)
def outer_product(module: Any, m: Tensor, mask: Tensor, *_: Any, **__: Any) -> Tensor:
    last = linear(module.proj_o)
    a, b, count = openfold.masked_factors(m, mask, module.norm, module.proj_a, module.proj_b)
    return outer_product_mean(a, b, *last, count=count.clamp(min=1)).to(autocast_type(m.device.type) or m.dtype)


@TABLE.fuses(
    "layers.pair_averaging.PairWeightedAveraging",
    children="norm_m norm_z proj_m proj_g proj_z proj_o",
    runs="pair-weighted averaging",
)
def weighted_average(module: Any, m: Tensor, z: Tensor, mask: Tensor, *_: Any, **__: Any) -> Tensor:
    layers = [linear(x) for x in (module.proj_m, module.proj_g, module.proj_o)]
    logits = pair_bias(z, norm(module.norm_z), linear(module.proj_z)) + (mask[:, None] - 1) * module.inf
    return blocks.weighted_average(m, logits, norm(module.norm_m), *layers)


class _Windows(NamedTuple):
    """Passed down in place of the multiplicity, where each sample's windows of atoms are neighbours."""

    samples: int
    windows: int


def _bias_of(module: Any, z: Tensor) -> Tensor:
    """(B, H, U, V)."""
    if type(stock(module.proj_z)).__name__ == "Rearrange":
        return z.movedim(-1, 1)
    normalise, project, last = stock(module.proj_z, "Sequential")
    stock(last, "Rearrange")
    return pair_bias(z, norm(normalise), linear(project))


def _heads_of(module: Any) -> blocks.Heads:
    return blocks.Heads(module.num_heads, *[linear(getattr(module, f"proj_{x}")) for x in "qkvgo"])


def _attend(
    module: Any, heads: blocks.Heads, s: Tensor, keys: Tensor, mask: Tensor, bias: Tensor, repeats: Any
) -> Tensor:
    samples, windows = repeats if isinstance(repeats, _Windows) else (repeats, 1)
    s, keys, mask = (x.unflatten(0, (-1, samples, windows)) for x in (s, keys, mask.expand(len(s), -1)))
    bias = bias.unflatten(0, (-1, 1, windows))
    return blocks.gated_attention(s, keys, heads, mask[..., None, None, :], bias, module.inf).flatten(0, 2)


@TABLE.fuses("layers.attentionv2.AttentionPairBias", children=_ATTENDING, runs="attention with a pair bias")
def attention(module: Any, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor, multiplicity: Any = 1) -> Tensor:
    return _attend(module, _heads_of(module), s, k_in, mask, _bias_of(module, z), multiplicity)


@TABLE.fuses("layers.attention.AttentionPairBias", children=f"{_ATTENDING} norm_s?", runs="attention with a pair bias")
def first_attention(
    module: Any, s: Tensor, z: Tensor, mask: Tensor, multiplicity: int = 1, to_keys: Any = None, model_cache: Any = None
) -> Tensor:
    heads, cache = _heads_of(module), {} if model_cache is None else model_cache
    if "z" not in cache:
        cache["z"] = _bias_of(module, z)
    s = module.norm_s(s) if module.initial_norm else s
    keys, mask = (s, mask) if to_keys is None else (to_keys(s), to_keys(mask[..., None])[..., 0])
    return _attend(module, heads, s, keys, mask, cache["z"], multiplicity)


def _require_fused(attending: Any, bias: Tensor, q: Tensor) -> None:
    """Its own code would not understand `_Windows`."""
    stock(attending.proj_z, "Rearrange")
    _heads_of(attending)
    if not is_patched(attending) or torch.promote_types(bias.dtype, q.dtype) not in (torch.float32, q.dtype):
        raise ValueError("its attention is not patched, or its bias is of a wider dtype")


@TABLE.fuses(
    "modules.transformersv2.AtomTransformer", children="diffusion_transformer", runs="windows that share a bias"
)
def atom_transformer(
    module: Any, q: Tensor, c: Tensor, bias: Tensor, to_keys: Any, mask: Tensor, multiplicity: int = 1
) -> Tensor:
    for layer in stock(module.diffusion_transformer).layers:
        _require_fused(stock(stock(layer).pair_bias_attn), bias, q)
    length, keys = module.attn_window_queries, module.attn_window_keys
    windows = _Windows(multiplicity, q.shape[1] // length)

    def cut(x: Tensor) -> Tensor:
        return x.reshape(len(q) * windows.windows, length, -1)

    def gathered(x: Tensor) -> Tensor:
        found: Tensor = to_keys(x.reshape(*q.shape[:2], -1)).reshape(len(x), keys, -1)
        return found

    shared = bias.reshape(len(bias) * windows.windows, length, keys, -1)
    result: Tensor = module.diffusion_transformer(cut(q), cut(c), shared, cut(mask)[..., 0].float(), gathered, windows)
    return result.view(q.shape)


def _added(x: Tensor, layer: Any, *arguments: Any, keep: Tensor | None = None, **keywords: Any) -> Tensor:
    """x + keep · layer(...), in the update's own memory if nothing else can have seen that."""
    update: Tensor = layer(*arguments, **keywords)
    owned = is_eager([update, x]) and is_patched(layer) and all(map(is_pristine, layer.modules()))
    if (
        owned
        and (update.shape, update.dtype) == (x.shape, x.dtype)
        and not (update.requires_grad and update._is_view())
    ):
        return (update if keep is None else update.mul_(keep)).add_(x)
    return x + update if keep is None else torch.addcmul(x, keep, update)


def _kept(module: Any, share: float, x: Tensor, columnwise: bool = False) -> Tensor | None:
    """Boltz draws the mask even if it keeps everything, and what is sampled later depends on that."""
    draw = sys.modules["boltz.model.layers.dropout"].get_dropout_mask
    keep: Tensor = draw(share, x, module.training, columnwise)
    return keep if share and module.training else None


def _widened(x: Tensor) -> Tensor:
    """The dropout mask is float32, and so is every sum from there on."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _pair_track(module: Any, z: Tensor, mask: Tensor) -> Tensor:
    for name in _PAIR_LAYERS.split()[:-1]:
        keep = _kept(module, module.dropout, z, name == "tri_att_end")
        z = _added(_widened(z), getattr(module, name), z, mask=mask, keep=keep)
    return _added(z, module.transition_z, z)


@TABLE.fuses("layers.pairformer.PairformerNoSeqLayer", children=_PAIR_LAYERS, runs="its updates, added in place")
def pair_layer(module: Any, z: Tensor, pair_mask: Tensor, *_: Any, **__: Any) -> Tensor:
    return _pair_track(module, z, pair_mask)


@TABLE.fuses(
    "layers.pairformer.PairformerLayer",
    children=f"{_PAIR_LAYERS} pre_norm_s attention transition_s s_post_norm",
    runs="its updates, added in place",
)
def pairformer_layer(
    module: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    z, s = _pair_track(module, z, pair_mask), s.float()
    with torch.autocast("cuda", enabled=False):
        normed = module.pre_norm_s(s)
        s = s + module.attention(s=normed, z=z.float(), mask=mask.float(), k_in=normed)
        return module.s_post_norm(s + module.transition_s(s)), z


@TABLE.fuses(
    "modules.trunkv2.MSALayer",
    children="msa_transition pair_weighted_averaging pairformer_layer outer_product_mean",
    runs="its updates, added in place",
)
def msa_layer(
    module: Any, z: Tensor, m: Tensor, token_mask: Tensor, msa_mask: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    keep = _kept(module, module.msa_dropout, m)
    m = _added(_widened(m), module.pair_weighted_averaging, m, z, token_mask, False, keep=keep)
    m = _added(m, module.msa_transition, m)
    return module.pairformer_layer(_added(z, module.outer_product_mean, m, msa_mask), token_mask), m


def install() -> None:
    building.patch_when_built(TABLE)
