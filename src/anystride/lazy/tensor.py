"""`LazyTensor`, with its reductions, and the three kinds of variable."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anystride.core.layouts import Shape, broadcast
from anystride.core.operands import INTEGERS, compute_type, flag, integer, real_number
from anystride.core.sharding import is_sharded
from anystride.lazy.dispatch import TENSOR_ON_THE_LEFT, dispatch
from anystride.lazy.expression import Expression
from anystride.lazy.reductions import SELECTIONS, Call, Options, check_out, reduction_named
from anystride.lazy.sharded import sharded_reduction
from anystride.lazy.shortcut import short_sum
from anystride.lazy.solve import System
from anystride.lazy.variables import PARAMETER, Bound, Formulas, Source, Variable, bind, given, spaced, spanned

_DEFAULTS = Options()


def _either(axis: Any, dim: Any) -> int | None:
    """The axis that is given under either name. KeOps's default for `axis` is -1, which yields to `dim`."""
    if dim is None:
        return None if axis is None else integer("the axis", axis)
    if axis is not None and integer("axis", axis) not in (-1, integer("dim", dim)):
        raise TypeError(f"axis is {axis} and dim is {dim}, but only one of them is expected")
    return integer("the axis", dim)


def _reduction(name: str) -> Any:
    def method(self: LazyTensor, axis: int | None = None, dim: int | None = None, **keywords: Any) -> Any:
        return self._reduce(name, _either(axis, dim), keywords)

    def with_count(self: LazyTensor, K: int, axis: int | None = None, dim: int | None = None, **keywords: Any) -> Any:
        return self._reduce(name, _either(axis, dim), keywords, keep=K)

    chosen = with_count if "K" in name else method
    chosen.__name__ = name
    return chosen


