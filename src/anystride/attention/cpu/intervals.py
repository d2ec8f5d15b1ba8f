"""The least and the greatest value that a mask's integers and truth values take on a tile.

That shows most tiles to be wholly hidden or wholly visible, without a look at any of their scores.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from anystride.attention.cpu.hoisting import Hoisted, Stage
from anystride.expr.graph import Node, ordered
from anystride.expr.typed import CASTS
from anystride.jit import Value, Var, clamp, fold, lift, loop, maximum, minimum, when, where
from anystride.jit.strided import Strided

_MOST_ELEMENTS = 64  # of a tensor that are looked through


class Interval(NamedTuple):
    """For a truth value: whether it surely holds, and whether it may."""

    low: Value
    high: Value


def truths(tile: Hoisted, roots: Sequence[Node]) -> list[Interval]:
    found: dict[Node, Interval | None] = {}
    varying = [x for x in ordered(roots) if tile.stage(x) is Stage.SCORE]
    for node in dict.fromkeys([*roots, *[x for y in varying for x in y.arguments]]):
        if tile.stage(node) < Stage.SCORE:
            found[node] = _of_hoisted(tile, node)
    for node in varying:
        found[node] = _of_operation(tile, node, [found[x] for x in node.arguments])
    return [found[root] or _unknown() for root in roots]


def needed(tile: Hoisted, roots: Sequence[Node]) -> list[Node]:
    """The indices of the elements that are read for each score, which must be hoisted too."""
    loads = [x for x in ordered(roots) if x.op == "load" and tile.stage(x) is Stage.SCORE]
    return [index for x in loads for index in x.arguments]


def _unknown() -> Interval:
    return Interval(lift(False), lift(True))


def _of_hoisted(tile: Hoisted, node: Node) -> Interval | None:
    if node in tile.uniform:
        value = tile.uniform[node][0]
        return None if value.dtype.is_floating_point else Interval(value, value)
    buffer = tile.buffers[node]
    if buffer.dtype.is_floating_point:
        return None
    low, high = Var(buffer.read(tile.lanes)), Var(buffer.read(tile.lanes))
    for start in loop(tile.lanes, tile.length(tile.stage(node)), tile.lanes):
        entries = buffer.at(start).read(tile.lanes)
        low.value, high.value = minimum(entries, low.value), maximum(entries, high.value)
    least, most = fold(minimum, low.value), fold(maximum, high.value)
    return Interval(most < 0, least < 0) if tile.is_truth(node) else Interval(least, most)


def _of_operation(tile: Hoisted, node: Node, arguments: list[Interval | None]) -> Interval | None:
    op, known = node.op, [x for x in arguments if x is not None]
    if op in ("and", "or", "not") and known and known[0].low.dtype == torch.bool:
        a, b = arguments[0] or _unknown(), arguments[-1] or _unknown()
        if op == "not":
            return Interval(~a.high, ~a.low)
        return Interval(a.low & b.low, a.high & b.high) if op == "and" else Interval(a.low | b.low, a.high | b.high)
    if len(known) < len(arguments) or not known or any(x.low.dtype == torch.bool for x in known):
        return _unknown() if op in ("lt", "le", "eq", "ne") else None
    a, b = known[0], known[-1]
    if op in ("lt", "le"):
        return Interval(a.high < b.low, a.low < b.high) if op == "lt" else Interval(a.high <= b.low, a.low <= b.high)
    if op in ("eq", "ne"):
        surely, maybe = (a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high)
        return Interval(surely, maybe) if op == "eq" else Interval(~maybe, ~surely)
    if op == "load":
        return _of_elements(tile.tensor(node.detail), known)
    if op == "cast" and node.detail in ("int32", "int64"):
        limit = 1 << 30 if node.detail == "int32" and a.low.dtype == torch.int64 else None
        return Interval(*[(clamp(x, -limit, limit) if limit else x).to(CASTS[node.detail], signed=True) for x in a])
    if a.low.dtype != torch.int32:  # The tracer has shown that those cannot overflow.
        return None
    if op in ("add", "sub"):
        return Interval(a.low + b.low, a.high + b.high) if op == "add" else Interval(a.low - b.high, a.high - b.low)
    return Interval(maximum(maximum(a.low, -a.high), 0), maximum(a.high, -a.low)) if op == "magnitude" else None


def _of_elements(tensor: Strided, indices: Sequence[Interval]) -> Interval | None:
    """A table of blocks has few entries for a tile."""
    if tensor.stored.is_floating_point:
        return None
    ranges = [
        [clamp(x.to(torch.int64, signed=True), 0, tensor.size(axis) - 1) for x in ends]
        for axis, ends in enumerate(indices)
    ]
    counts = [minimum(last + 1 - first, _MOST_ELEMENTS + 1) for first, last in ranges]
    few, limits = lift(math.prod(counts) <= _MOST_ELEMENTS), torch.iinfo(torch.int64)
    low, high = Var(where(few, limits.max, limits.min)), Var(where(few, limits.min, limits.max))

    def offsets(axis: int, start: Value) -> Iterator[Value]:
        if axis == len(ranges):
            yield start
            return
        for index in loop(ranges[axis][0], ranges[axis][1] + 1):
            yield from offsets(axis + 1, start + index * tensor.stride(axis))

    with when(few):
        for place in offsets(0, lift(0)):
            element = tensor.decoded(tensor.elements.get(place), torch.int64)
            low.value, high.value = minimum(element, low.value), maximum(element, high.value)
    return Interval(low.value > 0, high.value > 0) if tensor.stored == torch.bool else Interval(low.value, high.value)
