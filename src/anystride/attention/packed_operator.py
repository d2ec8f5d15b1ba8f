"""The operator of attention over packed sequences, and its formulas."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from anystride.attention import dropout
from anystride.attention.autograd import backward_tensors, finish_sinks
from anystride.attention.backend import backend_named
from anystride.attention.mods import with_softcap
from anystride.attention.problem import (
    CAPTURED,
    FORWARD_RESULTS,
    PACKED_OPERANDS,
    RUN_TIME,
    SCHEMA,
    Settings,
    count_sequences,
    outputs_among,
    packed_keys,
    read_sequences,
)
from anystride.attention.reference import Formulas
from anystride.core.layouts import Layout, dense
from anystride.core.operands import compute_type
from anystride.core.operators import Tensors
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.runtime.fused import Definition, register

_SLOPES = CAPTURED[0]


def _layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, ...]:
    query, _, value, *_ = operands
    assert query is not None and value is not None
    result, rows = (*query.shape[:2], value.shape[-1]), (*query.shape[:2], 2)
    return dense(result, settings.dtype), dense(rows, compute_type(settings.dtype))


def _each_sequence(operands: Mapping[str, Tensor], settings: Settings) -> Iterator[tuple[slice, slice, Formulas]]:
    sequences, whole = read_sequences(operands).tolist(), dict(operands)
    tokens, heads, _ = operands["query"].shape
    if "pages" in operands:
        whole |= {name: _gathered(operands[name], operands["pages"]) for name in ("key", "value")}
    if "sinks" in operands:
        whole["sinks"] = operands["sinks"].expand(tokens, heads, 1)
    for number, (first_query, queries, first_key, keys) in enumerate(sequences):
        rows, columns = slice(first_query, first_query + queries), slice(first_key, first_key + keys)
        spans = {"query": rows, "key": columns, "value": columns, "sinks": rows}
        own = {name: whole[name][span].transpose(0, 1) for name, span in spans.items() if name in whole}
        if _SLOPES in whole:
            own[_SLOPES] = whole[_SLOPES].expand(len(sequences), -1)[number : number + 1]
        own |= by_name(["seed"], [dropout.skipping(whole.get("seed"), first_query * heads)])
        yield rows, columns, Formulas(own, settings.of_sequence(queries, keys))


def _gathered(cache: Tensor, pages: Tensor) -> Tensor:
    """An entry that no key uses may hold anything."""
    if not len(cache):
        return cache.new_zeros(pages.numel() * cache.shape[1], *cache.shape[2:])
    return cache[pages.clamp(0, len(cache) - 1)].flatten(0, 2)


def _summed_by_page(gradient: Tensor, pages: Tensor, total: Tensor) -> Tensor:
    """The transpose of `_gathered`, added to a total in place. Sequences may share pages."""
    parts = gradient.unflatten(0, (pages.numel(), total.shape[1]))
    return total.index_add_(0, pages.flatten().clamp(0, len(total) - 1), parts) if len(total) else total


def _packed(parts: Sequence[tuple[slice, Tensor]], like: Tensor, shape: Sequence[int]) -> Tensor:
    """Each sequence's (H, length, width) in its place along the tokens, with zeros between."""
    pieces, reached = [], 0
    for place, part in parts:
        pieces += [like.new_zeros(place.start - reached, *shape[1:]), part.transpose(0, 1)]
        reached = place.stop
    return torch.cat([*pieces, like.new_zeros(shape[0] - reached, *shape[1:])])


def _formula(operands: Tensors, settings: Settings) -> Tensors:
    named = by_name(PACKED_OPERANDS, operands)
    found, query = list(_each_sequence(named, settings)), named["query"]
    result = _packed(
        [(rows, at.result()) for rows, _, at in found], query, (*query.shape[:2], named["value"].shape[-1])
    )
    return result, _packed([(rows, at.statistics()) for rows, _, at in found], query, (*query.shape[:2], 2))


