"""Reductions of DTensors: split over the batch, the index that is kept, or the index of a sum."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from anystride.core.sharding import Shard, on_shards
from anystride.lazy.reductions import SELECTIONS, Options
from anystride.lazy.variables import Bound


def sharded_reduction(reduce: Callable[..., Any], bound: Bound, options: Options, side: int | None, name: str) -> Any:
    rank = len(bound.sizes)
    reduced = None if side is None else rank - 2 + side
    whole = (rank - 2, rank - 1) if options.ranges else () if name == "sum" else (reduced,)
    axes = [None if axis in whole else axis for axis in range(rank)]
    trailing = 2 if "K" in name and bound.widths[0] > 1 else 1
    kept = *[label for axis, label in enumerate(axes) if axis != reduced], *[None] * trailing
    count = 2 if name in SELECTIONS and SELECTIONS[name][1] == "both" else 1

    def local(shard: Shard) -> Sequence[Tensor]:
        sizes = list(bound.sizes)
        for part, leaf in zip(shard.tensors, bound.leaves, strict=True):
            sizes = [n if leaf.shape[axis] == 1 else part.shape[axis] for axis, n in enumerate(sizes)]
        found = reduce(bound._replace(leaves=shard.tensors, sizes=tuple(sizes)), options)
        return found if count > 1 else [found]

    results = on_shards(local, [(x, (*axes, None)) for x in bound.leaves], [kept] * count)
    return tuple(results) if count > 1 else results[0]
