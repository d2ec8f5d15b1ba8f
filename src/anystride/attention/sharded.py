"""Attention on DTensors: split over the batch, the heads, or queries that all see the same keys."""

from collections.abc import Sequence

from torch import Tensor

from anystride.attention import dropout
from anystride.attention.autograd import attention
from anystride.attention.problem import Settings
from anystride.core.operators import Tensors
from anystride.core.sharding import Shard, on_shards

_ROWS_OF_A_SHARD = 1 << 44  # more than any has, so that no two shards draw the same bits


def own_seed(shard: Shard, seed: Tensor | None) -> Tensor | None:
    if seed is None:
        return None
    common, number = shard.seed(seed)
    return dropout.skipping(common, number * _ROWS_OF_A_SHARD)


def sharded_attention(operands: Tensors, settings: Settings) -> Sequence[Tensor]:
    """The result and the statistics."""
    *tensors, seed = operands
    batch = range(2 - max([x.ndim for x in tensors if x is not None]), 0)
    by_query = *batch, "query" if settings.left is None and settings.right is None else None, None
    labels = by_query, *[(*batch, None, None)] * 2, by_query, by_query

    def local(shard: Shard) -> Sequence[Tensor]:
        results: Sequence[Tensor] = attention.overload(*shard.tensors, own_seed(shard, seed), *settings)
        return results

    return on_shards(local, list(zip(tensors, labels, strict=True)), [by_query] * 2)
