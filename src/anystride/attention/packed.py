"""Attention over sequences of different lengths that are packed along one axis: the public forms."""

from typing import Any

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.options import Options, alibi, band, checked_numbers, sink_column, with_some_width
from anystride.attention.packed_operator import packed_attention
from anystride.attention.problem import Mods, Settings
from anystride.attention.sharded import own_seed
from anystride.attention.statistics import log_sum_exp
from anystride.core import backends
from anystride.core.nested import open_jagged
from anystride.core.operands import autocast_type, check_operands, flag, result_type
from anystride.core.operators import Tensors, read_once
from anystride.core.plan import by_name
from anystride.core.segments import check_agree, check_vector, count_segments, own_offsets, starts_and_lengths
from anystride.core.sharding import Shard, is_sharded, on_shards


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None,
    *,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """`scaled_dot_product_attention` on each of B packed sequences, with the same options.

    >>> import anystride, torch
    >>> q, k, v = torch.randn(3, 10, 4, 16)
    >>> offsets = torch.tensor([0, 3, 3, 10])
    >>> anystride.ragged.varlen_attention(q, k, v, offsets, offsets, is_causal=True).shape
    torch.Size([10, 4, 16])

    Args:
        q: (Tq, Hq, E).
        k: (Tk, H, E).
        v: (Tk, H, Ev).
        q_offsets: B + 1 integers. Sequence b has the queries from entry b up to entry b + 1.
        k_offsets: The same for keys and values.
        is_causal: Query i of a sequence sees its keys j <= i, both counted from the sequence's start.
        sinks: (Hq,), or any shape that broadcasts to (Hq, Tq).
        return_lse: Also return each row's log-sum-exp, (Hq, Tq).
        key_lengths: B integers. Sequence b has only so many keys, from its offset on.
        block_table: (B, N) integers, for a paged cache. k and v are then (pages, page_size, H, E), and key j of
            sequence b is `k[block_table[b, j // page_size], j % page_size]`. Beside
            `key_lengths`, `k_offsets` may then be None.

    Returns:
        (Tq, Hq, Ev), contiguous. Rows outside every sequence, and those of a sequence with no keys, are zeros.
    """
    options = Options(
        is_causal, dropout_p, scale, enable_gqa, window, softcap, backend, alibi_slopes, sinks, return_lse
    )
    return attend_packed({"q": q, "k": k, "v": v}, q_offsets, k_offsets, key_lengths, block_table, options)


def attend_packed(
    operands: dict[str, Tensor],
    q_offsets: Tensor,
    k_offsets: Any,
    key_lengths: Tensor | None,
    block_table: Tensor | None,
    options: Options,
) -> Any:
    """`varlen_attention`, with its operands under the names that errors are to use."""
    tables = by_name(("k_offsets", "key_lengths", "block_table"), (k_offsets, key_lengths, block_table))
    if key_lengths is None or block_table is None:
        tables["k_offsets"] = k_offsets
    check_operands(operands | {"q_offsets": q_offsets} | tables)
    check_vector("q_offsets", q_offsets, None)
    if (count := q_offsets.shape[0] - 1) < 0:
        raise ValueError("q_offsets is empty, but B + 1 offsets are expected")
    for name, entries in (("k_offsets", count + 1), ("key_lengths", count)):
        if name in tables:
            check_vector(name, tables[name], entries)
    queries = own_offsets(q_offsets)
    if key_lengths is None and block_table is None:
        return _attend(operands, queries, queries if k_offsets is q_offsets else own_offsets(k_offsets), None, options)

    lengths = (k_offsets.diff() if key_lengths is None else key_lengths).long()
    if block_table is None:
        starts, pages = k_offsets[:-1].long(), None
    else:
        if block_table.dtype not in (torch.int32, torch.int64) or block_table.ndim != 2 or len(block_table) != count:
            given = f"shape {tuple(block_table.shape)} and dtype {block_table.dtype}"
            raise ValueError(f"block_table has {given}, but {count} rows of int32 or int64 are expected")
        _check_ranks(operands, paged=True)
        capacity = block_table.shape[1] * list(operands.values())[1].shape[1]
        starts = torch.arange(count, device=lengths.device) * capacity
        pages = read_once(block_table.to(torch.int64, copy=True))
    return _attend(operands, queries, read_once(torch.stack([starts, lengths], 1)), pages, options)


