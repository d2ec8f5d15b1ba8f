"""Symbolic derivatives, in both modes."""

from collections.abc import Callable, Hashable, Mapping

from anystride.expr.functions import FUNCTIONS, select
from anystride.expr.graph import STRUCTURAL, Node, apply, gather, iota, least, ordered, scatter, spread, total


def gradient(root: Node, key: Hashable, incoming: Node) -> Node | None:
    """The transposed derivative with respect to the leaves with this key, applied to `incoming`. None is zero."""
    nodes = ordered([root])
    varying: set[Node] = set()
    for node in nodes:
        if (node.op == "leaf" and node.detail == key) or any(x in varying for x in node.arguments):
            varying.add(node)
    pulled, found = {root: incoming} if root in varying else {}, None
    for node in reversed(nodes):
        if (g := pulled.pop(node, None)) is None:
            continue
        if node.op == "leaf":
            found = g if found is None else found + g
        for position, x in enumerate(node.arguments):
            if x in varying and (part := _transposed(node, position, g)) is not None:
                part = total(part) if x.width == 1 else spread(part, x.width)
                pulled[x] = pulled[x] + part if x in pulled else part
    return found


def tangent(root: Node, tangents: Mapping[Hashable, Node]) -> Node | None:
    """The derivative along a tangent of each leaf whose key is given. None is zero."""
    pushed: dict[Node, Node] = {}
    for node in ordered([root]):
        if node.op == "leaf" and node.detail in tangents:
            pushed[node] = tangents[node.detail]
        for position, x in enumerate(node.arguments):
            if x in pushed and (part := _forward(node, position, pushed[x])) is not None:
                part = spread(part, node.width)
                pushed[node] = pushed[node] + part if node in pushed else part
    return pushed.get(root)


def _elementwise(node: Node, position: int, factor: Node) -> Node | None:
    rules = FUNCTIONS[node.op].derivatives
    rule: Callable[..., Node] | None = rules[position] if rules else None
    return None if rule is None else spread(rule(factor, node, *node.arguments), node.width)


def _at_least_entry(node: Node, factor: Node) -> Node:
    (x,) = node.arguments
    return select(apply("equal", iota(x.width), least("argmin", x)), factor, 0)


def _forward(node: Node, position: int, dot: Node) -> Node | None:
    if node.op not in STRUCTURAL:
        return _elementwise(node, position, dot)
    if node.op in ("sum", "min"):
        return total(dot if node.op == "sum" else _at_least_entry(node, dot))
    if node.op == "argmin":
        return None
    return gather(dot, node.detail) if node.op == "gather" else scatter(dot, node.detail, node.width)


def _transposed(node: Node, position: int, g: Node) -> Node | None:
    if node.op not in STRUCTURAL:
        return _elementwise(node, position, g)
    if node.op in ("sum", "min"):
        return g if node.op == "sum" else _at_least_entry(node, g)
    if node.op == "argmin":
        return None
    return scatter(g, node.detail, node.arguments[0].width) if node.op == "gather" else gather(g, node.detail)
