"""Which axes of a reduction a kernel tiles, and so how often each part of its formula is computed. All here is pure,
and none of it is particular to one processor.

Three axes get roles. One that is kept lies across the `LANES`, so no reduction ever moves data between lanes. One
that is reduced is walked by the `INNER` loop. Each node is computed only along those on which it depends. If the
formula is a product of a scalar and of something that doesn't vary across the lanes, the sum is a GEMM, and
a third axis may give it `ROWS`: the scalar is then computed once for all of them. Any other axis is an outer loop.
"""

import enum
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from anystride.core.axes import typical_sizes
from anystride.core.layouts import Layout, Shape, moving_strides
from anystride.expr.functions import FUNCTIONS
from anystride.expr.graph import Node, constant, from_text, ordered, spread, to_text
from anystride.lazy.problem import SELECTING, Settings

MOST_LANES, MOST_ROWS = 256, 48
"""Entries of those axes in one task."""
_FEWEST_ROWS = 5  # of a GEMM
_Side = TypeVar("_Side")


class Varies(enum.IntFlag):
    NOWHERE, LANES, INNER, ROWS = 0, 1, 2, 4
    PAIRS = LANES | INNER
    ROWS_AND_INNER = ROWS | INNER

    def sides(self, lanes: _Side, inner: _Side, rows: _Side, neither: _Side) -> list[_Side]:
        """From something for each role, those for the rows and the columns of a tile that varies so."""
        along = [x for role, x in ((Varies.ROWS, rows), (Varies.INNER, inner), (Varies.LANES, lanes)) if role in self]
        return [neither, neither, *along][-2:]


@dataclass(frozen=True)
class Schedule:
    """All that a kernel's code depends on."""

    formula: str
    kind: str
    """The operator's, or "product": the sum of the second formula times the first, which is a scalar."""
    keep: int
    leaves: tuple[Varies, ...]


@dataclass(frozen=True)
class Roles:
    schedule: Schedule
    leaves: tuple[int, ...]
    """For each of the schedule's leaves, its number in the call."""
    lanes: int | None
    inner: int | None
    rows: int | None
    work: float
    """In vector instructions."""

    @property
    def axes(self) -> tuple[int | None, int | None, int | None]:
        return self.lanes, self.inner, self.rows


def variation(roots: Sequence[Node], leaves: Sequence[Varies]) -> dict[Node, Varies]:
    """For every node, in order."""
    found: dict[Node, Varies] = {}
    for node in ordered(roots):
        own = leaves[node.detail] if node.op == "leaf" else Varies.NOWHERE
        found[node] = functools.reduce(Varies.__or__, [found[x] for x in node.arguments], own)
    return found