def jagged_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Any:
    """For jagged tensors of (B, H, ragged, E) or (B, ragged, E)."""
    packed, forms = {}, []
    for name, x in {"query": query, "key": key, "value": value}.items():
        if not isinstance(x, Tensor) or x.layout != torch.jagged:
            raise TypeError(f"{name} is not jagged, but beside a nested query three jagged tensors are expected")
        values, jagged = open_jagged(x)
        if x.ndim not in (3, 4) or jagged.axis != x.ndim - 3 or x.ndim != query.ndim or x.shape[0] != query.shape[0]:
            expected = "(B, H, ragged, E) or (B, ragged, E), with query's B and rank,"
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but {expected} is expected")
        packed[name] = values.transpose(0, 1) if x.ndim == 4 else values[:, None]
        forms.append(jagged)
    check_operands(packed)
    queries, keys, values_form = forms
    if keys.offsets is not values_form.offsets or keys.lengths is not values_form.lengths:
        segments = starts_and_lengths(values_form.table), starts_and_lengths(keys.table)
        for what, of_values, of_keys in zip(("start", "length"), *segments, strict=True):
            check_agree(of_values.tolist(), of_keys.tolist(), what, ("value", "key"))
    found = _attend(packed, queries.table, keys.table, None, options)
    result, *lse = found if isinstance(found, tuple) else [found]
    result = queries.wrap(result.transpose(0, 1) if query.ndim == 4 else result[:, 0])
    return (result, queries.wrap(lse[0] if query.ndim == 4 else lse[0][0])) if lse else result


def _check_ranks(operands: dict[str, Tensor], paged: bool) -> None:
    for position, (name, x) in enumerate(operands.items()):
        axes = ["pages", "tokens", "heads", "head_dim"][not (paged and position) :]
        if x.ndim != len(axes):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but ({', '.join(axes)}) is expected")


def _attend(operands: dict[str, Tensor], queries: Tensor, keys: Tensor, pages: Tensor | None, options: Options) -> Any:
    (q_name, k_name, v_name), (q, k, v) = operands, operands.values()
    dtype = result_type({name: x.dtype for name, x in operands.items()}, autocast_type(q.device.type))
    _check_ranks(operands, pages is not None)
    if k.shape[-1] != q.shape[2]:
        raise ValueError(f"{k_name} has head_dim {k.shape[-1]}, but is expected to match {q_name}'s, {q.shape[2]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"{v_name} has tokens and heads {tuple(v.shape[:-1])}, but {tuple(k.shape[:-1])} is expected")
    heads, shared = q.shape[1], k.shape[-2]
    divides = flag("enable_gqa", options.enable_gqa) and shared > 0 and heads % shared == 0
    if shared not in (1, heads) and not divides:
        raise ValueError(f"{k_name} has {shared} heads, but {heads}, or a divisor with enable_gqa=True, is expected")
    scale, softcap, dropout_p = checked_numbers(options.scale, options.softcap, options.dropout_p)
    backend = backends.choose(options.backend, q.device)
    mods, sinks, with_rows = Mods(), options.sinks, flag("return_lse", options.return_lse)
    if options.alibi_slopes is not None or sinks is not None:
        check_operands(by_name((q_name, "alibi_slopes", "sinks"), (q, options.alibi_slopes, sinks)))
        mods = alibi(options.alibi_slopes, count_segments("the queries", queries), heads)
    if sinks is not None:
        sinks = sink_column(sinks, (heads, q.shape[0]))
        sinks = sinks[(None,) * (3 - sinks.ndim)].transpose(0, 1)
    sides = band(options.window, options.is_causal)
    settings = Settings(
        scale, softcap, *sides, dropout_p, dtype, backend, score_mod=mods.score, from_end=options.from_end
    )
    seed = dropout.draw_seed(q.device) if dropout_p > 0 else None
    others = queries, keys, sinks, pages, mods.tensors[0] if mods.tensors else None
    tensors = q, k, with_some_width(v) if with_rows else v
    if is_sharded(*tensors, *others):
        labels = ("head", None)
        parts = list(zip((*tensors, *others), (labels, labels, labels, (), (), labels, (), ("head",)), strict=True))

        def local(shard: Shard) -> Tensors:
            return packed_attention((*shard.tensors[:3], own_seed(shard, seed), *shard.tensors[3:]), settings)

        result, statistics = on_shards(local, parts, [labels] * 2)
    else:
        result, statistics = packed_attention((*tensors, seed, *others), settings)
    return (result[..., : v.shape[-1]], log_sum_exp(statistics).T) if with_rows else result
