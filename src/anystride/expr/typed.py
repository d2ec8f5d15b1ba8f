"""Expressions that also hold integers and truth values, and that read tensors: what a user's Python is traced into.

A node's type follows from its arguments', which `cast` has made equal, save that the wider of two real types prevails.
A constant is real. Beside the rows of `TYPED` there are these nodes, whose `detail` says which:

=================  =========================================================================================
real, integer      A number that arrives at run time. A real one travels as the bits of a float64
double             A real one that stays a float64
size, stride       Of an axis of a tensor
load               A tensor's element, which stays a float64 if it is one. Each index is clamped into its
                   axis, so nothing outside is ever read
cast               To "int32", "int64", "float32", "float64", or "real", which is the dtype computed in
=================  =========================================================================================
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.expr.functions import FUNCTIONS, Function
from anystride.expr.graph import Node, apply, constant, ordered
from anystride.jit import Value, clamp, maximum, minimum, transcendental, where

CASTS = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32, "float64": torch.float64}
LARGEST = 2.0**62
"""A real is brought within this before it is cast to an integer, and NaN becomes its negative."""


def _quotient(a: Value, b: Value) -> Value:
    """No vector unit divides integers. A float64 quotient of two 32-bit ones truncates to the exact one."""
    if a.dtype == torch.int32:
        exact = a.to(torch.float64, signed=True) / where(b == 0, 1, b).to(torch.float64, signed=True)
        return exact.to(torch.int32, signed=True)
    return where(b == -1, -a, a // where((b == 0) | (b == -1), 1, b))


def _shift_right(a: Value, n: Value) -> Value:
    sign = -(a >> 63)
    return (a ^ sign) >> where(n < 0, 63, minimum(n, 63)) ^ sign


def _shared(function: Callable[..., Any], triton: str) -> Function:
    return Function(function, function, triton, 1)


TYPED: dict[str, Function] = {
    "lt": _shared(operator.lt, "{0} < {1}"),
    "le": _shared(operator.le, "{0} <= {1}"),
    "eq": _shared(operator.eq, "{0} == {1}"),
    "ne": _shared(operator.ne, "{0} != {1}"),
    "and": _shared(operator.and_, "{0} & {1}"),
    "or": _shared(operator.or_, "{0} | {1}"),
    "xor": _shared(operator.xor, "{0} ^ {1}"),
    "not": _shared(operator.invert, "~{0}"),
    "where": Function(
        torch.where,
        where,
        "tl.where({0}, {1}, {2})",
        1,
        (None, lambda g, _, c, a, b: apply("where", c, g, 0), lambda g, _, c, a, b: apply("where", c, 0, g)),
    ),
    "detach": Function(Tensor.detach, lambda x: x, "{0}", 0),
    "magnitude": Function(torch.abs, lambda n: maximum(n, -n), "tl.abs({0})", 1),
    "quotient": Function(  # It rounds towards zero, and takes a divisor of 0 for 1.
        lambda a, b: torch.div(a, torch.where(b == 0, 1, b), rounding_mode="trunc"),
        _quotient,
        "{0} // tl.where({1} == 0, 1, {1})",
        12,
    ),
    "shift_left": Function(  # Both shifts are of int64, and a count outside 0 to 63 shifts every bit out.
        torch.bitwise_left_shift,
        lambda a, n: where(n == clamp(n, 0, 63), a << (n & 63), 0),
        "tl.where({1} == ({1} & 63), {0} << ({1} & 63), 0)",
        3,
    ),
    "shift_right": Function(torch.bitwise_right_shift, _shift_right, "{0} >> tl.where({1} == ({1} & 63), {1}, 63)", 6),
    "fmod": Function(
        torch.fmod,
        transcendental.fmod,
        "libdevice.fmod({0}, {1})",
        200,
        (lambda g, *_: g, lambda g, y, a, b: -g * apply("round", (a - y) / b)),
    ),
    "log1p": Function(torch.log1p, transcendental.log1p, "libdevice.log1p({0})", 45, (lambda g, _, x: g / (x + 1),)),
    "expm1": Function(
        torch.expm1, transcendental.expm1, "libdevice.expm1({0})", 50, (lambda g, _, x: g * apply("exp", x),)
    ),
    "tie": Function(  # Of two equal numbers, which share the gradient.
        lambda a, b: a * 0.5 + b * 0.5, lambda a, b: a, "{0}", 0, (lambda g, *_: g * 0.5,) * 2
    ),
}
ROWS = FUNCTIONS | TYPED


def given(op: str, detail: Any) -> Node:
    return Node(op, (), 1, detail)


def cast(x: Node, kind: str) -> Node:
    return Node("cast", (x,), 1, kind)


def whole(number: int, kind: str = "int64") -> Node:
    """A small integer that is part of the expression."""
    return cast(constant(number), kind)


def load(slot: int, indices: Sequence[Node]) -> Node:
    return Node("load", tuple(indices), 1, slot)


def offset(slot: int, indices: Sequence[Node], order: Callable[[Node], Any] = lambda _: 0) -> Node:
    """Of a tensor's element, in elements. The indices' terms are added in this `order`, so that sums can be hoisted."""
    total = zero = whole(0)
    for axis, index in sorted(enumerate(indices), key=lambda pair: order(pair[1])):
        index, last = cast(index, "int64"), given("size", (slot, axis)) - whole(1)
        index = apply("where", apply("lt", index, last), index, last)
        total += apply("where", apply("lt", zero, index), index, zero) * given("stride", (slot, axis))
    return total


def cast_on_cpu(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype.is_floating_point and not dtype.is_floating_point:
        x = minimum(maximum(x, -LARGEST), LARGEST)
    return x.to(dtype, signed=x.dtype != torch.bool)


def promoted(values: Sequence[Any]) -> list[Any]:
    """Tensors or a kernel's values, with float32 widened beside float64."""
    wide = any(x.dtype == torch.float64 for x in values)
    return [x.to(torch.float64) if wide and x.dtype == torch.float32 else x for x in values]


