"""PyTorch's elementwise functions and Python's operators, on traced values, with PyTorch's rules for types."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anystride.expr.graph import Node, apply, constant
from anystride.expr.tracer.values import WIDE, Indexed, Kind, Traced, any_of, capture_of, type_for, untraceable
from anystride.expr.typed import cast, whole


def _lifted(*operands: Any) -> list[Traced]:
    capture = capture_of(operands)
    values = [capture.lift(x) if isinstance(x, Tensor) else x for x in operands]
    beside = max(x.kind for x in values if isinstance(x, Traced))
    return [capture.lift(x, beside) for x in values]


def _result(node: Node, kind: Kind, operands: list[Traced], bits: int = 0) -> Traced:
    capture = operands[0].capture
    node = capture.rounded(node) if kind is Kind.SINGLE else node
    return Traced(capture, node, kind, min(bits, WIDE), any_of([x.doubt for x in operands]))


def _real_kind(operands: list[Traced]) -> Kind:
    default = Kind.SINGLE if torch.get_default_dtype() == torch.float32 else Kind.REAL
    return kind if (kind := max(x.kind for x in operands)) > Kind.INTEGER else default


def _promoted(operands: list[Traced], bits: int = 0) -> tuple[Kind, list[Node]]:
    kind, bits = max(x.kind for x in operands), max(bits, *[x.bits for x in operands])
    if kind is Kind.BOOL and not bits:
        return kind, [x.node for x in operands]
    if kind <= Kind.INTEGER:
        return Kind.INTEGER, [x.as_integer(bits) for x in operands]
    return kind, [x.as_real(kind) for x in operands]


def _arithmetic(op: str, input: Any, other: Any, *, alpha: Any = 1) -> Traced:
    a, b = operands = _lifted(input, other if type(alpha) is int and alpha == 1 else other * alpha)
    if a.kind is b.kind is Kind.BOOL and op != "sub":
        return _logic("and" if op == "mul" else "or", a, b)
    bits = a.bits + b.bits if op == "mul" else max(a.bits, b.bits) + 1
    kind, nodes = _promoted(operands, bits)
    return _result(apply(op, *nodes), kind, operands, bits * (kind is Kind.INTEGER))


def _comparison(op: str, input: Any, other: Any) -> Traced:
    operands = _lifted(input, other)
    return _result(apply(op, *_promoted(operands, 1)[1]), Kind.BOOL, operands)


def _logic(op: str, input: Any, other: Any) -> Traced:
    """One side that is false decides `and`, whatever doubt there is of the other."""
    a, b = operands = _lifted(input, other)
    kind, nodes = _promoted(operands)
    if kind > Kind.INTEGER:
        raise TypeError(f"`{op}` is given a floating tensor, but truth values or integers are expected")
    if kind is Kind.INTEGER:
        bits = max(a.bits, b.bits) + 1
        return _result(apply(op, *_promoted(operands, bits)[1]), kind, operands, bits)
    result = _result(apply(op, *nodes), kind, operands)
    for x in operands if op != "xor" and result.doubt is not None else ():
        if (a if x is b else b).doubt is not None:
            undecided = any_of([x.doubt, x.node if op == "and" else apply("not", x.node)])
            result.doubt = apply("and", result.doubt, undecided)  # type: ignore[arg-type]
    return result


def _truth(input: Any) -> Traced:
    return _result(input.as_truth(), Kind.BOOL, [input])


def _logical(op: str, input: Any, other: Any) -> Traced:
    return _logic(op, *map(_truth, _lifted(input, other)))


def _invert(input: Any) -> Any:
    return _result(apply("not", input.node), Kind.BOOL, [input]) if input.kind is Kind.BOOL else -1 - (input & -1)


def _where(condition: Any, input: Any, other: Any) -> Traced:
    capture = capture_of([condition, input, other])
    condition = capture.lift(condition)
    if condition.kind is not Kind.BOOL:
        raise TypeError(f"`where` is given a condition of dtype {condition.dtype}, but bool is expected")
    a, b = _lifted(condition, input, other)[1:]
    kind, nodes = _promoted([a, b])
    doubts = [condition.doubt]
    if a.doubt is not None:
        doubts.append(apply("and", condition.node, a.doubt))
    if b.doubt is not None:
        doubts.append(apply("and", apply("not", condition.node), b.doubt))
    return Traced(
        capture,
        apply("where", condition.node, *nodes),
        kind,
        max(a.bits, b.bits) * (kind is Kind.INTEGER),
        any_of(doubts),
    )


def _extreme(keeps: Callable[[Any, Any], Any], input: Any, other: Any = None) -> Traced:
    """NaN on either side is the result."""
    if other is None:
        untraceable("a reduction")
    a, b = _lifted(input, other)
    return _where(keeps(a, b) | _comparison("ne", a, a) if a.kind > Kind.INTEGER else keeps(a, b), a, b)


_minimum, _maximum = functools.partial(_extreme, operator.le), functools.partial(_extreme, operator.ge)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = capture_of([input, min, max]).lift(input)
    input = input if min is None else _maximum(input, min)
    return input if max is None else _minimum(input, max)


def _integer_division(operands: list[Traced], floors: bool) -> tuple[Traced, Traced]:
    """The quotient and the remainder."""
    bits = max(x.bits for x in operands) + 1
    (a, b), zero, one = _promoted(operands, bits)[1], whole(0, type_for(bits)), whole(1, type_for(bits))
    quotient = apply("quotient", a, b)
    rest = a - quotient * b
    if floors:
        over = apply("and", apply("ne", rest, zero), apply("xor", apply("lt", rest, zero), apply("lt", b, zero)))
        quotient, rest = apply("where", over, quotient - one, quotient), apply("where", over, rest + b, rest)
    capture = operands[0].capture
    capture.faults.append(apply("eq", b, zero))
    doubt = any_of([capture.faults[-1], *[x.doubt for x in operands]])
    bits = min(bits, WIDE)
    return Traced(capture, quotient, Kind.INTEGER, bits, doubt), Traced(capture, rest, Kind.INTEGER, bits, doubt)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
    operands = _lifted(input, other)
    if rounding_mode not in (None, "floor", "trunc"):
        raise ValueError(f"rounding_mode is {rounding_mode!r}, but None, 'floor' or 'trunc' is expected")
    if rounding_mode and max(x.kind for x in operands) <= Kind.INTEGER:
        return _integer_division(operands, rounding_mode == "floor")[0]
    kind = _real_kind(operands)
    quotient = _result(apply("div", *[x.as_real(kind) for x in operands]), kind, operands)
    return quotient if rounding_mode is None else Traced.call(rounding_mode, quotient)


def _remainder(mode: str, input: Any, other: Any) -> Any:
    a, b = operands = _lifted(input, other)
    if max(a.kind, b.kind) <= Kind.INTEGER:
        return _integer_division(operands, mode == "floor")[1]
    return _arithmetic("sub", a, _arithmetic("mul", _divide(a, b, rounding_mode=mode), b))


def _shift(op: Callable[[Any, Any], Any], input: Any, other: Any) -> Any:
    a, b = _lifted(input, other)
    return op(a, _result(apply("power_of_two", b.as_integer(WIDE)), Kind.INTEGER, [b], WIDE))


def _real_function(formula: Callable[..., Node], *given: Any) -> Traced:
    """`formula` takes a maker of small constants, and then the arguments. Single precision is correctly rounded."""
    operands = _lifted(*given)
    kind = _real_kind(operands)
    if kind is Kind.REAL:
        return _result(formula(constant, *[x.as_real() for x in operands]), kind, operands)
    wide = formula(lambda n: cast(constant(n), "float64"), *[cast(x.as_real(kind), "float64") for x in operands])
    return _result(cast(wide, "real"), kind, operands)


def _power(input: Any, exponent: Any) -> Any:
    if type(exponent) is int and exponent == 2:
        return input * input
    operands = _lifted(input, exponent)
    if max(x.kind for x in operands) > Kind.INTEGER:
        return _real_function(lambda _, x, n: apply("pow", x, n), *operands)
    exact = apply("pow", *[cast(x.node, "float64") for x in operands])
    return _result(cast(exact, "int64"), Kind.INTEGER, operands, WIDE)


def _abs(input: Any) -> Traced:
    op = "magnitude" if input.kind is Kind.INTEGER else "abs"
    return input if input.kind is Kind.BOOL else _result(apply(op, input.node), input.kind, [input], input.bits)


def _rounding(formula: Callable[[Node], Node], input: Any) -> Any:
    return input if input.kind <= Kind.INTEGER else _result(formula(input.node), input.kind, [input])


def _to(input: Any, *arguments: Any, **keywords: Any) -> Any:
    """Only the kind of dtype counts. Devices change nothing."""
    dtypes = [getattr(x, "dtype", x) for x in (*arguments, *keywords.values())]
    dtype = next((x for x in dtypes if isinstance(x, torch.dtype)), None)
    if not isinstance(input, Traced):
        return input.to(dtype)
    if dtype is None or (dtype.is_floating_point and input.kind is Kind.REAL):
        return input
    if dtype.is_complex:
        untraceable(f"a conversion to {dtype}")
    if dtype.is_floating_point:
        kind = Kind.REAL if dtype == torch.float64 else Kind.SINGLE
        return Traced(input.capture, input.as_real(kind), kind, 0, input.doubt)
    bits = input.bits if input.kind <= Kind.INTEGER else WIDE
    return _truth(input) if dtype == torch.bool else _result(input.as_integer(bits), Kind.INTEGER, [input], bits)


def _full(input: Any, fill_value: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    dtype = dtype or input.dtype
    return _to(input.capture.lift(fill_value, Kind.REAL if dtype.is_floating_point else Kind.BOOL), dtype)


def _new_full(input: Any, size: Any, fill_value: Any, **keywords: Any) -> Any:
    if math.prod([size] if isinstance(size, int) else size) != 1:
        untraceable(f"a new tensor of shape {size}")
    return _full(input, fill_value, **keywords)


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    x = input * beta
    return _where(x > threshold, input, _minimum(x, threshold).exp().log1p() / beta)


def _gelu(input: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return input * (input * (input * input * 0.044715 + 1) * math.sqrt(8 / math.pi)).sigmoid()
    return input * Traced.call("ndtr", input)


def _rebuilt(function: Callable[..., Any], *given: Any) -> Any:
    """For the reflected operators."""
    return function(*given[::-1])


_REAL: dict[str, Callable[..., Node]] = {
    **{
        name: functools.partial(lambda op, _, *x: apply(op, *x), name)
        for name in ("exp", "log", "sqrt", "sin", "cos", "asin", "acos", "atan2", "tanh", "sigmoid", "erf")
    },
    "ndtr": lambda _, x: apply("normal_cdf", x),
    "rsqrt": lambda c, x: c(1) / apply("sqrt", x),
    "reciprocal": lambda c, x: c(1) / x,
    "exp2": lambda c, x: apply("exp", x * apply("log", c(2))),
    "expm1": lambda c, x: apply("exp", x) - c(1),
    "log2": lambda c, x: apply("log", x) / apply("log", c(2)),
    "log10": lambda c, x: apply("log", x) / apply("log", c(10)),
    "log1p": lambda c, x: apply("log", x + c(1)),
    "tan": lambda _, x: apply("sin", x) / apply("cos", x),
    "atan": lambda c, x: apply("atan2", x, c(1)),
    "sinh": lambda c, x: (apply("exp", x) - apply("exp", -x)) / c(2),
    "cosh": lambda c, x: (apply("exp", x) + apply("exp", -x)) / c(2),
    "hypot": lambda _, x, y: apply("sqrt", x * x + y * y),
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
    **{name: functools.partial(_arithmetic, name) for name in ("add", "sub", "mul")},
    **{name: functools.partial(_logic, name) for name in ("and", "or", "xor")},
    "truediv": _divide,
    "floordiv": functools.partial(_divide, rounding_mode="floor"),
    "mod": functools.partial(_remainder, "floor"),
    "pow": _power,
    "lshift": functools.partial(_shift, operator.mul),
    "rshift": functools.partial(_shift, operator.floordiv),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_BINARY,
    **{f"r{name}": functools.partial(_rebuilt, function) for name, function in _BINARY.items()},
    **{name: functools.partial(_comparison, name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda input, other: _comparison("lt", other, input),
    "ge": lambda input, other: _comparison("le", other, input),
    "neg": lambda input: _result(
        -(input.node if input.kind else input.as_integer()), max(input.kind, Kind.INTEGER), [input], input.bits
    ),
    "pos": lambda input: input,
    "abs": _abs,
    "invert": _invert,
}
_NAMED: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_real_function, formula) for name, formula in _REAL.items()},
    **{name: functools.partial(_rounding, formula) for name, formula in _ROUNDINGS.items()},
    **{name: functools.partial(_to, dtype=dtype) for name, dtype in _DTYPES.items()},
    **{f"logical_{name}": functools.partial(_logical, name) for name in ("and", "or", "xor")},
    "logical_not": lambda input: _invert(_truth(input)),
    "__getitem__": lambda tensor, index: Indexed(tensor, [None] * tensor.ndim)[index],
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "minimum": _minimum,
    "maximum": _maximum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "fmod": functools.partial(_remainder, "trunc"),
    "square": lambda input: input * input,
    "sign": lambda input: _to((input > 0).long() - (input < 0).long(), input.dtype),
    "frac": lambda input: input - input.trunc(),
    "isnan": lambda input: input != input,
    "isinf": lambda input: abs(input) == math.inf,
    "isfinite": lambda input: abs(input) < math.inf,
    "relu": lambda input, inplace=False: _where(input <= 0, 0, input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: _where(input > 0, input, input * negative_slope),
    "silu": lambda input, inplace=False: input * input.sigmoid(),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input),
    "detach": lambda input: _result(apply("detach", input.node), input.kind, [input], input.bits),
    "to": _to,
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
    "to": "type type_as",
    "full_like": "new_tensor",
}


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands)


Traced.functions |= _OPERATORS | _NAMED | {f"__{name}__": function for name, function in _OPERATORS.items()}
Traced.functions |= {alias: Traced.functions[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
for _name, _function in _OPERATORS.items():
    setattr(Traced, f"__{_name}__", _method(_function))
Traced.where = lambda input, condition, other: _where(condition, input, other)  # type: ignore[attr-defined]
