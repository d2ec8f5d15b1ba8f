"""A call as one iteration space, in which broadcasting, grouped heads and layouts are all just strides."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from anystride.attention.mods import INDICES, Mod, check_mods, wanted_slots
from anystride.attention.problem import CAPTURED, Settings, check_broadcasts, packed_keys, scores_shape
from anystride.core.layouts import Layout, Shape, dense, padded
from anystride.core.operands import FLOATING, REAL
from anystride.core.plan import Buffer
from anystride.core.symbolic import sym_max, sym_min

QUERIES, KEYS = -2, -1
"""The last two axes of a space. Those before them are the batch."""

ALONG_QUERIES = ("query", "result", "statistics", "sinks", "grad_query", "grad_result", "grad_statistics", "sink_delta")
ALONG_KEYS = ("key", "value", "grad_key", "grad_value")
BIASES = ("mask", "bias", "grad_mask", "grad_bias")
COUNTERS = ("batch_index", "head_index", "query_index")
"""Operands with no memory, whose offsets are the indices that a mod is given."""
GRAD_CAPTURED = "grad_captured"
"""Stands for the gradients of all captured tensors. It moves along the axes whose entries never meet in any of them,
and its width is their number of elements."""
_PLACED = (*ALONG_QUERIES, *ALONG_KEYS, *BIASES, "seed")


@dataclass(frozen=True)
class Strides:
    """How an operand moves through a space."""

    along: Shape
    """Its stride along each axis: 0 where it is shared."""
    width: int = 1
    feature: int = 0
    """Its stride along its own last axis, if that is not one of the space's."""


@dataclass(frozen=True)
class Space:
    """One point for each score. Query i sees key j if low <= j - i <= high."""

    sizes: Shape
    operands: Mapping[str, Strides]
    """By name. With dropout there is also "row", which numbers the rows of the scores."""
    low: int
    high: int
    masked: bool = False
    """Whether there is a mask_mod, which may hide any tile."""
    shift: int = 0
    """The call's keys less its queries."""
    few: bool = False
    """Whether each key meets so few queries that the CPU does not pack it. Forward and backward must agree on that."""

    @property
    def banded(self) -> bool:
        return self.low + self.sizes[QUERIES] > 1 or self.high < self.sizes[KEYS] - 1

    @property
    def empty(self) -> bool:
        """Whether results and gradients are all zeros."""
        unseen = sym_max(self.low, 1 - self.sizes[QUERIES]) > sym_min(self.high, self.sizes[KEYS] - 1)
        return unseen or 0 in self.sizes or self.operands["value"].width == 0

    def reordered(self, order: Sequence[int | None]) -> "Space":
        """The given axes in the given order. None makes a new one of size 1."""

        def pick(numbers: Shape, new: int) -> Shape:
            return tuple(new if axis is None else numbers[axis] for axis in order)

        operands = {name: replace(x, along=pick(x.along, 0)) for name, x in self.operands.items()}
        return replace(self, sizes=pick(self.sizes, 1), operands=operands)


def with_heads_as_queries(space: Space) -> Space:
    """If one query sees all its keys, let the heads that share those keys take its place."""
    if space.sizes[QUERIES] > 1 or space.banded:
        return space
    batch = range(len(space.sizes) - 2)
    keyed = [x for name, x in space.operands.items() if name in (*ALONG_KEYS, "seed")]
    sharing = [axis for axis in batch if not any(x.along[axis] for x in keyed)]
    if not sharing:
        return space
    heads = max(sharing, key=space.sizes.__getitem__)
    folded = space.reordered([*(axis for axis in batch if axis != heads), heads, KEYS])
    return replace(folded, low=-space.sizes[heads], high=space.sizes[KEYS])


