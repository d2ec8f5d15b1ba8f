"""Run-time numbers and vectors, with Python's operators.

A Python number takes the type of the value that it meets, and a scalar that meets a vector fills every lane.
Integers wrap; they compare and divide as signed, and `>>` shifts in zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from llvmlite import ir

from anystride.jit.function import BIT, BYTE, INDEX, INT32, builder, current

TYPES = {
    torch.bool: BIT,
    torch.uint8: BYTE,
    torch.int16: ir.IntType(16),
    torch.int32: INT32,
    torch.int64: INDEX,
    torch.float16: ir.HalfType(),
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
}
_DTYPES = {str(kind): dtype for dtype, kind in TYPES.items()}


def _arithmetic(on_integers: str, on_floats: str = "", *, reflected: bool = False, fuses: bool = True) -> _Operator:
    def apply(self: Value, other: Number) -> Value:
        a, b = unify(other, self) if reflected else unify(self, other)
        if not a.dtype.is_floating_point:
            return Value(getattr(builder(), on_integers)(a.ir, b.ir))
        # Fusing a * b + c is the only liberty taken: masks need infinities, and NaN must propagate.
        return Value(getattr(builder(), on_floats)(a.ir, b.ir, flags=["contract"] * fuses))

    return apply


def _comparison(sign: str) -> _Operator:
    def apply(self: Value, other: Number) -> Value:
        a, b = unify(self, other)
        if not a.dtype.is_floating_point:
            return Value(builder().icmp_signed(sign, a.ir, b.ir))
        compare = builder().fcmp_unordered if sign == "!=" else builder().fcmp_ordered
        return Value(compare(sign, a.ir, b.ir))

    return apply


class Value:
    """A scalar or a vector that exists when the kernel runs."""

    def __init__(self, value: ir.Value) -> None:
        self.ir = value
        vector = isinstance(value.type, ir.VectorType)
        self.lanes: int = value.type.count if vector else 0
        """The number of lanes, 0 for a scalar."""
        self.dtype = _DTYPES[str(value.type.element if vector else value.type)]

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.ir)) if self.dtype.is_floating_point else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == torch.bool else -1)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while the kernel is being written: use `when` or `where`")

    def __index__(self) -> int:
        raise TypeError("a run-time value is no Python integer: use `loop` in place of `range`")

    def __getitem__(self, lane: Index) -> Value:
        return Value(builder().extract_element(self.ir, lift(lane).ir))

    def to(self, dtype: torch.dtype, signed: bool = False) -> Value:
        """Integers count as unsigned unless `signed`. A float must be within the integer's range, and is truncated."""
        if dtype == self.dtype:
            return self
        wider = self.dtype == torch.bool or dtype.itemsize > self.dtype.itemsize
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            cast = builder().fptosi
        elif self.dtype.is_floating_point:
            cast = builder().fpext if wider else builder().fptrunc
        elif dtype.is_floating_point:
            cast = builder().sitofp if signed else builder().uitofp
        else:
            cast = (builder().sext if signed else builder().zext) if wider else builder().trunc
        return Value(cast(self.ir, llvm_type(dtype, self.lanes)))

    def bits_as(self, dtype: torch.dtype) -> Value:
        return Value(builder().bitcast(self.ir, llvm_type(dtype, self.lanes)))

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane."""
        if self.lanes == lanes:
            return self
        empty = llvm_type(self.dtype, lanes)(ir.Undefined)
        first = builder().insert_element(empty, self.ir, INT32(0))
        return Value(builder().shuffle_vector(first, empty, ir.VectorType(INT32, lanes)(None)))


Number: TypeAlias = Value | float
Index: TypeAlias = Value | int
_Operator: TypeAlias = Callable[[Value, Number], Value]


# LLVM fuses an operator's product into a sum in one place and not in the next. These round alike wherever they stand,
# which a value needs if it is computed again in another pass, and compared with what the first pass saved.
rounded_add, rounded_sub, rounded_mul = (_arithmetic(name, f"f{name}", fuses=False) for name in ("add", "sub", "mul"))


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """a · b + c, always fused if the target can, and otherwise never."""
    return intrinsic("fmuladd", a, b, c)


def add_pair_products(total: Value, a: Value, b: Value) -> Value:
    """total + a · b, where a and b hold two numbers for each lane of the total.

    They are int16 if it is an int32. Otherwise they are bfloat16, and subnormal ones are taken for 0.
    """
    if total.dtype == torch.int32:
        halves = [builder().bitcast(x.ir, llvm_type(torch.int16, 2 * total.lanes)) for x in (a, b)]
        return total + Value(current().call("llvm.x86.avx2.pmadd.wd", total.ir.type, halves))
    arguments = [total.ir, *[builder().bitcast(x.ir, llvm_type(torch.int32, total.lanes)) for x in (a, b)]]
    return Value(current().call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, arguments))


def pinned(x: Value) -> Value:
    """The same integer, in a register of its own: LLVM cannot see how it was computed."""
    return Value(builder().asm(ir.FunctionType(INDEX, [INDEX]), "", "=r,0", [x.ir], side_effect=False))


def intrinsic(name: str, *arguments: Value) -> Value:
    """One of LLVM's functions whose arguments and result all have one type."""
    first = arguments[0]
    kind = f"{f'v{first.lanes}' if first.lanes else ''}{TYPES[first.dtype].intrinsic_name}"
    return Value(current().call(f"llvm.{name}.{kind}", first.ir.type, [x.ir for x in arguments]))


