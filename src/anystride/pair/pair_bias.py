"""Attention with a bias projected from the pair representation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.attention import problem
from anystride.attention.autograd import attention
from anystride.contraction.autograd import contract
from anystride.core.layouts import Shape
from anystride.core.operands import checked_eps, compute_type, flag, integer, real_number
from anystride.core.sharding import is_sharded
from anystride.pair.autograd import pair_bias
from anystride.pair.checks import check_rank, check_shape, check_tensors
from anystride.pair.problem import Settings, product_type
from anystride.pair.sharded import sharded_pair_bias


def attention_pair_bias(
    s: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    z: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_proj_z: Tensor | None,
    w_proj_g: Tensor,
    w_proj_o: Tensor,
    w_ln_z: Tensor | None = None,
    b_ln_z: Tensor | None = None,
    b_proj_z: Tensor | None = None,
    b_proj_g: Tensor | None = None,
    b_proj_o: Tensor | None = None,
    inf: float = 1e6,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    *,
    compute_pair_bias: bool = True,
    multiplicity: int | None = None,
    return_z_proj: bool = True,
    is_cached_z_proj: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated attention over the single representation, biased by the pair representation::

        proj_z = Linear_z(LayerNorm(z)), heads first, - inf · (1 - mask)
        output = Linear_o(sigmoid(Linear_g(s)) · softmax(attn_scale · q kᵀ + proj_z) v)

    >>> import anystride, torch
    >>> s, (q, k, v), z = torch.randn(1, 20, 48), torch.randn(3, 1, 4, 20, 8), torch.randn(1, 20, 20, 16)
    >>> weights = torch.randn(4, 16), torch.randn(32, 48), torch.randn(48, 32)
    >>> output, proj_z = anystride.attention_pair_bias(s, q, k, v, z, None, 4, *weights)
    >>> output.shape, proj_z.shape
    (torch.Size([1, 20, 48]), torch.Size([1, 4, 20, 20]))

    Args:
        s: (B·M, U, D). The M samples of each of the B structures are neighbours, and share its z.
        q: (B·M, H, U, DH).
        k: (B·M, H, V, DH).
        v: (B·M, H, V, DH).
        z: (B, U, V, C).
        mask: (B, V), (B·M, V) or None. 1 or True keeps a key.
        num_heads: H.
        w_proj_z: (H, C), with `b_proj_z`. `w_ln_z` and `b_ln_z` are the norm's, (C,).
        w_proj_g: (H·DH, D), with `b_proj_g`.
        w_proj_o: (Dout, H·DH), with `b_proj_o`.
        inf: The finite penalty on a masked key.
        eps: The norm's.
        attn_scale: The default is DH ** -0.5.
        compute_pair_bias: If False, z is the projection itself, (B, U, V, H), and its weights are not used.
        multiplicity: M. It is inferred, and checked if given.
        return_z_proj: If False the second result is None, and nothing is repeated M times.
        is_cached_z_proj: If True, z is the projection itself, (B, H, U, V), and its weights are not used.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        The output, (B·M, U, Dout), and proj_z, (B·M, H, U, V) in float32 or float64. Both are differentiable.
    """
    cached = flag("is_cached_z_proj", is_cached_z_proj)
    projects = flag("compute_pair_bias", compute_pair_bias) and not cached
    of_z = {"w_ln_z": w_ln_z, "b_ln_z": b_ln_z, "w_proj_z": w_proj_z, "b_proj_z": b_proj_z} if projects else {}
    output = Output(w_proj_g, b_proj_g, w_proj_o, b_proj_o)
    others = {"z": z, "mask": mask, **of_z, **output._asdict()}
    required = ("z", "w_proj_g", "w_proj_o", *["w_proj_z"] * projects)
    dtype, backend = check_tensors({"q": q, "k": k, "v": v, "s": s}, others, required, backend)
    _check_single(s, q, k, v, integer("num_heads", num_heads))
    output.check(q.shape[1] * q.shape[3], s.shape[2])
    check_pair(("z", z), of_z, mask, (*q.shape[:3], k.shape[2]), cached)
    upcast, structures = compute_type(dtype), z.shape[0]
    if multiplicity is not None and integer("multiplicity", multiplicity) * structures != s.shape[0]:
        raise ValueError(
            f"multiplicity is {multiplicity}, but s has {s.shape[0]} samples for z's batch of {structures}"
        )
    settings = attention_settings(attn_scale, inf, dtype, backend)
    eps, returns = checked_eps(eps), flag("return_z_proj", return_z_proj)

    def compute(x: Mapping[str, Any]) -> Sequence[Tensor]:
        z, structures = x["z"], x["z"].shape[0]
        copies = x["s"].shape[0] // structures if structures else 1
        if projects:
            projection = pair_bias((z, *[x[name] for name in of_z]), Settings(eps, upcast, backend))[0]
        else:
            projection = z if cached else z.movedim(-1, 1)
        mask = mask_by_sample(x["mask"], structures, copies)
        samples = [x[name].unflatten(0, (structures, copies)) for name in "qkv"]
        weights = Output(*[x[name] for name in Output._fields])
        result = gated_attention(x["s"], samples, mask, projection, weights, settings).to(dtype)
        return [result, returned_projection(projection, projects, mask, copies, settings)] if returns else [result]

    operands = {"s": s, "q": q, "k": k, "v": v, **others}
    if is_sharded(*operands.values()):
        results = sharded_pair_bias(compute, operands, "bhu." if cached else "bu.." if projects else "bu.h", returns)
    else:
        results = compute(operands)
    return results[0], results[1] if returns else None


