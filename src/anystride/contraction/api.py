"""The public functions."""

import operator
from collections.abc import Sequence
from typing import Any, TypeVar, overload

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from anystride.contraction import arrays, notation
from anystride.contraction.evaluation import (
    Context,
    Maker,
    Request,
    Schedule,
    contract_pair,
    evaluate,
    evaluate_scaled,
    pair_program,
    scalar_type,
    schedule,
)
from anystride.contraction.explanation import ExplainedPath, explain
from anystride.contraction.network import find_path, path_by_labels
from anystride.core import backends
from anystride.core.arrays import Array, view_or_copy
from anystride.core.layouts import Layout, Shape, dense, layout_of
from anystride.core.operands import autocast_type, check_operands, flag, is_integer
from anystride.core.operators import are_plain
from anystride.core.sharding import is_sharded
from anystride.runtime.program import cached_by_shape

_Operand = TypeVar("_Operand", Tensor, Array)

_NO_COUNTS = bool, float


@overload
def einsum(
    equation: str,
    *operands: _Operand | Sequence[_Operand],
    out: _Operand | None = None,
    alpha: complex | _Operand = 1,
    beta: complex | _Operand = 0,
    optimize: Any = "auto",
    backend: str | None = None,
) -> _Operand: ...


@overload
def einsum(
    equation: Any,
    *operands: Any,
    out: Tensor | Array | None = None,
    alpha: complex | Tensor = 1,
    beta: complex | Tensor = 0,
    optimize: Any = "auto",
    backend: str | None = None,
) -> Any: ...


def einsum(
    equation: Any,
    *operands: Any,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    optimize: Any = "auto",
    backend: str | None = None,
) -> Any:
    """Sum products of tensors over labelled axes, reading and writing each where it lies.

    >>> import anystride, torch
    >>> a, b = torch.ones(5, 3, 4), torch.ones(2, 3)
    >>> anystride.einsum("adb,cd->cba", a, b).shape
    torch.Size([2, 4, 5])
    >>> anystride.einsum("ii", torch.eye(3), out=torch.tensor(10.0), alpha=2, beta=1)
    tensor(16.)

    It takes all that `torch.einsum` takes, and also any Unicode letter, any hashable label in a sublist, and any
    number of labels. Types are promoted as in elementwise operators. If the operands are NumPy arrays, so is the
    result, and types are promoted as in NumPy.

    Args:
        equation: Such as "ij,jk->ik". Or the first operand, if each operand is followed by a list of its labels.
        operands: The tensors or the arrays, or one list of them.
        out: Becomes `beta * out + alpha * result`, and is returned. It may not overlap itself or an operand.
        alpha: A number, or a 0-dimensional tensor, which may need a gradient.
        beta: Likewise. If it is 0, `out` is not read.
        optimize: How to order three or more operands: the name of one of opt_einsum's strategies, a path finder, a
            path such as [(1, 2), (0, 1)], or False for left to right.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        A new contiguous tensor or array, or `out`.
    """
    plain = out is None and type(alpha) is int and type(beta) is int and alpha == 1 and beta == 0
    if plain and len(operands) == 2 and type(equation) is str:
        if isinstance(operands[0], ndarray):
            result = _einsum_of_arrays(operands[0], operands[1], backend, (equation, optimize))
        else:
            result = _einsum_of_pair(list(operands), backend, equation, optimize)
        if result is not None:
            return result
    spelling, tensors = _split(equation, operands)
    if plain:
        return _contracted(_for_einsum, (spelling, optimize), tensors, backend)
    if arrays.has_array(tensors):
        return arrays.contract(_for_einsum, _frozen((spelling, optimize)), tensors, backend, (), out, alpha, beta)
    device = check_operands(_by_name(tensors) if out is None else {**_by_name(tensors), "out": out})
    scalars = [scalar_type("alpha", alpha, device), scalar_type("beta", beta, device)]
    if out is not None and out.is_complex():  # real operands may be added to a complex `out`
        scalars.append(out.dtype)
    # As in PyTorch, autocast leaves a call with `out` alone.
    steps = _schedule(_for_einsum, (spelling, optimize), tensors, backend, tuple(scalars), autocast=out is None)
    return evaluate_scaled(steps, tensors, out, alpha, beta)


