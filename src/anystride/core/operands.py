"""Checks of the arguments that every operator takes, and the rules for their types."""

import functools
import math
import numbers
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, SupportsIndex, TypeVar

import numpy
import torch

from anystride.core.arrays import may_share_memory
from anystride.core.layouts import layout_of, may_overlap
from anystride.core.operators import has_memory, is_jit_tracing

HALF = (torch.bfloat16, torch.float16)
FLOATING = (torch.float32, torch.float64, *HALF)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
REAL = (*FLOATING, *INTEGERS, torch.bool)

_DEEPEST = 1 << 14
SIMPLE = frozenset((type(None), bool, int, float, str, torch.dtype))
_Result = TypeVar("_Result")


def check_operands(operands: Mapping[str, object]) -> torch.device:
    """Require ordinary strided tensors on one device, and return that."""
    device, first = None, ""
    for name, operand in operands.items():
        if not isinstance(operand, torch.Tensor):
            raise TypeError(f"{name} is of type {type(operand).__name__}, but a tensor is expected")
        if operand.is_nested:
            raise TypeError(f"{name} is a nested tensor, but an ordinary strided one is expected")
        if operand.layout != torch.strided:
            raise TypeError(f"{name} has layout {operand.layout}, but torch.strided is expected: use .to_dense()")
        if device is None:
            device, first = operand.device, name
        elif operand.device != device:
            raise ValueError(f"{name} is on {operand.device}, but is expected on {device}, where {first} is")
    assert device is not None
    return device


def refuse_jit_tracing(what: str) -> None:
    """For an operator that takes sizes among its settings, which a trace would freeze."""
    if is_jit_tracing():
        raise RuntimeError(f"torch.jit.trace cannot record anystride's {what}: use torch.export or torch.compile")


def check_writable(name: str, out: torch.Tensor, operands: Mapping[str, torch.Tensor]) -> None:
    """Require that no element of `out` shares memory with another of its own, or with an operand.

    Nothing is checked while compiling: the result is then formed apart, and PyTorch copies it in.
    """
    if torch.compiler.is_compiling():
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name} is an inference tensor, which may be written only in inference mode")
    if not out.is_contiguous() and may_overlap(tuple(out.shape), out.stride()):
        raise ValueError(
            f"{name} has layout {layout_of(out)}, which overlaps itself, but distinct elements are expected"
        )
    if not has_memory(out):
        return
    for other, operand in operands.items():
        if has_memory(operand) and operand.numel() and _share_memory(out, operand):
            raise ValueError(f"{name} overlaps {other}, but is expected to have memory of its own")


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    def array(x: torch.Tensor) -> Any:
        strides = tuple(stride * x.itemsize for stride in x.stride())
        view = {"data": (x.data_ptr(), True), "shape": tuple(x.shape), "strides": strides, "typestr": f"|V{x.itemsize}"}
        return numpy.asarray(types.SimpleNamespace(__array_interface__=view))

    first, second = (a, b) if a.data_ptr() <= b.data_ptr() else (b, a)
    spanned = first.nbytes if first.is_contiguous() else layout_of(first).nbytes_spanned
    if first.data_ptr() + spanned <= second.data_ptr():
        return False
    try:
        return may_share_memory(array(a), array(b))
    except ValueError:  # more axes than NumPy takes
        return True


def real_number(name: str, number: object) -> float:
    """Require a finite number. A one-element tensor will do if no gradient would be lost, as in PyTorch."""
    if type(number) is not float:
        _refuse_traced(name, number)
        constant = isinstance(number, torch.Tensor) and number.numel() == 1 and not number.requires_grad
        if not constant and not isinstance(number, numbers.Real | torch.SymInt | torch.SymFloat):
            raise TypeError(f"{name} is {number!r}, but a number is expected")
        number = float(number)  # type: ignore[arg-type]
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {number}, but a finite number is expected")
    return number


def checked_eps(eps: object) -> float:
    if (small := real_number("eps", eps)) < 0:
        raise ValueError(f"eps is {small}, but a number that is not negative is expected")
    return small


def _refuse_traced(name: str, number: object) -> None:
    if isinstance(number, torch.Tensor):
        refuse_jit_tracing(f"{name} when it is a tensor, or is computed from sizes")