def _gradient_formula(operands: Tensors, grad_result: Tensor, settings: Settings) -> Tensors:
    named, grad_outputs = by_name(PACKED_OPERANDS, operands[:-1]), (grad_result, operands[-1])
    found = [
        (rows, columns, at.gradients(*[x if x is None else x[rows].transpose(0, 1) for x in grad_outputs]))  # type: ignore[arg-type]
        for rows, columns, at in _each_sequence(named, settings)
    ]
    query = named["query"]
    gradients = {"query": _packed([(rows, x["query"]) for rows, _, x in found], query, query.shape)}
    for name in ("key", "value"):
        shape = packed_keys(named), *named[name].shape[-2:]
        gradients[name] = part = _packed([(columns, x[name]) for _, columns, x in found], query, shape)
        if "pages" in named:
            gradients[name] = _summed_by_page(part, named["pages"], part.new_zeros(named[name].shape))
    if "sinks" in named:
        of_rows = _packed([(rows, x["sinks"]) for rows, _, x in found], query, (*query.shape[:2], 1))
        gradients["sinks"] = of_rows.sum_to_size(named["sinks"].shape)
    if _SLOPES in named and found:
        gradients[_SLOPES] = torch.cat([x[_SLOPES] for _, _, x in found]).sum_to_size(named[_SLOPES].shape)
    return list(map(gradients.get, PACKED_OPERANDS))


def _plan_forward(plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
    _plan(plan, by_name((*PACKED_OPERANDS, *FORWARD_RESULTS), (*operands, *results)), settings)


def _plan_backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, gradients: Buffers, settings: Settings
) -> None:
    """Whatever sequences share gets a gradient for each of them first: the slopes, and the pages."""
    tensors = backward_tensors(plan, PACKED_OPERANDS, operands, saved, grad_result, gradients)
    own, dtype = dict(tensors), compute_type(settings.dtype)
    paged = [name for name in ("grad_key", "grad_value") if name in tensors and "pages" in tensors]
    for name in paged:
        own[name] = plan.empty(dense((packed_keys(tensors), *tensors[name].shape[2:]), dtype))
    if slopes := tensors.get(f"grad_{_SLOPES}"):
        shape = count_sequences(tensors), tensors["query"].shape[1]
        own[f"grad_{_SLOPES}"] = plan.zero(plan.empty(dense(shape, torch.float64)))
    _plan(plan, own, settings)
    for name in paged:
        plan.then(_fill_paged_gradient, tensors[name], own[name], tensors["pages"])
    if slopes:
        plan.then(lambda out, terms: out.copy_(terms.sum_to_size(out.shape)), slopes, own[f"grad_{_SLOPES}"])
    finish_sinks(plan, tensors)


def _fill_paged_gradient(gradient: Tensor, packed: Tensor, pages: Tensor) -> None:
    total = gradient.zero_() if gradient.dtype == packed.dtype else packed.new_zeros(gradient.shape)
    gradient.copy_(_summed_by_page(packed, pages, total))


def _plan(plan: Plan, tensors: Mapping[str, Buffer], settings: Settings) -> None:
    if count_sequences(tensors) and 0 not in tensors["result"].shape and (packed_keys(tensors) or "sinks" in tensors):
        backend_named(settings.backend).attend_packed(plan, tensors, with_softcap(settings))
        return
    plan.then(read_sequences, tensors)  # which checks them
    for name in outputs_among(tensors):
        plan.zero(tensors[name])


packed_attention = register(
    Definition(
        name="varlen_attention",
        operands=PACKED_OPERANDS,
        saved=("statistics",),
        settings=Settings,
        schema=SCHEMA,
        layouts=_layouts,
        formula=_formula,
        gradient_formula=_gradient_formula,
        plan=_plan_forward,
        plan_backward=_plan_backward,
        run_time=RUN_TIME,
        keeps_result=True,
        saved_gradient=True,
    )
)
