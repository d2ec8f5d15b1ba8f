"""Symbolic derivatives, in both modes."""

import functools
from collections.abc import Hashable, Mapping, Sequence

from anystride.expr.functions import select
from anystride.expr.graph import STRUCTURAL, Node, apply, gather, iota, least, ordered, scatter, spread, total
from anystride.expr.typed import ROWS


def gradient(root: Node, key: Hashable, grad_output: Node) -> Node | None:
    """The transposed derivative with respect to the leaves with this key, applied to `grad_output`. None is zero."""
    found = pulled_back(root, grad_output, [x for x in ordered([root]) if x.op == "leaf" and x.detail == key])
    return functools.reduce(Node.__add__, reversed(found.values())) if found else None


def pulled_back(root: Node, grad_output: Node, targets: Sequence[Node]) -> dict[Node, Node]:
    """The gradient of each target that has one. It goes no further, so one target may lie beneath another."""
    varying = set(targets)
    nodes = ordered([root], varying.copy())
    for node in nodes:
        if any(x in varying for x in node.arguments):
            varying.add(node)
    pulled = {root: grad_output} if root in varying else {}
    for node in reversed(nodes):
        if (g := pulled.pop(node, None)) is None:
            continue
        for position, x in enumerate(node.arguments):
            if x in varying and (part := _through(node, position, g, transposed=True)) is not None:
                part = total(part) if x.width == 1 else spread(part, x.width)
                pulled[x] = pulled[x] + part if x in pulled else part
    return {x: pulled[x] for x in targets if x in pulled}


def tangent(root: Node, tangents: Mapping[Hashable, Node]) -> Node | None:
    """The derivative along a tangent of each leaf whose key is given. None is zero."""
    pushed: dict[Node, Node] = {}
    for node in ordered([root]):
        if node.op == "leaf" and node.detail in tangents:
            pushed[node] = tangents[node.detail]
        for position, x in enumerate(node.arguments):
            if x in pushed and (part := _through(node, position, pushed[x], transposed=False)) is not None:
                part = spread(part, node.width)
                pushed[node] = pushed[node] + part if node in pushed else part
    return pushed.get(root)


def _through(node: Node, position: int, factor: Node, transposed: bool) -> Node | None:
    """The node's derivative in one argument, or the transpose of that, applied to `factor`."""
    x = node.arguments[position]
    if node.op == "cast":
        return None if node.detail.startswith("int") else factor
    if node.op not in STRUCTURAL:
        rules = ROWS[node.op].derivatives if node.op in ROWS else ()
        rule = rules[position] if rules else None
        return None if rule is None else spread(rule(factor, node, *node.arguments), node.width)
    if node.op in ("gather", "scatter"):  # Each is the other's transpose.
        width = x.width if transposed else node.width
        return (
            scatter(factor, node.detail, width) if (node.op == "gather") == transposed else gather(factor, node.detail)
        )
    if node.op == "argmin":
        return None
    if node.op == "min":
        factor = select(apply("equal", iota(x.width), least("argmin", x)), factor, 0)
    return factor if transposed else total(factor)