def is_integer(number: object) -> bool:
    """Whether it can stand as an index: an int, a NumPy integer, an integer tensor of one element. No truth value."""
    if isinstance(number, torch.Tensor):
        return number.numel() == 1 and number.dtype in INTEGERS
    if isinstance(number, numpy.ndarray):
        return number.ndim == 0 and number.dtype.kind in "iu"
    return isinstance(number, int | torch.SymInt | SupportsIndex) and not isinstance(number, bool | numpy.bool_)


def integer(name: str, number: Any) -> int:
    if type(number) is int:
        return number
    if not is_integer(number):
        raise TypeError(f"{name} is {number!r}, but an integer is expected")
    return number if isinstance(number, int | torch.SymInt) else operator.index(number)  # type: ignore[return-value]


def flag(name: str, value: object) -> bool:
    """Require a boolean, 0 or 1. Any other number is more likely an argument in the wrong place."""
    if type(value) is bool:
        return value
    if isinstance(value, numpy.bool_ | torch.SymBool):
        return bool(value)
    if not is_integer(value) or integer(name, value) not in (0, 1):
        raise TypeError(f"{name} is {value!r}, but True or False is expected")
    return integer(name, value) == 1


def is_hashable(options: object) -> bool:
    try:
        hash(options)
    except TypeError:
        return False
    return True


def remembered(check: Callable[..., _Result]) -> Callable[..., _Result]:
    """A decorator for a pure function of options. Its answer is kept if all are of simple, immutable types."""
    cached = functools.lru_cache(maxsize=256, typed=True)(check)

    def checked(*options: Any) -> _Result:
        simple = not torch.compiler.is_compiling() and SIMPLE.issuperset(map(type, options))
        return cached(*options) if simple else check(*options)

    return checked


def autocast_type(device_type: str) -> torch.dtype | None:
    """The type that autocast asks for on this kind of device, if it is on."""
    if (device_type == "cpu" or torch.amp.is_autocast_available(device_type)) and torch.is_autocast_enabled(
        device_type
    ):
        return torch.get_autocast_dtype(device_type)
    return None


def without_autocast(device_type: str) -> AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if autocast_type(device_type) else nullcontext()


def result_type(dtypes: Mapping[str, torch.dtype], autocast: torch.dtype | None) -> torch.dtype:
    """The one floating type of these operands. Autocast stands in for all but float64, though nothing is cast."""
    result, first = None, ""
    for name, dtype in dtypes.items():
        if dtype not in FLOATING:
            raise TypeError(f"{name} has dtype {dtype}, but float32, float64, bfloat16 or float16 is expected")
        effective = dtype if autocast is None or dtype == torch.float64 else autocast
        if result is None:
            result, first = effective, name
        elif effective != result:
            raise TypeError(f"{name} has dtype {dtype}, but is expected to match {first}, which has {dtypes[first]}")
    assert result is not None
    return result


def compute_type(result: torch.dtype) -> torch.dtype:
    """Half types are computed and accumulated in float32."""
    return torch.float64 if result == torch.float64 else torch.float32


def upcast(tensors: Sequence[torch.Tensor | None], result: torch.dtype) -> list[Any]:
    """For a reference formula: in the type that such a result is computed in."""
    return [None if x is None else x.to(compute_type(result)) for x in tensors]


def summing_type(x: torch.Tensor) -> torch.dtype:
    """For PyTorch's operators that add terms one after another, such as `index_add`. Apple's GPUs lack float64."""
    return x.dtype if not x.is_floating_point() else torch.float32 if x.is_mps else torch.float64


def deep_sum_type(dtype: torch.dtype, depth: int, device: torch.device) -> torch.dtype:
    """For a matrix product in a reference formula. PyTorch's loses digits over so long a sum in float32."""
    if depth <= _DEEPEST or device.type == "mps" or dtype not in (torch.float32, torch.complex64):
        return dtype
    return torch.complex128 if dtype.is_complex else torch.float64


def cast_bytes(tensors: Sequence[torch.Tensor | None], dtype: torch.dtype) -> int:
    """What it copies to bring these tensors to one type."""
    return sum(x.numel() * dtype.itemsize for x in tensors if x is not None and x.dtype != dtype)
