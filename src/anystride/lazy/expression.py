"""The part of `LazyTensor` that builds formulas: variables, operators, functions and structure."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from anystride.core.layouts import Shape, broadcast
from anystride.core.operands import check_operands, flag, integer, is_integer
from anystride.expr import algebra, functions
from anystride.expr.graph import Node, apply, constant, leaf, least, ordered, spread, substituted, total
from anystride.lazy import arithmetic, calculus, display
from anystride.lazy.arithmetic import ZERO, Parts, add, both, divide, modulus, multiply, subtract, turn
from anystride.lazy.ranges import are_equal, swap_axes
from anystride.lazy.variables import MOST_DEPTH, PARAMETER, Source, Variable, floating_type, spaced

_Self = TypeVar("_Self", bound="Expression")

_SMALL = 16  # Integers up to this are part of a formula, which lets it be simplified.


def _number(x: float) -> Node:
    whole = not isinstance(x, float) and isinstance(x, numbers.Integral)
    if whole and -_SMALL <= x <= _SMALL:
        return constant(operator.index(x))  # type: ignore[arg-type]
    return leaf(Variable(Source(1, numbers=(float(x),), whole=whole)), 1)


def _vector(entries: Sequence[Any]) -> Node:
    whole = all(isinstance(n, numbers.Integral) for n in entries)
    return leaf(Variable(Source(len(entries), numbers=tuple(map(float, entries)), whole=whole)), len(entries))


def _integers(name: str, given: Any) -> Shape:
    """From a sequence of integers, or one alone."""
    return tuple([integer(f"an entry of {name}", n) for n in ([given] if is_integer(given) else given)])


def _named(name: str, method: Callable[..., Any]) -> Any:
    method.__name__ = method.__qualname__ = name
    return method


def _unary(name: str, build: Callable[[Node], Node | Parts] | None = None) -> Any:
    """A method that applies a function of a real formula. The default is the primitive of that name."""
    return _named(name, lambda self: self._real(name, build or partial(apply, name)))


def _binary(name: str, build: Callable[[Node, Node], Node] | None = None, broadcasts: bool = True) -> Any:
    return _named(
        name, lambda self, other: self._real(name, build or partial(apply, name), other, broadcasts=broadcasts)
    )


def _differential(name: str, build: Callable[[Node, Node], Node]) -> Any:
    """A method that differentiates a real formula by the variable `var`."""
    return _named(name, lambda self, var: self._real(name, build, var, broadcasts=False))


def _complex(name: str, build: Callable[[Parts], Parts]) -> Any:
    """A method that applies a function of a formula that may be complex."""
    return _named(name, lambda self: self._derived(build(self._parts)))


def _operator(symbol: str, build: Callable[[Parts, Parts], Parts]) -> Callable[[_Self, Any], _Self]:
    return lambda self, other: self._combined(symbol, build, other)


class Expression:
    __array_ufunc__ = None  # so that NumPy leaves `array * lazy` to us
    _parts: Parts
    _sizes: Shape
    """The batch, M and N."""
    ranges: Any = None
    backend: str | None = None

    @staticmethod
    def _converted(x: Any) -> Any:
        """How a front end makes a tensor of its own kind of array."""
        return x

    def __init__(self, x: Any, axis: int | None = None, is_complex: bool = False) -> None:
        x, self._sizes = self._converted(x), (1, 1)
        axis = None if axis is None else integer("axis", axis)
        if axis not in (None, 0, 1, PARAMETER):
            raise ValueError(f"axis is {axis!r}, but 0, 1 or None is expected")
        if isinstance(x, Tensor):
            self._hold(x, axis)
        elif isinstance(x, Expression):
            self._parts, self._sizes, self.ranges, self.backend = x._parts, x._sizes, x.ranges, x.backend
        elif isinstance(x, (float, int, numbers.Real)):  # The built-in types are quicker to test for.
            self._parts = (_number(x),)  # type: ignore[arg-type]
        elif isinstance(x, numbers.Complex):
            self._parts = _number(float(x.real)), _number(float(x.imag))
        elif isinstance(x, tuple) and len(x) == 3 and all(is_integer(n) for n in x):
            position, width, kind = (operator.index(n) for n in x)
            if position < 0 or kind not in (0, 1, PARAMETER):
                raise ValueError(f"a placeholder is {x}, but (position, width, 0 or 1 or 2) is expected")
            self._parts = (leaf(Variable(Source(width, position=position, kind=kind)), width),)
        elif isinstance(x, list) and x and all(isinstance(n, numbers.Real) for n in x):
            self._parts = (_vector(x),)
        elif isinstance(x, list) and x and all(isinstance(n, numbers.Complex) for n in x):
            self._parts = _vector([n.real for n in x]), _vector([n.imag for n in x])
        else:
            raise TypeError(f"x is of type {type(x).__name__}, but a tensor, a number or a list of numbers is expected")
        if is_complex is not False and flag("is_complex", is_complex):
            self._parts = tuple([spread(part, self._parts[0].width) for part in both(self._parts)])

    def _hold(self, x: Tensor, axis: int | None) -> None:
        check_operands({"x": x})
        shape = tuple(x.shape)
        if len(shape) == 2 and axis is None:
            raise ValueError(f"x has shape {shape}, but with two axes, axis=0 for i or axis=1 for j is expected")
        if len(shape) < 2 and axis in (0, 1):
            raise ValueError(f"x has shape {shape}, but with axis={axis}, (length, D) is expected")
        if len(shape) <= 2:
            is_row = len(shape) == 2 and axis == PARAMETER and shape[0] == 1  # which makes no batch
            x = spaced(x[0] if is_row else x, PARAMETER if axis is None else axis)
            shape = tuple(x.shape)
        elif axis is not None and axis != PARAMETER and shape[-2 - axis] != 1:
            raise ValueError(f"x has shape {shape}, but with axis={axis} its axis {-2 - axis} is expected to be 1")
        kind = axis if axis is not None else 0 if shape[-2] == 1 else 1
        source, self._sizes = Source(operator.index(shape[-1]), x, kind=kind), shape[:-1]
        if x.is_complex():
            self._parts = leaf(Variable(source, "real"), source.width), leaf(Variable(source, "imag"), source.width)
        else:
            self._parts = (leaf(Variable(source), source.width),)

    # Shape

    @property
    def _shape(self) -> Shape:
        return (*self._sizes, self.ndim)

    @property
    def shape(self) -> Shape:
        """(..., M, N, D), or (..., M, N) if D is 1."""
        return (*self._sizes, self._parts[0].width) if self._parts[0].width > 1 else self._sizes

    @property
    def ndim(self) -> int:
        """D, as in KeOps. A complex number counts as two."""
        return sum(part.width for part in self._parts)

    @property
    def nbatchdims(self) -> int:
        return len(self._sizes) - 2

    batchdims = property(lambda self: self._sizes[:-2])
    ni, nj = property(lambda self: self._sizes[-2]), property(lambda self: self._sizes[-1])
    is_complex = property(lambda self: len(self._parts) > 1)

    def dim(self) -> int:
        return len(self._sizes) + 1

    @property
    def dtype(self) -> Any:
        """None until the formula holds a tensor."""
        sources = [x.detail.source for x in ordered(self._parts) if x.op == "leaf"]
        tensors = [x.tensor.real for x in sources if x.tensor is not None]
        dtype = floating_type(tensors)
        return torch.promote_types(dtype, torch.complex64) if dtype and len(self._parts) > 1 else dtype

    def __repr__(self) -> str:
        return f"LazyTensor({' + 1j * '.join(display.spelled(self._parts))}, shape={self.shape})"

    def __bool__(self) -> bool:
        raise TypeError("a LazyTensor has no truth value: use ifelse, or reduce it first")

    __hash__ = object.__hash__

    # Combining

    def _combined(self: _Self, name: str, build: Callable[..., Parts], *others: Any, broadcasts: bool = True) -> _Self:
        """The formula that `build` makes of the parts of this one and of the others."""
        if not others:
            return self._derived(build(self._parts))
        operands: list[Expression] = [x if isinstance(x, Expression) else type(self)(x) for x in others]
        sizes, width, ranges, backend = self._sizes, self._parts[0].width, self.ranges, self.backend
        arguments = [self._parts]
        for x in operands:
            wider, own_width = broadcast(sizes, x._sizes), x._parts[0].width
            if wider is None or (broadcasts and width > 1 and own_width not in (1, width)):
                every: list[Expression] = [self, *operands]
                shapes = " and ".join(str((*y._sizes, y._parts[0].width)) for y in every)
                raise ValueError(f"{name} is given the shapes {shapes}, but ones that broadcast are expected")
            if x.ranges is not None and ranges is not None and not are_equal(x.ranges, ranges):
                raise ValueError(f"{name} is given formulas with different ranges, but one set is expected")
            sizes, width = wider, max(width, own_width)
            ranges, backend = x.ranges if ranges is None else ranges, backend or x.backend
            arguments.append(x._parts)
        result = self._derived(build(*arguments))
        result._sizes, result.ranges, result.backend = sizes, ranges, backend
        return result

    def _derived(self: _Self, parts: Parts) -> _Self:
        """A formula with these parts, and with this one's sizes and settings."""
        if len(parts) > 1:
            parts = tuple([spread(part, max(parts[0].width, parts[1].width)) for part in parts])
        if parts[0].depth > MOST_DEPTH or parts[-1].depth > MOST_DEPTH:
            raise ValueError(f"the formula is too deep: at most {MOST_DEPTH} operations in a chain are expected")
        result = object.__new__(type(self))
        result._parts, result._sizes, result.ranges, result.backend = parts, self._sizes, self.ranges, self.backend
        return result

    def _real(self: _Self, name: str, build: Callable[..., Any], *others: Any, broadcasts: bool = True) -> _Self:
        """The same for real formulas. `build` takes a node for each, and gives a node or a complex formula's parts."""

        def on_real_parts(*operands: Parts) -> Parts:
            if max(map(len, operands)) > 1:
                raise TypeError(f"{name} is given a complex formula, but a real one is expected")
            built = build(*[x[0] for x in operands])
            return built if isinstance(built, tuple) else (built,)

        return self._combined(name, on_real_parts, *others, broadcasts=broadcasts)

    def _each_part(self: _Self, build: Callable[[Node], Node]) -> _Self:
        return self._derived(tuple(map(build, self._parts)))

    # Operators

    __add__ = __radd__ = _operator("+", add)
    __mul__ = __rmul__ = _operator("*", multiply)
    __or__ = __ror__ = _operator("|", lambda a, b: tuple(map(total, multiply(a, b))))
    __sub__, __rsub__ = _operator("-", subtract), _operator("-", lambda a, b: subtract(b, a))
    __truediv__, __rtruediv__ = _operator("/", divide), _operator("/", lambda a, b: divide(b, a))
    __neg__ = _complex("-", lambda x: tuple(map(Node.__neg__, x)))
    __abs__ = abs = _complex("abs", lambda x: (modulus(x),))

    def __pow__(self: _Self, other: Any) -> _Self:
        if type(other) is int or isinstance(other, numbers.Real):
            if other in (0.5, -0.5):
                return self._real("**", partial(apply, "sqrt" if other == 0.5 else "rsqrt"))
            if -64 <= float(other) <= 64 and other == int(float(other)):
                return self._derived(arithmetic.power(self._parts, int(float(other))))
        return self._real("**", partial(apply, "pow"), other)

    power, __rpow__ = __pow__, _binary("**", lambda y, x: apply("pow", x, y))
    __lt__, __le__, __eq__ = _binary("less"), _binary("at_most"), _binary("equal")
    __gt__ = _binary(">", lambda a, b: apply("less", b, a))
    __ge__ = _binary(">=", lambda a, b: apply("at_most", b, a))
    __ne__ = _binary("!=", lambda a, b: 1 - apply("equal", a, b))

    # Functions

    log, xlogx, sqrt, rsqrt, floor = map(_unary, ("log", "xlogx", "sqrt", "rsqrt", "floor"))
    sin, cos, asin, acos = map(_unary, ("sin", "cos", "asin", "acos"))
    atan2 = _binary("atan2")
    tanh, sigmoid, erf = map(_unary, ("tanh", "sigmoid", "erf"))
    atan = _unary("atan", lambda x: apply("atan2", x, 1))
    sinxdivx = _unary("sinxdivx", algebra.sinxdivx)
    sinc = _unary("sinc", lambda x: algebra.sinxdivx(x * math.pi))
    sign, step, relu = _unary("sign", functions.sign), _unary("step", algebra.step), _unary("relu", algebra.relu)
    exp, square = _complex("exp", arithmetic.exp), _complex("square", lambda x: multiply(x, x))

    def clamp(self: _Self, other1: Any = None, other2: Any = None, *, min: Any = None, max: Any = None) -> _Self:
        """The bounds have KeOps's names and PyTorch's."""
        low, high = min if other1 is None else other1, max if other2 is None else other2
        # An infinite bound in place of a missing one would make floats of a formula's integers.
        raised = self._real("clamp", lambda x: x) if low is None else self._real("clamp", algebra.at_least, low)
        return raised if high is None else raised._real("clamp", algebra.at_most, high)

    def ifelse(self: _Self, other1: Any, other2: Any) -> _Self:
        """`other1` where this is at least 0, and `other2` elsewhere."""
        return self._real("ifelse", lambda x, a, b: functions.select(algebra.step(x), a, b), other1, other2)

    def mod(self: _Self, modulus: Any, offset: Any = 0) -> _Self:
        """The remainder that lies from `offset` up to `offset + modulus`."""
        return self._real("mod", algebra.mod, modulus, offset)

    def round(self: _Self, other: int = 0, *, decimals: int | None = None) -> _Self:
        """To so many decimal places, with ties to even. The number has KeOps's name and PyTorch's."""
        digits = integer("the number of places", other if decimals is None else decimals)
        if not -30 <= digits <= 30:
            raise ValueError(f"the number of places is {digits}, but one from -30 to 30 is expected")
        return self._real("round", partial(algebra.rounded, digits=digits))

    def bspline(self: _Self, x: Any, k: int = 0) -> _Self:
        """The B-splines of order `k` on these knots, at the scalar `x`."""
        return self._real("bspline", partial(algebra.bspline, order=integer("k", k)), x, broadcasts=False)

    # Along D

    def sqnorm2(self: _Self) -> _Self:
        return self._combined("sqnorm2", lambda x: (total(sum([part * part for part in x[1:]], x[0] * x[0])),))

    def norm2(self: _Self) -> _Self:
        return self.sqnorm2()._real("norm2", partial(apply, "sqrt"))

    def norm(self: _Self, dim: int = -1) -> _Self:
        self._check_last_axis(dim)
        return self.norm2()

    def normalize(self: _Self) -> _Self:
        return self.__mul__(self.sqnorm2()._real("normalize", partial(apply, "rsqrt")))

    def sqdist(self: _Self, other: Any) -> _Self:
        return self.__sub__(other).sqnorm2()

    def weightedsqnorm(self: _Self, other: Any) -> _Self:
        """With weights that are a number, a diagonal of D, or a matrix of D²."""
        return self._real("weightedsqnorm", lambda x, s: algebra.weighted_square_norm(s, x), other, broadcasts=False)

    def weightedsqdist(self: _Self, g: Any, s: Any) -> _Self:
        return self.__sub__(g).weightedsqnorm(s)

    def _along_width(self: _Self, name: str) -> _Self:
        if name == "sum":
            return self._each_part(total)
        if name not in ("min", "max", "argmin", "argmax"):
            raise ValueError(f"{name} is given the last axis, but that of i or of j is expected")
        sign = 1 if name.endswith("min") else -1
        return self._real(name, lambda x: least("argmin", x * sign) if "arg" in name else least("min", x * sign) * sign)

    def _check_last_axis(self, axis: int) -> None:
        if integer("the axis", axis) not in (-1, len(self._sizes)):
            raise ValueError(f"the axis is {axis!r}, but the last, -1 or {len(self._sizes)}, is expected")

    # Structure

    def elem(self: _Self, i: int) -> _Self:
        return self.extract(i, 1)

    def extract(self: _Self, i: int, d: int) -> _Self:
        """`d` entries, from entry `i`."""
        return self._each_part(partial(algebra.extract, start=integer("i", i), count=integer("d", d)))

    def __getitem__(self: _Self, key: Any) -> _Self:
        *leading, last = key if isinstance(key, tuple) and key else (key,)
        whole = all(x is Ellipsis or (isinstance(x, slice) and x == slice(None)) for x in leading)
        if not whole or (leading and len(leading) != len(self._sizes) and Ellipsis not in leading):
            raise IndexError(f"the index is {key!r}, but only the last axis of {self._shape} may be indexed")
        entries = range(self._parts[0].width)
        picked = (
            entries[last] if isinstance(last, slice) else range(entries[integer("the index", last)], len(entries))[:1]
        )
        if not picked or picked.step < 0:
            raise IndexError(
                f"the index is {last!r}, but one that takes some of {len(entries)} entries, in order, is expected"
            )
        return self._each_part(partial(algebra.extract, start=picked.start, count=len(picked), stride=picked.step))

    def one_hot(self: _Self, D: int) -> _Self:
        return self._real("one_hot", partial(algebra.one_hot, width=integer("D", D)))

    def concat(self: _Self, *others: Any) -> _Self:
        def joined(*operands: Parts) -> Parts:
            parts = [[spread(both(x)[n], x[0].width) for x in operands] for n in range(max(map(len, operands)))]
            return tuple([algebra.concat(*pieces) for pieces in parts])

        return self._combined("concat", joined, *others, broadcasts=False)

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[_Self], axis: int = -1) -> _Self:
        if not tuple_of_lt or not isinstance(tuple_of_lt[0], Expression):
            raise TypeError("nothing is given to concatenate, but a sequence of LazyTensors is expected")
        joined = tuple_of_lt[0].concat(*tuple_of_lt[1:])
        joined._check_last_axis(axis)
        return joined

    @staticmethod
    def cat(tuple_of_lt: Sequence[_Self], dim: int = -1) -> _Self:
        return Expression.concatenate(tuple_of_lt, dim)

    matvecmult = _binary("matvecmult", algebra.matvecmult, broadcasts=False)
    vecmatmult = _binary("vecmatmult", algebra.vecmatmult, broadcasts=False)
    tensorprod = _binary("tensorprod", lambda a, b: algebra.kron(a, b, (a.width,), (b.width,)), broadcasts=False)

    def keops_tensordot(
        self: _Self, other: Any, dimfa: Shape, dimfb: Shape, contfa: Shape, contfb: Shape, *permutation: Shape
    ) -> _Self:
        """NumPy's `tensordot` of two vectors that stand for arrays. Axis n of the result moves to `permutation[n]`."""
        named = {"dimfa": dimfa, "dimfb": dimfb, "contfa": contfa, "contfb": contfb}
        a_shape, b_shape, a_summed, b_summed = (_integers(name, x) for name, x in named.items())
        moves = _integers("the permutation", permutation[0]) if permutation else ()
        if len(permutation) > 1 or sorted(moves) != list(range(len(moves))):
            raise ValueError(f"the arguments after contfb are {permutation}, but one permutation is expected")
        order = [moves.index(n) for n in range(len(moves))] if permutation else None
        contract = partial(algebra.tensordot, a_shape=a_shape, b_shape=b_shape, a_summed=a_summed, b_summed=b_summed)
        return self._real("keops_tensordot", lambda a, b: contract(a, b, order=order), other, broadcasts=False)

    def keops_kron(self: _Self, other: Any, dimfself: Shape, dimfother: Shape) -> _Self:
        a_shape, b_shape = _integers("dimfself", dimfself), _integers("dimfother", dimfother)
        return self._real("keops_kron", lambda a, b: algebra.kron(a, b, a_shape, b_shape), other, broadcasts=False)

    def factorize(self: _Self, other: Any) -> _Self:
        """The same formula, since common subexpressions are always shared."""
        return self

    def auto_factorize(self: _Self) -> _Self:
        return self

    def grad(self: _Self, other: Expression, gradin: Any) -> _Self:
        """The formula for the gradient with respect to the variable `other`, given that of this formula."""
        return self._real("grad", calculus.grad, other, gradin, broadcasts=False)

    def diff(self: _Self, other: Expression, diffin: Any) -> _Self:
        """The formula for the derivative when the variable `other` moves along `diffin`."""
        return self._real("diff", calculus.diff, other, diffin, broadcasts=False)

    grad_matrix = _binary("grad_matrix", calculus.grad_matrix, broadcasts=False)
    divergence = _differential("divergence", calculus.divergence)
    laplacian = _differential("laplacian", calculus.laplacian)
    trace_operator = _differential("trace_operator", calculus.trace_operator)
    trace_operator.__doc__ = "The trace of this formula, as a linear map of the variable `var`."

    def t(self: _Self) -> _Self:
        """The same formula with i and j exchanged."""

        def exchanged(x: Node) -> Node:
            return leaf(x.detail._replace(transposed=not x.detail.transposed), x.width)

        result = self._derived(tuple(substituted(self._parts, exchanged)))
        result._sizes = (*self._sizes[:-2], self._sizes[-1], self._sizes[-2])
        result.ranges = swap_axes(self.ranges)
        return result

    T = property(t)

    # Complex numbers

    real = property(_complex("real", lambda z: z[:1]))
    imag = property(_complex("imag", lambda z: (spread(both(z)[1], z[0].width),)))
    conj = _complex("conj", lambda z: (z[0], *map(Node.__neg__, z[1:])))
    angle = _complex("angle", lambda z: (apply("atan2", *both(z)[::-1]),))
    exp1j = _unary("exp1j", turn)
    real2complex = _unary("real2complex", lambda x: (x, ZERO))
    imag2complex = _unary("imag2complex", lambda x: (ZERO, x))
