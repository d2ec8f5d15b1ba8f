"""The routines that run a mod on a tile. The kernels call them by address, so a new mod compiles only its own."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from anystride.attention.cpu import intervals
from anystride.attention.cpu.hoisting import Hoisted, Place, Stage, Variant
from anystride.attention.mods import FAULT, SUMS, Leaf, Mod, gradient_terms, leaves
from anystride.expr.derivatives import pulled_back
from anystride.expr.graph import Node
from anystride.jit import (
    Routine,
    Value,
    Var,
    View,
    any_lane,
    compiler,
    constant,
    first_lanes,
    loop,
    repeat,
    sum_lanes,
    when,
    where,
)
from anystride.jit.routine import ArgumentType, view_type
from anystride.jit.target import Target


def _tile(like: View, rest: Sequence[Any], variant: Variant) -> Hoisted:
    """`rest` are the arguments that all these routines end with: the tile's size and place, and the mod's data."""
    return Hoisted(like.dtype, like.lanes, *rest, variant)  # type: ignore[call-arg]


def _report(tile: Hoisted, faults: Value) -> None:
    with when(any_lane(faults)):
        tile.tensor(FAULT).elements.set(0, 1)


@Routine
def change_scores(
    products: View, scores: View, slopes: View, visible: View, *rest: Any, text: str, variant: Variant, sloped: bool
) -> None:
    """scores = mod(products), which may be the same memory. A fault counts unless the mask hides it."""
    tile, mod, whole = _tile(scores, rest, variant), Mod.of(text), rest[2].get(Place.WHOLE) != 0
    roots = [mod.value, *[mod.slope] * sloped, *([] if mod.fault is None else [mod.fault])]
    tile.hoist(roots)
    faults = Var(constant(0, torch.bool, tile.lanes))
    for r in loop(0, tile.rows):
        for c in loop(0, tile.columns, tile.lanes):
            values = tile.at(roots, r, c, {Leaf.SCORE: products[r, c]})
            if mod.fault is not None:
                with when(any_lane(values[-1])):
                    faults.value |= (
                        values[-1] & ((visible[r, c] != 0) | whole) & first_lanes(tile.columns - c, tile.lanes)
                    )
            scores[r, c] = values[0].to(tile.real)
            if sloped:
                slopes[r, c] = values[1].to(tile.real)
    if mod.fault is not None:
        _report(tile, faults.value)


@Routine
def find_visible(visible: View, _: View, __: View, ___: View, *rest: Any, text: str, variant: Variant) -> None:
    """Say in which rows and columns anything is visible, and whether all is. If not, mark it with ones."""
    tile, mod, place = _tile(visible, rest, variant), Mod.of(text), rest[2]
    roots = [mod.value, *([] if mod.fault is None else [mod.fault])]
    tile.hoist([*roots, *intervals.needed(tile, roots)])
    seen, *faulty = intervals.truths(tile, roots)
    first, stop, whole = Var(0), Var(where(seen.high, tile.columns, 0)), Var(seen.low)
    top, bottom = Var(0), Var(tile.rows)
    with when((seen.high & ~seen.low) | (faulty[0].high if faulty else False)):
        stop.value, faults, gaps = 0, Var(constant(0, torch.bool, tile.lanes)), Var(constant(0, torch.bool, tile.lanes))
        for c in loop(0, tile.columns, tile.lanes):
            inside, some = first_lanes(tile.columns - c, tile.lanes), Var(constant(0, torch.bool, tile.lanes))
            for r in loop(0, tile.rows):
                truth, *fault = tile.at(roots, r, c, {})
                visible[r, c] = where(truth, constant(1, visible.dtype), 0)
                some.value |= truth
                gaps.value |= ~truth & inside
                for x in fault:
                    faults.value |= x & inside
            with when(any_lane(some.value & inside)):
                first.value, stop.value = where(stop.value == 0, c, first.value), c + tile.lanes
        whole.value = ~any_lane(gaps.value)
        if faulty:
            _report(tile, faults.value)

        def is_empty(row: Value) -> Value:
            some = Var(constant(0, torch.bool, tile.lanes))
            for c in loop(first.value, stop.value, tile.lanes):
                some.value |= (visible[row, c] != 0) & first_lanes(tile.columns - c, tile.lanes)
            return ~any_lane(some.value) & (stop.value > 0)

        with repeat(lambda: is_empty(top.value)):
            top.value += 1
        with repeat(lambda: is_empty(bottom.value - 1)):
            bottom.value -= 1
    for word, number in enumerate((first, stop, top, bottom, whole), Place.FIRST):
        place.set(word, number.value.to(torch.int64))


@Routine
def add_gradients(
    products: View, d_scores: View, _: View, __: View, *rest: Any, text: str, variant: Variant, slots: tuple[int, ...]
) -> None:
    """Add to the captured tensors' gradients. A hoisted value's gradient is summed first, and passed on once."""
    tile, mod = _tile(d_scores, rest, variant), Mod.of(text)
    loads, grad_output = mod.loads(slots), leaves()[Leaf.GRADIENT]

    def offset(load: Node) -> Node:
        return tile.offset(SUMS + load.detail, (leaves()[Leaf.SPLIT], *load.arguments))

    hoisted = [x for x in tile.frontier([mod.value]) if pulled_back(x, grad_output, loads)]
    of_scores = gradient_terms(mod.value, [*hoisted, *[x for x in loads if tile.stage(x) is Stage.SCORE]])
    direct = {x: offset(x) for x in of_scores if x not in hoisted}
    later = {
        x: [(y, term, offset(y)) for y, term in gradient_terms(x, loads).items()] for x in hoisted if x in of_scores
    }
    roots = [*of_scores.values(), *direct.values()]
    tile.hoist(roots, [node for parts in later.values() for part in parts for node in part[1:]])

    stages, sums = {x: max(tile.stage(x), Stage.ROW) for x in later}, {x: tile.new_buffer(tile.real) for x in later}
    for x, buffer in sums.items():
        for start in loop(0, tile.length(stages[x]) + tile.lanes, tile.lanes):
            buffer[start] = 0
    for r in loop(0, tile.rows):
        of_row = {x: Var(constant(0, tile.real, tile.lanes)) for x in later if stages[x] is Stage.ROW}
        for c in loop(0, tile.columns, tile.lanes):
            gradient = where(first_lanes(tile.columns - c, tile.lanes), d_scores[r, c], 0)
            found = tile.at(roots, r, c, {Leaf.SCORE: products[r, c], Leaf.GRADIENT: gradient})
            offsets = dict(zip(direct, found[len(of_scores) :], strict=True))
            for x, term in zip(of_scores, found, strict=False):
                if x in direct:
                    tile.tensor(SUMS + x.detail).add(offsets[x], term)
                elif x in of_row:
                    of_row[x].value += term.to(tile.real)
                else:
                    sums[x][tile.index_in(stages[x], r, c)] += term.to(tile.real)
        for x, total in of_row.items():
            sums[x].set(r, sum_lanes(total.value))
    for x, parts in later.items():
        for start, given in tile.along(stages[x]):
            values = tile.evaluate(
                [node for part in parts for node in part[1:]], given | {Leaf.GRADIENT: sums[x][start]}, {}
            )
            for load, part, place in parts:
                tile.tensor(SUMS + load.detail).add(values[place], values[part])


@functools.lru_cache(maxsize=1024)
def address(routine: Any, dtype: torch.dtype, target: Target, **constants: Any) -> int:
    tile, place = view_type(dtype, 2, target), view_type(torch.int64, 1, target)
    words, table = (view_type(torch.int64, rank, target)._replace(bounded=False) for rank in (1, 2))
    types: tuple[ArgumentType, ...] = tile, tile, tile, tile, torch.int64, torch.int64, place, words, table
    return compiler.link(routine.compile(types, target, **constants))
