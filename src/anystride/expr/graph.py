"""Expressions as graphs of a few primitives, simplified as they are built, and written as text to cross an operator.

A node is a vector of some width at each point of an iteration space. Elementwise functions broadcast a width of 1.
Nothing here recurses, so a formula's depth is no danger.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeAlias

from anystride.core.operators import evaluated_while_compiling

_Arguments = ParamSpec("_Arguments")

MOST_WIDTH = 1 << 16
ALONG_WIDTH = ("sum", "min", "argmin")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg")
PRODUCTS = ("mul", "square")
STRUCTURAL = ("leaf", "constant", "iota", "gather", "scatter", *ALONG_WIDTH)
"""All other operations are rows of `functions.FUNCTIONS`, or belong to `typed`."""


class Places(NamedTuple):
    """Positions in a vector, as a strided view of it: an offset, and a size and a stride for each axis."""

    offset: int
    axes: tuple[tuple[int, int], ...]

    @property
    def size(self) -> int:
        return math.prod([size for size, _ in self.axes])

    def at(self, number: Any) -> Any:
        """The position with this number, which may be a kernel's value or a tensor."""
        position = self.offset + 0 * number
        for size, stride in self.axes[:0:-1]:
            position, number = position + number % size * stride, number // size
        return position + number * self.axes[0][1] if self.axes else position

    def check(self, width: int) -> None:
        last = self.offset + sum((size - 1) * stride for size, stride in self.axes)
        if self.offset < 0 or last >= width or any(size < 1 or stride < 0 for size, stride in self.axes):
            raise IndexError(
                f"entries {self.offset} to {last} are asked for, but ones from 0 to {width - 1} are expected"
            )


def _operator(op: str, reflected: bool = False) -> Callable[[Node, Operand], Node]:
    return (lambda a, b: apply(op, b, a)) if reflected else lambda a, b: apply(op, a, b)


class Node:
    __slots__ = ("arguments", "depth", "detail", "op", "width")

    def __init__(self, op: str, arguments: tuple[Node, ...], width: int, detail: Any = None) -> None:
        if not 1 <= width <= MOST_WIDTH:
            raise ValueError(f"a formula has width {width}, but one from 1 to {MOST_WIDTH} is expected")
        self.op, self.arguments, self.width = op, arguments, width
        self.detail = detail
        """A leaf's key, a constant's value, or the `Places` of a gather or a scatter."""
        self.depth: int = 1
        for x in arguments:
            if x.depth >= self.depth:
                self.depth = x.depth + 1

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.detail == number


Operand: TypeAlias = Node | float


def leaf(key: Hashable, width: int) -> Node:
    return Node("leaf", (), width, key)


def constant(number: float, width: int = 1) -> Node:
    """A number that is part of the formula, and so of its machine code."""
    return Node("constant", (), width, float(number))


def iota(width: int) -> Node:
    """0, 1, 2, ..."""
    return Node("iota", (), width)


def apply(op: str, *operands: Operand) -> Node:
    """The elementwise function `op`, which is a key of `functions.FUNCTIONS`."""
    arguments, width, computed_width = [], 1, 1
    for operand in operands:
        x = operand if isinstance(operand, Node) else constant(operand)
        if x.width > 1:
            if width not in (1, x.width):
                widths = [y.width if isinstance(y, Node) else 1 for y in operands]
                raise ValueError(f"{op} is given the widths {widths}, but equal ones, or 1, are expected")
            width, x = x.width, _narrowed(x)
            computed_width = x.width if x.width > 1 else computed_width
        arguments.append(x)
    simpler = _simplified(op, *arguments) if op in _ARITHMETIC else None
    node = simpler or Node(op, tuple(arguments), computed_width)
    return node if node.width == width else spread(node, width)


def _narrowed(x: Node) -> Node:
    """The scalar that a node repeats, or else the node."""
    if x.op == "constant" and x.width > 1:
        return constant(x.detail)
    return x.arguments[0] if x.op == "gather" and x.arguments[0].width == 1 else x


def _simplified(op: str, a: Node, b: Node | None = None) -> Node | None:
    if b is None:  # a negation
        return a.arguments[0] if a.op == "neg" else constant(-a.detail) if a.op == "constant" else None
    if a.op != "constant" != b.op:
        return Node("square", (a,), a.width) if op == "mul" and a is b else None
    if a.op == b.op == "constant" and op in ("add", "sub", "mul"):
        return constant({"add": a.detail + b.detail, "sub": a.detail - b.detail, "mul": a.detail * b.detail}[op])
    if op in ("add", "sub"):
        return a if b.equals(0) else (b if op == "add" else -b) if a.equals(0) else None
    if op == "mul":
        for one, other in ((a, b), (b, a)):
            if one.equals(1) or one.equals(-1):
                return other if one.equals(1) else -other
    if op == "div" and b.op == "constant" and math.frexp(b.detail)[0] == 0.5 and 1e-30 < b.detail < 1e30:
        return a * (1 / float(b.detail))  # exact, for a power of two
    return None


def spread(x: Node, width: int) -> Node:
    """A scalar, repeated."""
    return x if x.width == width else gather(x, Places(0, ((width, 0),)))


