"""An expression in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anystride.expr.functions import FUNCTIONS
from anystride.expr.graph import Node, ordered


def evaluate(roots: Sequence[Node], leaves: Sequence[Tensor], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The expressions at every point. A leaf's key is the number of its tensor, whose last axis is the width."""
    values: dict[Node, Tensor] = {}
    for node in ordered(roots):
        arguments = [values[x] for x in node.arguments]
        if node.op == "leaf":
            value = leaves[node.detail].to(dtype)
        elif node.op == "constant":
            value = torch.tensor(node.detail, dtype=torch.float64, device="cpu").to(device, dtype).expand(node.width)
        elif node.op == "iota":
            value = torch.arange(node.width, dtype=dtype, device=device)
        elif node.op in ("gather", "scatter"):
            (x,), places = arguments, node.detail.at(torch.arange(node.detail.size, device=device))
            value = (
                x[..., places]
                if node.op == "gather"
                else x.new_zeros(*x.shape[:-1], node.width).index_add(-1, places, x)
            )
        elif node.op == "argmin":
            value = arguments[0].argmin(-1, keepdim=True).to(dtype)
        elif node.op in ("sum", "min"):
            value = (torch.sum if node.op == "sum" else torch.amin)(arguments[0], -1, keepdim=True)
        else:
            value = FUNCTIONS[node.op].reference(*arguments)
        values[node] = value
    return [values[root] for root in roots]
