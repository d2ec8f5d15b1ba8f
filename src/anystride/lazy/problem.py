"""A lazy reduction, as every back end sees it.

Its leaves are tensors of one rank: the axes of the iteration space, of size 1 where a leaf doesn't vary, and then a
width. A reduced axis stays in the results, with size 1.

=========  ==========  ============================================  ==========================================
Kind       Formulas    First result                                  Second, which has no derivative
=========  ==========  ============================================  ==========================================
sum        f           Σ f                                           none
softmax    f, w        row_sum: Σ w · exp(f - row_max)               row_max: max f, or 0 if that is -inf
average    f, w        the same, divided by its first entries        the same
least      f           top-k: the K least of each entry, in order    their indices, or -1 where there are none
=========  ==========  ============================================  ==========================================

An average's w starts with ones: a single one for a scalar f, and otherwise as many as the rest. Their sums stay as they
are. It is a softmax and a division, but has a derivative of its own, in which w - average is formed before it is
multiplied by anything. At a low temperature the two sums' derivatives would be vast, and would not cancel exactly.

row_max passes over terms whose weight is 0, and over NaN, unless it would be +inf: then a NaN makes it NaN.

"min" is "least" with NaN first in the order, where "least" has it last.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anystride.core.allocation import check_fits
from anystride.core.layouts import Layout, Shape, dense
from anystride.expr.graph import from_text, ordered

SLOTS = 48
"""For leaves. Each order of derivative takes up to two more, or in forward mode one more for each tangent."""
RANGES = 6
SELECTING, EXPONENTIAL = ("least", "min"), ("softmax", "average")

Partial = Sequence[Tensor]


class Settings(NamedTuple):
    formula: str
    kind: str
    keep: int
    """K."""
    sizes: Shape
    reduced: Shape
    order: Shape
    """The first result's axes as they lie in memory, outermost first."""
    compute_dtype: torch.dtype
    dtype: torch.dtype
    """The first result's."""
    backend: str

    @property
    def layouts(self) -> tuple[Layout, ...]:
        roots, kept = from_text(self.formula), [1 if n in self.reduced else size for n, size in enumerate(self.sizes)]
        shape = (*kept, self.keep * max(root.width for root in roots))
        first = dense(shape, self.dtype, self.order or None)
        if self.kind in EXPONENTIAL:
            shape = (*kept, roots[0].width)
            return first, dense(shape, self.compute_dtype)
        return (first,) if self.kind == "sum" else (first, dense(shape, torch.int64))


def check(leaves: Sequence[Layout], settings: Settings, device: torch.device) -> None:
    """The operator can be called directly, and no shape of its may lead a kernel outside a tensor."""
    roots = from_text(settings.formula)
    for node in ordered(roots):
        shape = leaves[node.detail].shape if node.op == "leaf" else (*settings.sizes, node.width)
        fits = len(shape) == len(settings.sizes) + 1 and shape[-1] == node.width
        if not fits or any(own not in (1, size) for own, size in zip(shape, settings.sizes, strict=False)):
            raise ValueError(
                f"a variable has shape {shape}, but one that broadcasts to {(*settings.sizes, node.width)} is expected"
            )
    selects = settings.kind in SELECTING
    if len(roots) != 1 + (settings.kind in EXPONENTIAL) or settings.keep < 1 or (settings.keep > 1 and not selects):
        raise ValueError(f"a {settings.kind} of {len(roots)} formulas, keeping {settings.keep}, is not defined")
    if selects and (len(settings.reduced) != 1 or settings.sizes[settings.reduced[0]] >= 2**31):
        raise ValueError("top-k runs along one axis, of fewer than 2**31 entries")
    if device.type == "cpu":
        check_fits("the result", settings.layouts[0].shape, settings.dtype)


def clear(results: Partial, kind: str) -> None:
    """Give the results of an empty reduction."""
    for result, number in zip(results, (math.inf, -1) if kind in SELECTING else (0, 0), strict=False):
        result.fill_(number)


def joined(parts: Sequence[Partial], axis: int) -> Partial:
    return [torch.cat(tensors, axis) for tensors in zip(*parts, strict=True)]


def shifted(results: Partial, start: Tensor | int) -> Partial:
    """The top-k of a split that begins at `start`, with indices that count from the beginning of the whole axis."""
    return results[0], torch.where(results[1] < 0, -1, results[1] + start)


def copy(results: Partial, found: Partial) -> None:
    for result, x in zip(results, found, strict=True):
        result.copy_(x)


def merge(results: Partial, axis: int, kind: str, keep: int) -> Partial:
    """Combine the results of consecutive splits of a reduction, which lie along an axis."""
    if kind == "sum":
        return [results[0].sum(axis, keepdim=True)]
    values, other = results
    if kind == "softmax":
        empty = (values == 0).all(-1, keepdim=True) if other.shape[-1] == 1 else values == 0
        maxima = other.masked_fill(empty, -math.inf)
        nans = values[..., : other.shape[-1]].isnan() & (maxima < math.inf)
        row_max = with_nan_beside_infinity(maxima.amax(axis, keepdim=True), nans, [axis])
        return (values * (maxima - row_max).exp()).sum(axis, keepdim=True), row_max
    values, indices = (x.unflatten(-1, (keep, -1)).movedim(axis, -3).flatten(-3, -2) for x in results)
    values, indices = top_k(values, indices, kind, keep)
    return values.flatten(-2).unsqueeze(axis), indices.flatten(-2).unsqueeze(axis)


def with_nan_beside_infinity(row_max: Tensor, nans: Tensor, axes: Sequence[int]) -> Tensor:
    """A sum beside a row_max of +inf is NaN in any case, so only row_max can tell whether a term was."""
    hides_nan = (row_max == math.inf) & nans.any(tuple(axes), keepdim=True)
    return row_max.masked_fill(hides_nan, math.nan).nan_to_num(math.nan, math.inf, 0)


def top_k(values: Tensor, indices: Tensor, kind: str, keep: int) -> Partial:
    """The first `keep` along axis -2, in order of value. Equal values keep their order, and absent ones come last."""
    places = values.sort(dim=-2, stable=True).indices
    rank = (indices < 0).to(torch.int8) - (values.isnan().to(torch.int8) if kind == "min" else 0)
    places = places.gather(-2, rank.gather(-2, places).sort(dim=-2, stable=True).indices)[..., :keep, :]
    return values.gather(-2, places), indices.gather(-2, places)
