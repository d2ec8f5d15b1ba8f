"""Attention over sequences of different lengths that are packed along one axis: the public forms and the operator."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.backend import backend_named
from anystride.attention.options import band, checked_numbers
from anystride.attention.problem import (
    BACKWARD_TENSORS,
    PACKED_OPERANDS,
    RUN_TIME,
    SCHEMA,
    Settings,
    count_sequences,
    outputs_among,
    read_sequences,
)
from anystride.attention.reference import Formulas
from anystride.attention.sharded import own_seed
from anystride.core import backends
from anystride.core.layouts import Layout, dense
from anystride.core.nested import open_jagged
from anystride.core.operands import autocast_type, check_operands, compute_type, flag, result_type
from anystride.core.operators import Tensors
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.segments import check_agree, check_vector, own_offsets, starts_and_lengths
from anystride.core.sharding import Shard, is_sharded, on_shards
from anystride.runtime.fused import Definition, register


class Options(NamedTuple):
    is_causal: bool
    dropout_p: float
    scale: float | None
    enable_gqa: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    backend: str | None


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor,
    *,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    backend: str | None = None,
) -> Tensor:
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

    Returns:
        (Tq, Hq, Ev), contiguous. Rows outside every sequence, and those of a sequence with no keys, are zeros.
    """
    operands = {"q": q, "k": k, "v": v}
    check_operands(operands | {"q_offsets": q_offsets, "k_offsets": k_offsets})
    check_vector("q_offsets", q_offsets, None)
    if q_offsets.shape[0] == 0:
        raise ValueError("q_offsets is empty, but B + 1 offsets are expected")
    check_vector("k_offsets", k_offsets, q_offsets.shape[0])
    options = Options(is_causal, dropout_p, scale, enable_gqa, window, softcap, backend)
    queries = own_offsets(q_offsets)
    return _attend(operands, queries, queries if k_offsets is q_offsets else own_offsets(k_offsets), options)


def jagged_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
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
    result = _attend(packed, queries.table, keys.table, options)
    return queries.wrap(result.transpose(0, 1) if query.ndim == 4 else result[:, 0])


def _attend(operands: dict[str, Tensor], queries: Tensor, keys: Tensor, options: Options) -> Tensor:
    (q_name, k_name, v_name), (q, k, v) = operands, operands.values()
    dtype = result_type({name: x.dtype for name, x in operands.items()}, autocast_type(q.device.type))
    for name, x in operands.items():
        if x.ndim != 3:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but (tokens, heads, width) is expected")
    if k.shape[2] != q.shape[2]:
        raise ValueError(f"{k_name} has width {k.shape[2]}, but is expected to match {q_name}'s, {q.shape[2]}")
    if v.shape[:2] != k.shape[:2]:
        raise ValueError(f"{v_name} has tokens and heads {tuple(v.shape[:2])}, but {tuple(k.shape[:2])} is expected")
    heads, shared = q.shape[1], k.shape[1]
    divides = flag("enable_gqa", options.enable_gqa) and shared > 0 and heads % shared == 0
    if shared not in (1, heads) and not divides:
        raise ValueError(f"{k_name} has {shared} heads, but {heads}, or a divisor with enable_gqa=True, is expected")
    scale, softcap, dropout_p = checked_numbers(options.scale, options.softcap, options.dropout_p)
    backend = backends.choose(options.backend, q.device)
    settings = Settings(scale, softcap, *band(options.window, options.is_causal), dropout_p, dtype, backend)
    seed = dropout.draw_seed(q.device) if dropout_p > 0 else None
    if is_sharded(q, k, v, queries, keys):
        labels = ("head", None)
        parts = [(q, labels), (k, labels), (v, labels), (queries, ()), (keys, ())]

        def local(shard: Shard) -> Tensors:
            return _operator((*shard.tensors[:3], own_seed(shard, seed), *shard.tensors[3:]), settings)[:1]

        return on_shards(local, parts, [labels])[0]
    return _operator((q, k, v, seed, queries, keys), settings)[0]


def _layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    query, _, value, *_ = operands
    assert query is not None and value is not None
    result, rows = (*query.shape[:2], value.shape[2]), (*query.shape[:2], 2)
    return dense(result, settings.dtype), dense(rows, compute_type(settings.dtype))


def _each_sequence(operands: Tensors, settings: Settings) -> Iterator[tuple[slice, slice, Formulas]]:
    query, key, value, seed = operands[:4]
    assert query is not None and key is not None and value is not None
    for first_query, queries, first_key, keys in read_sequences(operands).tolist():
        rows, columns = slice(first_query, first_query + queries), slice(first_key, first_key + keys)
        parts = (x.transpose(0, 1) for x in (query[rows], key[columns], value[columns]))
        yield (
            rows,
            columns,
            Formulas((*parts, None, None, dropout.skipping(seed, first_query * query.shape[1])), settings),
        )


def _packed(parts: Sequence[tuple[slice, Tensor | None]], like: Tensor | None, width: int | None = None) -> Tensor:
    """Each sequence's (H, length, width) in its place along the tokens of `like`, with zeros between."""
    assert like is not None
    others = like.shape[1], like.shape[2] if width is None else width
    pieces, reached = [], 0
    for place, part in parts:
        assert part is not None
        pieces += [like.new_zeros(place.start - reached, *others), part.transpose(0, 1)]
        reached = place.stop
    return torch.cat([*pieces, like.new_zeros(len(like) - reached, *others)])


def _formula(operands: Tensors, settings: Settings) -> Tensors:
    found, value = list(_each_sequence(operands, settings)), operands[2]
    assert value is not None
    result = _packed([(rows, at.result()) for rows, _, at in found], operands[0], value.shape[2])
    return result, _packed([(rows, at.statistics()) for rows, _, at in found], operands[0], 2)


def _gradient_formula(operands: Tensors, grad_output: Tensor, settings: Settings) -> Tensors:
    found = [
        ((rows, columns, columns), at.gradients(grad_output[rows].transpose(0, 1)))
        for rows, columns, at in _each_sequence(operands, settings)
    ]
    return *(_packed([(places[n], x[n]) for places, x in found], operands[n]) for n in range(3)), None, None, None


def _plan_backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, gradients: Buffers, settings: Settings
) -> None:
    _plan(plan, operands, (*saved, grad_result, *gradients[:3], None, None), settings)


def _plan(plan: Plan, operands: Buffers, others: Buffers, settings: Settings) -> None:
    """`others` follow the operands, as in dense attention."""
    tensors = *operands[:3], None, None, operands[3], *others
    named = by_name(BACKWARD_TENSORS[: len(tensors)], tensors)
    if count_sequences(operands) and 0 not in (*named["result"].shape, *named["value"].shape):
        backend_named(settings.backend).attend_packed(plan, operands, tensors, settings)
        return
    plan.then(read_sequences, operands)  # which checks them
    for name in outputs_among(named):
        plan.zero(named[name])


_operator = register(
    Definition(
        name="varlen_attention",
        operands=PACKED_OPERANDS,
        saved=("statistics",),
        settings=Settings,
        schema=SCHEMA,
        layouts=_layouts,
        formula=_formula,
        gradient_formula=_gradient_formula,
        plan=_plan,
        plan_backward=_plan_backward,
        run_time=RUN_TIME,
        keeps_result=True,
    )
)
