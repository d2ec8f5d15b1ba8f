"""Triangle attention and the triangle multiplicative update."""

from typing import Any, Literal, overload

from torch import Tensor

from anystride.attention import problem
from anystride.attention.autograd import attention
from anystride.attention.sharded import sharded_attention
from anystride.core.layouts import broadcast
from anystride.core.operands import INTEGERS, check_operands, checked_eps, flag, real_number
from anystride.core.sharding import is_sharded
from anystride.pair.autograd import triangle_update
from anystride.pair.checks import check_rank, check_shape, check_tensors
from anystride.pair.problem import UPDATE, Settings
from anystride.pair.sharded import sharded_update

_PENALTY = 1e9
_PRECISIONS = ("none", "default", "ieee", "tf32", "tf32x3", "bfloat16")


@overload
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: Literal[False] = False,
    *,
    kv_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor: ...
@overload
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """softmax(scale · q kᵀ + bias - 1e9 · (1 - mask)) v for each row of a pair representation, in N² memory.

    >>> import anystride, torch
    >>> q, k, v = torch.randn(3, 1, 20, 20, 4, 8).transpose(-2, -3)
    >>> bias = torch.randn(1, 1, 20, 20, 4).movedim(-1, 2)
    >>> anystride.triangle_attention(q, k, v, bias).shape
    torch.Size([1, 20, 4, 20, 8])

    Any tensor may leave out its leading axis, and the result keeps it.

    Args:
        q: (B, N, H, Q, D).
        k: (B, N, H, K, D).
        v: (B, N, H, K, D).
        bias: (B, 1, H, Q, K). Its gradient is summed over N in the kernel.
        mask: (B, N, 1, 1, K); True keeps a key. The penalty is added, so a wholly masked row attends to every key.
        scale: The default is D ** -0.5.
        return_aux: Also return each row's log-sum-exp and greatest score, (B, N, H, Q). They have no gradient.
        kv_lengths: (B, N, 1, 1, 1) integers, in place of the mask: how many keys each row sees. 0 gives zeros.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (B, N, H, Q, D), in q's axis order if its last stride is 1 and it doesn't overlap itself, else contiguous.
    """
    dtype, backend = check_tensors({"q": q, "k": k, "v": v}, {"bias": bias, "mask": mask}, ("bias",), backend)
    if kv_lengths is not None:
        check_operands({"q": q, "kv_lengths": kv_lengths})
        if mask is not None:
            raise ValueError("mask and kv_lengths are both given, but at most one is expected")
        if kv_lengths.dtype not in INTEGERS:
            raise TypeError(f"kv_lengths has dtype {kv_lengths.dtype}, but an integer one is expected")
    q, k, v, bias = (x[None] if x.ndim == 4 else x for x in (q, k, v, bias))
    check_rank("q", q, "(B, N, H, Q, D)")
    check_rank("k", k, "(B, N, H, K, D)")
    batch, rows, heads, queries, width = q.shape
    keys = k.shape[3]
    for name, x in (("k", k), ("v", v)):
        check_shape(name, x, "(B, N, H, K, D)", batch, rows, heads, keys, width)
    _check_term("bias", bias, "(B, 1, H, Q, K)", batch, rows, heads, queries, keys)
    _check_term("mask", mask, "(B, N, 1, 1, K)", batch, rows, heads, queries, keys)
    _check_term("kv_lengths", kv_lengths, "(B, N, 1, 1, 1)", batch, rows, heads, queries, 1)

    scale = None if scale is None else real_number("scale", scale)
    settings = problem.Settings(scale, None, None, None, 0.0, dtype, backend, None if mask is None else _PENALTY)
    operands = q, k, v, kv_lengths if mask is None else mask, bias, None
    returns_aux = flag("return_aux", return_aux)
    if is_sharded(*operands):
        result, statistics = sharded_attention(operands, settings)
    elif returns_aux:
        result, statistics = attention.overload(*operands, *settings)
    else:
        return attention(operands, settings)[0]
    if not returns_aux:
        return result
    row_max, row_sum = statistics.unbind(-1)
    return result, row_max + row_sum.log(), row_max.clone()


