"""An expression inside a CPU kernel, at one vector of points."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from anystride.expr.functions import FUNCTIONS
from anystride.expr.graph import ALONG_WIDTH, PRODUCTS, Node, ordered
from anystride.jit import Index, Routine, Value, Var, View, constant, lift, local, loop, minimum, where
from anystride.jit.values import multiply_add, rounded_add

NARROW = 8
"""Widths up to this are unrolled into registers. Wider ones are loops."""
DEPTH = 128
"""A wide sum is taken in blocks of so many entries, which stay in the first-level cache. A kernel that forms such a sum
itself must keep to those blocks and to their order, so that it gives the same bits."""
_MOST_INLINED, _SHORT = 1000, 12
"""In vector instructions. Once so many have been inlined at a point, any function that is not short is called instead:
LLVM's time grows faster than the length of a loop's body."""


def evaluate(root: Node, leaves: Sequence[Value]) -> Value:
    """A scalar expression of scalar leaves, whose keys are positions in `leaves`. Those are vectors of one dtype."""
    values = {x: leaves[x.detail] for x in ordered([root]) if x.op == "leaf"}
    if any(x.width > 1 for x in (root, *values)):
        raise ValueError("an expression or one of its leaves is a vector, but scalars are expected")
    dtype, lanes = leaves[0].dtype, leaves[0].lanes
    memory = {x: local(dtype, x.width, lanes) for x in map(spills, ordered([root])) if x is not None}
    return Point([root], values, lambda node, _: values[node], memory.__getitem__, dtype, lanes).at(root, 0)


def spills(node: Node) -> Node | None:
    """The node that must lie in memory at each point for this one's sake, since a run-time index reaches into it."""
    if node.op == "gather" and node.width > NARROW and node.arguments[0].width > 1:
        return node.arguments[0]
    return node if node.op == "scatter" and max(node.width, node.arguments[0].width) > NARROW else None


def entries(width: int) -> Iterator[Index]:
    """Unrolled if narrow, and else a loop."""
    return iter(range(width)) if width <= NARROW else loop(0, width)


@Routine
def _apply(vectors: View, width: Index, *, op: str, count: int, lanes: int) -> None:
    """Replace each entry of the first of a function's arguments by the function's value."""
    for entry in loop(0, width):
        arguments = [vectors.at(n * width + entry).read(lanes) for n in range(count)]
        vectors.at(entry).write(FUNCTIONS[op].cpu(*arguments))


