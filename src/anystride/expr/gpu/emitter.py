"""Writes an expression as Triton source.

Every value is a tile of two axes, with size 1 along what it doesn't depend on. A wide node is never held whole: it is
asked for one entry at a time, which is a constant where widths are small and a loop's variable elsewhere.
The text is made of the table's templates, generated names and numbers. Nothing that a user wrote reaches it.
"""

import abc
import hashlib
import itertools
import linecache
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from anystride.expr.functions import FUNCTIONS
from anystride.expr.gpu import support
from anystride.expr.graph import ALONG_WIDTH, PRODUCTS, Node, Places, ordered
from anystride.gpu.language import on_gpu

_UNROLLED = 8  # entries


@dataclass(eq=False)
class Scope:
    lines: list[str] = field(default_factory=list)

    def add_block(self, head: str, body: "Scope") -> None:
        self.lines += [head, *(f"    {line}" for line in body.lines)]


def _operator(symbol: str) -> Callable[["Index", object], "Index"]:
    return lambda index, other: replace(index, text=f"({index} {symbol} {other})")


@dataclass(frozen=True)
class Index:
    """An entry that is known only at run time. It has the arithmetic that `Places.at` needs."""

    text: str
    loop: Scope | None = None
    """The innermost in which it changes."""
    down: str = "1"
    """Its size along a tile's first axis."""
    across: str = "1"

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __mod__, __floordiv__ = _operator("%"), _operator("//")

    def __str__(self) -> str:
        return self.text


Entry: TypeAlias = int | Index
Steps: TypeAlias = Generator[tuple[Node, Entry], str, str]
"""Yields the entries that it needs, is sent their names, and returns its own."""


def definition(name: str, parameters: str, lines: Iterable[str]) -> str:
    return f"def {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)


def compiled(source: str, functions: Sequence[str], **helpers: Any) -> list[Any]:
    """The named functions of some generated source. It sees what is in `support`, and the helpers."""
    file = f"<anystride expression {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads it from there.
    names: dict[str, Any] = {name: getattr(support, name) for name in support.__all__}
    names.update(helpers, __name__=__name__)
    exec(compile(source, file, "exec"), names)
    return [on_gpu(names[name]) for name in functions]


class Writer(abc.ABC):
    """Appends to `body` the lines that compute nodes. A kernel's subclass says how it loads leaves, and where."""

    dtype: str
    zero: str
    """The source of the dtype computed in, and of 0 in the dtype of indices."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.body = Scope()
        self.defined: list[str] = []
        """The names that `body` defines, outside its loops."""
        self._known: dict[tuple[Node, Entry], str] = {}
        self._numbers = itertools.count()
        for node in ordered(roots):  # Scalars come first, so that no loop over a width repeats one.
            if node.width == 1:
                self.value(node, 0)

    @abc.abstractmethod
    def leaf(self, number: int, entry: Entry) -> str: ...

    @abc.abstractmethod
    def scope_of(self, node: Node) -> Scope: ...

    @abc.abstractmethod
    def shape_of(self, node: Node, entry: Entry) -> str: ...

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
        return replace(index, text=self.assign(index.loop or self.body, index.text))

    def _steps(self, node: Node, entry: Entry) -> Steps:
        scope = (entry.loop if isinstance(entry, Index) else None) or self.scope_of(node)
        if node.op == "leaf":
            return self.assign(scope, self.leaf(int(node.detail), entry))
        if node.op == "constant":
            return self.assign(scope, f"tl.full((1, 1), float('{float(node.detail)!r}'), {self.dtype})")
        if node.op == "iota":
            return self.assign(scope, f"(tl.zeros((1, 1), tl.int32) + {entry}).to({self.dtype})")
        if node.op == "gather":
            return (yield node.arguments[0], self.named(node.detail.at(entry)))
        if node.op == "scatter":
            return (yield from self._scattered(node, entry, scope))
        if node.op in ALONG_WIDTH:
            return (yield from self.along_width(node, scope))
        arguments = []
        for x in node.arguments:
            arguments.append((yield x, entry))
        return self.assign(scope, FUNCTIONS[node.op].triton.format(*arguments))

    def along_width(self, node: Node, scope: Scope) -> Steps:
        (x,), shape = node.arguments, self.shape_of(node, 0)
        total, place = self.assign(scope, f"tl.zeros({shape}, {self.dtype})"), ""
        if node.op != "sum":
            place, total = total, self.assign(scope, f"tl.full({shape}, INFINITY, {self.dtype})")
        for entry, body in self._each(x.width, scope):
            if place:
                body.lines.append(f"{total}, {place} = lesser({total}, {place}, {(yield x, entry)}, {entry})")
            elif x.op in PRODUCTS:
                factors = (yield x.arguments[0], entry), (yield x.arguments[-1], entry)
                body.lines.append(f"{total} = tl.fma({', '.join(factors)}, {total})")
            else:
                body.lines.append(f"{total} += {(yield x, entry)}")
        return place if node.op == "argmin" else total

    def _scattered(self, node: Node, entry: Entry, scope: Scope) -> Steps:
        """The index along one axis of the places follows from the entry. The others are tried in turn."""
        (x,), places = node.arguments, node.detail
        axes = [*places.axes, (1, 1)]
        weights = [places.size // size for size in itertools.accumulate([size for size, _ in axes], int.__mul__)]
        solved = max((n for n, (_, stride) in enumerate(axes) if stride), key=lambda n: axes[n][0])
        size, stride = axes[solved]
        offsets = Places(places.offset, tuple([axis for n, axis in enumerate(axes) if n != solved]))
        numbers = Places(0, tuple([(axes[n][0], weights[n]) for n in range(len(axes)) if n != solved]))

        total = self.assign(scope, f"tl.zeros({self.shape_of(node, entry)}, {self.dtype})")
        for other, body in self._each(offsets.size, scope):
            if isinstance(entry, int) and isinstance(other, int):
                steps, left = divmod(entry - offsets.at(other), stride)
                if not left and 0 <= steps < size:
                    body.lines.append(f"{total} += {(yield x, numbers.at(other) + steps * weights[solved])}")
                continue
            like = entry if isinstance(entry, Index) else Index("")
            loop = other.loop if isinstance(other, Index) else like.loop
            changing = loop or self.body
            rest = self.assign(changing, f"{entry} - {offsets.at(other)}")
            hit = self.assign(changing, f"({rest} >= 0) & ({rest} % {stride} == 0) & ({rest} < {size * stride})")
            number = f"{numbers.at(other)} + tl.where({hit}, {rest} // {stride}, 0) * {weights[solved]}"
            term = yield x, self.named(Index(number, loop, like.down, like.across))
            body.lines.append(f"{total} += tl.where({hit}, {term}, 0)")
        return total

    def _each(self, count: int, scope: Scope) -> Generator[tuple[Entry, Scope], None, None]:
        """Each number below a count, with the scope in which to use it: unrolled, or as a loop."""
        if count <= _UNROLLED:
            yield from ((n, scope) for n in range(count))
        else:
            body, name = Scope(), self.new_name()
            yield self.named(Index(f"{self.zero} + {name}", body)), body
            scope.add_block(f"for {name} in range({count}):", body)

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def assign(self, scope: Scope, expression: str) -> str:
        name = self.new_name()
        scope.lines.append(f"{name} = {expression}")
        if scope is self.body:
            self.defined.append(name)
        return name
