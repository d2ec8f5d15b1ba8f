"""A formula, for people."""

from collections.abc import Sequence

from anystride.expr.graph import Node, ordered
from anystride.lazy.variables import Source, Variable

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "less": "<", "at_most": "<=", "equal": "=="}
_LONGEST = 300


def spelled(roots: Sequence[Node]) -> list[str]:
    """Variables are numbered as they appear, and end in the indices along which they vary."""
    texts: dict[Node, str] = {}
    numbers: dict[Source, int] = {}
    for node in ordered(roots):
        arguments = [texts[x] for x in node.arguments]
        if node.op == "leaf":
            text = _variable(node.detail, numbers)
        elif node.op in _INFIX:
            text = f"({arguments[0]} {_INFIX[node.op]} {arguments[1]})"
        elif node.op == "constant":
            text = f"{node.detail:g}"
        else:
            places = [f"{node.detail.offset}, {node.detail.axes}"] if node.detail else []
            text = f"-{arguments[0]}" if node.op == "neg" else f"{node.op}({', '.join(arguments + places)})"
        texts[node] = text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} … {text[-_LONGEST // 2 :]}"
    return [texts[root] for root in roots]


def _variable(variable: Variable, numbers: dict[Source, int]) -> str:
    source = variable.source
    if source.numbers:
        return f"{source.numbers[0]:g}" if source.width == 1 else str(list(source.numbers))
    varies = [source.kind == n if source.tensor is None else source.tensor.shape[n - 3] > 1 for n in range(2)]
    indices = "".join(
        name for name, does in zip("ij", varies[::-1] if variable.transposed else varies, strict=True) if does
    )
    name = f"x{numbers.setdefault(source, len(numbers))}" if source.position is None else f"arg{source.position}"
    return f"{name}{'_' * bool(indices)}{indices}{'.' * bool(variable.part)}{variable.part}"
