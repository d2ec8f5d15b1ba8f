"""The type of a contraction's result."""

from collections.abc import Sequence

import torch

from anystride.core.layouts import Shape
from anystride.core.operands import FLOATING

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COMPLEX = (torch.complex64, torch.complex128)


def category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def promoted(operands: Sequence[tuple[Shape, torch.dtype]], scalars: Sequence[torch.dtype]) -> torch.dtype:
    """As PyTorch's elementwise operators promote: 0-dimensional operands, and then `scalars`, count only if they are
    of a higher category. A complex result is at least complex64."""
    for position, (_, dtype) in enumerate(operands):
        if dtype not in (*FLOATING, *_COMPLEX, *_INTEGERS):
            raise TypeError(
                f"operand {position} has dtype {dtype}, but float32, float64, bfloat16, float16, complex64, "
                "complex128, bool, uint8 or a signed integer type is expected"
            )
    tiers = [dtype for shape, dtype in operands if shape], [dtype for shape, dtype in operands if not shape], scalars
    result = None
    for tier in tiers:
        widest = None
        for dtype in tier:
            widest = dtype if widest is None else torch.promote_types(widest, dtype)
        if widest is not None and (result is None or category(widest) > category(result)):
            result = with_parts_of(result, True) if result is not None and result.is_floating_point else widest
    assert result is not None
    return result


def with_parts_of(dtype: torch.dtype, complex_: bool) -> torch.dtype:
    """The real or complex type that accumulates as precisely as this one is computed."""
    double = dtype in (torch.float64, torch.complex128)
    return _COMPLEX[double] if complex_ else torch.float64 if double else torch.float32
