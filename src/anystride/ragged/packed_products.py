"""Products of ordinary tensors whose components are packed along an axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.allocation import CPU
from anystride.core.layouts import Shape, broadcast
from anystride.core.operands import FLOATING, autocast_type, check_operands, refuse_jit_tracing, result_type
from anystride.core.operators import Tensors, are_plain
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.segments import check_vector, own_offsets
from anystride.ragged.autograd import plan_product, product
from anystride.ragged.geometry import COMPONENT, Term
from anystride.ragged.problem import ABSENT
from anystride.runtime import Program

_M, _K, _N = 1, 2, 3
_CUTS = {(2, 3): _M, (3, 2): _N, (2, 2): _K, (3, 3): None}
"""The label that `offs` cuts, by the ranks of the factors."""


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
    return _segment_matmul((values, weights, offsets, bias), None, backend)


def grouped_mm(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`, with no limits on alignment, layout or floating dtype.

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
        out_dtype: The result's dtype, if it is not the operands'.
        backend: "cpu", "triton" or "reference". The default is set by `use_backend`, or else by the device.
    """
    if out_dtype is not None and out_dtype not in FLOATING:
        raise TypeError(f"out_dtype is {out_dtype}, but float32, float64, bfloat16 or float16 is expected")
    return _grouped_mm((a, b, offs, bias), out_dtype, backend)


def _term(name: str, tensor: Any, labels: Shape, cut: int | None, table: Any) -> Term:
    """A matrix that is packed along the label that is cut, or else a stack of matrices."""
    if cut in labels:
        return Term(name, tensor, labels, labels.index(cut), table)
    return Term(name, tensor, (COMPONENT, *labels))


def _segment_terms(values: Any, weights: Any, offsets: Any, bias: Any) -> tuple[Sequence[Term], Shape]:
    rows, stack = tuple(values.shape), tuple(weights.shape)
    if len(rows) != 2:
        raise ValueError(f"values has shape {rows}, but (T, K) is expected")
    if len(stack) != 3 or stack[1] != rows[1]:
        raise ValueError(f"weights has shape {stack}, but (B, K, N) with K = {rows[1]} is expected")
    count, _, width = stack
    if bias is not None and tuple(bias.shape) != (count, width):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but (B, N) = {(count, width)} is expected")
    check_vector("offsets", offsets, count + 1)
    table = offsets if isinstance(offsets, Buffer) else own_offsets(offsets)
    factors = Term("values", values, (_M, _K), 0, table), Term("weights", weights, (COMPONENT, _K, _N))
    addend, result = Term("bias", bias, (COMPONENT, _N)), Term("the result", None, (_M, _N), 0, table)
    return (*factors, addend, result), (rows[0], width)


def _grouped_terms(a: Any, b: Any, offs: Any, bias: Any) -> tuple[Sequence[Term], Shape]:
    a_shape, b_shape = a.shape, b.shape
    if (len(a_shape), len(b_shape)) not in _CUTS or a_shape[-1] != b_shape[-2]:
        shapes = f"{tuple(a_shape)} and {tuple(b_shape)}"
        raise ValueError(f"a and b have shapes {shapes}, but 2 or 3 axes each, and equal inner sizes, are expected")
    cut = _CUTS[len(a_shape), len(b_shape)]
    if (offs is None) != (cut is None):
        raise ValueError(f"offs is {'None' if cut else 'given'}, but it is expected exactly when a or b has 2 axes")
    count, table = b_shape[0] if cut == _M else a_shape[0], None
    if offs is not None:
        check_vector("offs", offs, None if cut == _K else count)
        count = offs.shape[0]
        table = offs.strided((*offs.strides, 0), 0, (count, 1)) if type(offs) is Buffer else own_offsets(offs[:, None])
    elif b_shape[0] != count:
        raise ValueError(f"b has {b_shape[0]} groups, but a's {count} are expected")

    m, n = a_shape[-2], b_shape[-1]
    factors = _term("a", a, (_M, _K), cut, table), _term("b", b, (_K, _N), cut, table)
    addend = ABSENT if bias is None else _grouped_bias(bias, (count, 1 if cut == _M else m, 1 if cut == _N else n), cut)
    result = _term("the result", None, (_M, _N), cut, table)
    return (*factors, addend, result), (m, n) if cut in (_M, _N) else (count, m, n)


def _grouped_bias(bias: Any, each: Shape, cut: int | None) -> Term:
    shape = tuple(bias.shape)
    by_group = cut == _M and len(shape) == 2
    if broadcast((shape[0], 1, shape[1]) if by_group else shape, each) != each:
        raise ValueError(f"bias has shape {shape}, but one that broadcasts to {each} is expected")
    return Term("bias", bias, (COMPONENT, _N) if by_group else (COMPONENT, _M, _N)[3 - len(shape) :])


class _Options(NamedTuple):
    out_dtype: torch.dtype | None
    autocast: torch.dtype | None
    backend: str


class _Function:
    """Runs a product whose tensors are two factors, the offsets and a bias.

    `fake` checks them, and gives the terms and the result's shape. It also takes a plan's buffers, so that a call
    which needs no gradient is one program, checks included.
    """

    def __init__(self, fake: Callable[..., tuple[Sequence[Term], Shape]], names: Sequence[str], required: int):
        self._fake, self._names, self._required = fake, names, required
        self._program = Program(self._plan, names=names)

    def __call__(self, tensors: Tensors, out_dtype: torch.dtype | None, backend: str | None) -> Tensor:
        plain = are_plain(tensors, self._required)
        device = CPU if plain else self._device(tensors)
        options = _Options(out_dtype, autocast_type("cpu" if plain else device.type), backends.choose(backend, device))
        recorded = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])  # noqa: C419
        if plain and options.backend == "cpu" and not recorded:
            result: Tensor = self._program(tensors, options)
            return result
        dtype = self._result_type(tensors, options)
        return product(*self._fake(*tensors), dtype, options.backend)

    def _plan(self, plan: Plan, tensors: Buffers, options: _Options) -> Buffer:
        dtype = self._result_type(tensors, options)
        return plan_product(plan, *self._fake(*tensors), dtype, options.backend)

    def _device(self, tensors: Tensors) -> torch.device:
        refuse_jit_tracing("ragged products")
        return check_operands({self._names[n]: x for n, x in enumerate(tensors) if n < self._required or x is not None})

    def _result_type(self, tensors: Sequence[Any], options: _Options) -> torch.dtype:
        first, second, _, bias = tensors
        dtype = result_type({self._names[0]: first.dtype, self._names[1]: second.dtype}, options.autocast)
        if bias is not None and bias.dtype not in FLOATING:
            raise TypeError(f"bias has dtype {bias.dtype}, but a floating one is expected")
        return options.out_dtype or dtype


_segment_matmul = _Function(_segment_terms, ("values", "weights", "offsets", "bias"), required=3)
_grouped_mm = _Function(_grouped_terms, ("a", "b", "offs", "bias"), required=2)
