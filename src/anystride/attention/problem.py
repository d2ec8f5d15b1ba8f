"""What every back end agrees on: the operands and settings of a call, and the shapes and layouts of its results."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from anystride.core.layouts import Layout, Shape, broadcast, dense, may_overlap, memory_order, padded
from anystride.core.operands import compute_type
from anystride.core.segments import Integers, count_segments, read_segments
from anystride.core.symbolic import sym_min

DIFFERENTIABLE = ("query", "key", "value", "mask", "bias")
FORWARD_OPERANDS = (*DIFFERENTIABLE, "seed")
"""`seed` is dropout's. It has one axis for each level of `vmap`, which are the first axes of the batch."""
FORWARD_RESULTS = ("result", "statistics")
"""`statistics` holds each row's greatest score and its sum of exponentials. Their log-sum-exp alone would not do:
beside a score of -1e9 it rounds the sum away."""
GRADIENTS = tuple(f"grad_{name}" for name in DIFFERENTIABLE)
BACKWARD_TENSORS = (*FORWARD_OPERANDS, *FORWARD_RESULTS, "grad_result", *GRADIENTS)
"""Forward's are the first of these, up to the results."""
PACKED_OPERANDS = ("query", "key", "value", "seed", "query_segments", "key_segments")
"""Of attention over packed sequences. Its three tensors are (tokens, heads, width)."""


class Settings(NamedTuple):
    """Query i sees key j if i - left <= j <= i + right, where None is unbounded."""

    scale: float | None
    softcap: float | None
    left: int | None
    right: int | None
    dropout_p: float
    dtype: torch.dtype
    """The result's."""
    backend: str
    penalty: float | None = None
    """If given, the mask holds 1 to keep and 0 to drop, and penalty · (mask - 1) is added to the scores. Otherwise a
    boolean mask hides, a floating one is added, and one of integers says how many keys are seen."""
    grouped: bool = True
    """Whether several of the query's heads may share one of the key's."""

    def scale_for(self, width: int) -> float:
        return float(max(int(width), 1) ** -0.5) if self.scale is None else self.scale

    def mask_rule(self, mask: Layout | None) -> str:
        """What the mask's numbers mean: "additive", "boolean", "penalty" or "lengths"."""
        if mask is not None and self.penalty is not None:
            return "penalty"
        if mask is None or mask.dtype.is_floating_point:
            return "additive"
        return "boolean" if mask.dtype == torch.bool else "lengths"

    def diagonals(self, queries: int, keys: int) -> tuple[int, int]:
        """The least and greatest j - i that are seen."""
        low = -queries if self.left is None else -sym_min(queries, self.left)
        return low, keys if self.right is None else sym_min(keys, self.right)


RUN_TIME = ("scale", "left", "right")
SCHEMA = (
    "float? scale, float? softcap, SymInt? left, SymInt? right, float dropout_p, ScalarType dtype, str backend, "
    "float? penalty, bool grouped"
)


def count_sequences(operands: Sequence[Any]) -> int:
    """Of PACKED_OPERANDS, as tensors or as a plan's buffers, after checking all but the offsets' values."""
    shapes = query, key, value = [tuple(x.shape) for x in operands[:3]]
    counts = count_segments("the queries", operands[4]), count_segments("the keys", operands[5])
    heads_fit = query[1] == 0 or (key[1] > 0 and query[1] % key[1] == 0)
    if query[2] != key[2] or key[:2] != value[:2] or not heads_fit or counts[0] != counts[1]:
        raise ValueError(f"query, key and value have shapes {shapes}, which don't fit")
    return counts[0]


def read_sequences(operands: Sequence[Any]) -> Integers:
    """For each packed sequence, its first query, number of queries, first key and number of keys."""
    count_sequences(operands)
    query, key, _, _, queries, keys = operands
    return numpy.stack(
        [*read_segments("the queries", queries, len(query)), *read_segments("the keys", keys, len(key))], 1
    )


def clear_uncovered(tensors: Sequence[Any], queries: int, keys: int) -> None:
    """Zero each packed output that has more rows than the sequences cover. They have so many queries and keys."""
    if queries < tensors[0].shape[0] or keys < tensors[1].shape[0]:
        named = {name: x for name, x in zip(BACKWARD_TENSORS, tensors, strict=False) if x is not None}
        for name in outputs_among(named):
            if (keys if name in ("grad_key", "grad_value") else queries) < len(named[name]):
                named[name].zero_()


def scores_shape(query: Shape, key: Shape, value: Shape, grouped: bool = True) -> Shape:
    """The shape (..., queries, keys), after checking that the three fit together."""
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) < 2:
            raise ValueError(f"{name} has shape {shape}, but at least two axes are expected: (..., length, width)")
    if key[-1] != query[-1]:
        raise ValueError(f"key has shape {key}, but its last size is expected to match that of query, {query}")
    if value[-2] != key[-2]:
        raise ValueError(f"value has shape {value}, but its length is expected to match that of key, {key}")

    batch, (heads, key_heads, value_heads) = query[:-2], [padded(x, 3)[-3] for x in (query, key, value)]
    for name, shape, own in (("key", key, key_heads), ("value", value, value_heads)):
        divides = own > 1 and own != heads and heads % own == 0
        wider = broadcast(batch, (*shape[:-3], heads) if grouped and divides else shape[:-2])
        if wider is None:
            hint = "; to share each of its heads among several of query's, pass enable_gqa=True" if divides else ""
            rule = ", and whose heads are expected to divide query's" if grouped else hint
            raise ValueError(f"{name} has shape {shape}, whose leading axes do not broadcast with {batch}{rule}")
        batch = wider
    if key_heads * value_heads != 0 and key_heads % value_heads != 0 and value_heads % key_heads != 0:
        raise ValueError(f"value has {value_heads} heads, but a multiple or divisor of key's {key_heads} is expected")
    return (*batch, query[-2], key[-2])


def check_broadcasts(name: str, shape: Shape, scores: Shape) -> None:
    if broadcast(shape, scores) != scores:
        raise ValueError(f"{name} has shape {shape}, which does not broadcast to the scores' {scores}")


def result_layouts(operands: Sequence[Layout | None], settings: Settings) -> tuple[Layout, Layout]:
    """The result and the statistics. The result follows the query's axis order, so merging heads is a view."""
    query, key, value = operands[:3]
    assert query is not None and key is not None and value is not None
    scores, dtype = scores_shape(query.shape, key.shape, value.shape, settings.grouped), settings.dtype
    shape, order = (*scores[:-1], value.shape[-1]), None
    if (query.strides[-1] == 1 or query.shape[-1] == 1) and not may_overlap(query.shape, query.strides):
        rank = len(shape) - 1
        order = [*memory_order(padded(query.shape[:-1], rank), padded(query.strides[:-1], rank)), rank]
    rows = (*scores[:-1], 2)
    return dense(shape, dtype, order), dense(rows, compute_type(dtype))


def outputs_among(layouts: Collection[str]) -> list[str]:
    return [name for name in (GRADIENTS if "grad_result" in layouts else FORWARD_RESULTS) if name in layouts]