class Output(NamedTuple):
    """The weights of the gate and of the last projection."""

    w_proj_g: Tensor
    b_proj_g: Tensor | None
    w_proj_o: Tensor
    b_proj_o: Tensor | None

    def check(self, inner: int, width: int) -> None:
        check_shape("w_proj_g", self.w_proj_g, "(H·DH, D)", inner, width)
        check_shape("b_proj_g", self.b_proj_g, "(H·DH,)", inner)
        check_rank("w_proj_o", self.w_proj_o, "(Dout, H·DH)")
        check_shape("w_proj_o", self.w_proj_o, "(Dout, H·DH)", self.w_proj_o.shape[0], inner)
        check_shape("b_proj_o", self.b_proj_o, "(Dout,)", self.w_proj_o.shape[0])


def attention_settings(attn_scale: float | None, inf: float, dtype: torch.dtype, backend: str) -> problem.Settings:
    """Check the two options. `dtype` is the output's."""
    inf = real_number("inf", inf)
    if abs(inf) > torch.finfo(torch.float32).max:
        raise ValueError(f"inf is {inf}, but a number that is finite in float32 is expected")
    scale = None if attn_scale is None else real_number("attn_scale", attn_scale)
    return problem.Settings(scale, None, None, None, 0.0, product_type(dtype, backend), backend, inf)


def gated_attention(
    s: Tensor, qkv: Sequence[Tensor], mask: Tensor | None, bias: Tensor, weights: Output, settings: problem.Settings
) -> Tensor:
    """The output, not yet cast. q, k and v are (B, M, H, tokens, DH), and the bias is (B, H, U, V)."""
    attended = attention((*qkv, mask, bias[:, None], None), settings)[0].flatten(0, 1)
    split = attended.shape[1], attended.shape[3]
    gate = contract("rud,hed->ruhe", s, weights.w_proj_g.unflatten(0, split), settings.dtype, settings.backend)
    if weights.b_proj_g is not None:
        gate = gate + weights.b_proj_g.unflatten(0, split)
    gated = gate.sigmoid() * attended.transpose(1, 2)
    result = contract("ruhe,ohe->ruo", gated, weights.w_proj_o.unflatten(1, split), settings.dtype, settings.backend)
    return result if weights.b_proj_o is None else result + weights.b_proj_o


def mask_by_sample(mask: Tensor | None, structures: int, copies: int) -> Tensor | None:
    """As (B, M or 1, 1, 1, V)."""
    if mask is None:
        return None
    return torch.unflatten(mask, 0, (structures, 1 if mask.shape[0] == structures else copies))[:, :, None, None]


def returned_projection(
    projection: Tensor, fresh: bool, mask: Tensor | None, copies: int, settings: problem.Settings
) -> Tensor:
    """The second result: the projection for each sample, with its mask's penalty, contiguous."""
    dtype = compute_type(settings.dtype)
    if not (fresh and projection.is_contiguous()) or (copies != 1 and mask is None):
        shared = projection[:, None].expand(-1, copies if mask is None else 1, -1, -1, -1)
        projection = contract("bmhuv->bmhuv", shared, None, dtype, settings.backend).flatten(0, 1)
    if mask is None:
        return projection
    assert settings.penalty is not None
    kept = mask.expand(-1, copies, -1, -1, -1).to(dtype, copy=True, memory_format=torch.contiguous_format)
    return (projection[:, None] + (kept - 1) * settings.penalty).flatten(0, 1)


def _check_single(s: Tensor, q: Tensor, k: Tensor, v: Tensor, heads: int) -> None:
    check_rank("s", s, "(B·M, U, D)")
    check_rank("q", q, "(B·M, H, U, DH)")
    check_rank("k", k, "(B·M, H, V, DH)")
    if heads != q.shape[1]:
        raise ValueError(f"num_heads is {heads}, but that of q, {tuple(q.shape)}, is expected")
    check_shape("q", q, "(B·M, H, U, DH)", s.shape[0], heads, s.shape[1], q.shape[3])
    for name, x in (("k", k), ("v", v)):
        check_shape(name, x, "(B·M, H, V, DH)", s.shape[0], heads, k.shape[2], q.shape[3])


def check_pair(
    pair: tuple[str, Tensor], weights: Mapping[str, Tensor | None], mask: Tensor | None, scores: Shape, cached: bool
) -> int:
    """Check the named pair tensor, its weights if it is to be projected, and the mask. Return the multiplicity."""
    (name, z), (samples, heads, queries, keys) = pair, scores
    axes = "(B, H, U, V)" if cached else "(B, U, V, C)" if weights else "(B, U, V, H)"
    check_rank(name, z, axes)
    structures, width = z.shape[0], z.shape[-1] if weights else heads
    check_shape(name, z, axes, structures, *((heads, queries, keys) if cached else (queries, keys, width)))
    check_shape("w_proj_z", weights.get("w_proj_z"), "(H, C)", heads, width)
    check_shape("b_proj_z", weights.get("b_proj_z"), "(H,)", heads)
    for norm in ("w_ln_z", "b_ln_z"):
        check_shape(norm, weights.get(norm), "(C,)", width)

    copies = samples // structures if structures else 1
    if structures * copies != samples:
        raise ValueError(f"{name} has a batch of {structures}, but a divisor of the {samples} samples is expected")
    if mask is not None and tuple(mask.shape) not in ((structures, keys), (samples, keys)):
        expected = f"(B, V) = {(structures, keys)} or (B·M, V) = {(samples, keys)}"
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but {expected} is expected")
    return copies
