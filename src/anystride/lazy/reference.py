"""A reduction in plain PyTorch, in chunks: the specification, and the `reference` back end."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from anystride.core.allocation import allocate
from anystride.core.layouts import layout_of
from anystride.core.operands import without_autocast
from anystride.expr.graph import from_text, ordered
from anystride.expr.reference import evaluate
from anystride.lazy import problem
from anystride.lazy.problem import SELECTING, Partial, Settings, top_k, with_nan_beside_infinity
from anystride.lazy.ranges import Blocks

_CHUNK = 1 << 22  # numbers held at once


def reduce(leaves: Sequence[Tensor], blocks: Blocks | None, settings: Settings) -> Sequence[Tensor]:
    device = leaves[0].device
    problem.check(list(map(layout_of, leaves)), settings, device)
    results = [allocate(layout, device) for layout in settings.layouts]
    problem.clear(results, settings.kind)
    if 0 not in settings.sizes:
        with without_autocast(device.type):
            _fill(leaves, results, blocks, settings)
    return results


def _fill(leaves: Sequence[Tensor], results: Partial, blocks: Blocks | None, settings: Settings) -> None:
    if blocks is None:
        return problem.copy(results, _in_chunks(leaves, settings, results[0].device))
    last = len(settings.sizes) - 1
    kept, met = (last - 1, last) if last in settings.reduced else (last, last - 1)
    for start, stop, first, after in blocks.kept.tolist():
        listed = [n for span in blocks.ranges[first:after].tolist() for n in range(*span)]
        picks = torch.tensor(listed, dtype=torch.int64, device=results[0].device)
        if len(picks):
            parts = [
                _narrowed(x if x.shape[met] == 1 else x.index_select(met, picks), kept, start, stop - start)
                for x in leaves
            ]
            sizes = [{kept: stop - start, met: len(picks)}.get(n, size) for n, size in enumerate(settings.sizes)]
            found = _in_chunks(parts, settings._replace(sizes=tuple(sizes)), picks.device)
            if settings.kind in SELECTING:
                found = found[0], torch.where(found[1] < 0, -1, picks[found[1]])
            problem.copy([x.narrow(kept, start, stop - start) for x in results], found)


def _narrowed(x: Tensor, axis: int, start: int, count: int) -> Tensor:
    return x if x.shape[axis] == 1 else x.narrow(axis, start, count)


def _in_chunks(leaves: Sequence[Tensor], settings: Settings, device: torch.device) -> Partial:
    sizes, roots = settings.sizes, from_text(settings.formula)
    if math.prod(sizes) * sum(node.width for node in ordered(roots)) <= _CHUNK or max(sizes) == 1:
        return _whole(evaluate(roots, leaves, settings.compute_dtype, device), settings)
    axis = max(range(len(sizes)), key=sizes.__getitem__)
    halves = []
    for start, count in ((0, sizes[axis] // 2), (sizes[axis] // 2, sizes[axis] - sizes[axis] // 2)):
        half = settings._replace(sizes=(*sizes[:axis], count, *sizes[axis + 1 :]))
        found = _in_chunks([_narrowed(x, axis, start, count) for x in leaves], half, device)
        moved = settings.kind in SELECTING and axis in settings.reduced
        halves.append(problem.shifted(found, start) if moved else found)
    both = problem.joined(halves, axis)
    return problem.merge(both, axis, settings.kind, settings.keep) if axis in settings.reduced else both


def _whole(values: Sequence[Tensor], settings: Settings) -> Partial:
    f, *weights = (x.expand(*settings.sizes, x.shape[-1]) for x in values)
    axes = list(settings.reduced)
    if settings.kind == "sum":
        return [f.sum(axes, keepdim=True) if axes else f]
    if settings.kind == "softmax":
        row_max = f.nan_to_num(-math.inf, math.inf, -math.inf).amax(axes, keepdim=True)
        row_max = with_nan_beside_infinity(row_max, f.isnan(), axes)
        return (weights[0] * (f - row_max).exp()).sum(axes, keepdim=True), row_max
    (axis,), keep = axes, settings.keep
    f = torch.nn.functional.pad(f.movedim(axis, -2), (0, 0, 0, keep), value=math.inf)
    indices = torch.arange(f.shape[-2], device=f.device)[:, None].expand(f.shape)
    least, places = top_k(f, indices.masked_fill(indices >= settings.sizes[axis], -1), settings.kind, keep)
    return least.flatten(-2).unsqueeze(axis), places.flatten(-2).unsqueeze(axis)
