"""flash-attn's call for decoding, which appends to a cache and attends to it."""

from typing import Any

import torch
from torch import Tensor

from anystride.attention.options import Options, alibi, checked_numbers
from anystride.attention.packed import attend_packed
from anystride.attention.problem import check_pages
from anystride.compat._flash_attn.interface import attend_dense, options_of
from anystride.compat._flash_attn.rotary import rotated
from anystride.core.operands import autocast_type, check_operands, integer, result_type
from anystride.core.plan import by_name
from anystride.core.segments import check_vector


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """A cache with no `block_table` is taken as one page for each sequence. All is checked before it is written to."""
    options = options_of(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    if (k is None) != (v is None):
        raise ValueError("only one of k and v is given, but both or neither are expected")
    _check(by_name(("q", "k_cache", "v_cache", "k", "v"), (q, k_cache, v_cache, k, v)), options)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table is given, but no cache_batch_idx or cache_leftpad is expected beside it")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos or rotary_sin is given, but both are expected, and only beside k and v")
    if cache_batch_idx is not None:
        check_vector("cache_batch_idx", cache_batch_idx, len(q))
    if block_table is not None:
        check_vector("block_table", block_table.flatten(), None)
    batch, new, rows = len(q), 0 if k is None else k.shape[1], torch.arange(len(q), device=q.device)
    pages = (rows if cache_batch_idx is None else cache_batch_idx)[:, None] if block_table is None else block_table
    if pages.ndim != 2 or len(pages) != batch:
        raise ValueError(
            f"block_table or cache_batch_idx has shape {tuple(pages.shape)}, but {batch} rows are expected"
        )
    before = pages.shape[1] * k_cache.shape[1] if cache_seqlens is None else cache_seqlens
    before = before if isinstance(before, Tensor) else torch.full_like(rows, integer("cache_seqlens", before))
    for name, x in by_name(("cache_seqlens", "cache_leftpad"), (before, cache_leftpad)).items():
        check_vector(name, x, batch)
        if (x < 0).any():
            raise ValueError(f"{name} is {x.tolist()}, but no negative number is expected")
    lengths = before + new
    if block_table is None and (lengths > k_cache.shape[1]).any():
        raise ValueError(f"cache_seqlens and k take {lengths.tolist()} places, but {k_cache.shape[1]} at most fit")
    if cache_leftpad is not None and (cache_leftpad > lengths).any():
        raise ValueError(f"cache_leftpad is {cache_leftpad.tolist()}, but at most {lengths.tolist()} is expected")
    check_pages(pages, torch.stack([lengths, lengths], 1), tuple(k_cache.shape))

    if k is not None and v is not None:
        positions = before[:, None] + torch.arange(new, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            steps = torch.arange(q.shape[1], device=q.device) * (options.window != (None, None))
            q = rotated(q, rotary_cos, rotary_sin, before[:, None] + steps, rotary_interleaved)
            k = rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        places = pages.gather(1, positions // k_cache.shape[1]), positions % k_cache.shape[1]
        k_cache[places], v_cache[places] = k.to(k_cache.dtype), v.to(v_cache.dtype)

    if cache_leftpad is not None:
        spans = [(page, slice(*span)) for page, *span in torch.stack([pages[:, 0], cache_leftpad, lengths], 1).tolist()]
        result, lse = _one_by_one(q, [(k_cache[span], v_cache[span]) for span in spans], options)
    else:
        offsets = torch.arange(batch + 1, device=q.device) * q.shape[1]
        operands = {"q": q.flatten(0, 1), "k_cache": k_cache, "v_cache": v_cache}
        found = attend_packed(operands, offsets, None, lengths, pages, options)
        result, lse = found if options.return_lse else (found, None)
        result = result.unflatten(0, q.shape[:2])
        lse = lse if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (result, lse) if options.return_lse else result


def _check(operands: dict[str, Tensor], options: Options) -> None:
    device = check_operands(operands | by_name(["alibi_slopes"], [options.alibi_slopes]))
    result_type({name: x.dtype for name, x in operands.items()}, autocast_type(device.type))
    shapes = {name: tuple(x.shape) for name, x in operands.items()}
    q, k_cache, v_cache, *new = shapes.values()
    appended = [(*q[:1], *new[0][1:2], *cache[2:]) for cache in (k_cache, v_cache)] if new else []
    if (
        {len(q), len(k_cache), len(v_cache)} != {4}
        or k_cache[:3] != v_cache[:3]
        or q[3] != k_cache[3]
        or new != appended
    ):
        raise ValueError(
            f"the shapes are {shapes}, but (batch, seqlen, nheads, headdim) that fit together are expected"
        )
    if not k_cache[2] or q[2] % k_cache[2]:
        raise ValueError(f"k_cache has {k_cache[2]} heads, but a divisor of q's {q[2]} is expected")
    checked_numbers(options.scale, options.softcap, 0.0)
    alibi(options.alibi_slopes, q[0], q[2])


def _one_by_one(q: Tensor, caches: list[tuple[Tensor, Tensor]], options: Options) -> tuple[Tensor, Any]:
    slopes, found = None if options.alibi_slopes is None else options.alibi_slopes.expand(len(q), -1), []
    for n, (keys, values) in enumerate(caches):
        own = options._replace(alibi_slopes=None if slopes is None else slopes[n])
        found.append(attend_dense(q[n, None], keys[None], values[None], own))
    results, lses = zip(*found, strict=True)
    return torch.cat(results), torch.cat(lses) if options.return_lse else None