def space_of(layouts: Mapping[str, Layout], settings: Settings) -> Space:
    """The space of a call. Operands that don't fit raise, so that no stride of it can lead outside a tensor."""
    scores = scores_shape(layouts["query"].shape, layouts["key"].shape, layouts["value"].shape)
    batch, (queries, keys) = scores[:-2], scores[-2:]
    # The axis of heads is cut into factors, such that each operand varies along the first few of them only.
    counts = sorted(padded(x, 3)[-3] for x in (scores, layouts["key"].shape, layouts["value"].shape))
    head_counts = [1, *(more for fewer, more in itertools.pairwise([1, *counts]) if more > fewer and more > 1)]
    head_factors = [more // fewer for fewer, more in itertools.pairwise(head_counts)]

    def strides_of(name: str, layout: Layout) -> Strides:
        shape = padded(layout.shape, len(scores))
        strides = _moving(shape, padded(layout.strides, len(scores)))
        heads = [strides[-3] * (shape[-3] // count) for count in head_counts[1:]]
        along, (row, column) = (*strides[:-3], *heads), strides[-2:]
        if name in ALONG_QUERIES:
            return Strides((*along, row, 0), shape[-1], column)
        if name in ALONG_KEYS:
            return Strides((*along, 0, row), shape[-1], column)
        return Strides((*along, row, column))

    check_mods(layouts, settings)
    captured, paged = _captured(layouts, scores, settings), "pages" in layouts
    layouts = {name: x for name, x in layouts.items() if name in _PLACED}
    if seed := layouts.get("seed"):
        trailing = len(scores) - len(seed.shape)
        layouts["seed"] = replace(seed, shape=seed.shape + (1,) * trailing, strides=seed.strides + (0,) * trailing)
        rows = (*scores[len(seed.shape) : -1], 1)
        layouts["row"] = dense(rows, seed.dtype)
    _check(layouts, scores)
    rows = (*scores[:-1], 2)  # Split-K needs the statistics even if the caller doesn't.
    layouts.setdefault("statistics", dense(rows, settings.dtype))
    sizes = (*batch[:-1], *head_factors, queries, 0 if 0 in batch else keys)
    low, high = settings.diagonals(queries, keys)
    operands = {name: strides_of(name, layout) for name, layout in layouts.items()}
    if settings.score_mod or settings.mask_mod:
        for name, axis in zip(COUNTERS, range(-4, -1), strict=True):
            shape = padded(scores, 4)[axis], *[1] * (-1 - axis)
            operands[name] = strides_of(name, dense(shape[-len(scores) :], torch.int64))
    if paged:
        operands["pages"] = Strides((0,) * len(sizes))
    if captured:
        operands[GRAD_CAPTURED] = replace(strides_of(GRAD_CAPTURED, captured[0]), width=captured[1])
    return Space(sizes, operands, low, high, bool(settings.mask_mod), keys - queries)


def _moving(shape: Shape, strides: Shape) -> Shape:
    return tuple([0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)])


def _captured(layouts: Mapping[str, Layout], scores: Shape, settings: Settings) -> tuple[Layout, int] | None:
    """A layout that moves as GRAD_CAPTURED does, and its width."""
    shapes = {slot: layouts[CAPTURED[slot]].shape for slot in wanted_slots(layouts)}
    if not shapes:
        return None
    sizes, owned = padded(scores, 4)[-4:], set(INDICES)
    for slot, shape in shapes.items() if settings.score_mod else ():
        owned &= Mod.of(settings.score_mod).axes_owned(slot, shape, sizes)
    shape = tuple([size if index in owned else 1 for index, size in zip(INDICES, sizes, strict=True)])
    return dense(shape[-len(scores) :], torch.int64), sum(map(math.prod, shapes.values()))


def unpaged(tensors: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """With a paged key and value as if they were packed. The caches themselves become "paged_key" and "paged_value"."""
    found = dict(tensors)
    for name in ("key", "value") if "pages" in tensors else ():
        found[f"paged_{name}"] = cache = tensors[name]
        found[name] = cache.strided(cache.strides[1:], 0, (packed_keys(tensors), *cache.shape[2:]))
    return found


def packed_space(layouts: Mapping[str, Layout], sizes: tuple[int, int, int], settings: Settings) -> Space:
    """Sequences × heads × queries × keys. Grouped heads are two axes, of which the second shares its keys."""
    (count, queries, keys), heads, shared = sizes, layouts["query"].shape[1], layouts["key"].shape[1]
    group = heads // shared
    check_mods(layouts, settings)

    def strides_of(name: str, strides: Shape, width: int = 1) -> Strides:
        token, head, feature = strides
        if name in ALONG_KEYS:
            return Strides((0, head, *[0] * (group > 1), 0, token), width, feature)
        return Strides((0, *[head * group] * (group > 1), head, token, 0), width, feature)

    placed = {name: x for name, x in layouts.items() if name in _PLACED and name != "seed"}
    operands = {name: strides_of(name, _moving(x.shape, x.strides), x.shape[2]) for name, x in placed.items()}
    if "seed" in layouts:
        operands |= {"seed": strides_of("seed", (0, 0, 0)), "row": strides_of("row", (1, 1, 0))}
    if settings.score_mod:  # A sequence's number comes from its row of the table.
        operands |= {
            name: strides_of(name, x) for name, x in zip(COUNTERS, ((0, 0, 0), (0, 1, 0), (1, 0, 0)), strict=True)
        }
    for name, present in (("pages", "pages" in layouts), (GRAD_CAPTURED, wanted_slots(layouts))):
        if present:
            operands[name] = strides_of(name, (0, 0, 0))
    reach = queries + keys
    low, high = settings.diagonals(reach, reach) if settings.from_end else settings.diagonals(queries, keys)
    return Space((count, shared, *[group] * (group > 1), queries, keys), operands, low, high)


def _check(layouts: Mapping[str, Layout], scores: Shape) -> None:
    result = (*scores[:-1], layouts["value"].shape[-1])
    expected = {"result": result, "grad_result": result, "statistics": (*scores[:-1], 2)}
    expected["grad_statistics"] = expected["statistics"]
    for name, layout in layouts.items():
        allowed = [torch.int64] if name in ("seed", "row") else REAL if name == "mask" else FLOATING
        if layout.dtype not in allowed:
            raise TypeError(f"{name} has dtype {layout.dtype}, but one of {list(allowed)} is expected")
        if name in ("mask", "bias", "seed"):
            check_broadcasts("attn_mask" if name == "mask" else name, layout.shape, scores)
        elif name == "sinks":
            check_broadcasts(name, layout.shape, (*scores[:-1], 1))
        elif layout.shape != expected.get(name, layout.shape):
            raise ValueError(f"{name} has shape {layout.shape}, but {expected[name]} is expected")
