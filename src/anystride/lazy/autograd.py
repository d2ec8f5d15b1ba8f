"""The operators and their rules. Every derivative is a sum of another formula, so it runs on forward's back end."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core import operators, tracing
from anystride.core.allocation import allocate
from anystride.core.layouts import gradient_order_of
from anystride.core.operands import cast_bytes
from anystride.core.operators import Call, Operator, Results, Rules, Tensors, one_by_one, settings_from
from anystride.expr import derivatives
from anystride.expr.algebra import concat, embed, extract
from anystride.expr.functions import select
from anystride.expr.graph import Node, apply, constant, from_text, leaf, ordered, spread, to_text
from anystride.lazy import programs, reference
from anystride.lazy.problem import EXPONENTIAL, RANGES, SELECTING, SLOTS, Settings
from anystride.lazy.ranges import blocks_of

_RESULT, _ROW_MAX, _GRAD_OUTPUT = "result", "row_max", "grad_output"
_LARGE = 64
"""Stands in for an exponent that overflows, so that 0 times its exponential is 0."""


def reduce(leaves: Sequence[Tensor], ranges: Tensors, settings: Settings) -> Results:
    """There is at least one leaf, to give the device. `ranges` is empty, or six arrays."""
    if len(leaves) > SLOTS:
        raise ValueError(f"this derivative has {len(leaves)} variables, but at most {SLOTS} are supported")
    if not ranges and operators.are_plain(leaves, 0) and not operators.is_recorded(leaves):
        return _evaluate(leaves, (), settings)
    return _OPERATORS[settings.kind]((*(ranges or [None] * RANGES), *leaves, *[None] * (SLOTS - len(leaves))), settings)


def _parsed(tensors: Tensors, given: Sequence[Any]) -> tuple[list[Tensor], Tensors, Settings]:
    """The arguments of `reduce`, from the operator's."""
    ranges = () if tensors[0] is None else tensors[:RANGES]
    return [x for x in tensors[RANGES:] if x is not None], ranges, settings_from(Settings, given)


def _fake(tensors: Tensors, given: Sequence[Any]) -> Results:
    leaves, _, settings = _parsed(tensors, given)
    return tuple(allocate(layout, leaves[0].device) for layout in settings.layouts)


def _compute(tensors: Tensors, given: Sequence[Any]) -> Results:
    return _evaluate(*_parsed(tensors, given))


def _evaluate(leaves: Sequence[Tensor], ranges: Tensors, settings: Settings) -> Results:
    blocks = None
    if ranges:
        rank = len(settings.sizes)
        if (rank - 1 in settings.reduced) == (rank - 2 in settings.reduced):
            raise ValueError("ranges are given, but then exactly one of i and j is expected to be reduced")
        blocks = blocks_of(ranges, settings.sizes[-2:], int(rank - 2 in settings.reduced))
    launched = settings
    if settings.kind in EXPONENTIAL:
        launched = settings._replace(formula=_in_forward(settings.formula, settings.kind, len(leaves)), kind="softmax")
    run = reference.reduce if settings.backend == "reference" else programs.reduce
    results = run(leaves, blocks, launched)
    if settings.kind == "average":
        count = _ones_in(from_text(settings.formula)[0])
        results[0][..., count:] /= results[0][..., :count]
    if tracing.active:
        copied = 0 if settings.backend != "reference" else cast_bytes(leaves, settings.compute_dtype)
        tracing.record(f"lazy_{launched.kind}", settings.backend, [f"x{n}" for n in range(len(leaves))], leaves, copied)
    return tuple(results)


@functools.lru_cache(maxsize=1024)
def _in_forward(formula: str, kind: str, count: int) -> str:
    """A term of weight 0 must not set row_max, or the others could vanish."""
    f, *weights = from_text(formula)
    if kind != "softmax" or weights[0].op == "constant":
        return formula
    return to_text([select(weights[0], f, -math.inf), *weights], range(count))[0]