def plan_reduction(settings: Settings, leaves: Sequence[Layout], lanes: int, sparse: bool) -> Roles:
    """The blocks of a `sparse` reduction dictate the first two axes."""
    formula, kind, keep, reduced = settings.formula, settings.kind, settings.keep, settings.reduced
    sizes, last = typical_sizes(settings.sizes, math.prod(settings.sizes)), len(settings.sizes) - 1
    strides = [tuple(map(_stride_class, moving_strides(x)[:-1])) for x in leaves]
    fixed = None if not sparse else (last - 1, last) if last in reduced else (last, last - 1)
    kept, summed = (
        [n for n, size in enumerate(sizes) if size > 1 and (n in reduced) == side] for side in (False, True)
    )
    choices: list[Sequence[int | None]] = [axes[::-1] if axes else (None,) for axes in (kept, summed)]
    pairs = [fixed] if fixed else list(itertools.product(*choices))
    plans = []
    for across, inner in pairs:
        options: list[tuple[str, str, Sequence[int], int | None]] = [(formula, kind, range(len(strides)), None)]
        if kind == "sum" and across is not None and inner is not None:
            options += _as_product(formula, across, kept, sizes, strides)
        for text, route, numbers, rows in options:
            roles = {Varies.LANES: across, Varies.INNER: inner, Varies.ROWS_AND_INNER: rows}
            moves = [[role for role, axis in roles.items() if axis is not None and strides[n][axis]] for n in numbers]
            schedule = Schedule(
                text, route, keep, tuple([functools.reduce(Varies.__or__, x, Varies.NOWHERE) for x in moves])
            )
            extents = {role: 1 if axis is None else sizes[axis] for role, axis in roles.items()}
            gathered = [across is None or strides[n][across] > 1 for n in numbers]
            work = _work(schedule, extents, gathered, lanes) * (math.prod(sizes) // math.prod(extents.values()))
            plans.append(Roles(schedule, tuple(numbers), across, inner, rows, work))
    best = min(plans, key=lambda plan: plan.work)
    return best if kind in SELECTING else _with_scalings_hoisted(best)


def _stride_class(stride: int) -> int:
    """0, 1, or 2 for any greater."""
    return bool(stride) + (stride > 1)


def _with_scalings_hoisted(plan: Roles) -> Roles:
    """Take signs and divisions out of the pairs' loop: -a / b becomes a · (-1 / b) where only a varies along both.

    A reciprocal costs one more rounding, so a division stays where its last bit may matter.
    """
    roots = from_text(plan.schedule.formula)
    varies = variation(roots, plan.schedule.leaves)
    exact = _needed_exactly(roots, plan.schedule.kind)
    new: dict[Node, Node] = {}
    for node in varies:
        arguments = [new[x] for x in node.arguments]
        sides = [varies[x] == Varies.PAIRS for x in node.arguments]
        if (node.op, sides) in (("div", [True, False]), ("mul", [True, False]), ("mul", [False, True])):
            pairs, factor = arguments if sides[0] else arguments[::-1]
            if pairs.op == "neg":
                pairs, factor = -pairs, -factor
            if node.op == "div" and node in exact:
                new[node] = spread(pairs / factor, node.width)
            else:
                new[node] = spread(pairs * (1 / factor if node.op == "div" else factor), node.width)
        else:
            new[node] = Node(node.op, tuple(arguments), node.width, node.detail)
    text, numbers = to_text([new[root] for root in roots])
    schedule = replace(plan.schedule, formula=text, leaves=tuple([plan.schedule.leaves[n] for n in numbers]))
    return replace(plan, schedule=schedule, leaves=tuple([plan.leaves[n] for n in numbers]))


def _needed_exactly(roots: Sequence[Node], kind: str) -> set[Node]:
    """The nodes beneath a step, and those that may meet their own value from another pass, as f does in f - max f."""
    sensitive = [roots[0]] if kind == "softmax" else []
    for node in ordered(roots):
        is_step = node.op in ("min", "argmin") or (node.op in FUNCTIONS and not FUNCTIONS[node.op].derivatives)
        may_cancel = node.op in ("add", "sub") and all(x.op != "constant" for x in node.arguments)
        if is_step or may_cancel:
            sensitive.append(node)
    return set(ordered(sensitive))


def _as_product(
    formula: str, across: int, kept: Sequence[int], sizes: Shape, strides: Sequence[Shape]
) -> list[tuple[str, str, Sequence[int], int | None]]:
    (root,) = from_text(formula)
    axes: dict[Node, set[int]] = {}
    for node in ordered([root]):
        own = {n for n, stride in enumerate(strides[node.detail]) if stride} if node.op == "leaf" else set()
        axes[node] = own.union(*(axes[x] for x in node.arguments))
    sides, stack = {True: constant(1), False: constant(1)}, [root]
    scalar_axes: set[int] = set()
    for _ in range(4 * len(axes)):  # A graph that shares its factors could have far more of them than nodes.
        if not stack:
            break
        node = stack.pop()
        if across in axes[node] and node.op in ("mul", "neg"):
            stack += node.arguments
            sides[False] = -sides[False] if node.op == "neg" else sides[False]
        else:
            sides[across in axes[node]] *= node
            scalar_axes |= axes[node] if across in axes[node] else set()
    if stack or sides[True].width > 1:
        return []
    rows = max((n for n in kept if n in axes[root] - scalar_axes), key=sizes.__getitem__, default=None)
    if root.width * (1 if rows is None else sizes[rows]) < _FEWEST_ROWS:
        return []
    text, numbers = to_text([sides[True], sides[False]])
    return [(text, "product", numbers, rows)]


def _work(schedule: Schedule, extents: Mapping[Varies, int], gathered: Sequence[bool], lanes: int) -> float:
    """For one point of the outer axes. It is rough, and good for comparing plans and for counting threads."""
    across, inner, rows = extents.values()
    vectors, blocks, row_blocks = -(-across // lanes), -(-across // MOST_LANES), -(-rows // MOST_ROWS)
    times = {
        Varies.NOWHERE: blocks * row_blocks,
        Varies.LANES: vectors * row_blocks,
        Varies.INNER: blocks * row_blocks * -(-inner // lanes),
        Varies.ROWS_AND_INNER: blocks * rows * -(-inner // lanes),
        Varies.PAIRS: vectors * row_blocks * inner,
    }
    roots = from_text(schedule.formula)
    work = times[Varies.NOWHERE] * 300.0 * (1 + len(schedule.leaves))
    for node, varies in variation(roots, schedule.leaves).items():
        if node.op == "leaf":
            cost = 3 if Varies.LANES in varies and not gathered[node.detail] else 2 * lanes
        else:
            cost = FUNCTIONS[node.op].cost if node.op in FUNCTIONS else int(bool(node.arguments))
        work += times[varies] * cost * max([node.width, *(x.width for x in node.arguments)])
    each = {"sum": 1.5, "product": 0.5, "softmax": 16}.get(schedule.kind, 4)
    return work + vectors * rows * (inner * each + 2 * lanes) * max(root.width for root in roots)
