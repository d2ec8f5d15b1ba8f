"""PyTorch's elementwise functions and Python's operators on traced values, by name."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anystride.expr.graph import Node, apply
from anystride.expr.tracer.arithmetic import (
    absolute,
    arithmetic,
    clamp,
    comparison,
    converted,
    divide,
    extreme,
    invert,
    lifted,
    logic,
    logical,
    power,
    real_function,
    remainder,
    result_of,
    rounding,
    shift,
    truth,
    where,
)
from anystride.expr.tracer.values import Indexed, Kind, Traced, capture_of, untraceable


def _full(input: Any, fill_value: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    dtype, capture = dtype or input.dtype, capture_of([input, fill_value])
    if input.ndim:
        untraceable(f"a new tensor of shape {tuple(input.shape)}", "index it down to one element")
    beside = capture.widest if dtype == torch.float64 else Kind.REAL if dtype.is_floating_point else Kind.BOOL
    return converted(capture.lift(fill_value, beside), dtype)


def _new_full(input: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if math.prod([size] if isinstance(size, int) else size) != 1:
        untraceable(f"a new tensor of shape {size}")
    return _full(input, fill_value, **keywords)


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    x = input * beta
    return where(x > threshold, input, x.clamp(max=threshold).exp().log1p() / beta)


def _gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return input * (input * (input * input * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()
    return input * Traced.call("ndtr", input)


def _log2(c: Callable[[float], Node], x: Node) -> Node:
    """Exact at a power of two, which may be the edge of a bucket."""
    y = apply("log", x) / apply("log", c(2))
    return apply(
        "where", apply("eq", x * apply("inverse_binade", x), c(1)), y + apply("detach", apply("round", y) - y), y
    )


def _hypot(c: Callable[[float], Node], x: Node, y: Node) -> Node:
    square = x * x + y * y
    return apply("where", apply("eq", square, c(0)), c(0), apply("sqrt", square))


def _logaddexp(input: Any, other: Any) -> Any:
    operands: list[Any] = lifted(input, other)
    a, b = operands
    distance: Any = where(a == b, 0.0, abs(a - b))
    return extreme(operator.ge, a, b) + (-distance).exp().log1p()


def _nan_to_num(input: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    if input.kind <= Kind.INTEGER:
        return input
    limits = torch.finfo(input.dtype)
    above, below = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return where(input != input, nan, where(input == math.inf, above, where(input == -math.inf, below, input)))


def _embedding(input: Any, weight: Tensor, padding_idx: int | None = None, max_norm: Any = None, **others: Any) -> Any:
    if padding_idx is not None or max_norm is not None or any(others.get(x) for x in ("scale_grad_by_freq", "sparse")):
        untraceable("an embedding with options", "index its weight")
    return Indexed(weight, [input, None])


def _rebuilt(function: Callable[..., Any], *given: Any) -> Any:
    """For the reflected operators."""
    return function(*given[::-1])


_PRIMITIVES = "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "asin", "acos", "atan2", "tanh", "sigmoid", "erf"
_REAL: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(lambda op, _, *x: apply(op, *x), name) for name in _PRIMITIVES},
    "ndtr": lambda _, x: apply("normal_cdf", x),
    "rsqrt": lambda c, x: c(1) / apply("sqrt", x),
    "reciprocal": lambda c, x: c(1) / x,
    "exp2": lambda c, x: apply("pow", c(2), x),
    "log2": _log2,
    "log10": lambda c, x: apply("log", x) / apply("log", c(10)),
    "tan": lambda _, x: apply("sin", x) / apply("cos", x),
    "atan": lambda c, x: apply("atan2", x, c(1)),
    "sinh": lambda c, x: (apply("expm1", x) - apply("expm1", -x)) / c(2),
    "atanh": lambda c, x: (apply("log1p", x) - apply("log1p", -x)) / c(2),
    "cosh": lambda c, x: (apply("exp", x) + apply("exp", -x)) / c(2),
    "hypot": _hypot,
}
_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "floor": lambda x: apply("floor", x),
    "ceil": lambda x: -apply("floor", -x),
    "round": lambda x: apply("round", x),
    "trunc": lambda x: apply("where", apply("lt", x, 0), -apply("floor", -x), apply("floor", x)),
}
_DTYPES = {
    **{"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32},
    **{"double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16},
}
_BINARY: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(arithmetic, name) for name in ("add", "sub", "mul")},
    **{name: functools.partial(logic, name) for name in ("and", "or", "xor")},
    "truediv": divide,
    "floordiv": functools.partial(divide, rounding_mode="floor"),
    "mod": functools.partial(remainder, "floor"),
    "pow": power,
    "lshift": functools.partial(shift, "shift_left"),
    "rshift": functools.partial(shift, "shift_right"),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **{f"r{name}": functools.partial(_rebuilt, function) for name, function in _BINARY.items()},
    **{name: functools.partial(comparison, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda input, other: comparison("lt", other, input),
    "ge": lambda input, other: comparison("le", other, input),
    "neg": lambda input: result_of(
        -(input.node if input.kind else input.as_integer()), max(input.kind, Kind.INTEGER), [input], input.bits
    ),
    "pos": lambda input: input,
    "abs": absolute,
    "invert": invert,
}
_NAMED: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(real_function, formula, precise=name in ("log10", "hypot"))
        for name, formula in _REAL.items()
    },
    **{name: functools.partial(rounding, formula) for name, formula in _ROUNDINGS.items()},
    **{name: functools.partial(converted, dtype=dtype) for name, dtype in _DTYPES.items()},
    **{f"logical_{name}": functools.partial(logical, name) for name in ("and", "or", "xor")},
    "logical_not": lambda input: invert(truth(input)),
    "__getitem__": lambda tensor, index: Indexed(tensor, [None] * tensor.ndim)[index],
    "where": where,
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "own_where": lambda input, condition, other: where(condition, input, other),
    "minimum": functools.partial(extreme, operator.le),
    "maximum": functools.partial(extreme, operator.ge),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda input, max: clamp(input, None, max),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: where(
        input <= min_val, min_val, where(input >= max_val, max_val, input)
    ),
    "elu": lambda input, alpha=1.0: where(input > 0, input, input.clamp(max=0).expm1() * alpha),
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "logaddexp": _logaddexp,
    "nan_to_num": _nan_to_num,
    "embedding": _embedding,
    "fmod": functools.partial(remainder, "trunc"),
    "square": lambda input: input * input,
    "sign": lambda input: converted((input > 0).long() - (input < 0).long(), input.dtype),
    "frac": lambda input: input - input.trunc(),
    "isnan": lambda input: input != input,
    "isinf": lambda input: abs(input) == math.inf,
    "isfinite": lambda input: abs(input) < math.inf,
    "relu": lambda input: where(input <= 0, 0, input),
    "leaky_relu": lambda input, negative_slope=0.01: where(input > 0, input, input * negative_slope),
    "silu": lambda input: input * input.sigmoid(),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input),
    "detach": lambda input: result_of(apply("detach", input.node), input.kind, [input], input.bits),
    "to": converted,
    "full_like": _full,
    "zeros_like": functools.partial(_full, fill_value=0),
    "ones_like": functools.partial(_full, fill_value=1),
    "new_full": _new_full,
    "new_zeros": lambda input, size, **keywords: _new_full(input, size, 0, **keywords),
    "new_ones": lambda input, size, **keywords: _new_full(input, size, 1, **keywords),
}
_ALIASES = {
    "truediv": "div divide true_divide __div__",
    "rtruediv": "__rdiv__",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "sub": "subtract",
    "mul": "multiply",
    "neg": "negative",
    "abs": "absolute",
    "pos": "positive clone contiguous",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "minimum": "min",
    "maximum": "max",
    "clamp": "clip",
    "sigmoid": "expit",
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "atanh")},
    "to": "type type_as",
    "full_like": "new_tensor",
}


def _method(name: str) -> Callable[..., Any]:
    return lambda *operands, **keywords: Traced.call(name, *operands, **keywords)


Traced.functions |= _OPERATORS | _NAMED | {f"__{name}__": function for name, function in _OPERATORS.items()}
Traced.functions |= {alias: Traced.functions[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
_METHODS = {f"__{x}__": x for x in _OPERATORS} | {f"__i{x}__": f"{x}_" for x in _BINARY} | {"where": "own_where"}
for _attribute, _name in _METHODS.items():
    setattr(Traced, _attribute, _method(_name))
