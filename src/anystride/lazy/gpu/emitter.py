"""Writes a formula as two Triton functions: `before` the inner loop, and `within` it.

Every value is a tile of lanes by inner points, with size 1 along what it doesn't depend on. A wide node is never held
whole: it is asked for one entry at a time, which is a constant where widths are small and a loop's variable elsewhere.
The text is made of the table's templates, generated names and numbers. Nothing that a user wrote reaches it.
"""

import functools
import hashlib
import itertools
import linecache
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import triton.language as tl

from anystride.gpu import language
from anystride.gpu.library import libdevice
from anystride.lazy.functions import FUNCTIONS
from anystride.lazy.gpu import leaves
from anystride.lazy.graph import ALONG_WIDTH, PRODUCTS, Node, Places, from_text
from anystride.lazy.plan import Schedule, Varies, variation

_UNROLLED = 8  # entries
_DOT = 16  # the least width of a dot product that is taken as a matrix product, and the entries that it takes at once
_WIDE = "C.types.wide"
_PARAMETERS = "leaves, origins, at, held, j, seen, C: tl.constexpr"


class Formula(NamedTuple):
    before: Any
    within: Any
    """Gives each formula's entries in turn."""


@dataclass(eq=False)
class _Scope:
    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Index:
    """An entry that is known only at run time. It has the arithmetic that `Places.at` needs."""

    text: str
    loop: _Scope | None = None
    """The innermost in which it changes."""
    down: str = "1"
    """Its size along a tile's first axis."""
    across: str = "1"

    def _with(self, operator: str, other: object) -> "_Index":
        return _Index(f"({self} {operator} {other})", self.loop, self.down, self.across)

    def __add__(self, other: object) -> "_Index":
        return self._with("+", other)

    def __mul__(self, other: object) -> "_Index":
        return self._with("*", other)

    def __mod__(self, other: object) -> "_Index":
        return self._with("%", other)

    def __floordiv__(self, other: object) -> "_Index":
        return self._with("//", other)

    __radd__, __rmul__ = __add__, __mul__

    def __str__(self) -> str:
        return self.text


Entry: TypeAlias = int | _Index
Steps: TypeAlias = Generator[tuple[Node, Entry], str, str]
"""Yields the entries that it needs, is sent their names, and returns its own."""


@functools.lru_cache(maxsize=256)
def formula_for(schedule: Schedule, entries: int) -> Formula:
    """A program takes so many entries of the result."""
    source = source_of(schedule, entries)
    name = f"<anystride formula {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads it from there.
    names = {x: getattr(leaves, x) for x in ("read", "dot", "divide", "root", "inverse_binade", "lesser")} | {
        "tl": tl,
        "libdevice": libdevice,
    }
    names |= {x: getattr(language, x) for x in ("INFINITY", "sigmoid")} | {"__name__": __name__}
    exec(compile(source, name, "exec"), names)
    return Formula(language.on_gpu(names["before"]), language.on_gpu(names["within"]))


def source_of(schedule: Schedule, entries: int) -> str:
    roots = from_text(schedule.formula)
    writer, width = _Writer(roots, schedule.leaves), max(root.width for root in roots)
    wanted: Sequence[Entry] = range(width)
    if schedule.kind == "product":
        wanted = [_Index("at.entry", down="C.tile.depth")]
    elif entries < width:
        wanted = [writer.named(_Index(f"tl.minimum(at.entry + {n}, {width - 1})")) for n in range(entries)]
    # A softmax's exponent is given once if it is a scalar, since one peak then serves all entries.
    once = [n == 0 and len(roots) > 1 and root.width == 1 for n, root in enumerate(roots)]
    values = [writer.value(root, x) for root, one in zip(roots, once, strict=True) for x in ([0] if one else wanted)]
    within = [*writer.within.lines, f"return ({', '.join(values)},)"]
    used = set(re.findall(r"v\d+", "\n".join(within)))
    held = [name for name in writer.outside if name in used]
    before = [*writer.before.lines, f"return ({', '.join([*held, 'at.zero'])},)"]
    within = [*(f"{name} = held[{n}]" for n, name in enumerate(held)), *within]
    return "\n\n".join(
        f"def {name}({_PARAMETERS}):\n" + "".join(f"    {line}\n" for line in lines)
        for name, lines in (("before", before), ("within", within))
    )