def tensordot(a: _Operand, b: _Operand, axes: Any = 2, *, dims: Any = None, backend: str | None = None) -> _Operand:
    """Sum the products of `a` and `b` over pairs of axes. The result has the other axes of `a`, and then of `b`.

    >>> import anystride, torch
    >>> anystride.tensordot(torch.ones(2, 3, 4), torch.ones(4, 5, 2), axes=([0, 2], [2, 0])).shape
    torch.Size([3, 5])

    Args:
        a: A tensor, or a NumPy array.
        b: Another of the same kind, which is also the result's.
        axes: A count, for the last axes of `a` and the first of `b`; or a pair of lists, one for each.
        dims: PyTorch's name for `axes`.
        backend: As for `einsum`.
    """
    if isinstance(axes, _NO_COUNTS) or isinstance(dims, _NO_COUNTS):  # which a cache would take for integers
        raise TypeError(
            f"axes is {axes if dims is None else dims!r}, but a count or a pair of lists of axes is expected"
        )
    if dims is not None:
        if type(axes) is not int or axes != 2:
            raise TypeError(f"axes is {axes!r} and dims is {dims!r}, but only one of them is expected")
        axes = dims
    result: _Operand | None = None
    if isinstance(a, ndarray):
        result = _tensordot_of_arrays(a, b, backend, axes)
        if result is None:  # perhaps only because the axes are lists
            result = _tensordot_of_arrays(a, b, backend, _frozen(axes))
    if result is None:
        result = _contracted(_for_tensordot, axes, (a, b), backend)
    return result


def transpose(a: _Operand, axes: Sequence[int] | None = None) -> _Operand:
    """A view of a tensor or an array with the axes in this order, by default reversed, as in NumPy.

    >>> import anystride, torch
    >>> anystride.transpose(torch.ones(2, 3, 4)).shape
    torch.Size([4, 3, 2])
    """
    if isinstance(a, arrays.KINDS):
        try:
            return numpy.asanyarray(a).transpose(axes)
        except (TypeError, ValueError):  # which are raised again below, in our words
            pass
    else:
        check_operands({"a": a})
    order = tuple(range(a.ndim))[::-1] if axes is None else _frozen(axes)
    if not isinstance(order, tuple | range) or not all(map(is_integer, order)):
        raise TypeError(f"axes is {axes!r}, but a list of axes is expected")
    if sorted([axis + a.ndim if axis < 0 else axis for axis in order]) != list(range(a.ndim)):
        raise ValueError(f"axes is {axes!r}, but a permutation of the axes of shape {tuple(a.shape)} is expected")
    return a.permute(tuple(order)) if isinstance(a, Tensor) else numpy.asanyarray(a).transpose(order)


def ncon(
    tensors: Sequence[_Operand],
    labels: Sequence[Sequence[int]],
    conj: Sequence[bool] | None = None,
    order: Sequence[int] | None = None,
    output: Sequence[int] | None = None,
    backend: str | None = None,
) -> _Operand:
    """Contract a network whose axes are labelled with integers: positive ones are summed, and negative ones remain.

    >>> import anystride, torch
    >>> anystride.ncon([torch.ones(2, 3), torch.ones(3, 4)], [[-2, 1], [1, -1]]).shape
    torch.Size([4, 2])

    Args:
        tensors: The network's tensors, or NumPy arrays.
        labels: A list for each tensor. Each positive label appears twice, and each negative one once.
        conj: For each tensor, whether to conjugate it. Nothing is copied for that.
        order: The positive labels, in the order in which to sum them. The default is rising.
        output: The negative labels, in the order of the result's axes. The default is -1, -2, ...
        backend: As for `einsum`.
    """
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"tensors is of type {type(tensors).__name__}, but a list of tensors is expected")
    operands: Sequence[Any] = tensors
    result: Any
    if arrays.has_array(operands):
        flags = () if conj is None else _conjugations(conj, len(operands))
        result = arrays.contract(_for_ncon, _frozen((labels, order, output)), operands, backend, flags)
    else:
        steps = _schedule(_for_ncon, (labels, order, output), operands, backend)
        if conj is not None:
            flags = _conjugations(conj, len(operands))
            operands = [x.conj() if chosen else x for x, chosen in zip(operands, flags, strict=True)]
        result = evaluate(steps, operands)
    return result  # type: ignore[no-any-return]


def _conjugations(conj: Any, count: int) -> Sequence[bool]:
    conj = _frozen(conj)
    if not isinstance(conj, tuple) or len(conj) != count or any(x not in (0, 1) for x in conj):
        raise ValueError(
            f"conj is {conj!r}, but a list of {count} truth values is expected. "
            "For the order in which to sum the labels, use order="
        )
    return [flag("an entry of conj", chosen) for chosen in conj]


def contract_path(equation: Any, *operands_or_shapes: Any, optimize: Any = "auto") -> ExplainedPath:
    """Print the order, cost and route of each step that `einsum` would take, and compute nothing.

    >>> import anystride
    >>> path = anystride.contract_path("ij,jk,k->i", (100, 200), (200, 300), (300,))
    step  equation  multiply-adds  result  route
    1     jk,k->j          60,000  (200,)  matrix product
    2     ij,j->i          20,000  (100,)  matrix product
    all                    80,000
    >>> path
    [(1, 2), (0, 1)]

    A shape stands for a contiguous float32 tensor.

    Returns:
        The path, as a list that `einsum` takes for `optimize`. Its `str` is what was printed.
    """
    lone_shape = len(operands_or_shapes) == 1 and _is_shape(operands_or_shapes[0])
    spelling, given = _split(equation, (operands_or_shapes,) if lone_shape else operands_or_shapes)
    layouts = [_layout(f"operand {position}", x) for position, x in enumerate(given)]
    shapes = [layout.shape for layout in layouts]
    network = _network(_frozen(spelling), shapes)
    explained = explain(network, find_path(network, network.sizes(shapes), _frozen(optimize)), layouts)
    print(explained)
    return explained


