"""Attention on DTensors: split over the batch, the heads, or queries that all see the same keys."""

from collections.abc import Sequence

from torch import Tensor

from anystride.attention import dropout
from anystride.attention.autograd import attention, programmable_attention
from anystride.attention.mods import ALIBI
from anystride.attention.problem import CAPTURED, FORWARD_OPERANDS, Settings
from anystride.core.operators import Tensors
from anystride.core.sharding import Shard, on_shards

_SEED = FORWARD_OPERANDS.index("seed")
_ROWS_OF_A_SHARD = 1 << 44  # more than any has, so that no two shards draw the same bits


def own_seed(shard: Shard, seed: Tensor | None) -> Tensor | None:
    if seed is None:
        return None
    common, number = shard.seed(seed)
    return dropout.skipping(common, number * _ROWS_OF_A_SHARD)


def sharded_attention(operands: Tensors, settings: Settings) -> Sequence[Tensor]:
    """The result and the statistics, from the operands of either operator."""
    tensors, seed, others = operands[:_SEED], operands[_SEED], operands[_SEED + 1 :]
    batch = range(2 - max([x.ndim for x in tensors if x is not None]), 0)
    placed = settings.left is not None or settings.right is not None or settings.score_mod
    by_query = *batch, None if placed else "query", None
    if settings.mask_mod or settings.score_mod not in ("", ALIBI):
        raise TypeError("an operand is a DTensor, but a score_mod or a mask_mod expects ordinary tensors: use to_local")
    labels = by_query, *[(*batch, None, None)] * 2, by_query, by_query, by_query, *[(-2, -1)] * len(CAPTURED)
    operator = programmable_attention if others else attention

    def local(shard: Shard) -> Sequence[Tensor]:
        parts = *shard.tensors[:_SEED], own_seed(shard, seed), *shard.tensors[_SEED:]
        results: Sequence[Tensor] = operator.overload(*parts, *settings)
        return results

    return on_shards(local, list(zip((*tensors, *others), labels, strict=False)), [by_query] * 2)