class _Writer:
    def __init__(self, roots: Sequence[Node], varying: Sequence[Varies]) -> None:
        self.before, self.within, self._varies = _Scope(), _Scope(), variation(roots, varying)
        self.outside: list[str] = []
        """The names that `before` defines, outside its loops."""
        self._known: dict[tuple[Node, Entry], str] = {}
        self._numbers = itertools.count()
        for node in self._varies:  # Scalars come first, so that no loop over a width repeats one.
            if node.width == 1:
                self.value(node, 0)

    def value(self, node: Node, entry: Entry) -> str:
        """The name of an entry of a node. A stack of generators stands in for recursion, since formulas are deep."""
        stack: list[tuple[tuple[Node, Entry], Steps]] = []
        wanted: tuple[Node, Entry] | None = node, entry
        answer: Any = None
        while True:
            if wanted is not None:
                key = wanted[0], wanted[1] if wanted[0].width > 1 else 0
                if (answer := self._known.get(key)) is None:
                    stack.append((key, self._steps(*key)))
            if not stack:
                return str(answer)
            try:
                wanted = stack[-1][1].send(answer)
            except StopIteration as done:
                wanted, answer = None, self._known.setdefault(stack.pop()[0], done.value)

    def named(self, index: Entry) -> Entry:
        if isinstance(index, int):
            return index
        return _Index(self._assign(index.loop or self.before, index.text), index.loop, index.down, index.across)

    def _steps(self, node: Node, entry: Entry) -> Steps:
        scope = self._scope(node, entry)
        if node.op == "leaf":
            number = int(node.detail)
            return self._assign(scope, f"read(leaves[{number}], origins[{number}], at, j, seen, {entry}, C)")
        if node.op == "constant":
            return self._assign(scope, _constant(float(node.detail)))
        if node.op == "iota":
            return self._assign(scope, f"(tl.zeros((1, 1), tl.int32) + {entry}).to({_WIDE})")
        if node.op == "gather":
            return (yield node.arguments[0], self.named(node.detail.at(entry)))
        if node.op == "scatter":
            return (yield from self._scattered(node, entry, scope))
        if node.op in ALONG_WIDTH:
            return (yield from self._dot(node, scope) or self._along_width(node, scope))
        arguments = []
        for x in node.arguments:
            arguments.append((yield x, entry))
        return self._assign(scope, FUNCTIONS[node.op].triton.format(*arguments))

    def _along_width(self, node: Node, scope: _Scope) -> Steps:
        (x,), shape = node.arguments, self._shape(node, 0)
        total, place = self._assign(scope, f"tl.zeros({shape}, {_WIDE})"), ""
        if node.op != "sum":
            place, total = total, self._assign(scope, f"tl.full({shape}, INFINITY, {_WIDE})")
        for entry, body in self._each(x.width, scope):
            if place:
                body.lines.append(f"{total}, {place} = lesser({total}, {place}, {(yield x, entry)}, {entry})")
            elif x.op in PRODUCTS:
                factors = (yield x.arguments[0], entry), (yield x.arguments[-1], entry)
                body.lines.append(f"{total} = tl.fma({', '.join(factors)}, {total})")
            else:
                body.lines.append(f"{total} += {(yield x, entry)}")
        return place if node.op == "argmin" else total

    def _dot(self, node: Node, scope: _Scope) -> Steps | None:
        """A wide sum of products of something along the lanes and something along the inner axis."""
        (x,) = node.arguments
        sides = {self._varies[y]: y for y in x.arguments if y.width == x.width}
        if node.op != "sum" or x.op != "mul" or x.width < _DOT or set(sides) != {Varies.LANES, Varies.INNER}:
            return None

        def steps() -> Steps:
            total = self._assign(scope, f"tl.zeros({self._shape(node, 0)}, {_WIDE})")
            body = _Scope()
            start = self._name()
            factors = []
            for side, axes, shape in (
                (Varies.LANES, "None, :", f"(C.tile.rows, {_DOT})"),
                (Varies.INNER, ":, None", f"({_DOT}, C.tile.columns)"),
            ):
                entries = self._assign(body, f"at.zero + {start} + tl.arange(0, {_DOT})[{axes}]")
                sizes = ("1", str(_DOT)) if side == Varies.LANES else (str(_DOT), "1")
                factor = yield sides[side], self.named(_Index(f"tl.minimum({entries}, {x.width - 1})", body, *sizes))
                factors.append(f"tl.where({entries} < {x.width}, {factor}, tl.zeros({shape}, {_WIDE}))")
            body.lines.append(f"{total} = dot({', '.join(factors)}, {total})")
            _close(scope, f"for {start} in range(0, {x.width}, {_DOT}):", body)
            return total

        return steps()

    def _scattered(self, node: Node, entry: Entry, scope: _Scope) -> Steps:
        """The index along one axis of the places follows from the entry. The others are tried in turn."""
        (x,), places = node.arguments, node.detail
        axes = [*places.axes, (1, 1)]
        weights = [places.size // size for size in itertools.accumulate([size for size, _ in axes], int.__mul__)]
        solved = max((n for n, (_, stride) in enumerate(axes) if stride), key=lambda n: axes[n][0])
        size, stride = axes[solved]
        offsets = Places(places.offset, tuple([axis for n, axis in enumerate(axes) if n != solved]))
        numbers = Places(0, tuple([(axes[n][0], weights[n]) for n in range(len(axes)) if n != solved]))

        total = self._assign(scope, f"tl.zeros({self._shape(node, entry)}, {_WIDE})")
        for other, body in self._each(offsets.size, scope):
            if isinstance(entry, int) and isinstance(other, int):
                steps, left = divmod(entry - offsets.at(other), stride)
                if not left and 0 <= steps < size:
                    body.lines.append(f"{total} += {(yield x, numbers.at(other) + steps * weights[solved])}")
                continue
            like = entry if isinstance(entry, _Index) else _Index("")
            loop = other.loop if isinstance(other, _Index) else like.loop
            rest = self._assign(loop or self.before, f"{entry} - {offsets.at(other)}")
            hit = self._assign(
                loop or self.before, f"({rest} >= 0) & ({rest} % {stride} == 0) & ({rest} < {size * stride})"
            )
            number = f"{numbers.at(other)} + tl.where({hit}, {rest} // {stride}, 0) * {weights[solved]}"
            term = yield x, self.named(_Index(number, loop, like.down, like.across))
            body.lines.append(f"{total} += tl.where({hit}, {term}, 0)")
        return total

    def _each(self, count: int, scope: _Scope) -> Generator[tuple[Entry, _Scope], None, None]:
        """Each number below a count, with the scope in which to use it: unrolled, or as a loop."""
        if count <= _UNROLLED:
            yield from ((n, scope) for n in range(count))
        else:
            body, name = _Scope(), self._name()
            yield self.named(_Index(f"at.zero + {name}", body)), body
            _close(scope, f"for {name} in range({count}):", body)

    def _scope(self, node: Node, entry: Entry) -> _Scope:
        loop = entry.loop if isinstance(entry, _Index) else None
        return loop or (self.within if Varies.INNER in self._varies[node] else self.before)

    def _shape(self, node: Node, entry: Entry) -> str:
        varies, index = self._varies[node], entry if isinstance(entry, _Index) else _Index("")
        down = "C.tile.rows" if Varies.LANES in varies else "C.tile.depth" if Varies.ROWS in varies else index.down
        return f"({down}, {'C.tile.columns' if Varies.INNER in varies else index.across})"

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def _assign(self, scope: _Scope, expression: str) -> str:
        name = self._name()
        scope.lines.append(f"{name} = {expression}")
        if scope is self.before:
            self.outside.append(name)
        return name


def _close(scope: _Scope, head: str, body: _Scope) -> None:
    scope.lines += [head, *(f"    {line}" for line in body.lines)]


def _constant(number: float) -> str:
    return f"tl.full((1, 1), float('{number!r}'), {_WIDE})"
