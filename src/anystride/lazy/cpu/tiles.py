"""Which of a formula's nodes a kernel keeps in scratch, and where. All here is pure."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from anystride.core.division import ceil_div
from anystride.core.layouts import Shape
from anystride.expr.cpu import NARROW, spills
from anystride.expr.functions import FUNCTIONS
from anystride.expr.graph import Node, from_text, ordered
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.views import CACHE_LINE
from anystride.lazy.cpu.topk import places_for
from anystride.lazy.plan import MOST_LANES, MOST_ROWS, Schedule, Varies, variation
from anystride.lazy.problem import SELECTING

SUMS, OTHER, VALUES, RUNNING, LEFT = "sums", "other", "values", "running", "left"
"""The tiles of the two results; of the first formula and of a block's sums, over a panel; and of a left factor."""
TOTAL = "total"
"""Where a long sum is carried to."""
CURSOR, COUNTS = "cursor", "counts"
"""How far a task has come, between its steps; and how full the buffers of a top-k are."""
NORMS, PAIRS = "norms", "pairs"
"""With a node: what `Screen.summarise` makes of it."""

_LONG, _MOST_EARLY, _MOST_SHARED = 12, 1, 3
_DIVIDING = "div", "sqrt", "rsqrt"
_BUDGET = 400_000  # bytes, so that the tiles stay in the second-level cache
_SCREENED_BUDGET = 3_000_000  # With a screen, staging the points again costs more than the cache misses do.
_SCREENED_WIDTH = 32
_MOST_INNER, _SCREENED_INNER = 32 * TILE_ROWS, 8 * TILE_ROWS


class Tile(NamedTuple):
    """Planes, one for each entry of a width, of rows × columns. All is in bytes."""

    offset: int
    plane: int
    row: int


