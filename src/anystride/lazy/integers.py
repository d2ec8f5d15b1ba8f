"""Keeping a formula's integers exact, though kernels compute in a floating dtype.

float32 holds the integers below 2**24, and float64 those below 2**53. Interval arithmetic, from each integer tensor's
least and greatest entry, tells which of the two a formula needs. So small labels cost nothing, and large ids are right.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.core.operands import INTEGERS
from anystride.core.operators import has_memory
from anystride.core.sharding import is_sharded
from anystride.expr.graph import Node

EXACT_BELOW = {torch.bfloat16: 2**8, torch.float16: 2**11, torch.float32: 2**24, torch.float64: 2**53}
_SINGLE, _DOUBLE = EXACT_BELOW[torch.float32], EXACT_BELOW[torch.float64]
_COMPARISONS = ("less", "at_most", "equal")
_BEYOND = 2**64  # Intervals are cut off here, so that they stay finite.
_ADVICE = (
    "magnitudes below 2**53 are expected. Subtract an offset, renumber with torch.unique, or use .double() if they may "
    "be rounded"
)


class _Interval(NamedTuple):
    """The values of a node that is made of integers alone."""

    low: float
    high: float
    stored: float = 0
    """The magnitude of the largest tensor entry or index that goes into it, other than through a comparison."""
    unread: tuple[int, ...] = ()
    """The numbers of the tensors that go into it and whose entries are not known."""

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def exact_types(
    nodes: Sequence[Node], roots: Sequence[Node], views: Mapping[Any, Tensor], dtype: torch.dtype
) -> tuple[bool, torch.dtype]:
    """Whether to compute in float64, and the result's dtype: `dtype`, unless that would round an id or an index.

    `nodes` has each node after its arguments, and `views` has the tensors by the keys of their leaves.
    """
    of_tensors = {key: _of_tensor(x, number) for number, (key, x) in enumerate(views.items())}
    intervals, largest, lossy = _analysed(nodes, of_tensors, _BEYOND)
    unread = [x.unread[0] for x in of_tensors.values() if x is not None and x.unread]
    if lossy and not unread:
        raise ValueError(
            f"a comparison, a difference or a remainder is given integers that may reach {lossy:.3g}, but {_ADVICE}"
        )

    value = intervals[roots[0]] if len(roots) == 1 else None
    while value is not None and min(value.stored, value.magnitude) >= EXACT_BELOW[dtype]:
        if dtype == torch.float64:
            raise ValueError(f"the formula gives integers that may reach {value.magnitude:.3g}, but {_ADVICE}")
        dtype = torch.float64 if dtype == torch.float32 else torch.float32
    tensors, bound = list(views.values()), _safe_bound(nodes, of_tensors) if lossy else _BEYOND
    for number in unread:
        returned = value is not None and number in value.unread
        _assert_below(tensors[number], min(bound, EXACT_BELOW[dtype]) if returned else bound)
    return largest >= _SINGLE, dtype


def _analysed(
    nodes: Sequence[Node], of_tensors: Mapping[Any, _Interval | None], bound: float
) -> tuple[dict[Node, _Interval | None], float, float]:
    """With the entries that cannot be read below `bound`: each node's interval, the largest integer that must be
    exact, and the largest that must be and cannot be, or 0."""
    intervals: dict[Node, _Interval | None] = {}
    largest = lossy = 0.0
    for node in nodes:
        arguments = [intervals[x] for x in node.arguments]
        if node.op != "leaf":
            found = _of_operation(node, arguments)
        elif node.detail not in of_tensors:
            found = _of_numbers(node.detail.source)
        elif (found := of_tensors[node.detail]) is not None and found.unread:
            found = _Interval(max(found.low, 1 - bound), min(found.high, bound - 1), 0, found.unread)
        intervals[node] = found
        if found is not None and (found.stored or found.unread):
            largest = max(largest, found.magnitude)
        # A large Python integer counts only where it can cancel: `mask * 10**9` is an ordinary float formula.
        operands = [x for x in arguments if x is not None]
        if node.op in (*_COMPARISONS, "add", "sub", "floor") and len(operands) == len(arguments):
            largest = max(largest, min([x.magnitude for x in operands]))
            if (cancelling := _cancelling(node.op, operands[0], operands[-1])) >= _DOUBLE:
                lossy = max(lossy, cancelling)
    return intervals, largest, lossy


def _cancelling(op: str, a: _Interval, b: _Interval) -> float:
    """The magnitude up to which the result may rest on the operands' last digits."""
    low, high = (-b.high, -b.low) if op == "add" else (b.low, b.high)
    return max(min(a.high, high), min(-a.low, -low))


