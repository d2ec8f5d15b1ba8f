"""Pair-bias attention that also normalises the single representation, and projects q, k and v from it."""

import torch
from torch import Tensor

from anystride.contraction.autograd import contract
from anystride.core.operands import checked_eps, compute_type, flag, integer, without_autocast
from anystride.pair import pair_bias as shared
from anystride.pair.autograd import pair_bias
from anystride.pair.checks import check_rank, check_shape, check_tensors
from anystride.pair.problem import Settings


def self_attention_pair_bias(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_ln_a: Tensor,
    b_ln_a: Tensor | None,
    w_proj_q: Tensor,
    b_proj_q: Tensor | None,
    w_proj_k: Tensor,
    w_proj_v: Tensor,
    w_proj_g: Tensor,
    w_proj_o: Tensor,
    w_proj_z: Tensor | None = None,
    b_proj_o: Tensor | None = None,
    b_proj_z: Tensor | None = None,
    w_ln_z: Tensor | None = None,
    b_ln_z: Tensor | None = None,
    inf: float = 1e6,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
    *,
    b_proj_k: Tensor | None = None,
    b_proj_v: Tensor | None = None,
    w_ln_q: Tensor | None = None,
    b_ln_q: Tensor | None = None,
    w_ln_k: Tensor | None = None,
    b_ln_k: Tensor | None = None,
    b_proj_g: Tensor | None = None,
    norm_kind: str = "layer_norm",
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the (B, H, N, N) projection with no mask in it, or None.

    q and k are normalised over all their heads together, if their norm has a weight or a bias.
    """
    if norm_kind not in ("layer_norm", "rms_norm"):
        raise ValueError(f"norm_kind is {norm_kind!r}, but 'layer_norm' or 'rms_norm' is expected")
    cached, centred = flag("is_cached_z_proj", is_cached_z_proj), norm_kind == "layer_norm"
    of_z = {} if cached else {"w_ln_z": w_ln_z, "b_ln_z": b_ln_z, "w_proj_z": w_proj_z, "b_proj_z": b_proj_z}
    matrices = {"w_proj_q": w_proj_q, "w_proj_k": w_proj_k, "w_proj_v": w_proj_v}
    vectors = {"b_proj_q": b_proj_q, "b_proj_k": b_proj_k, "b_proj_v": b_proj_v}
    vectors |= {"w_ln_q": w_ln_q, "b_ln_q": b_ln_q, "w_ln_k": w_ln_k, "b_ln_k": b_ln_k}
    of_s, output = {"w_ln_a": w_ln_a, "b_ln_a": b_ln_a}, shared.Output(w_proj_g, b_proj_g, w_proj_o, b_proj_o)
    others = {"pair_repr": pair_repr, "mask": mask, **of_z, **of_s, **matrices, **vectors, **output._asdict()}
    required = ("pair_repr", *matrices, "w_proj_g", "w_proj_o", *["w_proj_z"] * (not cached))
    dtype, backend = check_tensors({"single_repr": single_repr}, others, required, backend)
    for name, x in others.items():
        if not centred and name.startswith("b_ln") and x is not None:
            raise ValueError(f"{name} is given, but None is expected with norm_kind='rms_norm'")

    check_rank("single_repr", single_repr, "(B·M, N, D)")
    check_rank("w_proj_q", w_proj_q, "(H·DH, D)")
    (samples, tokens, width), heads, inner = single_repr.shape, integer("num_heads", num_heads), w_proj_q.shape[0]
    if heads < 1 or inner % heads:
        raise ValueError(f"num_heads is {heads}, but a divisor of w_proj_q's first size, {inner}, is expected")
    for name, x in of_s.items():
        check_shape(name, x, "(D,)", width)
    for name, x in matrices.items():
        check_shape(name, x, "(H·DH, D)", inner, width)
    for name, x in vectors.items():
        check_shape(name, x, "(H·DH,)", inner)
    output.check(inner, width)
    copies = shared.check_pair(("pair_repr", pair_repr), of_z, mask, (samples, heads, tokens, tokens), cached)
    settings, upcast = shared.attention_settings(attn_scale, inf, dtype, backend), compute_type(dtype)
    eps, returns = checked_eps(eps), flag("return_z_proj", return_z_proj)

    def normed(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        with without_autocast(x.device.type):
            x = (torch.layer_norm if centred else torch.rms_norm)(x.to(upcast), x.shape[-1:], eps=eps)
        x = x if weight is None else x * weight
        return x if bias is None else x + bias

    def projected(name: str) -> Tensor:
        x = contract("rnd,ed->rne", s, matrices[f"w_proj_{name}"], upcast, backend, dtype)
        bias, norm = vectors[f"b_proj_{name}"], (vectors.get(f"w_ln_{name}"), vectors.get(f"b_ln_{name}"))
        x = x if bias is None else x + bias
        x = x if norm[0] is None and norm[1] is None else normed(x, *norm)
        return x.view(pair_repr.shape[0], copies, tokens, heads, inner // heads).transpose(2, 3)

    s = normed(single_repr, w_ln_a, b_ln_a)
    projection = pair_repr
    if not cached:
        projection = pair_bias((pair_repr, *of_z.values()), Settings(eps, upcast, backend, centred=centred))[0]
    mask = shared.mask_by_sample(mask, pair_repr.shape[0], copies)
    qkv = [projected(name) for name in "qkv"]
    result = shared.gated_attention(s, qkv, mask, projection, output, settings).to(dtype)
    return result, shared.returned_projection(projection, not cached, None, 1, settings) if returns else None
