"""Finding and replacing the leaves of tuples, lists, dictionaries and dataclasses."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any


def _children(tree: Any) -> list[tuple[str, Any, Any]] | None:
    """Each one's step, as Python would write it, its key, and itself. A leaf has None."""
    if isinstance(tree, dict):
        return [(f"[{key!r}]", key, child) for key, child in tree.items()]
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return [(f".{name}", name, child) for name, child in zip(tree._fields, tree, strict=True)]
    if isinstance(tree, tuple | list):
        return [(f"[{index}]", index, child) for index, child in enumerate(tree)]
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return [(f".{x.name}", x.name, getattr(tree, x.name, None)) for x in dataclasses.fields(tree)]
    return None


def leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf, after the expression that reaches it if `path` names the tree."""
    children = _children(tree)
    if children is None:
        yield path, tree
    for step, _, child in children or ():
        yield from leaves(child, path + step)


def replaced(tree: Any, path: str, replacements: Mapping[str, Any]) -> Any:
    """The tree with new leaves at these paths. A branch that has none of them is shared, not copied."""
    if path in replacements:
        return replacements[path]
    children = _children(tree) or []
    new = {key: replaced(child, path + step, replacements) for step, key, child in children}
    if all(new[key] is child for _, key, child in children):
        return tree
    if isinstance(tree, tuple):
        return type(tree)(*new.values()) if hasattr(tree, "_fields") else type(tree)(new.values())
    twin = copy.copy(tree)
    for key, child in new.items():
        if isinstance(twin, dict | list):
            twin[key] = child
        else:
            object.__setattr__(twin, key, child)  # The dataclass may be frozen.
    return twin