def gather(x: Node, places: Places) -> Node:
    """The entries at these places."""
    places.check(x.width)
    if x.op == "constant":
        return constant(x.detail, places.size)
    if places == (0, ((x.width, 1),)) or x.width == places.size == 1:
        return x
    return Node(
        "gather", (_narrowed(x),), places.size, places if _narrowed(x).width > 1 else Places(0, ((places.size, 0),))
    )


def scatter(x: Node, places: Places, width: int) -> Node:
    """Zeros, with each entry of `x` added at its place. It is the transpose of `gather`."""
    places.check(width)
    x = spread(x, places.size) if x.width == 1 else x
    if x.width != places.size:
        raise ValueError(f"a formula has width {x.width}, but {places.size} is expected")
    if width == 1 or places == (0, ((width, 1),)):
        return total(x) if width == 1 else x
    return Node("scatter", (x,), width, places)


def total(x: Node) -> Node:
    """The sum of the entries. Scalar factors are taken out of it, which leaves dot products and distances bare."""
    width, factors = x.width, []
    while x.width > 1:
        scalars = [y for y in x.arguments if y.width == 1] if x.op == "mul" else []
        if x.op == "neg" or scalars:
            factors.append(scalars[0] if scalars else constant(-1))
            x = next(y for y in x.arguments if y.width > 1)
        else:
            x = _narrowed(x) * width if _narrowed(x) is not x else Node("sum", (x,), 1)
    return functools.reduce(Node.__mul__, factors, x)


def least(op: str, x: Node) -> Node:
    """ "min" or "argmin". NaN is least, and the first of equals wins."""
    return Node(op, (x,), 1)


def ordered(roots: Iterable[Node], known: Collection[Node] = ()) -> list[Node]:
    """The nodes beneath these, each after its arguments, short of those that are `known`."""
    found: dict[Node, None] = {}
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for x in stack[-1][1]:
            if x in found or x in known:
                continue
            if x.arguments:
                stack.append((x, iter(x.arguments)))
                break
            found[x] = None
        else:
            if (done := stack.pop()[0]) is not None:
                found[done] = None
    return list(found)


def substituted(roots: Sequence[Node], replace: Callable[[Node], Node]) -> list[Node]:
    """The same formulas with other leaves."""
    new: dict[Node, Node] = {}
    for x in ordered(roots):
        new[x] = replace(x) if x.op == "leaf" else Node(x.op, tuple([new[y] for y in x.arguments]), x.width, x.detail)
    return [new[root] for root in roots]


def to_text(roots: Sequence[Node], keys: Iterable[Any] = (), nodes: Sequence[Node] = ()) -> tuple[str, list[Any]]:
    """The expressions with equal parts shared, and their leaves' keys in the order in which the text numbers them.

    The `keys` that are given come first, whether or not a leaf has them. `nodes` may pass on `ordered(roots)`.
    """
    numbers: dict[Node, int] = {}
    rows: dict[tuple[Any, ...], int] = {}
    leaves = {key: number for number, key in enumerate(keys)}
    for node in nodes or ordered(roots):
        op, detail = node.op, node.detail
        arguments = tuple(map(numbers.__getitem__, node.arguments))
        if op == "leaf":
            detail = leaves.setdefault(detail, len(leaves))
        elif op == "constant":
            detail = str(detail)  # As a number, -0.0 would be taken for 0.0.
        elif op in ("add", "mul"):
            arguments = tuple(sorted(arguments))
        numbers[node] = rows.setdefault((op, arguments, node.width, detail), len(rows))
    return _spelled(tuple(rows), tuple(map(numbers.__getitem__, roots))), list(leaves)


def cached_text(function: Callable[_Arguments, str]) -> Callable[_Arguments, str]:
    """A decorator for a pure function from constants to a text. `torch.compile` calls it without tracing it."""
    cached: Callable[..., str] = functools.lru_cache(maxsize=1024)(function)
    return evaluated_while_compiling(lambda *arguments: cached(*arguments))  # type: ignore[return-value]


@cached_text
def _spelled(rows: tuple[Any, ...], roots: tuple[int, ...]) -> str:
    return json.dumps([rows, roots], separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> tuple[Node, ...]:
    """Leaves have their numbers for keys. Widths and places are checked again, since a kernel will trust them."""
    rows, roots = json.loads(text)
    nodes: list[Node] = []
    for op, numbers, width, detail in rows:
        arguments = tuple([nodes[n] for n in numbers])
        widths = [x.width for x in arguments]
        if op in ("gather", "scatter"):
            detail = Places(int(detail[0]), tuple([(int(size), int(stride)) for size, stride in detail[1]]))
            within, picked = (widths[0], width) if op == "gather" else (width, widths[0])
            detail.check(within)
            fits = picked == detail.size
        else:
            fits = width == 1 if op in ALONG_WIDTH else set(widths) <= {1, width}
        if not fits:
            raise ValueError(f"{op} has width {width}, which does not follow from its arguments' {widths}")
        detail = float(detail) if op == "constant" else tuple(detail) if isinstance(detail, list) else detail
        nodes.append(Node(op, arguments, int(width), detail))
    return tuple([nodes[n] for n in roots])