def _safe_bound(nodes: Sequence[Node], of_tensors: Mapping[Any, _Interval | None]) -> int:
    """The greatest power of two below which the entries that cannot be read lose nothing, by bisection."""
    power = 0
    for step in (32, 16, 8, 4, 2, 1):
        if not _analysed(nodes, of_tensors, 1 << power + step)[2]:
            power += step
    return 1 << power


def _of_numbers(source: Any) -> _Interval | None:
    return _Interval(min(source.numbers), max(source.numbers)) if source.whole else None


def _of_tensor(x: Tensor, number: int) -> _Interval | None:
    if x.dtype not in INTEGERS:
        return _Interval(0, 1) if x.dtype == torch.bool else None
    if x.dtype.itemsize == 1:  # Even bfloat16 holds these, so that a device need not be waited for.
        return _Interval(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, 1)
    if (entries := _readable(x)) is None:
        return _Interval(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, unread=(number,))
    if not entries.numel():
        return _Interval(0, 0)
    entries = entries[tuple([slice(None if stride else 1) for stride in entries.stride()])]
    low, high = int(entries.amin()), int(entries.amax())  # `aminmax` would copy a strided tensor.
    return _Interval(low, high, max(-low, high))


def _readable(x: Tensor) -> Tensor | None:
    """A tensor with these entries, unless a program is being recorded that must hold for other entries too."""
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    in_make_fx = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    entries = torch.func.debug_unwrap(x)
    return entries if has_memory(entries) and not in_make_fx else None


def _assert_below(x: Tensor, limit: int) -> None:
    """The check for entries that cannot be read now. It runs with the program."""
    if torch.iinfo(x.dtype).max >= limit:
        torch.ops.anystride.assert_exact(x.to_local() if is_sharded(x) else x, limit)  # type: ignore[attr-defined]


def _assertion(x: Tensor, limit: int) -> None:
    if x.numel():
        torch._assert_async(
            (x.amin() > -limit) & (x.amax() < limit),
            f"an integer variable is too large for this formula to be exact: magnitudes below {limit} are expected",
        )


def _batched_assertion(_: Any, __: Any, x: Tensor, limit: int) -> tuple[None, None]:
    torch.ops.anystride.assert_exact(x, limit)
    return None, None


# The assertion is an operator only because PyTorch's own has no rule for `vmap`. It passes through autograd whole, so
# that it reaches that rule from beneath `grad` too.
_library = torch.library.Library("anystride", "FRAGMENT")
_library.define("assert_exact(Tensor x, int limit) -> ()")
_library.impl("assert_exact", _assertion, "CompositeImplicitAutograd")
_library.impl("assert_exact", torch.library.fallthrough_kernel, "AutogradCPU")
_library.impl("assert_exact", torch.library.fallthrough_kernel, "AutogradCUDA")
torch.library.register_vmap("anystride::assert_exact", _batched_assertion, lib=_library)


def _of_operation(node: Node, arguments: Sequence[_Interval | None]) -> _Interval | None:
    if node.op == "constant":
        return _Interval(node.detail, node.detail) if node.detail == node.detail // 1 else None
    if node.op in _COMPARISONS:
        return _Interval(0, 1)
    if node.op in ("iota", "argmin"):
        last = (node if node.op == "iota" else node.arguments[0]).width - 1
        return _Interval(0, last, last)
    values = arguments[1:] if node.op == "select" else arguments
    operands = [x for x in values if x is not None]
    if len(operands) < len(values) or not (extremes := _extremes(node, operands[0], operands[-1])):
        return None
    unread = tuple(dict.fromkeys([number for x in operands for number in x.unread]))
    low, high = (max(-_BEYOND, min(float(x), _BEYOND)) for x in (min(extremes), max(extremes)))
    return _Interval(low, high, max([x.stored for x in operands]), unread)


def _extremes(node: Node, a: _Interval, b: _Interval) -> list[float]:
    """Numbers between which an operation's values lie, or none if it leaves the integers. With one operand, b is a."""
    op, ends = node.op, [(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    if op in ("add", "sub", "mul"):
        return [x + y if op == "add" else x - y if op == "sub" else x * y for x, y in ends]
    if op == "div":  # for the floor that `mod` takes of it
        return [-a.magnitude, a.magnitude] if b.low <= 0 <= b.high else [x / y for x, y in ends]
    if op in ("floor", "round"):
        return [math.floor(a.low), math.ceil(a.high)]
    if op in ("abs", "square"):
        return [0, a.magnitude if op == "abs" else a.magnitude**2]
    if op == "neg":
        return [-a.low, -a.high]
    if op in ("sum", "scatter"):
        terms = -(-node.arguments[0].width // node.width)
        return [0, terms * a.low, terms * a.high]
    return [a.low, a.high, b.low, b.high] if op in ("select", "gather", "min") else []
