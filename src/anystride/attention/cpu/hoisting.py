"""Evaluating a mod on a tile of scores, with as little as possible done for each score.

Most of a mod depends on the query alone, on the key alone, or on their distance. Such a part is computed once for each
row, column or diagonal of the tile, into a small buffer::

    score + slopes[h] * (kv_idx - q_idx)        one vector load, and one addition, for each vector of scores
            └─ tile ┘   └─ diagonals ──┘
            └─────── diagonals ────────┘
"""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from anystride.attention.mods import Leaf
from anystride.expr.graph import Node, ordered
from anystride.expr.typed import CASTS, ROWS, cast_on_cpu, offset, promoted
from anystride.jit import Value, View, constant, lane_numbers, local, loop, minimum
from anystride.jit.strided import Strided

MOST_ROWS, MOST_COLUMNS = 64, 256
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}
_COMPARISONS = ("lt", "le", "eq", "ne")

Place = enum.IntEnum("Place", "ROW_STEP BATCH HEAD QUERY KEY SHIFT SPLIT FIRST STOP TOP BOTTOM WHOLE", start=0)
"""Words that say where a tile lies. Those of a leaf have its number. A mask's routine answers in the last five."""


class Stage(enum.IntEnum):
    """What a value is computed once for."""

    TILE = 0
    ROW = 1
    COLUMN = 2
    DIAGONAL = 3
    SCORE = 4


class Variant(NamedTuple):
    """All that a mod's routine is compiled for, beside its text."""

    along_rows: int
    """The leaf that changes from row to row. It is the head where grouped heads take the place of a single query."""
    tensors: tuple[tuple[torch.dtype, bool] | None, ...]
    """The dtype and the negative bit of each tensor in the table."""


