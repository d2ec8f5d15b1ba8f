"""The layers that OpenFold3, Protenix and ESMFold take from OpenFold, and that Boltz shares in part."""

from typing import Any

from torch import Tensor

from anystride.compat._folding.recognising import heads, linear, norm, stock
from anystride.contraction.api import einsum
from anystride.core.operands import autocast_type, compute_type, without_autocast
from anystride.core.operators import is_eager
from anystride.folding import blocks
from anystride.folding.layers import Linear, projected, stacked
from anystride.folding.outer import outer_product_mean
from anystride.pair.triangle import triangle_multiplicative_update

UPDATE_CHILDREN = "layer_norm_in layer_norm_out linear_g linear_z sigmoid"
SEPARATE = " linear_a_p linear_a_g linear_b_p linear_b_g"


def triangle_attention(module: Any, to_bias: Any, x: Tensor, mask: Tensor | None, transposes: bool = False) -> Tensor:
    weights = norm(module.layer_norm), linear(to_bias), heads(stock(module.mha)), module.inf, transposes
    if module.starting:
        return blocks.triangle_attention(x, mask, *weights)
    return blocks.triangle_attention(x.transpose(-2, -3), None if mask is None else mask.mT, *weights).transpose(-2, -3)


def multiplied(z: Tensor, mask: Tensor | None, outgoing: bool, norms: Any, layers: list[Linear]) -> Tensor:
    """The layers are the projection and the gate before the product, and those after it."""
    norm_in, norm_out = map(norm, norms)
    if norm_in.eps != norm_out.eps:
        raise ValueError("its two norms differ in eps")
    p_in, g_in, p_out, g_out = layers
    weights = *norm_in[:2], *p_in, *g_in, *norm_out[:2], *p_out, *g_out
    return triangle_multiplicative_update(z, "outgoing" if outgoing else "incoming", mask, *weights, norm_in.eps)


def triangle_update(module: Any, z: Tensor, mask: Tensor | None, adds: bool) -> Tensor:
    """If it `adds`, the caller has given up z, and takes it back with the update in it."""
    stock(module.sigmoid, "Sigmoid")
    if hasattr(module, "linear_ab_p"):
        entering = [linear(module.linear_ab_p), linear(module.linear_ab_g)]
    else:
        entering = [stacked(*[linear(getattr(module, f"linear_{x}_{kind}")) for x in "ab"]) for kind in "pg"]
    layers = [*entering, linear(module.linear_z), linear(module.linear_g)]
    update = multiplied(z, mask, module._outgoing, (module.layer_norm_in, module.layer_norm_out), layers)
    return z.add_(update) if adds else update


def masked_factors(m: Tensor, mask: Tensor | None, normalise: Any, *layers: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The two factors of an outer product mean, and how many rows of the alignment have both of each pair."""
    a, b = (projected(m, norm(normalise), linear(layer)) for layer in layers)
    if mask is None:
        return a, b, a.new_full((), m.shape[-3], dtype=compute_type(a.dtype))
    mask = mask.to(compute_type(a.dtype)).expand(m.shape[:-1])
    with without_autocast(m.device.type):
        kept, in_place = mask[..., None], is_eager([a, b, mask])
        a, b = (x.mul_(kept) if in_place else (x * kept).to(x.dtype) for x in (a, b))
        return a, b, einsum("...si,...sj->...ij", mask, mask)


def outer_product(module: Any, m: Tensor, mask: Tensor | None) -> Tensor:
    """Here the bias is divided too."""
    weight, bias = linear(module.linear_out)
    a, b, count = masked_factors(m, mask, module.layer_norm, module.linear_1, module.linear_2)
    count = count + module.eps
    mean = outer_product_mean(a, b, weight, count=count)
    if bias is not None:
        mean = (mean.addcdiv_ if is_eager([mean, bias, count]) else mean.addcdiv)(bias, count.unsqueeze(-1))
    return mean.to(autocast_type(m.device.type) or m.dtype)