def _ones_in(exponent: Node) -> int:
    """How many lead an average's weights."""
    return max(1, exponent.width // 2)


def _summand(formula: str, kind: str) -> Node:
    """What has a sum with the first result's derivatives. row_max counts as a constant: any other would do as well."""
    if kind in SELECTING:
        raise NotImplementedError("top-k is differentiated by evaluating the formula at its indices")
    f, *weights = from_text(formula)
    if kind == "average":
        result, count = leaf(_RESULT, weights[0].width), _ones_in(f)
        row_sums, averages = extract(result, 0, count), extract(result, count, result.width - count)
        shares = concat(constant(1, count), spread(1 / row_sums, averages.width))
        weights = [(weights[0] - embed(averages, count, result.width)) * shares]
    if not weights:
        return f
    exponent = f - leaf(_ROW_MAX, f.width)
    if kind == "softmax" and weights[0].op != "constant":  # Beside a weight of 0, it may be as large as it likes.
        exponent = select(
            apply("less", apply("exp", exponent), math.inf), exponent, select(weights[0], exponent, _LARGE)
        )
    return weights[0] * apply("exp", exponent)


@functools.lru_cache(maxsize=1024)
def _gradient(formula: str, kind: str, number: int) -> tuple[str, list[Any]] | None:
    summand = _summand(formula, kind)
    found = derivatives.gradient(summand, number, leaf(_GRAD_OUTPUT, summand.width))
    return None if found is None else to_text([found])


@functools.lru_cache(maxsize=1024)
def _tangent(formula: str, kind: str, numbers: tuple[int, ...]) -> tuple[str, list[Any]] | None:
    summand = _summand(formula, kind)
    leaves = [x for x in ordered([summand]) if x.op == "leaf" and x.detail in numbers]
    found = derivatives.tangent(summand, {x.detail: leaf(("tangent", x.detail), x.width) for x in leaves})
    return None if found is None else to_text([found])


def _named(leaves: Sequence[Tensor], call: Call) -> dict[Any, Tensor]:
    return dict(enumerate(leaves)) | dict(zip((_ROW_MAX, _RESULT), call.results, strict=False))


def _backward(call: Call, gradients: Tensors, needed: Sequence[bool]) -> Tensors:
    leaves, ranges, settings = _parsed(call.tensors, call.settings)
    if gradients[0] is None:
        return [None] * len(call.tensors)
    named = _named(leaves, call) | {_GRAD_OUTPUT: gradients[0]}

    def gradient_of(number: int, x: Tensor) -> Tensor | None:
        if not needed[RANGES + number]:
            return None
        if (found := _gradient(settings.formula, settings.kind, number)) is None:
            return torch.zeros_like(x)
        axes, rank = [n for n, size in enumerate(x.shape[:-1]) if size == 1], len(settings.sizes)
        exchanged = settings._replace(formula=found[0], kind="sum", order=gradient_order_of(x), dtype=x.dtype)
        operands = [named[key] for key in found[1]]
        if not ranges or rank - 2 not in axes or rank - 1 not in axes:
            return reduce(operands, ranges, exchanged._replace(reduced=tuple(axes)))[0]
        kept = rank - 2 if rank - 1 in settings.reduced else rank - 1  # Blocks are summed along one axis at a time.
        by_row = exchanged._replace(reduced=tuple([n for n in axes if n != kept]), dtype=settings.compute_dtype)
        return reduce(operands, ranges, by_row)[0].sum(kept, keepdim=True).to(x.dtype)

    return *[None] * RANGES, *map(gradient_of, range(len(leaves)), leaves), *[None] * (SLOTS - len(leaves))


def _tangents(call: Call, tangents: Tensors) -> Tensors:
    leaves, ranges, settings = _parsed(call.tensors, call.settings)
    dots = {n: x for n, x in enumerate(tangents[RANGES:]) if x is not None}
    named = _named(leaves, call) | {("tangent", n): x for n, x in dots.items()}
    if (found := _tangent(settings.formula, settings.kind, tuple(dots))) is None:
        tangent = allocate(settings.layouts[0], leaves[0].device).zero_()
    else:
        (tangent,) = reduce([named[key] for key in found[1]], ranges, settings._replace(formula=found[0], kind="sum"))
    return (tangent,) if settings.kind == "sum" else (tangent, None)


def _batch(size: int, axes: Sequence[int | None], tensors: Tensors, given: Sequence[Any]) -> Results:
    """The batch is one more axis of the space."""
    leaves, ranges, settings = _parsed(tensors, given)
    if any(axis is not None for axis in axes[:RANGES]):
        return one_by_one(_OPERATORS[settings.kind], size, axes, tensors, given)
    leaves = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in zip(leaves, axes[RANGES:], strict=False)]
    reduced, order = (tuple([n + 1 for n in x]) for x in (settings.reduced, settings.order))
    batched = settings._replace(sizes=(size, *settings.sizes), reduced=reduced, order=order and (0, *order))
    return reduce(leaves, ranges, batched)


def _registered(name: str, results: int, kept_results: tuple[int, ...]) -> Operator:
    return Operator(
        name,
        ", ".join([*(f"Tensor? ranges{n}" for n in range(RANGES)), *(f"Tensor? x{n}" for n in range(SLOTS))]),
        "str formula, str kind, int keep, SymInt[] sizes, int[] reduced, int[] order, ScalarType compute_dtype, "
        "ScalarType dtype, str backend",
        results=results,
        rules=Rules(
            _compute,
            _fake,
            _batch,
            _backward,
            _tangents,
            kept_results,
            constant_results=tuple(range(1, results)),
            waits=True,
        ),
    )


# Only an average keeps its first result, so that any other may be changed in place.
_OPERATORS = {
    "sum": _registered("lazy_sum", 1, ()),
    "average": _registered("lazy_average", 2, (1, 0)),
    **dict.fromkeys(("softmax", *SELECTING), _registered("lazy_reduction", 2, (1,))),
}