class LazyTensor(Expression):
    """A formula of shape (..., M, N, D) that is evaluated only inside a reduction, so that it never fills memory.

    >>> import anystride, torch
    >>> x, y, b = torch.randn(1000, 3, requires_grad=True), torch.randn(2000, 3), torch.randn(2000, 1)
    >>> x_i, y_j = anystride.LazyTensor(x[:, None, :]), anystride.LazyTensor(y[None, :, :])
    >>> kernel = (-x_i.sqdist(y_j) / 0.5).exp()
    >>> kernel
    LazyTensor(exp((-sum(square((x0_i - x1_j))) / 0.5)), shape=(1000, 2000))
    >>> (kernel @ b).shape, x_i.sqdist(y_j).argKmin(5, dim=1).shape
    (torch.Size([1000, 1]), torch.Size([1000, 5]))

    Args:
        x: A tensor of (..., M, 1, D), which is indexed by i; of (..., 1, N, D), indexed by j; of (..., M, N, D); of
            (length, D), with `axis`; or a parameter: a tensor of (..., 1, 1, D) or (D,), a number or a list of them.
        axis: 0 for i and 1 for j.
        is_complex: Whether to make a complex formula even of real numbers.

    A reduction takes `dim` or `axis`, counted in (..., M, N, D), and gives a contiguous (..., M or N, D) tensor. `sum`,
    `min`, `max`, `argmin` and `argmax` along the last axis stay lazy. Its keywords are `out`, `ranges`, `backend`,
    `dtype_acc`, `sum_scheme` and `call`. With `call=False`, or with placeholders, it gives a function.
    """

    @staticmethod
    def _returned(x: Any, out: Any = None) -> Any:
        """How a front end makes its own kind of array of a result. With `out`, `x` is its destination, now written."""
        return x

    @staticmethod
    def _destination(out: Any) -> Any:
        """The tensor into which a front end has a result written, when it is given `out`."""
        return out

    sum, min, max, argmin, argmax = map(_reduction, ("sum", "min", "max", "argmin", "argmax"))
    min_argmin, max_argmax = map(_reduction, ("min_argmin", "max_argmax"))
    Kmin, argKmin, Kmin_argKmin = map(_reduction, ("Kmin", "argKmin", "Kmin_argKmin"))

    def logsumexp(self, axis: int | None = None, dim: int | None = None, weight: Any = None, **keywords: Any) -> Any:
        """log Σ weight · exp(self). KeOps also takes the weight as `other`."""
        if (other := keywords.pop("other", None)) is not None:
            if weight is not None:
                raise TypeError("weight and other are both given, but only one of them is expected")
            weight = other
        return self._reduce("logsumexp", _either(axis, dim), keywords, weight)

    def sumsoftmaxweight(self, weight: Any, axis: int | None = None, dim: int | None = None, **keywords: Any) -> Any:
        """Σ weight · exp(self) / Σ exp(self)."""
        if weight is None:
            raise TypeError("weight is None, but a formula is expected")
        return self._reduce("sumsoftmaxweight", _either(axis, dim), keywords, weight)

    sum_reduction, min_reduction, max_reduction, argmin_reduction, argmax_reduction = sum, min, max, argmin, argmax
    min_argmin_reduction, max_argmax_reduction = min_argmin, max_argmax
    Kmin_reduction, argKmin_reduction, Kmin_argKmin_reduction = Kmin, argKmin, Kmin_argKmin
    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight
    __min__, __max__ = min, max

    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """Any reduction, by its name in KeOps. `other` is a weight, and `opt_arg` is K."""
        if is_complex is not None and flag("is_complex", is_complex) != self.is_complex:
            raise ValueError(f"is_complex is {is_complex}, but the formula's, {self.is_complex}, is expected")
        name = reduction_named(reduction_op, other is not None)
        return self._reduce(name, _either(axis, dim), {**keywords, "call": call}, other, opt_arg)

    def dense(self, *, backend: str | None = None) -> Any:
        """Every value, in a tensor of this formula's `shape`. It ignores `ranges`."""
        whole = Deferred(self, "sum", None, {"backend": backend, "ranges": None})()
        return whole if self._parts[0].width > 1 else whole[..., 0]

    def __matmul__(self, v: Any, **keywords: Any) -> Any:
        """The product of this (..., M, N) matrix with a tensor of (..., N, C) or (N,)."""
        v = self._converted(v)
        if not isinstance(v, Tensor):
            raise TypeError(f"v is of type {type(v).__name__}, but a tensor is expected")
        if self._parts[0].width != 1 or v.ndim == 0 or self._sizes[-1] not in (1, v.shape[-2:][0]):
            raise ValueError(
                f"@ is given the shapes {self.shape} and {tuple(v.shape)}, but (..., M, N) and (..., N, C) are expected"
            )
        # A formula has at least one column, so zeros stand in where v has none.
        columns = v[:, None] if v.ndim == 1 else v if v.shape[-1] else v.sum(-1, keepdim=True)
        product, call = self * type(self)(spaced(columns, 1)), _calls(keywords.pop("call", True))
        function = Deferred(product, "sum", 1, keywords, last=() if v.ndim == 1 else (v.shape[-1],))
        return function() if call and not function.placeholders else function

    def __rmatmul__(self, _: Any) -> Any:
        raise TypeError(TENSOR_ON_THE_LEFT)

    def matvec(self, v: Any) -> Any:
        return self.__matmul__(v)

    def rmatvec(self, v: Any) -> Any:
        return self.t().conj().matvec(v)

    def solve(
        self,
        other: Any,
        var: LazyTensor | None = None,
        call: bool = True,
        *,
        alpha: float = 1e-10,
        eps: float = 1e-6,
        max_iterations: int | None = None,
        **keywords: Any,
    ) -> Any:
        """The x for which alpha · x + self @ x = other, by conjugate gradients. It is differentiable.

        Args:
            other: A variable or a formula that varies along i or j only, or a tensor of (..., N, D) or (N,).
            var: A variable in which this formula is linear. The operator is then the sum along its index.
            alpha: The ridge. With it, the operator must be symmetric and positive definite.
            eps: The root mean square of the residual at which to stop. It is scaled down for a small right side.
            max_iterations: After so many it stops with a warning. The default is 10 N + 100.
        """
        call = _calls(call)
        run, placeholders = self._solver(
            other, var, (), dict(keywords, alpha=alpha, eps=eps, max_iterations=max_iterations)
        )
        return run() if call and not placeholders else run

    def _solver(
        self, other: Any, var: LazyTensor | None, declared: Sequence[Source], keywords: dict[str, Any]
    ) -> tuple[Callable[..., Any], list[Source]]:
        """A function that solves, and its placeholders. Those `declared` count even if no formula has them."""
        other, columns = self._converted(other), slice(None)
        vector = isinstance(other, Tensor) and other.ndim == 1
        if isinstance(other, Tensor) and other.ndim:
            if not vector and not other.shape[-1]:  # A formula has at least one column, so zeros stand in.
                other, columns = other.sum(-1, keepdim=True), slice(0)
            if other.dtype in INTEGERS:  # which take the operator's dtype
                other = other.to(super().dtype or torch.get_default_dtype())
            other = spaced(other[:, None] if vector else other, 0)
        target = type(self)(other)
        if len(self._parts) > 1 or len(target._parts) > 1:
            raise TypeError("solve is given a complex formula, but a real one is expected")
        unknown = type(self)((0, target.ndim, 1)) if var is None else var
        variable, formula = unknown._parts[0].detail, self * unknown if var is None else self
        if not isinstance(variable, Variable) or variable.source.kind == PARAMETER or formula.ndim != unknown.ndim:
            raise ValueError("var is expected to be a variable along i or j, of the formula's width")
        source, side = variable.source, variable.source.kind
        matrix, right_side = Formulas(formula._parts), Formulas(target._parts)
        parameters = [x for x in matrix.sources if x is not source]
        placeholders = [x for x in (*declared, *parameters, *right_side.sources) if x.position is not None]
        _solver_settings(**keywords)

        def run(*arguments: Any, **more: Any) -> Any:
            ridge, tolerance, limit, rest = _solver_settings(**keywords | more)
            options, tensors = self._options(rest), self._given(placeholders, arguments)
            if options.out is not None:
                raise TypeError("out is given, but solve has no such keyword")
            wanted = bind(right_side, target._sizes, {x: tensors[x] for x in right_side.sources if x in tensors}, False)
            sizes = spanned(formula._sizes, {x: tensors[x] for x in parameters if x in tensors})
            *batch, length, width = _system_shape(sizes, (*wanted.sizes, target.ndim), source.width)
            like_b = torch.zeros((), dtype=wanted.dtype, device=wanted.leaves[0].device).expand(*batch, length, width)
            bound = bind(matrix, (*batch, length, length), tensors | {source: spaced(like_b, side)}, options.double)
            dtype = compute_type(wanted.dtype)  # In a half dtype the search directions would underflow.
            summed = Call(bound._replace(dtype=dtype), side, options)
            unknowns = [x.source is source for x in bound.variables]

            def apply(x: Tensor, leaves: Sequence[Tensor]) -> Tensor:
                return summed.total(
                    [spaced(x, side) if is_x else y for y, is_x in zip(leaves, [*unknowns, False], strict=False)]
                )

            b = Call(wanted._replace(dtype=dtype), None, options._replace(ranges=())).total().flatten(-3, -2)
            system = System(apply, ridge, tolerance, 10 * length + 100 if limit is None else limit, var is None)
            solution = system.solve(b.expand(*bound.sizes[:-2], -1, -1), bound.leaves).to(wanted.dtype)
            return self._returned(solution[..., 0 if vector else columns])

        return run, placeholders

    def _options(self, keywords: Mapping[str, Any]) -> Options:
        if not keywords and self.ranges is None and self.backend is None:
            return _DEFAULTS
        return Options.of({"ranges": self.ranges, "backend": self.backend, **keywords})

    def _given(self, placeholders: Sequence[Source], arguments: Sequence[Any]) -> dict[Source, Tensor]:
        return given(placeholders, list(map(self._converted, arguments))) if placeholders or arguments else {}

    def _reduce(
        self, name: str, axis: int | None, keywords: dict[str, Any], weight: Any = None, keep: int | None = None
    ) -> Any:
        rank = len(self._sizes) + 1
        position, call = rank - 1 if axis is None else axis, _calls(keywords.pop("call", True))
        if position in (-1, rank - 1):
            if keywords:
                self._check_keywords_along_width(name, keywords)
            return self._along_width(name)
        joined = self if weight is None else self._real(name, lambda f, _: f, weight)
        rank = len(joined._sizes) + 1
        if not -rank <= position < rank or position % rank not in (rank - 3, rank - 2):
            raise ValueError(
                f"the axis is {axis}, but {rank - 3} for i or {rank - 2} for j is expected, in {joined._shape}"
            )
        function = Deferred(joined, name, position % rank - (rank - 3), keywords, weight, keep)
        return function() if call and not function.placeholders else function

    def _check_keywords_along_width(self, name: str, keywords: dict[str, Any]) -> None:
        for key in ("keepdim", "keepdims"):  # Either way the last axis stays in `_shape` and leaves `shape`.
            flag(key, keywords.pop(key, False))
        if self._options(keywords).out is not None:
            raise TypeError(f"out is given, but {name} along the last axis stays lazy")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        return dispatch(cls, function, arguments, keywords or {})


