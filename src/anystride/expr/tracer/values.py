"""The values that a traced function computes with, their types, and what it captures."""

from __future__ import annotations

import copy
import enum
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy
import torch
from torch import Tensor

from anystride.core.operands import REAL
from anystride.core.symbolic import word_of
from anystride.expr.graph import Node, apply
from anystride.expr.typed import cast, given, load, whole

_SMALL, _NARROW, WIDE = 24, 30, 63  # bits: of an ordinary index or number, the most in an int32, and in an int64


class Kind(enum.IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INTEGER = 1
    SINGLE = 2
    """A real that comes from indices and numbers alone. It is rounded as PyTorch's float32 would be, since it may go on
    to choose a bucket."""
    REAL = 3
    """Of the dtype computed in."""
    DOUBLE = 4
    """A float64, where that is wider."""


def any_of(nodes: Sequence[Node | None]) -> Node | None:
    present = dict.fromkeys(x for x in nodes if x is not None)
    return functools.reduce(functools.partial(apply, "or"), present) if present else None


class Traced:
    """A scalar tensor within a traced function."""

    __slots__ = ("bits", "capture", "doubt", "integer", "kind", "node")
    __array_ufunc__ = None
    functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    """By PyTorch's names."""
    shape, ndim = torch.Size(), 0

    def __init__(
        self,
        capture: Capture,
        node: Node,
        kind: Kind,
        bits: int = 0,
        doubt: Node | None = None,
        integer: torch.dtype | None = None,
    ) -> None:
        self.capture, self.node, self.kind = capture, node, kind
        self.integer = integer
        """The dtype at which an integer wraps. None for a Python number, which takes that of what it meets."""
        self.bits = bits
        """An integer's magnitude is at most 2 to this power. That decides whether 32 bits hold it exactly."""
        self.doubt = doubt
        """True where the value rests on an index out of range, or on a division by zero."""

    @property
    def dtype(self) -> torch.dtype:
        return (torch.bool, self.integer or torch.int64, torch.float32, self.capture.dtype, torch.float64)[self.kind]

    @property
    def device(self) -> torch.device:
        return self.capture.device

    def as_integer(self, bits: int = 0) -> Node:
        """In the type that holds so many bits, or its own if those are more."""
        narrow = max(bits, self.bits) <= _NARROW and self.kind <= Kind.INTEGER
        same = self.kind is Kind.INTEGER and narrow == (self.bits <= _NARROW)
        return self.node if same else cast(self.node, "int32" if narrow else "int64")

    def as_real(self, kind: Kind = Kind.REAL) -> Node:
        if kind is Kind.DOUBLE:
            return self.node if self.kind is kind else cast(self.node, "float64")
        node = self.node if self.kind in (Kind.SINGLE, Kind.REAL) else cast(self.node, "real")
        return self.capture.rounded(node) if kind is Kind.SINGLE and self.kind is not Kind.SINGLE else node

    def as_truth(self) -> Node:
        if self.kind is Kind.BOOL:
            return self.node
        return apply("ne", self.node, 0 if self.kind > Kind.INTEGER else whole(0, type_for(self.bits)))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        name = "own_where" if function is Tensor.where else function.__name__.removeprefix("special_")
        return cls.call(name, *arguments, **(keywords or {}))

    @classmethod
    def call(cls, name: str, *arguments: Any, **keywords: Any) -> Any:
        """The result is always a value of its own, since an operation in place changes one under all its names."""
        in_place = name.endswith("_") and not name.endswith("__")
        function = cls.functions.get(name[:-1] if in_place else name) or untraceable(f"`{name}`")
        in_place = keywords.pop("inplace", False) or in_place
        if in_place and not isinstance(arguments[0], Traced):
            untraceable("a change to a captured tensor", "compute a new value")
        result = function(*arguments, **keywords)
        if not isinstance(result, Traced):
            return result
        if result.kind >= Kind.REAL and result.capture.differentiates and not torch.is_grad_enabled():
            untraceable("`torch.no_grad` or a custom autograd Function", "use .detach()")
        if not in_place:
            return copy.copy(result) if any(result is x for x in arguments) else result
        own = arguments[0]
        result = cls.functions["to"](result, own.dtype) if result.kind is own.kind is Kind.INTEGER else result
        for field in cls.__slots__:
            setattr(own, field, getattr(result, field))
        return own

    def __copy__(self) -> Traced:
        return Traced(self.capture, self.node, self.kind, self.bits, self.doubt, self.integer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(f"a traced tensor has no attribute {name!r}")
        return functools.partial(self.call, name, self)

    def __bool__(self) -> NoReturn:
        untraceable("`if`, `and`, `or`, `not`, `min` or `max` on a tensor", "use torch.where, &, |, ~ or torch.minimum")

    def __float__(self) -> NoReturn:
        untraceable("`float` or a function of `math` on a tensor", "use PyTorch's functions")

    def __int__(self) -> NoReturn:
        untraceable("`int` on a tensor", "use .long()")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        untraceable("NumPy", "use tensors")


def untraceable(what: str, advice: str = "the manual lists the elementwise functions that can") -> NoReturn:
    raise TypeError(f"{what} cannot be traced in a score_mod or a mask_mod: {advice}")


def type_for(bits: int) -> str:
    return "int32" if bits <= _NARROW else "int64"


class Capture:
    """The tensors and the numbers that traced functions have met."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.differentiates = torch.is_grad_enabled()
        self.widest = Kind.REAL if dtype == torch.float64 else Kind.DOUBLE
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []
        self.faults: list[Node] = []
        """Truth values, each for an index that is out of range or a divisor that is zero."""

    def index(self, node: Node, size: int) -> Traced:
        """For an int32 leaf that is less than this size."""
        return Traced(self, node, Kind.INTEGER, _SMALL if size <= 1 << _SMALL else _NARROW, None, torch.int64)

    def rounded(self, node: Node) -> Node:
        return node if self.dtype == torch.float32 else cast(cast(node, "float32"), "real")

    def lift(self, x: Any, beside: Kind = Kind.BOOL) -> Traced:
        """A number is as precise as the real that it stands `beside`."""
        if isinstance(x, Traced):
            if x.capture is not self:
                untraceable("a value that was kept from an earlier call", "compute it again")
            return x
        if isinstance(x, Tensor):
            if x.numel() != 1:
                untraceable(f"arithmetic with a tensor of shape {tuple(x.shape)}", "index it down to one element")
            return self.element(x, [0] * x.ndim)
        if isinstance(x, Indexed):
            x.refuse("arithmetic")
        if not isinstance(x, numbers.Real | numpy.bool_):
            untraceable(f"arithmetic with a {type(x).__name__}", "a number, or one element of a tensor, is expected")
        slot = len(self.numbers)
        if beside > Kind.INTEGER or not isinstance(x, numbers.Integral | numpy.bool_):
            self.numbers.append(word_of(float(x)))
            if beside is Kind.DOUBLE:
                return Traced(self, given("double", slot), beside)
            real = Traced(self, given("real", slot), Kind.REAL)
            single = beside is not Kind.REAL and torch.get_default_dtype() == torch.float32
            return Traced(self, real.as_real(Kind.SINGLE), Kind.SINGLE) if single else real
        if not -(2**63) <= int(x) < 2**63:
            raise ValueError(f"a score_mod or a mask_mod uses the integer {x}, but one of 64 bits is expected")
        self.numbers.append(int(x))
        wide = Traced(self, given("integer", slot), Kind.INTEGER, WIDE)
        if isinstance(x, bool | numpy.bool_):
            return Traced(self, wide.as_truth(), Kind.BOOL)
        return Traced(self, cast(wide.node, "int32"), Kind.INTEGER, _SMALL) if abs(int(x)) <= 1 << _SMALL else wide

    def slot_of(self, tensor: Tensor) -> int:
        if tensor.dtype not in REAL:
            raise TypeError(f"a captured tensor has dtype {tensor.dtype}, but a real one is expected")
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return slot
        # As in PyTorch, a scalar on the CPU goes with tensors anywhere.
        self.tensors.append(tensor.to(self.device) if tensor.ndim == 0 else tensor)
        return len(self.tensors) - 1

    def element(self, tensor: Tensor, indices: Sequence[Any]) -> Traced:
        """A negative index counts from the end."""
        if empty := 0 in tensor.shape:
            tensor = tensor.new_zeros([1] * tensor.ndim)
        slot, places, doubts = self.slot_of(tensor), [], []
        outside = [apply("eq", whole(0), whole(0))] * empty
        for axis, index in enumerate(map(self.lift, indices)):
            if index.kind is not Kind.INTEGER:
                raise IndexError(f"a captured tensor is indexed by {index.dtype}, but integers are expected")
            place, size = index.as_integer(WIDE), given("size", (slot, axis))
            outside.append(apply("le", size, place))
            if index.node.op != "leaf":
                outside.append(apply("lt", place, -size))
                place = apply("where", apply("lt", place, whole(0)), place + size, place)
            places.append(index.node if index.node.op == "leaf" else place)
            doubts.append(index.doubt)
        if (fault := any_of(outside)) is not None:
            self.faults.append(fault)
        node, doubt = load(slot, places), any_of([*doubts, fault])
        if tensor.is_floating_point():
            return Traced(self, node, self.widest if tensor.dtype == torch.float64 else Kind.REAL, 0, doubt)
        if tensor.dtype == torch.bool:
            return Traced(self, node, Kind.BOOL, 0, doubt)
        return Traced(self, node, Kind.INTEGER, WIDE, doubt, tensor.dtype)


class Indexed:
    """A captured tensor with some of its axes indexed, as in the first half of `table[h][q_idx]`."""

    def __init__(self, tensor: Tensor, indices: Sequence[Any]) -> None:
        self._tensor, self._indices = tensor, indices

    def __getitem__(self, index: Any) -> Indexed | Traced:
        more, indices = list(index) if isinstance(index, tuple) else [index], list(self._indices)
        free = [axis for axis, x in enumerate(indices) if x is None]
        for place, x in enumerate(more):
            if x is Ellipsis:
                more[place : place + 1] = [slice(None)] * (len(free) - len(more) + 1)
                break
        if len(more) > len(free):
            raise IndexError(f"a captured tensor of shape {tuple(self._tensor.shape)} is given too many indices")
        for axis, x in zip(free, more, strict=False):
            if x is None or (isinstance(x, slice) and x != slice(None)):
                untraceable(f"the index {x} beside a computed one", "slice the tensor first")
            indices[axis] = None if isinstance(x, slice) else x
        if any(x is None for x in indices):
            return Indexed(self._tensor, indices)
        return capture_of(indices).element(self._tensor, indices)

    def refuse(self, what: str) -> NoReturn:
        untraceable(f"{what} on a row of a tensor of shape {tuple(self._tensor.shape)}", "index it down to one element")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse(f"`{name}`")

    def __add__(self, _: Any) -> NoReturn:
        self.refuse("arithmetic")

    __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __radd__ = __rsub__ = __rmul__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        untraceable(f"`{function.__name__}` on a row of a captured tensor", "index it down to one element")


def capture_of(operands: Sequence[Any]) -> Capture:
    return next(x.capture for x in operands if isinstance(x, Traced))
