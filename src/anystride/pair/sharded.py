"""Pair-bias attention and the triangle update on DTensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.contraction import problem
from anystride.contraction.autograd import step
from anystride.core.operators import Tensors
from anystride.core.sharding import Labels, Shard, on_shards, spelled
from anystride.pair.autograd import projection, triangle_update
from anystride.pair.problem import PROJECTION, SOURCES, Settings, product_type, triangle_labels, update_steps

_PAIR_BIAS = {"s": "bu.", "q": "bhu.", "k": "bh..", "v": "bh..", "mask": "b.", "w_proj_o": ".h"}
_PAIR_BIAS |= {"w_proj_z": "h.", "b_proj_z": "h", "w_proj_g": "h.", "b_proj_g": "h"}


def sharded_pair_bias(
    compute: Callable[[Mapping[str, Any]], Sequence[Tensor]],
    operands: Mapping[str, Tensor | None],
    of_z: str,
    returns_projection: bool,
) -> Sequence[Tensor]:
    """Split over the batch, the queries or the heads. The last leave a partial sum, which takes its bias only once."""
    labels, rows, bias = _PAIR_BIAS | {"z": of_z}, spelled("bu."), operands["b_proj_o"]
    labelled = [(None if name == "b_proj_o" else x, spelled(labels.get(name, ""))) for name, x in operands.items()]
    wanted = [rows, spelled("bhu.")][: 1 + returns_projection]
    result, *others = on_shards(
        lambda shard: compute(dict(zip(operands, shard.tensors, strict=True))), labelled, wanted
    )
    if bias is not None:
        dtype = result.dtype
        (result,) = on_shards(lambda shard: [torch.add(*shard.tensors).to(dtype)], [(result, rows), (bias, ())], [rows])
    return result, *others


def sharded_update(operands: Tensors, settings: Settings) -> Tensor:
    """Sharded over the batch, it is the fused operator. Sharded over rows or columns, its three steps run apart, so
    that only the product communicates: it gathers one of a and b, or scatters a partial sum."""
    x, mask, *parameters = operands
    assert x is not None
    if not any(axis.is_shard() and x.ndim - 3 <= axis.dim < x.ndim - 1 for axis in getattr(x, "placements", ())):
        batch = *range(x.ndim - 3), None, None
        labelled = [(x, (*batch, None)), (mask, batch), *[(y, ()) for y in parameters]]
        return on_shards(lambda shard: triangle_update(shard.tensors, settings)[:1], labelled, [(*batch, None)])[0]

    hidden = settings._replace(dtype=product_type(settings.dtype, settings.backend))
    a, b = _projected(update_steps(operands, None)[0], hidden, 2)
    shape, order = tuple(a.shape), tuple(range(a.ndim))
    labels = triangle_labels(a.ndim, settings.incoming)
    t = step((a, b), problem.Settings(*labels, shape, order, 1, hidden.dtype, settings.backend))
    return _projected(update_steps(operands, t)[1], settings, 1)[0]


def _projected(operands: Tensors, settings: Settings, parts: int) -> Sequence[Tensor]:
    """With its features cut into so many parts."""
    assert operands[0] is not None
    positions = tuple(range(operands[0].ndim - 1))
    labels: dict[str, Labels] = {"mask": positions} | dict.fromkeys(SOURCES, (*positions, None))

    def local(shard: Shard) -> Sequence[Tensor]:
        return projection(shard.tensors, settings)[0].tensor_split(parts, -1)

    labelled = [(x, labels.get(name, ())) for name, x in zip(PROJECTION, operands, strict=True)]
    return on_shards(local, labelled, [(*positions, None)] * parts)