def evaluate(
    roots: Sequence[Node],
    leaves: Mapping[int, Tensor],
    numbers: Sequence[int],
    tensors: Sequence[Any],
    dtype: torch.dtype,
    device: torch.device,
    held: Tensor | None = None,
) -> dict[Node, Tensor]:
    """Every node in plain PyTorch. The leaves broadcast against each other, and no gradient passes where `held`."""
    values: dict[Node, Tensor] = {}
    for node in ordered(roots):
        op, detail, arguments = node.op, node.detail, [values[x] for x in node.arguments]
        if op == "leaf":
            value = leaves[detail]
        elif op == "constant":
            value = torch.tensor(detail, dtype=torch.float64, device="cpu").to(device, dtype)
        elif op in ("real", "double"):
            value = torch.tensor(numbers[detail], device="cpu").view(torch.float64)
            value = value.to(device, dtype if op == "real" else torch.float64)
        elif op in ("integer", "size"):
            value = torch.tensor(
                numbers[detail] if op == "integer" else tensors[detail[0]].shape[detail[1]], device=device
            )
        elif op == "load":
            x = tensors[detail]
            value = x[clamped(x, arguments)]
            if x.dtype not in (torch.bool, torch.float64):
                value = value.to(dtype if x.is_floating_point() else torch.int64)
        elif op == "cast":
            (value,), kind = arguments, CASTS.get(detail, dtype)
            if value.is_floating_point() and not kind.is_floating_point:
                value = value.nan_to_num(-math.inf).clamp(-LARGEST, LARGEST)
            value = value.to(torch.float32 if value.is_mps and kind == torch.float64 else kind)
        else:
            value = ROWS[op].reference(*promoted(arguments))
        if held is not None and op in ("leaf", "load") and value.requires_grad:
            value = torch.where(held, value.detach(), value)
        values[node] = value
    return values


def clamped(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple([index.long().clamp(0, size - 1) for index, size in zip(indices, x.shape, strict=True)])