def _layout(name: str, x: Any) -> Layout:
    if isinstance(x, arrays.KINDS):
        (array,) = arrays.checked({name: x})
        x = view_or_copy(array, numpy.dtype(numpy.int64)).tensor
    if isinstance(x, Tensor):
        return layout_of(x)
    if not _is_shape(x):
        raise TypeError(f"{name} is {x!r}, but a tensor or a shape is expected")
    return dense(tuple(map(operator.index, x)), torch.float32)


def _is_shape(x: object) -> bool:
    return isinstance(x, list | tuple) and all(is_integer(size) and operator.index(size) >= 0 for size in x)


def _split(equation: Any, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The equation or the sublists, and the operands."""
    if isinstance(equation, str):
        return equation, operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not operands or any(isinstance(x, Tensor) for x in (*operands[::2], operands[-1])):
        raise TypeError(
            f"equation is of type {type(equation).__name__}, but a string, or labels after each operand, is expected"
        )
    return (operands[::2], operands[-1] if len(operands) % 2 == 0 else None), (equation, *operands[1:-1:2])


def _network(spelling: Any, shapes: Sequence[tuple[int, ...]]) -> notation.Network:
    sublists, result = notation.parse(spelling) if isinstance(spelling, str) else spelling
    return notation.from_sublists(sublists, result, shapes)


def _for_einsum(options: tuple[Any, Context], shapes: Sequence[Shape]) -> Schedule:
    (spelling, optimize), context = options
    network = _network(spelling, shapes)
    return schedule(network, find_path(network, network.sizes(shapes), optimize), shapes, context)


_einsum_of_pair = pair_program.shortcut(lambda autocast, *arguments: Request(_for_einsum, arguments, autocast))
_einsum_of_arrays = arrays.pair_shortcut(_for_einsum)


def _for_tensordot(options: tuple[Any, Context], shapes: Sequence[Shape]) -> Schedule:
    axes, context = options
    network = notation.from_axes(axes, *shapes)
    network.sizes(shapes)
    return schedule(network, ((0, 1),), shapes, context)


_tensordot_of_arrays = arrays.pair_shortcut(_for_tensordot)


def _for_ncon(options: tuple[Any, Context], shapes: Sequence[Shape]) -> Schedule:
    (labels, order, output), context = options
    network, summed = notation.from_ncon(labels, order, output, shapes)
    network.sizes(shapes)
    return schedule(network, path_by_labels(network, summed), shapes, context)


def _by_name(tensors: Sequence[Any]) -> dict[str, Any]:
    if not tensors:
        raise ValueError("no operand is given, but at least one is expected")
    return {f"operand {position}": x for position, x in enumerate(tensors)}


def _schedule(
    make: Maker,
    arguments: Any,
    tensors: Sequence[Any],
    backend: str | None,
    scalars: tuple[torch.dtype, ...] = (),
    autocast: bool = True,
) -> Schedule:
    """Check a call and order its steps."""
    device = check_operands(_by_name(tensors))
    dtypes = tuple([x.dtype for x in tensors])
    cast = autocast_type(device.type) if autocast else None
    context = Context(dtypes, device, backends.named(backend), cast, scalars, is_sharded(*tensors))
    return cached_by_shape(make, (_frozen(arguments), context), [tuple(x.shape) for x in tensors])


def _contracted(make: Maker, arguments: Any, tensors: Sequence[Any], backend: str | None) -> Any:
    if len(tensors) == 2 and backends.named(backend) in (None, "cpu") and are_plain(tensors, 2):
        result = contract_pair(make, _frozen(arguments), tensors)
        if result is not None:
            return result
    if arrays.has_array(tensors):
        return arrays.contract(make, _frozen(arguments), tensors, backend)
    return evaluate(_schedule(make, arguments, tensors, backend), tensors)


def _frozen(x: Any) -> Any:
    """With ints for all integers, and tuples for lists and arrays, which could change after they are remembered."""
    if isinstance(x, list | tuple):
        return tuple([y if type(y) in (str, int) else _frozen(y) for y in x])
    if isinstance(x, Tensor | numpy.ndarray | numpy.generic):
        return _frozen(x.tolist())
    return operator.index(x) if is_integer(x) else x