def llvm_type(dtype: torch.dtype, lanes: int = 0) -> ir.Type:
    return ir.VectorType(TYPES[dtype], lanes) if lanes else TYPES[dtype]


def lanes_of(dtype: torch.dtype) -> int:
    """How many numbers of this type fill one of the target's registers."""
    return current().target.lanes(dtype)


def constant(number: float, dtype: torch.dtype, lanes: int = 0) -> Value:
    scalar = TYPES[dtype](float(number) if dtype.is_floating_point else int(number))
    return Value(llvm_type(dtype, lanes)([scalar] * lanes) if lanes else scalar)


def lift(x: Number, dtype: torch.dtype | None = None, lanes: int = 0) -> Value:
    """`x` as a value. With no type given, a Python bool is a truth value and an int is a 64-bit index."""
    if isinstance(x, Value):
        if dtype not in (None, x.dtype):
            raise TypeError(f"a {x.dtype} value stands where {dtype} is expected: convert it with `to`")
        return x.splat(lanes) if lanes else x
    if dtype is None and isinstance(x, float):
        raise TypeError(f"nothing gives {x} a type: use `constant`")
    return constant(x, dtype or (torch.bool if isinstance(x, bool) else torch.int64), lanes)


def unify(*numbers: Number, lanes: int = 0) -> list[Value]:
    values = [x for x in numbers if isinstance(x, Value)]
    lanes = max([lanes, *(x.lanes for x in values)])
    return [lift(x, values[0].dtype if values else None, lanes) for x in numbers]


def where(condition: Value, chosen: Number, otherwise: Number) -> Value:
    a, b = unify(chosen, otherwise, lanes=condition.lanes)
    return Value(builder().select(condition.ir, a.ir, b.ir))


def maximum(a: Number, b: Number) -> Value:
    """The larger; `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a > b, a, b)


def minimum(a: Number, b: Number) -> Value:
    """The smaller; `b` if either is NaN."""
    a, b = unify(a, b)
    return where(a < b, a, b)


def clamp(x: Number, low: Number, high: Number) -> Value:
    return minimum(high, maximum(low, x))


def lane_numbers(lanes: int) -> Value:
    """The 32-bit vector 0, 1, 2, ..."""
    return Value(ir.VectorType(INT32, lanes)(list(range(lanes))))


def first_lanes(count: Index, lanes: int) -> Value:
    """True in the first `count` lanes. Any count is allowed."""
    return lane_numbers(lanes) < clamp(count, 0, lanes).to(torch.int32)


def any_lane(truths: Value) -> Value:
    word = ir.IntType(truths.lanes)
    return Value(builder().icmp_unsigned("!=", builder().bitcast(truths.ir, word), word(0)))


def join(scalars: Sequence[Value]) -> Value:
    """A vector of these scalars."""
    vector = llvm_type(scalars[0].dtype, len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.ir, INT32(lane))
    return Value(vector)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """The picked lanes, counting through `a` and then `b`."""
    return Value(builder().shuffle_vector(a.ir, b.ir, ir.VectorType(INT32, len(picks))(list(picks))))