def _calls(call: object) -> bool:
    """KeOps takes None for False."""
    return call is not None and flag("call", call)


def _solver_settings(
    alpha: Any = 1e-10, eps: Any = 1e-6, max_iterations: Any = None, **rest: Any
) -> tuple[float, float, int | None, dict[str, Any]]:
    """The solver's own three keywords, checked, and those that are left for its sums."""
    limit = None if max_iterations is None else integer("max_iterations", max_iterations)
    return real_number("alpha", alpha), abs(real_number("eps", eps)), limit, rest


def _system_shape(operator: Shape, other: Shape, width: int) -> Shape:
    """The solution's (..., N, D), from the operator's (..., N, N) and the right side's (..., N, 1, D) or transpose."""
    if 1 not in other[-3:-1] or other[-1] != width:
        raise ValueError(f"other has shape {other}, but (..., N, 1, {width}) is expected")
    length, (rows, columns) = other[-3] * other[-2], operator[-2:]
    if rows not in (1, length) or columns not in (1, length):
        raise ValueError(
            f"other has {length} {'row' if length == 1 else 'rows'}, but the operator is {rows} × {columns}"
        )
    if (batch := broadcast(operator[:-2], other[:-3])) is None:
        raise ValueError(
            f"other has the batch {other[:-3]}, which does not broadcast with the operator's {operator[:-2]}"
        )
    return (*batch, length, width)


