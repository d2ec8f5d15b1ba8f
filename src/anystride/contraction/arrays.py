"""The front end for NumPy: contractions that take arrays and give arrays.

Nothing in PyTorch follows an array, so the steps go straight to the kernels, and autocast does not apply.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from anystride.contraction import programs, reference
from anystride.contraction.evaluation import Context, Maker, Request, as_number, only_step
from anystride.contraction.problem import OPERANDS, Settings, label_sizes
from anystride.contraction.promotion import category
from anystride.core import backends, internals, tracing
from anystride.core.allocation import CPU, allocate
from anystride.core.arrays import DTYPES, Array, Viewed, check_writeable, may_share_memory, view, view_or_copy
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.runtime.program import Program, cached_by_shape

KINDS = ndarray, numpy.generic
_Parameters = ParamSpec("_Parameters")
_INT64 = numpy.dtype(numpy.int64)
_THREADED_WORK = 1 << 24
"""Below this, about half a millisecond, a pair takes one thread. In a NumPy program BLAS's idle threads spin on the
other cores, and waiting for one of those can take longer than the whole call."""
_ELEMENT_WORK = 16


def has_array(operands: Sequence[Any]) -> bool:
    return any(isinstance(x, KINDS) for x in operands)


def _plan_pair(plan: Plan, operands: Buffers, request: Request) -> Buffer | None:
    first, second = (x.dtype for x in operands if x)
    if category(first) < 2 or category(second) < 2:  # Only for inexact dtypes is PyTorch's table also NumPy's.
        return None
    settings = only_step(plan, operands, request, torch.promote_types(first, second))
    if settings is None:
        return None
    if _work(operands, settings) < _THREADED_WORK:
        plan.threads = 1
    return programs.plan_fresh(plan, operands, settings)


def _work(operands: Buffers, settings: Settings) -> int:
    """In real multiply-adds, with the time that it takes to move each element."""
    shapes = [x.shape for x in operands if x]
    sizes = label_sizes(list(zip((settings.first, settings.second), shapes, strict=True)))
    elements, parts = sum(map(math.prod, (*shapes, settings.shape))), 1 + settings.dtype.is_complex
    return math.prod(sizes.values()) * parts**2 + _ELEMENT_WORK * elements * parts


_pair_program = Program(_plan_pair)


def pair_shortcut(make: Maker) -> Callable[[Array, Any, object, object], Array | None]:
    """A function of two arrays, the back end and `make`'s arguments, for the many small calls of a tensor network.

    Machine code reads the arrays. It gives None unless kernels can take both as they lie, in just one step.
    """

    def request(arguments: object) -> Request:
        if not _is_labels(arguments):  # A cache would take (1.0,) for (1,), and keep its error.
            raise TypeError
        return Request(make, arguments, None)

    short = _pair_program.array_shortcut(request)

    def contract_pair(a: Array, b: Any, backend: object, arguments: object) -> Array | None:
        if type(a) is not ndarray or type(b) is not ndarray:  # quimb, for one, has a subclass
            if not isinstance(b, ndarray) or _is_masked(a) or _is_masked(b):
                return None
            a, b = numpy.asarray(a), numpy.asarray(b)
        is_watched = internals.in_func_transform() or internals.in_dispatch_mode()
        result: Tensor | None = None if is_watched else short([a, b], backend, arguments)
        if result is None:
            return None
        if tracing.active:
            _record("cpu", [view_or_copy(x, x.dtype) for x in (a, b)])
        return result.numpy()

    return contract_pair


def _is_labels(x: object) -> bool:
    return all(map(_is_labels, x)) if type(x) is tuple else x is None or type(x) in (int, str)


def _unseen(function: Callable[_Parameters, Array]) -> Callable[_Parameters, Array]:
    """Hide a call from the compiler, `torch.func` and dispatch modes, whose tensors have no memory."""

    @functools.wraps(function)
    def hidden(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Array:
        if torch.compiler.is_dynamo_compiling():
            result: Array = torch.compiler.disable(hidden)(*arguments, **keywords)
            return result
        with internals.outside_func_transforms(), internals.outside_dispatch_modes():
            return function(*arguments, **keywords)

    return hidden


@_unseen
def contract(
    make: Maker,
    arguments: Any,
    operands: Sequence[Any],
    backend: str | None,
    conj: Sequence[bool] = (),
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
) -> Array:
    """beta · out + alpha · the contraction, for operands of any layout and dtype."""
    arrays = checked({f"operand {position}": x for position, x in enumerate(operands)})
    alpha, beta = _scalar("alpha", alpha), _scalar("beta", beta)
    if out is not None:
        _check_writable(out, arrays)
    elif beta != 0:
        raise ValueError(f"beta is {beta!r}, but with no out to multiply, 0 is expected")
    dtype = _result_type(arrays, out, alpha, beta)
    computed = dtype if dtype in DTYPES else _INT64  # Wide unsigned integers wrap round as it does.

    views = [view_or_copy(x, computed) for x in arrays]
    for position in itertools.compress(range(len(conj)), conj):
        views[position] = views[position]._replace(tensor=views[position].tensor.conj())
    dtypes = tuple([x.tensor.dtype for x in views])
    context = Context(dtypes, CPU, backends.named(backend), None, (), result=DTYPES[computed])
    *steps, (last, settings) = cached_by_shape(make, (arguments, context), [x.shape for x in arrays])
    if out is not None:
        _check_fits(out, settings.shape, dtype)

    held = dict(enumerate(views))
    for number, (taken, own_settings) in enumerate(steps, len(views)):
        held[number] = Viewed(_step([held.pop(n) for n in taken], own_settings))
    factors, settings = [held[n] for n in last], settings._replace(alpha=alpha)
    if out is None:
        return _step(factors, settings).numpy().astype(dtype, copy=False)
    target = view(out) if settings.backend == "cpu" else None
    if target is not None:
        _step(factors, settings, target, beta)
    else:
        result = _step(factors, settings).numpy().astype(dtype, copy=False)
        out[...] = result + numpy.asarray(beta).astype(dtype) * out if beta else result
    return out  # type: ignore[no-any-return]


def _step(operands: Sequence[Viewed], settings: Settings, out: Viewed | None = None, beta: complex = 0) -> Tensor:
    if settings.backend != "cpu":  # Only our CPU kernels take negative strides.
        operands = [x.resolved() for x in operands]
    cast = 0
    if settings.backend == "reference":
        result, cast = reference.contract([x.tensor for x in operands], settings)
    else:
        target, absent = out or Viewed(allocate(settings.layout)), 2 - len(operands)
        tensors = *[x.tensor for x in operands], *[None] * absent
        backwards = *[x.reversed for x in operands], *[()] * absent, target.reversed
        result = programs.contract_into(tensors, settings, target.tensor, beta, backwards if any(backwards) else ())
    if tracing.active:
        _record(settings.backend, operands, out, cast)
    return result


def _record(backend: str, operands: Sequence[Viewed], out: Viewed | None = None, cast: int = 0) -> None:
    named = dict(zip(OPERANDS, operands, strict=False)) | ({"out": out} if out else {})
    layouts = {name: x.layout for name, x in named.items()}
    tracing.add(tracing.Record("contraction", backend, cast + sum(x.copied for x in operands), layouts))


def checked(operands: Mapping[str, Any]) -> list[Array]:
    """As plain arrays. At least one is NumPy's, and Python's numbers may stand beside it."""
    for name, x in operands.items():
        if not isinstance(x, (*KINDS, int, float, complex)):
            other = next(other for other, y in operands.items() if isinstance(y, KINDS))
            advice = ": convert one with torch.from_numpy or Tensor.numpy" * isinstance(x, Tensor)
            raise TypeError(
                f"{name} is of type {type(x).__name__}, but a NumPy array is expected, as {other} is{advice}"
            )
        _check_values(name, x)
    return [numpy.asarray(x) for x in operands.values()]


def _is_masked(x: object) -> bool:
    return type(x) is not ndarray and isinstance(x, numpy.ma.MaskedArray)  # The first test saves importing `numpy.ma`.


def _check_values(name: str, x: Any) -> None:
    if _is_masked(x):
        raise TypeError(f"{name} is a masked array, but a plain one is expected: use .filled(0)")
    dtype = numpy.asarray(x).dtype
    if dtype not in DTYPES and dtype.kind != "u" and (dtype.isnative or dtype.newbyteorder("=") not in DTYPES):
        raise TypeError(
            f"{name} has dtype {dtype}, but float16, float32, float64, complex64, complex128, bool or an integer "
            "type is expected"
        )


def _scalar(name: str, scalar: Any) -> complex:
    number = scalar.item() if isinstance(scalar, KINDS) and scalar.ndim == 0 else scalar
    if not isinstance(number, numbers.Complex):
        raise TypeError(f"{name} is {scalar!r}, but with NumPy operands a number is expected")
    return as_number(number)


def _result_type(arrays: Sequence[Array], out: Array | None, alpha: complex, beta: complex) -> numpy.dtype[Any]:
    """As in NumPy 2, where a 0-dimensional array counts in full, and a Python number only by its kind."""
    dtype = functools.reduce(numpy.promote_types, [x.dtype for x in arrays]).newbyteorder("=")
    scalars = alpha, beta or 0
    if complex in map(type, scalars) or (out is not None and out.dtype.kind == "c"):
        return numpy.promote_types(dtype, numpy.complex64 if dtype.kind in "fc" else numpy.complex128)
    if float in map(type, scalars) and dtype.kind not in "fc":
        return numpy.dtype(numpy.float64)
    return _INT64 if dtype.kind == "b" and any(x not in (0, 1) for x in scalars) else dtype


def _check_writable(out: Any, operands: Sequence[Array]) -> None:
    if not isinstance(out, ndarray):
        raise TypeError(f"out is of type {type(out).__name__}, but a NumPy array is expected, as the operands are")
    _check_values("out", out)
    check_writeable(out)
    for position, x in enumerate(operands):
        if may_share_memory(out, x):
            raise ValueError(f"out overlaps operand {position}, but is expected to have memory of its own")


def _check_fits(out: Array, shape: tuple[int, ...], dtype: numpy.dtype[Any]) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result's, {shape}, is expected")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result's, {dtype}, is expected")
