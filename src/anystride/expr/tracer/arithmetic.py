"""Arithmetic, logic and conversions of traced values, with PyTorch's rules for types."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anystride.expr.graph import Node, apply, constant
from anystride.expr.tracer.values import WIDE, Kind, Traced, any_of, capture_of, type_for, untraceable
from anystride.expr.typed import cast, whole


def lifted(*operands: Any) -> list[Traced]:
    capture = capture_of(operands)
    values = [capture.lift(x) if isinstance(x, Tensor) else x for x in operands]
    beside = max(x.kind for x in values if isinstance(x, Traced))
    return [capture.lift(x, beside) for x in values]


def result_of(node: Node, kind: Kind, operands: list[Traced], bits: int = 0) -> Traced:
    capture = operands[0].capture
    node = capture.rounded(node) if kind is Kind.SINGLE else node
    result = Traced(capture, node, kind, min(bits, WIDE), any_of([x.doubt for x in operands]))
    return _wrapped(result, _integer_type(operands)) if kind is Kind.INTEGER else result


def _integer_type(operands: list[Traced]) -> torch.dtype:
    dtypes = [x.integer for x in operands if x.integer is not None]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.int64


def _wrapped(x: Traced, dtype: torch.dtype) -> Traced:
    """As an integer of this dtype."""
    node, bits, spare = x.node, x.bits, whole(64 - 8 * dtype.itemsize)
    if dtype.itemsize < 8 and (bits >= 8 * dtype.itemsize - 1 or not dtype.is_signed):
        node, bits = apply("shift_right", apply("shift_left", x.as_integer(WIDE), spare), spare), WIDE
        node = (
            node if dtype.is_signed else apply("and", node, apply("shift_left", whole(1), whole(64) - spare) - whole(1))
        )
    return Traced(x.capture, node, Kind.INTEGER, bits, x.doubt, dtype)


def _real_kind(operands: list[Traced]) -> Kind:
    default = Kind.SINGLE if torch.get_default_dtype() == torch.float32 else operands[0].capture.widest
    return kind if (kind := max(x.kind for x in operands)) > Kind.INTEGER else default


def _promoted(operands: list[Traced], bits: int = 0) -> tuple[Kind, list[Node]]:
    kind, bits = max(x.kind for x in operands), max(bits, *[x.bits for x in operands])
    if kind is Kind.BOOL and not bits:
        return kind, [x.node for x in operands]
    if kind <= Kind.INTEGER:
        return Kind.INTEGER, [x.as_integer(bits) for x in operands]
    return kind, [x.as_real(kind) for x in operands]


def arithmetic(op: str, input: Any, other: Any, *, alpha: Any = 1) -> Traced:
    a, b = operands = lifted(input, other if type(alpha) is int and alpha == 1 else other * alpha)
    if a.kind is b.kind is Kind.BOOL and op != "sub":
        return logic("and" if op == "mul" else "or", a, b)
    bits = a.bits + b.bits if op == "mul" else max(a.bits, b.bits) + 1
    kind, nodes = _promoted(operands, bits)
    return result_of(apply(op, *nodes), kind, operands, bits * (kind is Kind.INTEGER))


def comparison(op: str, input: Any, other: Any) -> Traced:
    operands = lifted(input, other)
    return result_of(apply(op, *_promoted(operands, 1)[1]), Kind.BOOL, operands)


def logic(op: str, input: Any, other: Any) -> Traced:
    """One side that is false decides `and`, whatever doubt there is of the other."""
    a, b = operands = lifted(input, other)
    kind, nodes = _promoted(operands)
    if kind > Kind.INTEGER:
        raise TypeError(f"`{op}` is given a floating tensor, but truth values or integers are expected")
    if kind is Kind.INTEGER:
        bits = max(a.bits, b.bits) + 1
        return result_of(apply(op, *_promoted(operands, bits)[1]), kind, operands, bits)
    result = result_of(apply(op, *nodes), kind, operands)
    for x in operands if op != "xor" and result.doubt is not None else ():
        if (a if x is b else b).doubt is not None:
            undecided = any_of([x.doubt, x.node if op == "and" else apply("not", x.node)])
            result.doubt = apply("and", result.doubt, undecided)  # type: ignore[arg-type]
    return result


def truth(input: Any) -> Traced:
    return result_of(input.as_truth(), Kind.BOOL, [input])


def logical(op: str, input: Any, other: Any) -> Traced:
    return logic(op, *map(truth, lifted(input, other)))


def invert(input: Any) -> Any:
    return result_of(apply("not", input.node), Kind.BOOL, [input]) if input.kind is Kind.BOOL else -1 - (input & -1)


def where(condition: Any, input: Any, other: Any) -> Traced:
    capture = capture_of([condition, input, other])
    condition = capture.lift(condition)
    if condition.kind is not Kind.BOOL:
        raise TypeError(f"`where` is given a condition of dtype {condition.dtype}, but bool is expected")
    a, b = lifted(condition, input, other)[1:]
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
        _integer_type([a, b]) if kind is Kind.INTEGER else None,
    )


def extreme(keeps: Callable[[Any, Any], Any], input: Any, other: Any = None, shares: bool = True) -> Traced:
    """NaN on either side is the result. At a tie both sides may share the gradient."""
    if other is None:
        untraceable("a reduction")
    a, b = operands = lifted(input, other)
    chosen = where(keeps(a, b) | comparison("ne", a, a) if a.kind > Kind.INTEGER else keeps(a, b), a, b)
    if not shares or chosen.kind < Kind.REAL:
        return chosen
    return where(a == b, result_of(apply("tie", *_promoted(operands)[1]), chosen.kind, operands), chosen)


def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = capture_of([input, min, max]).lift(input)
    input = input if min is None else extreme(operator.ge, input, min, shares=False)
    return input if max is None else extreme(operator.le, input, max, shares=False)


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
    rest_of_both = Kind.INTEGER, min(bits, WIDE), doubt, _integer_type(operands)
    return Traced(capture, quotient, *rest_of_both), Traced(capture, rest, *rest_of_both)


def divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
    operands = lifted(input, other)
    if rounding_mode not in (None, "floor", "trunc"):
        raise ValueError(f"rounding_mode is {rounding_mode!r}, but None, 'floor' or 'trunc' is expected")
    if rounding_mode and max(x.kind for x in operands) <= Kind.INTEGER:
        return _integer_division(operands, rounding_mode == "floor")[0]
    kind = _real_kind(operands)
    quotient = result_of(apply("div", *[x.as_real(kind) for x in operands]), kind, operands)
    if rounding_mode != "floor":
        return quotient if rounding_mode is None else Traced.call(rounding_mode, quotient)
    return _floored(quotient, *operands)


def _floored(quotient: Any, a: Any, b: Any) -> Traced:
    """The rounded quotient may be a whole number too high."""
    rest = remainder("trunc", a, b)
    return where(b == 0, quotient.floor(), ((a - rest) / b).round() - _is_past(rest, b).long())


def _is_past(rest: Any, divisor: Any) -> Any:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def remainder(mode: str, input: Any, other: Any) -> Any:
    a, b = operands = lifted(input, other)
    if max(a.kind, b.kind) <= Kind.INTEGER:
        return _integer_division(operands, mode == "floor")[1]
    kind, nodes = _promoted(operands)
    rest: Any = result_of(apply("fmod", *nodes), kind, operands)
    return where(_is_past(rest, b), rest + b, rest) if mode == "floor" else rest


def shift(op: str, input: Any, other: Any) -> Any:
    operands = lifted(input, other)
    if max(x.kind for x in operands) > Kind.INTEGER:
        raise TypeError("a shift is given a floating tensor, but integers are expected")
    return result_of(apply(op, *[x.as_integer(WIDE) for x in operands]), Kind.INTEGER, operands, WIDE)


def real_function(formula: Callable[..., Node], *given: Any, precise: bool = False, **named: Any) -> Traced:
    """Single precision is correctly rounded, and so is the dtype computed in if it is `precise`.

    `formula` takes a maker of small constants, and then the arguments.
    """
    operands = lifted(*given, *[named.pop(name) for name in ("input", "other") if name in named])
    if named:
        untraceable(f"the keyword `{next(iter(named))}`", "leave it out")
    kind = _real_kind(operands)
    if kind is Kind.REAL and not precise:
        return result_of(formula(constant, *[x.as_real() for x in operands]), kind, operands)
    wide = formula(lambda n: cast(constant(n), "float64"), *[cast(x.as_real(kind), "float64") for x in operands])
    return result_of(wide if kind is Kind.DOUBLE else cast(wide, "real"), kind, operands)


def power(input: Any, exponent: Any) -> Any:
    if type(exponent) is int and exponent == 2:
        return input * input
    operands: list[Any] = lifted(input, exponent)
    if max(x.kind for x in operands) > Kind.INTEGER:
        return real_function(lambda _, x, n: apply("pow", x, n), *operands)
    base, exponent = (x.long() for x in operands)
    # By squaring. Only 0, 1 and -1 have powers that fit from the 64th on, or negative ones.
    count: Any
    count, product = where((exponent < 0) | (exponent > 63), (exponent & 1) + 62, exponent), base * 0 + 1
    vanishes = (exponent < 0) & (base.abs() != 1)
    for bit in range(6):
        product, base = where(count & (1 << bit) != 0, product * base, product), base * base
    return _wrapped(where(vanishes, 0, product), _integer_type(operands))


def absolute(input: Any) -> Traced:
    op = "magnitude" if input.kind is Kind.INTEGER else "abs"
    return input if input.kind is Kind.BOOL else result_of(apply(op, input.node), input.kind, [input], input.bits)


def rounding(formula: Callable[[Node], Node], input: Any) -> Any:
    return input if input.kind <= Kind.INTEGER else result_of(formula(input.node), input.kind, [input])


def converted(input: Any, *arguments: Any, **keywords: Any) -> Any:
    """A half type counts as float32. Devices change nothing."""
    dtypes = [getattr(x, "dtype", x) for x in (*arguments, *keywords.values())]
    dtype = next((x for x in dtypes if isinstance(x, torch.dtype)), None)
    if not isinstance(input, Traced):
        return input.to(dtype)
    if dtype is None:
        return input
    if dtype.is_complex:
        untraceable(f"a conversion to {dtype}")
    if dtype.is_floating_point:
        kind = input.capture.widest if dtype == torch.float64 else Kind.REAL if input.kind >= Kind.REAL else Kind.SINGLE
        return Traced(input.capture, input.as_real(kind), kind, 0, input.doubt)
    if dtype == torch.bool:
        return truth(input)
    bits = input.bits if input.kind <= Kind.INTEGER else WIDE
    return _wrapped(Traced(input.capture, input.as_integer(bits), Kind.INTEGER, bits, input.doubt), dtype)