class Point:
    """Narrow nodes are computed once, into registers. A wide one is computed entry by entry, wherever it is used."""

    def __init__(
        self,
        roots: Sequence[Node],
        known: Collection[Node],
        read: Callable[[Node, Index], Value],
        memory: Callable[[Node], View],
        dtype: torch.dtype,
        lanes: int,
    ) -> None:
        """`read` gives an entry of a `known` node. `memory` has a vector for each entry of a node that `spills`."""
        self._known, self._read, self._memory, self._dtype, self._lanes = known, read, memory, dtype, lanes
        self._registers: dict[Node, list[Value]] = {}
        self._spilled: set[Node] = set()
        self._ready = set(known)
        self._inlined = 0
        self._called: dict[Node, View] = {}
        """Read again at each use, so that thousands of values do not compete for registers."""
        for node in ordered(roots, known):
            spilled = spills(node)
            if spilled is node:
                self._scatter_in_memory(node)
            elif spilled is not None:
                self._spill(spilled)
            elif node.width <= NARROW and self._is_called(node):
                arguments = [[self.at(x, n) for x in node.arguments] for n in range(node.width)]
                self._called[node] = self._call(node.op, arguments)
                self._ready.add(node)
            elif node.width <= NARROW and node.arguments:
                self._registers[node] = self._narrow(node)
                self._ready.add(node)

    def at(self, root: Node, entry: Index) -> Value:
        """One entry. A scalar stands for all."""
        if root in self._ready:
            return self._fetch(root, entry)
        values: dict[Node, Value] = {}

        def value_of(node: Node) -> Value:
            return values[node] if node in values else self._fetch(node, entry)

        gathers = [x for x in ordered([root], self._ready) if x.op == "gather"]
        for node in ordered([root], self._ready.union(gathers)):
            values[node] = self._compute(node, entry, [value_of(x) for x in node.arguments])
        return value_of(root)

    def added_to(self, total: Value, node: Node, entry: Index) -> Value:
        """total + an entry. Only here is a product fused with a sum."""
        if node.op not in PRODUCTS or node in self._known:
            return rounded_add(total, self.at(node, entry))
        factors = [self.at(x, entry) for x in node.arguments]
        return multiply_add(factors[0], factors[-1], total)

    def _fetch(self, node: Node, entry: Index) -> Value:
        entry = 0 if node.width == 1 else entry
        if node in self._known:
            return self._read(node, entry)
        if node in self._registers and isinstance(entry, int):
            return self._registers[node][entry]
        if node in self._called:
            return self._called[node].at(entry).read(self._lanes)
        if node in self._spilled:
            return self._memory(node).at(entry).read(self._lanes)
        return self.at(node.arguments[0], 0 if node.arguments[0].width == 1 else node.detail.at(entry))

    def _compute(self, node: Node, entry: Index, arguments: Sequence[Value]) -> Value:
        if node.op == "constant":
            return self._number(node.detail)
        if node.op == "iota":
            return self._number(entry)
        if self._is_called(node):
            return self._call(node.op, [arguments]).read(self._lanes)
        self._inlined += FUNCTIONS[node.op].cost
        return FUNCTIONS[node.op].cpu(*arguments)

    def _is_called(self, node: Node) -> bool:
        return self._inlined > _MOST_INLINED and node.op in FUNCTIONS and FUNCTIONS[node.op].cost > _SHORT

    def _call(self, op: str, arguments: Sequence[Sequence[Value]]) -> View:
        """A function's values, in memory, from its arguments at each entry."""
        width, count = len(arguments), len(arguments[0])
        vectors = local(self._dtype, count * width, max(self._lanes, 1))
        for entry, own in enumerate(arguments):
            for n, argument in enumerate(own):
                vectors.at(n * width + entry).write(argument)
        _apply(vectors, width, op=op, count=count, lanes=self._lanes)
        return vectors

    def _number(self, number: Value | float) -> Value:
        if isinstance(number, Value):
            return number.to(self._dtype, signed=True).splat(self._lanes)
        fits = not abs(number) > torch.finfo(self._dtype).max
        return constant(number if fits else number * math.inf, self._dtype, self._lanes)

    def _narrow(self, node: Node) -> list[Value]:
        source = node.arguments[0]
        if node.op in ALONG_WIDTH:
            return [self._sum(source) if node.op == "sum" else self._least(source)[node.op == "argmin"]]
        if node.op == "gather":
            return [self.at(source, node.detail.at(n)) for n in range(node.width)]
        if node.op == "scatter":
            # Adding -0.0 changes nothing, so LLVM drops it when the parts of a concatenation are summed.
            parts = [
                [self.at(source, m) for m in range(source.width) if node.detail.at(m) == n] for n in range(node.width)
            ]
            return [functools.reduce(rounded_add, part) if part else self._number(-0.0) for part in parts]
        return [self._compute(node, n, [self.at(x, n) for x in node.arguments]) for n in range(node.width)]

    def _sum(self, terms: Node) -> Value:
        def block(numbers: Iterator[Index]) -> Value:
            total = Var(self._number(-0.0))
            for entry in numbers:
                total.value = self.added_to(total.value, terms, entry)
            return total.value

        if terms.width <= DEPTH:
            return block(entries(terms.width))
        total = Var(self._number(-0.0))
        for front in loop(0, terms.width, DEPTH):
            total.value += block(loop(front, minimum(front + DEPTH, terms.width)))
        return total.value

    def _least(self, terms: Node) -> tuple[Value, Value]:
        least, place = Var(self.at(terms, 0)), Var(self._number(0))
        for entry in entries(terms.width):
            x = self.at(terms, entry)
            wins = ~(x >= least.value) & (least.value == least.value)
            least.value, place.value = where(wins, x, least.value), where(wins, self._number(entry), place.value)
        return least.value, place.value

    def _spill(self, node: Node) -> None:
        if node not in self._known and node not in self._spilled:
            for entry in entries(node.width):
                self._memory(node).at(entry).write(self.at(node, entry))
            self._spilled.add(node)
            self._ready.add(node)

    def _scatter_in_memory(self, node: Node) -> None:
        (source,), memory = node.arguments, self._memory(node)
        for entry in entries(node.width):
            memory.at(entry).write(self._number(0))
        for entry in entries(source.width):
            place = memory.at(lift(node.detail.at(entry)))
            place.write(rounded_add(place.read(self._lanes), self.at(source, entry)))
        self._spilled.add(node)
        self._ready.add(node)