def _check_term(name: str, term: Tensor | None, axes: str, *scores: int) -> None:
    if term is not None and (term.ndim not in (4, 5) or broadcast(tuple(term.shape), scores) != scores):
        raise ValueError(f"{name} has shape {tuple(term.shape)}, but {axes} is expected, which broadcasts to {scores}")


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: Any = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """AlphaFold's triangle multiplication, with its norms, projections and gates fused::

        h      = LayerNorm_in(x)
        a, b   = the two halves of Linear_p_in(h) · sigmoid(Linear_g_in(h)) · mask
        t[i,j] = Σ_k a[i,k] b[j,k] (outgoing) or Σ_k a[k,i] b[k,j] (incoming), for each channel
        result = Linear_p_out(LayerNorm_out(t)) · sigmoid(Linear_g_out(h))

    >>> import anystride, torch
    >>> x, (p_in, g_in), (p_out, g_out) = torch.randn(1, 20, 20, 8), torch.randn(2, 16, 8), torch.randn(2, 8, 8)
    >>> weights = dict(p_in_weight=p_in, g_in_weight=g_in, p_out_weight=p_out, g_out_weight=g_out)
    >>> anystride.triangle_multiplicative_update(x, "incoming", **weights).shape
    torch.Size([1, 20, 20, 8])

    The four projections' weights are required. The norms' weights and all the biases are optional.

    Args:
        x: (..., N, N, C).
        direction: "outgoing" or "incoming".
        mask: (..., N, N), a factor on a and b.
        norm_in_weight: (C,).
        p_in_weight: (2D, C).
        g_in_weight: (2D, C).
        norm_out_weight: (D,).
        p_out_weight: (C, D).
        g_out_weight: (C, C).
        eps: Both norms'.
        precision: How a GPU multiplies float32: "ieee", "tf32", "tf32x3" or "bfloat16", as a name or a member of an
            enum. The default is "tf32" if PyTorch's setting allows it, and else "tf32x3" in the projections and "ieee"
            between them. It has no effect on the CPU.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (..., N, N, C), contiguous.
    """
    if direction not in ("outgoing", "incoming"):
        raise ValueError(f"direction is {direction!r}, but 'outgoing' or 'incoming' is expected")
    named = "none" if precision is None else str(getattr(precision, "name", precision)).lower()
    if named not in _PRECISIONS:
        raise ValueError(f"precision is {precision!r}, but None or one of {_PRECISIONS} is expected")
    entering = norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias
    leaving = norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias
    parameters = dict(zip(UPDATE[2:], (*entering, *leaving), strict=True))
    required = ("p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight")
    dtype, backend = check_tensors({"x": x}, {"mask": mask, **parameters}, required, backend)
    _check_update(x, mask, parameters)
    chosen = named if backend == "triton" and named not in ("none", "default") else ""
    settings = Settings(checked_eps(eps), dtype, backend, direction == "incoming", precision=chosen)
    operands = x, None if mask is None else mask.expand(x.shape[:-1]), *entering, *leaving
    return sharded_update(operands, settings) if is_sharded(*operands) else triangle_update(operands, settings)[0]


def _check_update(x: Tensor, mask: Tensor | None, parameters: dict[str, Tensor | None]) -> None:
    if x.ndim < 3 or x.shape[-3] != x.shape[-2]:
        raise ValueError(f"x has shape {tuple(x.shape)}, but (..., N, N, C) is expected")
    pairs = tuple(x.shape[:-1])
    if mask is not None and (tuple(mask.shape[-2:]) != pairs[-2:] or broadcast(tuple(mask.shape), pairs) != pairs):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but (..., N, N) = {pairs} is expected")
    first = parameters["p_in_weight"]
    assert first is not None
    if first.ndim != 2 or first.shape[0] % 2:
        raise ValueError(
            f"p_in_weight has shape {tuple(first.shape)}, but (2D, C) is expected, with an even first size"
        )
    sizes = {"C": x.shape[-1], "2D": first.shape[0], "D": first.shape[0] // 2}
    layers = {"norm_in": "C", "p_in": "2D C", "g_in": "2D C", "norm_out": "D", "p_out": "C D", "g_out": "C C"}
    for layer, spelled in layers.items():
        for name, axes in ((f"{layer}_weight", spelled.split()), (f"{layer}_bias", spelled.split()[:1])):
            check_shape(name, parameters[name], f"({', '.join(axes)})", *[sizes[axis] for axis in axes])
