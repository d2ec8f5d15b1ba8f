"""The steps that the backward kernels share: from a tile of products to the weights and the scores' gradient."""

from typing import Any

import triton.language as tl

from anystride.attention.gpu.arguments import Numbers, Place, Sizes, Views
from anystride.attention.gpu.scores import (
    MODERATE,
    below,
    bias_pointers,
    cut,
    kept,
    pointers_to,
    quick_scores,
    scores_of,
)
from anystride.gpu.language import exp, finite_max, fma, load, offset, on_gpu, store
from anystride.gpu.views import View


@on_gpu
def share_of(
    start: tl.tensor, stop: tl.tensor, counter: "Any", own: "Any", sizes: Sizes, unit: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's split of a range. It takes all of it if there is no counter."""
    if counter is not None:
        start, stop = cut(start, stop, offset(own, counter.own), sizes.splits, unit)
    return start, stop


@on_gpu
def statistic(view: View, at: Place, i: tl.tensor, entry: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return load(
        view, pointers_to(view, at, i) + entry * view.strides.feature, below(i, at.span.queries), C.types.accumulator
    )


@on_gpu
def row_numbers(x: Views, at: Place, i: tl.tensor, quick: tl.constexpr, C: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each query: its delta, the shift of its weights, and in the careful loop their factor."""
    rows: "tuple[tl.tensor, ...]" = (statistic(x.delta, at, i, 0, C),)
    if quick:
        rows = rows + (statistic(x.delta, at, i, 1, C),)
    else:
        row_max, row_sum = statistic(x.statistics, at, i, 0, C), statistic(x.statistics, at, i, 1, C)
        rows = rows + (finite_max(row_max), 1 / tl.where(row_sum == 0, 1, row_sum))
    return rows


@on_gpu
def is_live(x: Views, at: Place, i: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Whether to read a query's gradient. An empty row takes none, not even the NaN that a norm sends back to it."""
    live = i < at.span.queries
    if C.banded or x.mask is not None or x.bias is not None or x.query_index is not None:
        live = live & (statistic(x.statistics, at, i, 1, C) != 0)
    return live


@on_gpu
def pull(
    dots: tl.tensor,
    d_weights: tl.tensor,
    biases: "tuple[tl.tensor, tl.tensor]",
    rows: "tuple[tl.tensor, ...]",
    x: Views,
    sizes: Sizes,
    at: Place,
    i: tl.tensor,
    j: tl.tensor,
    edge: "tl.tensor | None",
    numbers: Numbers,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights that dropout kept, before its gain; dS; and the scores' slope. The quick loop has no `edge`."""
    if edge is None:
        scores, unit = quick_scores(dots, biases, x, j, numbers, C)
        powers, slope = fma(scores, unit, -rows[1]), tl.full((1, 1), 1, C.types.accumulator)
        if x.bias is not None or (x.mask is not None and (C.mask == "additive" or C.mask == "penalty")):
            powers = tl.maximum(powers, -MODERATE)  # which drops NaN. In a moderate row, only a hidden score is NaN.
        weights = tl.exp2(powers)
    else:
        scores, slope = scores_of(dots, biases, x, at, i, j, edge, numbers, C)
        weights = exp(scores - rows[1]) * rows[2]
    used = weights
    if x.seed is not None:
        keeps = kept(x, sizes, at, i, j).to(weights.dtype)
        used, d_weights = weights * keeps, d_weights * (keeps * numbers.gain)
    d_scores = weights * (d_weights - rows[0])
    if edge is not None or x.bias is not None or x.mask is not None:  # The product with a hidden value may overflow.
        d_scores = tl.where(weights == 0, 0, d_scores)
    return used, d_scores, slope


@on_gpu
def store_bias_gradients(
    x: Views, at: Place, i: tl.tensor, j: tl.tensor, tile: tl.tensor, numbers: Numbers, C: tl.constexpr
) -> None:
    if x.grad_bias is not None:
        pointers, inside = bias_pointers(x.grad_bias, at, i, j)
        store(x.grad_bias, pointers, inside, tile)
    if x.grad_mask is not None:
        pointers, inside = bias_pointers(x.grad_mask, at, i, j)
        store(x.grad_mask, pointers, inside, tile * numbers.penalty if C.mask == "penalty" else tile)
