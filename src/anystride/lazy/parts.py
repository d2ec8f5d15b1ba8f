"""Dividing a long reduction whose results are too few to keep a machine busy."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anystride.core.allocation import allocate
from anystride.lazy.problem import SELECTING, Partial, Settings, merge


def reduce_in_parts(
    whole: Callable[[Sequence[Tensor], Settings], None],
    leaves: Sequence[Tensor],
    results: Partial,
    settings: Settings,
    axis: int,
    parts: int,
) -> None:
    """Equal parts of the axis are a new, kept one before it. What is left over, fewer entries, are parts of one.

    `whole` fills the two results that follow some leaves.
    """
    found, size, device = [], settings.sizes[axis], results[0].device
    for start, count, length in ((0, parts, size // parts), (size - size % parts, size % parts, 1))[
        : 1 + bool(size % parts)
    ]:
        views = [
            x.unsqueeze(axis)
            if x.shape[axis] == 1
            else x.narrow(axis, start, count * length).unflatten(axis, (count, length))
            for x in leaves
        ]
        divided = settings._replace(
            sizes=(*settings.sizes[:axis], count, length, *settings.sizes[axis + 1 :]),
            reduced=tuple([n + (n >= axis) for n in settings.reduced]),
            order=(),
            dtype=settings.wide,
        )
        values, other = (allocate(layout, device) for layout in divided.layouts)
        whole((*views, values, other), divided)
        if settings.kind in SELECTING:
            firsts = torch.arange(start, start + count * length, length, device=device).view(
                -1, *[1] * (other.ndim - axis - 1)
            )
            other = torch.where(other < 0, other, other + firsts)
        found.append([x.squeeze(axis + 1) if x.ndim > 1 else x for x in (values, other)])
    values, other = (torch.cat(x, axis) if x[0].ndim > 1 else x[0] for x in zip(*found, strict=True))
    for result, merged in zip(results, merge((values, other), axis, settings.kind, settings.keep), strict=True):
        result.copy_(merged)
