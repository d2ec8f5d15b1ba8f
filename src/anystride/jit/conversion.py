"""Between the type that an operand is stored in and the type that a kernel computes in.

LLVM lowers half-precision casts to library calls wherever the processor lacks an instruction, so those are spelled
out here in integer operations. All rounding is to nearest, ties to even.
"""

import torch

from anystride.jit.function import current
from anystride.jit.values import Value, constant, minimum, where

_RAW = {torch.bool: torch.uint8, torch.int8: torch.uint8, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's, in place


def raw_type(stored: torch.dtype) -> torch.dtype:
    """The type in which a kernel reads and writes the bits of `stored`."""
    return _RAW.get(stored, stored)


def decode(raw: Value, stored: torch.dtype, dtype: torch.dtype) -> Value:
    """The numbers that the bits `raw` stand for, as `dtype`. Truth values become 0 and 1."""
    if stored == torch.bool:
        return where(raw != 0, constant(1, dtype), 0)
    if stored == torch.bfloat16:
        raw = (raw.to(torch.int32) << 16).bits_as(torch.float32)
    elif stored == torch.float16:
        raw = raw.bits_as(stored).to(torch.float32) if current().target.converts_float16 else _from_float16(raw)
    return raw.to(dtype, stored.is_signed)


def encode(value: Value, stored: torch.dtype) -> Value:
    """The bits of `value` rounded to the floating type `stored`."""
    if stored not in _RAW:
        return value.to(stored)
    value = value.to(torch.float32)
    if stored == torch.bfloat16:
        rounded = _shift_rounding(value.bits_as(torch.int32), 16)
        return where(value != value, 0x7FC0, rounded).to(torch.int16)
    return value.to(stored).bits_as(torch.int16) if current().target.converts_float16 else _to_float16(value)


def _shift_rounding(bits: Value, places: int) -> Value:
    return (bits + ((1 << (places - 1)) - 1) + ((bits >> places) & 1)) >> places


def _from_float16(raw: Value) -> Value:
    bits = raw.to(torch.int32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + where(magnitude >= 0x7C00, constant(2 * _REBIAS, torch.int32), _REBIAS)
    subnormal = (magnitude.to(torch.float32) * 2.0**-24).bits_as(torch.int32)
    return (where(magnitude < 0x0400, subnormal, normal) | (bits >> 15 << 31)).bits_as(torch.float32)


def _to_float16(value: Value) -> Value:
    bits = value.bits_as(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    normal = minimum(_shift_rounding(magnitude - _REBIAS, 13), 0x7C00)
    # The last place of 0.5 is worth float16's smallest step, so this addition does the rounding.
    subnormal = (magnitude.bits_as(torch.float32) + 0.5).bits_as(torch.int32) & 0x7FF
    finite = where(magnitude < _REBIAS + (1 << 23), subnormal, normal)
    return (where(value != value, 0x7E00, finite) | (bits >> 31 << 15)).to(torch.int16)
