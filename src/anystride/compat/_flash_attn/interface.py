"""flash-attn's calls. Tensors are (batch, length, heads, head_dim), and the last query is aligned with the last key."""

from typing import Any

import torch
from torch import Tensor

from anystride.attention.api import scaled_dot_product_attention
from anystride.attention.options import Options, band
from anystride.attention.packed import attend_packed
from anystride.core.operands import check_operands, flag, integer, real_number

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]


def options_of(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    slopes: Tensor | None,
    lse: bool,
) -> Options:
    """A negative side of the window is unbounded, and a cap of 0 is off."""
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}, but a pair (left, right) is expected")
    left, right = (None if integer("a side of window_size", side) < 0 else side for side in window_size)
    window, cap = band((left, right), flag("causal", causal)), softcap if real_number("softcap", softcap) > 0 else None
    return Options(False, dropout_p, scale, True, window, cap, None, slopes, None, flag("return_attn_probs", lse), True)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor | None]:
    operands = {"q": q, "k": k, "v": v}
    check_operands(operands)
    for name, x in operands.items():
        if x.ndim != 4 or x.shape[0] != q.shape[0]:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but (batch, seqlen, nheads, headdim) is expected")
    (left, right), shift = options.window or (None, None), k.shape[1] - q.shape[1]
    found = scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        dropout_p=options.dropout_p,
        scale=options.scale,
        enable_gqa=True,
        window=(None if left is None else left - shift, None if right is None else right + shift),
        softcap=options.softcap,
        alibi_slopes=options.alibi_slopes,
        return_lse=options.return_lse,
    )
    result, lse = found if options.return_lse else (found, None)
    return result.transpose(1, 2).contiguous(), lse  # It is so already, unless q's own axes lie in another order.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `return_attn_probs`, the log-sum-exp follows, and an empty tensor in the place of the weights."""
    options = options_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    result, lse = attend_dense(q, k, v, options)
    return result if lse is None else (result, lse, result.new_empty(0))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    options = options_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    found = attend_packed({"q": q, "k": k, "v": v}, cu_seqlens_q, cu_seqlens_k, None, block_table, options)
    return (*found, q.new_empty(0)) if options.return_lse else found


def _parts(name: str, packed: Tensor, count: int, rank: int) -> tuple[Any, ...]:
    check_operands({name: packed})
    if packed.ndim != rank or packed.shape[-3] != count:
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}, but {rank} axes that end ({count}, nheads, headdim) are expected"
        )
    return packed.unbind(-3)


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    return flash_attn_func(*_parts("qkv", qkv, 3, 5), *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    return flash_attn_func(q, *_parts("kv", kv, 2, 5), *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    q, k, v = _parts("qkv", qkv, 3, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    return flash_attn_varlen_func(q, *_parts("kv", kv, 2, 4), *options, **keywords)


def _step_options(
    dropout_p: float, scale: float, causal: bool, left: int, right: int, softcap: float, slopes: Any
) -> Options:
    if dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, but 0 is expected where forward and backward are called apart")
    return options_of(0.0, scale, causal, (left, right), softcap, slopes, True)


def forward_step(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Any, ...]:
    """For ring attention, which calls the two directions itself. diffusers imports both."""
    return *attend_dense(q, k, v, _step_options(*options[:7])), q.new_empty(0), q.new_empty(0, dtype=torch.int64)


def backward_step(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Tensor:
    """Fills the three gradients that follow. `out` and `lse` may be those of more keys than these."""
    leaves, delta = [x.detach().requires_grad_() for x in (q, k, v)], (dout.to(lse.dtype) * out).sum(-1).mT
    with torch.enable_grad():
        part, part_lse = attend_dense(leaves[0], leaves[1], leaves[2], _step_options(*rest[3:10]))
    assert part_lse is not None
    share = (part_lse.detach() - lse).exp().nan_to_num(0)
    of_lse = share * ((dout.to(lse.dtype) * part.detach()).sum(-1).mT - delta)
    found = torch.autograd.grad((part, part_lse), leaves, ((dout * share.mT[..., None]).to(part.dtype), of_lse))
    for gradient, value in zip(rest, found, strict=False):
        gradient.copy_(value)
    return delta