class Deferred:
    """A reduction that waits for its placeholders' tensors. Further keywords may be given with them."""

    def __init__(
        self,
        formula: LazyTensor,
        name: str,
        side: int | None,
        keywords: Mapping[str, Any],
        weight: Any = None,
        keep: int | None = None,
        declared: Sequence[Source] = (),
        last: Shape | None = None,
    ) -> None:
        """`last` is for `@`: its result's sizes after M, which are (C,), with C from 0, or () for a vector."""
        if name != "sum" and len(formula._parts) > 1:
            raise TypeError(f"{name} is given a complex formula, but a real one is expected")
        formula._options(keywords)
        weights = () if weight is None else type(formula)(weight)._parts
        self._formula, self._graph, self._last = formula, Formulas((*formula._parts, *weights)), last
        self._name, self._side, self._keywords = name, side, keywords
        self._keep = integer("K", keep) if "K" in name else 1
        self.placeholders = [x for x in (*declared, *self._graph.sources) if x.position is not None]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        formula, name = self._formula, self._name
        options = formula._options({**self._keywords, **keywords})
        result, out = None if arguments else self._short(options), None
        if result is None:
            bound = bind(self._graph, formula._sizes, formula._given(self.placeholders, arguments), options.double)
            if options.out is not None:
                out = type(formula)._destination(options.out)
                check_out(out, bound, name, self._side, self._keep, self._last)
            if is_sharded(*bound.leaves):
                result = sharded_reduction(self._reduce, bound, options, self._side, name)
            else:
                result = self._reduce(bound, options)
        if self._last == ():
            result = result[..., 0]
        return type(formula)._returned(result if out is None else out.copy_(result), options.out)

    def _short(self, options: Options) -> Any:
        if self._name != "sum" or self._side is None or self._last == (0,) or torch.compiler.is_compiling():
            return None
        if self.placeholders or options.ranges or options.double or options.out is not None:
            return None
        return short_sum(self._graph, self._formula._sizes, self._side, options.backend)

    def _reduce(self, bound: Bound, options: Options) -> Any:
        call, name = Call(bound, self._side, options), self._name
        if name == "sum":
            return call.no_columns() if self._last == (0,) else call.total()
        if name in SELECTIONS:
            return call.selection(name, self._keep)
        return call.log_sum_exp() if name == "logsumexp" else call.softmax_average()


def variable(front: type[LazyTensor], kind: int, x_or_ind: Any, dim: int | None = None) -> LazyTensor:
    if dim is not None:
        return front((integer("the position", x_or_ind), integer("dim", dim), kind))
    x = front._converted(x_or_ind)
    if isinstance(x, Tensor) and x.ndim > 2 and kind != PARAMETER and x.shape[-2 - kind] != 1:
        x = spaced(x, kind)
    return front(x, kind)


Vi, Vj, Pm = (functools.partial(variable, LazyTensor, kind) for kind in (0, 1, PARAMETER))
Vi.__doc__ = "A variable along i: from a tensor of (M, D), or the placeholder `Vi(position, D)`."
Vj.__doc__ = "A variable along j: from a tensor of (N, D), or the placeholder `Vj(position, D)`."
Pm.__doc__ = "A parameter: from a tensor of (D,), a number or a list, or the placeholder `Pm(position, D)`."