class Tiles:
    """A task has a block of the lanes' axis, which it takes a panel at a time, and perhaps a block of rows."""

    def __init__(
        self, schedule: Schedule, itemsize: int, lanes: int, vectors: int, has_rows: bool, paired: bool
    ) -> None:
        self.roots, self._itemsize, self._schedule = from_text(schedule.formula), itemsize, schedule
        self.varies = variation(self.roots, schedule.leaves)
        pairs = [node for node, varies in self.varies.items() if varies == Varies.PAIRS]
        unrolled = sum(FUNCTIONS[x.op].cost * min(x.width, NARROW) for x in pairs if x.op in FUNCTIONS)
        self.panel = lanes * min(vectors, 4 if unrolled < 100 else 2 if unrolled < 400 else 1)
        """A few vectors, so that long chains of instructions overlap."""

        needed = {x for node, varies in self.varies.items() for x in node.arguments if self.varies[x] != varies}
        needed |= {root for root in self.roots if self.varies[root] != Varies.PAIRS}
        self.stored = [x for x in self.varies if x.op == "leaf" or (x in needed and x.arguments)]
        """The leaves, and what a later stage uses of an earlier one."""
        self.tiled = [x for x in pairs if x.op == "sum" and self._is_tiled(x.arguments[0])]
        """Wide sums that are formed in register tiles, before the rest of a panel."""
        long = [x for x in pairs if x.op in FUNCTIONS and FUNCTIONS[x.op].cost > _LONG]
        fed = dict.fromkeys(y for x in long for y in x.arguments if self.varies[y] == Varies.PAIRS and y.width == 1)
        self.early = [x for x in fed if x.op != "leaf" and x not in self.tiled][:_MOST_EARLY]
        """Arguments of long functions, which get a pass of their own: the processor overlaps short chains better."""
        self.early += self._sharing_a_division(pairs)
        self.screened, self.paired = self._screened_sides(), paired
        """The wide points whose distance is screened: those along the inner axis, and those across the lanes."""
        self.width = max(root.width for root in self.roots)

        self.block, self.rows = MOST_LANES, MOST_ROWS if has_rows else 1
        self.inner = _SCREENED_INNER if self.screened else _MOST_INNER
        self.places: dict[Hashable, Tile] = {}
        self.size = self._lay_out()
        while self.size > (_SCREENED_BUDGET if self.screened else _BUDGET) and self._shrink():
            self.size = self._lay_out()
        if schedule.kind not in SELECTING:  # It is seldom touched, so it has no part in the budget.
            self.places[TOTAL] = self.places[SUMS]._replace(offset=self.size)
            self.size += self.width * self.places[SUMS].plane

    def _is_tiled(self, terms: Node) -> bool:
        cone = ordered([terms], set(self.stored))
        elementwise = all(x.op == "constant" or (x.op in FUNCTIONS and x.width == terms.width) for x in cone)
        return terms.width > NARROW and elementwise

    def _screened_sides(self) -> dict[Varies, Node]:
        """Of a selection by Σ (a − b)², or by its root."""
        total = self.roots[0].arguments[0] if self.roots[0].op == "sqrt" else self.roots[0]
        if self._schedule.kind not in SELECTING or total not in self.tiled or total.arguments[0].op != "square":
            return {}
        (difference,) = total.arguments[0].arguments
        sides = {self.varies[x]: x for x in difference.arguments if x.width >= _SCREENED_WIDTH}
        return sides if difference.op == "sub" and sides.keys() == {Varies.INNER, Varies.LANES} else {}

    def _sharing_a_division(self, pairs: Sequence[Node]) -> list[Node]:
        """What else the early pass should leave behind, so that none of its divisions or roots is computed again.

        That pass waits for the divider, so it has time for any short arithmetic on their results too.
        """
        known = {*self.stored, *self.tiled}
        first = set(ordered(self.early, known))
        ready, shared = first | known, {x for x in first if x.op in _DIVIDING}
        for x in pairs:
            is_short = x.op in FUNCTIONS and FUNCTIONS[x.op].cost < FUNCTIONS["div"].cost and x.width == 1
            if is_short and all(y in ready or y.op == "constant" for y in x.arguments):
                ready.add(x)
            if x in ready and not shared.isdisjoint(x.arguments):
                shared.add(x)
        used = {*self.roots, *(y for x in pairs if x not in ready for y in x.arguments)}
        wanted = [x for x in pairs if x in shared and x in used and x not in self.early]
        return wanted if len(wanted) <= _MOST_SHARED and all(x.width == 1 for x in wanted) else []

    def _shrink(self) -> bool:
        """Halve the side that saves most."""
        savings = []
        for side, least in (("block", self.panel), ("inner", TILE_ROWS), ("rows", 1)):
            if (before := getattr(self, side)) // 2 >= least:
                setattr(self, side, before // 2)
                savings.append((self.size - self._lay_out(), side))
                setattr(self, side, before)
        saved, side = max(savings, default=(0, ""))
        if saved > self.size // 8:
            setattr(self, side, getattr(self, side) // 2)
        self._lay_out()
        return saved > self.size // 8

    def _lay_out(self) -> int:
        wanted: dict[Hashable, Shape] = {
            x: (x.width, *self.varies[x].sides(self.block, self.inner, self.rows, 1)) for x in self.stored
        }
        wanted |= dict.fromkeys((*self.tiled, *self.early), (1, self.inner, self.panel))
        for node in self.varies:
            if (spilled := spills(node)) is not None:
                wanted["spilled", spilled] = spilled.width, 1, self.panel
        for x in self.screened.values():
            wanted[NORMS, x], wanted[PAIRS, x] = (
                (2, *wanted[x][1:]),
                (self.paired * ceil_div(x.width, 2), *wanted[x][1:]),
            )
        kind, results = self._schedule.kind, self.width * places_for(self._schedule.keep)
        wanted[SUMS] = results, self.rows, self.block
        wanted[OTHER] = 0 if kind in ("sum", "product") else results, 2, self.block
        wanted[VALUES] = self.roots[0].width * (kind != "sum"), self.inner, self.panel
        wanted[RUNNING] = self.width, 1, self.panel
        wanted[LEFT] = self.width * (kind == "product"), self.rows, self.inner
        wanted[COUNTS] = self.width * (kind in SELECTING), 1, self.block
        wanted[CURSOR] = 1, 1, CACHE_LINE // self._itemsize
        offset = 0
        for key, (planes, rows, columns) in wanted.items():
            lines = ceil_div(columns * self._itemsize, CACHE_LINE)
            row = (lines | (lines > 2)) * CACHE_LINE  # An odd number of lines spreads over all sets.
            self.places[key] = Tile(offset, rows * row, row)
            offset += planes * rows * row
        return offset
