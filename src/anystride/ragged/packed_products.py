"""Products of ordinary tensors whose components are packed along an axis."""

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.layouts import broadcast
from anystride.core.operands import FLOATING, autocast_type, check_operands, refuse_jit_tracing, result_type
from anystride.core.segments import check_indices, offsets_from_ends, own_offsets
from anystride.ragged.autograd import ABSENT, product
from anystride.ragged.geometry import COMPONENT, UNPACKED, Term

_M, _K, _N = 1, 2, 3
_GROUPED = {
    (2, 3): (_M, ((_M, _K), 0), ((COMPONENT, _K, _N), UNPACKED), ((_M, _N), 0)),
    (3, 2): (_N, ((COMPONENT, _M, _K), UNPACKED), ((_K, _N), 1), ((_M, _N), 1)),
    (2, 2): (_K, ((_M, _K), 1), ((_K, _N), 0), ((COMPONENT, _M, _N), UNPACKED)),
    (3, 3): (None, ((COMPONENT, _M, _K), UNPACKED), ((COMPONENT, _K, _N), UNPACKED), ((COMPONENT, _M, _N), UNPACKED)),
}
"""By the ranks of `a` and `b`: the label that `offs` cuts, and the labels and packed axis of each and of the result."""


def segment_matmul(
    values: Tensor, offsets: Tensor, weights: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """Multiply each segment of rows by its own matrix.

    >>> import anystride, torch
    >>> rows, experts = torch.randn(10, 4), torch.randn(3, 4, 6)
    >>> anystride.ragged.segment_matmul(rows, torch.tensor([0, 3, 3, 10]), experts).shape
    torch.Size([10, 6])

    Args:
        values: (T, K).
        offsets: B + 1 integers. Segment b has the rows from entry b up to entry b + 1.
        weights: (B, K, N).
        bias: (B, N).
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.

    Returns:
        (T, N), contiguous. Rows outside every segment are zeros.
    """
    dtype, backend = _check({"values": values, "weights": weights}, bias, backend)
    if values.ndim != 2:
        raise ValueError(f"values has shape {tuple(values.shape)}, but (T, K) is expected")
    if weights.ndim != 3 or weights.shape[1] != values.shape[1]:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, but (B, K, N) with K = {values.shape[1]} is expected"
        )
    count, _, width = weights.shape
    if bias is not None and tuple(bias.shape) != (count, width):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but (B, N) = {(count, width)} is expected")
    check_indices("offsets", offsets, ("values", values), count + 1)
    table = own_offsets(offsets)
    factors = Term("values", values, (_M, _K), 0, table), Term("weights", weights, (COMPONENT, _K, _N))
    addend, result = Term("bias", bias, (COMPONENT, _N)), Term("the result", None, (_M, _N), 0, table)
    return product(*factors, addend, result, (values.shape[0], width), dtype, backend)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`, with no limits on alignment, layout or floating type.

    >>> import anystride, torch
    >>> rows, experts = torch.randn(10, 5), torch.randn(3, 7, 5)
    >>> anystride.ragged.grouped_mm(rows, experts.mT, offs=torch.tensor([3, 3, 10])).shape
    torch.Size([10, 7])

    `offs` holds the end of each of G groups, and cuts the axis T:

    =========  =========  =========
    a          b          Result
    =========  =========  =========
    (T, K)     (G, K, N)  (T, N)
    (G, M, K)  (K, T)     (M, T)
    (M, T)     (T, N)     (G, M, N)
    (G, M, K)  (G, K, N)  (G, M, N), with no `offs`
    =========  =========  =========

    Args:
        bias: It broadcasts to (G, M, N), with size 1 along an axis that `offs` cuts. Beside rows that are cut, a 2-D
            one is (G, N).
        out_dtype: The result's type, if it is not the operands'.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.
    """
    dtype, backend = _check({"a": a, "b": b}, bias, backend)
    if out_dtype is not None and out_dtype not in FLOATING:
        raise TypeError(f"out_dtype is {out_dtype}, but float32, float64, bfloat16 or float16 is expected")
    a_shape, b_shape = a.shape, b.shape
    form = _GROUPED.get((len(a_shape), len(b_shape)))
    if form is None or a_shape[-1] != b_shape[-2]:
        shapes = f"{tuple(a_shape)} and {tuple(b_shape)}"
        raise ValueError(f"a and b have shapes {shapes}, but 2 or 3 axes each, and equal inner sizes, are expected")
    cut, a_axes, b_axes, result_axes = form
    if (offs is None) != (cut is None):
        raise ValueError(f"offs is {'None' if cut else 'given'}, but it is expected exactly when a or b has 2 axes")
    count, table = b_shape[0] if cut == _M else a_shape[0], None
    if offs is not None:
        check_indices("offs", offs, ("a", a), None if cut == _K else count)
        count, table = offs.shape[0], offsets_from_ends(offs)
    elif b_shape[0] != count:
        raise ValueError(f"b has {b_shape[0]} groups, but a's {count} are expected")

    addend = ABSENT
    if bias is not None:
        each = count, 1 if cut == _M else a_shape[-2], 1 if cut == _N else b_shape[-1]
        spread = bias[:, None] if cut == _M and bias.ndim == 2 else bias
        if broadcast(tuple(spread.shape), each) != each:
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but one that broadcasts to {each} is expected")
        addend = Term("bias", spread, (COMPONENT, _M, _N)[3 - spread.ndim :])
    first = Term("a", a, *a_axes, None if cut == _N else table)
    second = Term("b", b, *b_axes, None if cut == _M else table)
    result = Term("the result", None, *result_axes, None if cut == _K else table)
    shape = (a_shape[-2], b_shape[-1]) if cut in (_M, _N) else (count, a_shape[-2], b_shape[-1])
    return product(first, second, addend, result, shape, out_dtype or dtype, backend)


def _check(factors: dict[str, Tensor], bias: Tensor | None, backend: str | None) -> tuple[torch.dtype, str]:
    refuse_jit_tracing("ragged products")
    device = check_operands(factors if bias is None else {**factors, "bias": bias})
    dtype = result_type({name: x.dtype for name, x in factors.items()}, autocast_type(device.type))
    if bias is not None and bias.dtype not in FLOATING:
        raise TypeError(f"bias has type {bias.dtype}, but a floating one is expected")
    return dtype, backends.choose(backend, device)