class Hoisted:
    """A mod's values on one tile."""

    def __init__(
        self,
        real: torch.dtype,
        lanes: int,
        rows: Value,
        columns: Value,
        place: View,
        numbers: View,
        table: View,
        variant: Variant,
    ) -> None:
        self.real, self.lanes, self.rows, self.columns = real, lanes, rows, columns
        self._place, self._numbers, self._along_rows = place, numbers, variant.along_rows
        self.tensors = [kind and Strided(table, n, *kind) for n, kind in enumerate(variant.tensors)]
        self._stages: dict[Node, Stage] = {}
        self._drifts: dict[Node, int | None] = {}
        self._offsets: dict[Node, Node] = {}
        self.uniform: dict[Node, Value] = {}
        self.buffers: dict[Node, View] = {}
        self._truths: set[Node] = set()

    def stage(self, root: Node) -> Stage:
        for node in ordered([root], self._stages):
            varying = {self._stages[x] for x in node.arguments} - {Stage.TILE}
            stage = self._stage_of_leaf(node.detail) if node.op == "leaf" else max(varying, default=Stage.TILE)
            drift = self._drift(node, stage if len(varying) < 2 else None)
            if len(varying) > 1 or (stage is Stage.SCORE and node.arguments):
                stage = Stage.DIAGONAL if drift == 0 else Stage.SCORE
            self._stages[node], self._drifts[node] = stage, drift
        return self._stages[root]

    def _stage_of_leaf(self, number: int) -> Stage:
        if number in (Leaf.SCORE, Leaf.GRADIENT):
            return Stage.SCORE
        return Stage.ROW if number == self._along_rows else Stage.COLUMN if number == Leaf.KEY else Stage.TILE

    def _drift(self, node: Node, stage: Stage | None) -> int | None:
        """By how much a value grows from one score to the next along a diagonal, if that is known."""
        drifts = [self._drifts[x] for x in node.arguments]
        if stage in (Stage.TILE, Stage.DIAGONAL):
            return 0
        if node.op == "leaf":
            return 1 if node.detail in (Leaf.QUERY, Leaf.KEY) else None
        known = [x for x in drifts if x is not None]
        if len(known) < len(drifts):
            return None
        if node.op in _SIGNS and (node.op != "cast" or node.detail.startswith("int")):
            return sum(sign * drift for sign, drift in zip(_SIGNS[node.op], known, strict=True))
        return 0 if node.op in _COMPARISONS and known[0] == known[1] else None

    def offset(self, slot: int, indices: Sequence[Node]) -> Node:
        return offset(slot, indices, self.stage)

    def inputs(self, node: Node) -> Sequence[Node]:
        """A load takes its element's offset in place of its indices."""
        if node.op != "load":
            return node.arguments
        if node not in self._offsets:
            self._offsets[node] = self.offset(node.detail, node.arguments)
        return (self._offsets[node],)

    def _beneath(self, roots: Sequence[Node], stops: Callable[[Node], bool]) -> list[Node]:
        """The nodes down to and including those that `stop`, each after its inputs."""
        found: dict[Node, None] = {}
        stack = [(root, False) for root in reversed(roots)]
        while stack:
            node, expanded = stack.pop()
            if node not in found and (expanded or stops(node)):
                found[node] = None
            elif node not in found:
                stack += [(node, True), *[(x, False) for x in self.inputs(node)]]
        return list(found)

    def frontier(self, roots: Sequence[Node]) -> list[Node]:
        """The hoisted values that the work on each score reads."""
        return [x for x in self._beneath(roots, lambda x: self.stage(x) < Stage.SCORE) if self.stage(x) < Stage.SCORE]

    def hoist(self, roots: Sequence[Node], also: Sequence[Node] = ()) -> None:
        """Compute all that these roots can have computed ahead. For those that come `also`, only the tile's values."""
        uniform = [x for x in self._beneath([*roots, *also], lambda _: False) if self.stage(x) is Stage.TILE]
        self.uniform |= self.evaluate(uniform, {}, {})
        frontier = self.frontier(roots)
        for stage in (Stage.ROW, Stage.COLUMN, Stage.DIAGONAL):
            nodes = [x for x in frontier if self.stage(x) is stage]
            for start, leaves in self.along(stage) if nodes else ():
                values = self.evaluate(nodes, leaves, {})
                for node in nodes:
                    if (value := values[node]).dtype == torch.bool:
                        self._truths.add(node)
                        value = value.to(torch.int32, signed=True)  # all ones
                    self.buffers[node] = self.new_buffer(value.dtype)
                    self.buffers[node].at(start).write(value)

    def new_buffer(self, dtype: torch.dtype) -> View:
        return local(dtype, MOST_ROWS + MOST_COLUMNS + self.lanes)

    def length(self, stage: Stage) -> Value:
        return (
            self.rows if stage is Stage.ROW else self.columns if stage is Stage.COLUMN else self.rows + self.columns - 1
        )

    def along(self, stage: Stage) -> Iterator[tuple[Value, dict[int, Value]]]:
        """Each vector of a stage's entries, with its leaves. Lanes past the end repeat the last entry."""
        length, last_row = self.length(stage), (self.rows - 1).to(torch.int32)
        for start in loop(0, length, self.lanes):
            numbers = self._counted(start, length)
            if stage is Stage.ROW:
                yield start, self._leaves(numbers, None)
            else:  # A diagonal is counted where it meets the last row.
                yield start, self._leaves(last_row if stage is Stage.DIAGONAL else None, numbers)

    def _counted(self, start: Value, length: Value) -> Value:
        return minimum(lane_numbers(self.lanes) + start.to(torch.int32), (length - 1).to(torch.int32))

    def _leaves(self, row: Value | None, column: Value | None) -> dict[int, Value]:
        leaves = {} if column is None else {int(Leaf.KEY): self._word(Place.KEY) + column}
        if row is not None:
            leaves[self._along_rows] = self._word(self._along_rows) + self._word(Place.ROW_STEP) * row
        return leaves

    def _word(self, number: int) -> Value:
        return self._place.get(number).to(torch.int32).splat(self.lanes)

    def index_in(self, stage: Stage, r: Value, c: Value) -> Value:
        return r if stage is Stage.ROW else c if stage is Stage.COLUMN else c + (self.rows - 1 - r)

    def at(self, roots: Sequence[Node], r: Value, c: Value, leaves: Mapping[int, Value]) -> list[Value]:
        """For one vector of scores. Its lanes past the tile's edge have no meaning."""
        known = {}
        for node in self.frontier(roots):
            if node in self.buffers:
                entry = self.buffers[node].at(self.index_in(self.stage(node), r, c))
                value = entry.get().splat(self.lanes) if self.stage(node) is Stage.ROW else entry.read(self.lanes)
                known[node] = value < 0 if node in self._truths else value
        values = self.evaluate(roots, leaves, known)
        return [values[root] for root in roots]

    def is_truth(self, node: Node) -> bool:
        return node in self._truths

    def evaluate(
        self, roots: Sequence[Node], leaves: Mapping[int, Value], known: Mapping[Node, Value]
    ) -> dict[Node, Value]:
        values = {**self.uniform, **known}
        for node in self._beneath(roots, values.__contains__):
            if node not in values:
                values[node] = self._compute(node, [values[x] for x in self.inputs(node)], leaves)
        return values

    def _compute(self, node: Node, arguments: list[Value], leaves: Mapping[int, Value]) -> Value:
        op, detail = node.op, node.detail
        if op == "leaf":
            return leaves[detail] if detail in leaves else self._word(detail)
        if op == "constant":
            return constant(detail, self.real, self.lanes)
        if op in ("integer", "double", "real"):
            word = self._numbers.get(detail).bits_as(torch.int64 if op == "integer" else torch.float64)
            return (word.to(self.real) if op == "real" else word).splat(self.lanes)
        if op in ("size", "stride"):
            tensor = self.tensor(detail[0])
            return (tensor.size if op == "size" else tensor.stride)(detail[1]).splat(self.lanes)
        if op == "load":
            return self.tensor(detail).gather(arguments[0], self.real)
        if op == "cast":
            return cast_on_cpu(arguments[0], CASTS.get(detail, self.real))
        return ROWS[op].cpu(*promoted(arguments))

    def tensor(self, slot: int) -> Strided:
        if slot >= len(self.tensors) or not (tensor := self.tensors[slot]):
            raise ValueError(f"a mod reads the captured tensor {slot}, which is not given")
        return tensor
