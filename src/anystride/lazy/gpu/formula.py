"""A formula as two Triton functions: one to call `before` the inner loop, and one `within` it.

Lanes run down a tile, and the points of the inner axis across it.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

from anystride.expr.gpu.emitter import Entry, Index, Scope, Steps, Writer, compiled, definition
from anystride.expr.graph import Node, from_text
from anystride.lazy.gpu.leaves import dot, read
from anystride.lazy.plan import Schedule, Varies, variation

_DOT = 16  # the least width of a dot product that is taken as a matrix product, and the entries that it takes at once
_PARAMETERS = "leaves, origins, at, held, j, seen, C: tl.constexpr"


@functools.lru_cache(maxsize=256)
def formula_for(schedule: Schedule, entries: int) -> Sequence[Any]:
    """A program takes so many entries of the result. `within` gives those of each formula in turn."""
    return compiled(source_of(schedule, entries), ["before", "within"], read=read, dot=dot)


def source_of(schedule: Schedule, entries: int) -> str:
    roots = from_text(schedule.formula)
    writer, width = _Writer(roots, schedule.leaves), max(root.width for root in roots)
    wanted: Sequence[Entry] = range(width)
    if schedule.kind == "product":
        wanted = [Index("at.entry", down="C.tile.depth")]
    elif entries < width:
        wanted = [writer.named(Index(f"tl.minimum(at.entry + {n}, {width - 1})")) for n in range(entries)]
    # A softmax's exponent is given once if it is a scalar, since one maximum then serves all entries.
    once = [n == 0 and len(roots) > 1 and root.width == 1 for n, root in enumerate(roots)]
    values = [writer.value(root, x) for root, one in zip(roots, once, strict=True) for x in ([0] if one else wanted)]
    within = [*writer.within.lines, f"return ({', '.join(values)},)"]
    used = set(re.findall(r"v\d+", "\n".join(within)))
    held = [name for name in writer.defined if name in used]
    before = [*writer.body.lines, f"return ({', '.join([*held, 'at.zero'])},)"]
    within = [*(f"{name} = held[{n}]" for n, name in enumerate(held)), *within]
    return definition("before", _PARAMETERS, before) + definition("within", _PARAMETERS, within)


class _Writer(Writer):
    dtype, zero = "C.types.accumulator", "at.zero"

    def __init__(self, roots: Sequence[Node], varying: Sequence[Varies]) -> None:
        self.within, self._varies = Scope(), variation(roots, varying)
        super().__init__(roots)

    def leaf(self, number: int, entry: Entry) -> str:
        return f"read(leaves[{number}], origins[{number}], at, j, seen, {entry}, C)"

    def scope_of(self, node: Node) -> Scope:
        return self.within if Varies.INNER in self._varies[node] else self.body

    def shape_of(self, node: Node, entry: Entry) -> str:
        varies, index = self._varies[node], entry if isinstance(entry, Index) else Index("")
        down = "C.tile.rows" if Varies.LANES in varies else "C.tile.depth" if Varies.ROWS in varies else index.down
        return f"({down}, {'C.tile.columns' if Varies.INNER in varies else index.across})"

    def along_width(self, node: Node, scope: Scope) -> Steps:
        """A wide sum of products of something along the lanes and something along the inner axis is a GEMM."""
        (x,) = node.arguments
        sides = {self._varies[y]: y for y in x.arguments if y.width == x.width}
        if node.op != "sum" or x.op != "mul" or x.width < _DOT or set(sides) != {Varies.LANES, Varies.INNER}:
            return (yield from super().along_width(node, scope))
        total = self.assign(scope, f"tl.zeros({self.shape_of(node, 0)}, {self.dtype})")
        body, start, factors = Scope(), self.new_name(), []
        for side, axes, sizes in ((Varies.LANES, "None, :", (1, _DOT)), (Varies.INNER, ":, None", (_DOT, 1))):
            entries = self.assign(body, f"at.zero + {start} + tl.arange(0, {_DOT})[{axes}]")
            inside = Index(f"tl.minimum({entries}, {x.width - 1})", body, str(sizes[0]), str(sizes[1]))
            factor = yield sides[side], self.named(inside)
            zeros = f"tl.zeros({self.shape_of(sides[side], inside)}, {self.dtype})"
            factors.append(f"tl.where({entries} < {x.width}, {factor}, {zeros})")
        body.lines.append(f"{total} = dot({', '.join(factors)}, {total})")
        scope.add_block(f"for {start} in range(0, {x.width}, {_DOT}):", body)
        return total
