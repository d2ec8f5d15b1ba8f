"""What every back end agrees on: the operands and settings of a call, and the shapes and layouts of its results."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from anystride.core.layouts import Layout, Shape, broadcast, dense, may_overlap, memory_order, padded
from anystride.core.operands import compute_type
from anystride.core.operators import on_host
from anystride.core.segments import Integers, count_segments, read_segments, starts_and_lengths
from anystride.core.symbolic import sym_min

DIFFERENTIABLE = ("query", "key", "value", "mask", "bias")
FORWARD_OPERANDS = (*DIFFERENTIABLE, "seed")
"""`seed` is dropout's. It has one axis for each level of `vmap`, which are the first axes of the batch."""
FORWARD_RESULTS = ("result", "statistics")
"""`statistics` holds each row's greatest score and its sum of exponentials. Their log-sum-exp alone would not do:
beside a score of -1e9 it rounds the sum away."""
CAPTURED = tuple(f"captured{slot}" for slot in range(16))
FLEX_OPERANDS = (*FORWARD_OPERANDS, "sinks", *CAPTURED)
"""`sinks` has a last axis of size 1, like one more key."""
GRADIENTS = tuple(f"grad_{name}" for name in DIFFERENTIABLE)
BACKWARD_TENSORS = (*FORWARD_OPERANDS, *FORWARD_RESULTS, "grad_result")
"""Of the plain operator."""
PACKED_OPERANDS = ("query", "key", "value", "seed", "query_segments", "key_segments", "sinks", "pages", CAPTURED[0])
"""Of attention over packed sequences. Its three tensors are (tokens, heads, width).

With `pages`, a table with a row for each sequence, key and value are (pages, tokens, heads, width). The keys' segments
then count tokens as if each entry of the table were replaced by its page.
"""


class Mods(NamedTuple):
    """A score_mod and a mask_mod as `mods.py` spells them, or "", with all that they read."""

    score: str = ""
    mask: str = ""
    numbers: tuple[int, ...] = ()
    tensors: Sequence[torch.Tensor] = ()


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
    score_mod: str = ""
    mask_mod: str = ""
    numbers: tuple[int, ...] = ()
    """These three are as in `Mods`."""
    from_end: bool = False
    """Whether the band is counted from where the last query meets the last key. Only packed sequences need it."""

    def of_sequence(self, queries: int, keys: int) -> "Settings":
        """With the band counted from the start."""
        shift = keys - queries if self.from_end else 0
        left = None if self.left is None else self.left - shift
        right = None if self.right is None else self.right + shift
        return self._replace(left=left, right=right, from_end=False)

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


RUN_TIME = ("scale", "left", "right", "numbers")
SCHEMA = (
    "float? scale, float? softcap, SymInt? left, SymInt? right, float dropout_p, ScalarType dtype, str backend, "
    "float? penalty, bool grouped, str score_mod='', str mask_mod='', int[] numbers=[], bool from_end=False"
)


def count_sequences(operands: Mapping[str, Any]) -> int:
    """Of packed operands, as tensors or as a plan's buffers, after checking all but the tables' values."""
    paged, pages = "pages" in operands, operands.get("pages")
    shapes = [tuple(operands[name].shape) for name in ("query", "key", "value")]
    query, key, value = shapes[0], shapes[1][paged:], shapes[2][paged:]
    counts = (
        count_segments("the queries", operands["query_segments"]),
        count_segments("the keys", operands["key_segments"]),
    )
    heads_fit = query[1] == 0 or (key[1] > 0 and query[1] % key[1] == 0)
    if (
        query[2] != key[2]
        or shapes[1][:-1] != shapes[2][:-1]
        or len(value) != 3
        or not heads_fit
        or counts[0] != counts[1]
    ):
        raise ValueError(f"query, key and value have shapes {shapes}, which don't fit")
    if pages is not None and (pages.dtype != torch.int64 or len(pages.shape) != 2 or pages.shape[0] != counts[0]):
        raise ValueError(f"the pages have shape {tuple(pages.shape)}, but a row of int64 for each sequence is expected")
    return counts[0]


def packed_keys(operands: Mapping[str, Any]) -> int:
    """The length of the axis that the keys' segments lie along."""
    key = operands["key"]
    tokens: int = math.prod(operands["pages"].shape) * key.shape[1] if "pages" in operands else key.shape[0]
    return tokens


def read_sequences(operands: Mapping[str, Any]) -> Integers:
    """For each packed sequence, its first query, number of queries, first key and number of keys."""
    count_sequences(operands)
    queries = read_segments("the queries", operands["query_segments"], len(operands["query"]))
    if "pages" in operands:
        check_pages(operands["pages"], operands["key_segments"], operands["key"].shape)
    return numpy.stack([*queries, *read_segments("the keys", operands["key_segments"], packed_keys(operands))], 1)


def check_pages(pages: torch.Tensor, segments: torch.Tensor, cache: Shape) -> None:
    """Require every page that holds some of a sequence's keys to be one of the cache's."""
    table, lengths, (count, tokens) = on_host(pages), starts_and_lengths(segments)[1], cache[:2]
    capacity = table.shape[1] * tokens
    if (wrong := (lengths < 0) | (lengths > capacity)).any():
        n = int(wrong.argmax())
        raise ValueError(f"sequence {n} has {lengths[n]} keys, but from 0 to {capacity} fit in its row of block_table")
    used = numpy.arange(table.shape[1]) * tokens < lengths[:, None]
    if (wrong := used & ((table < 0) | (table >= count))).any():
        n, entry = numpy.argwhere(wrong)[0]
        raise ValueError(
            f"block_table[{n}, {entry}] is {table[n, entry]}, but a page from 0 to {count - 1} is expected"
        )


def clear_uncovered(tensors: Mapping[str, Any], queries: int, keys: int) -> None:
    """Zero each packed output that has more rows than the sequences cover. They have so many queries and keys."""
    for name in outputs_among(tensors):
        if (keys if name in ("grad_key", "grad_value") else queries) < len(tensors[name]):
            tensors[name].zero_()


def scores_shape(query: Shape, key: Shape, value: Shape, grouped: bool = True) -> Shape:
    """The shape (..., queries, keys), after checking that the three fit together."""
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) < 2:
            raise ValueError(f"{name} has shape {shape}, but at least two axes are expected: (..., length, head_dim)")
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
    return [
        name
        for name in ((*GRADIENTS, "sink_delta") if "grad_result" in layouts else FORWARD_RESULTS)
        if name in layouts
    ]
