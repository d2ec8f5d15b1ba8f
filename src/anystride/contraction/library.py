"""Handing a plain matrix product to PyTorch's own, which is tuned for each device, where that copies nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from anystride.contraction.axes import FIRST, RESULT, SECOND, Problem
from anystride.core.operands import without_autocast
from anystride.core.plan import Buffer

NAME = "torch.mm"


class Matrices(NamedTuple):
    first: Buffer
    second: Buffer
    result: Buffer
    mirrored: bool
    """Whether the conjugate of the whole equation is computed, and the result then conjugated where it lies."""


def gemm(a: Tensor, b: Tensor, c: Tensor, mirrored: bool, factors: Sequence[float]) -> None:
    alpha, beta = (complex(real, imaginary) if imaginary else real for real, imaginary in (factors[:2], factors[2:]))
    with without_autocast(c.device.type):
        if mirrored:
            a, b, alpha, beta = a.conj(), b.conj(), alpha.conjugate(), beta.conjugate()
            if beta:
                c.conj_physical_()
        (c.addmm_ if c.ndim == 2 else c.baddbmm_)(a, b, beta=beta, alpha=alpha)
        if mirrored:
            c.conj_physical_()


def takes(alpha: complex, beta: complex) -> bool:
    """Whether BLAS treats these as the kernel does. It skips the product if alpha is 0, and refuses vast numbers."""
    return 1e-30 < abs(alpha) < 1e30 and abs(beta) < 1e30


def as_matrices(problem: Problem) -> Matrices | None:
    """The contraction as a product of matrices that BLAS reads in place, or as one batch of them, if it is that."""
    tensors, axes = problem.tensors, problem.axes
    dtypes = {x.dtype if x and not x.negated else None for x in tensors}
    rows, columns = ([axis for axis in axes if axis.only_in(operand)] for operand in (FIRST, SECOND))
    depth, batch = [axis for axis in axes if axis.summed], [axis for axis in axes if all(axis.strides)]
    plain = len(rows) == len(columns) == len(depth) == 1 and len(axes) == 3 + bool(batch)
    if len(dtypes) > 1 or None in dtypes or not plain or not problem.update.blas or any(x.size >= 2**31 for x in axes):
        return None
    views, row_major = [], []
    sides = rows + depth, depth + columns, rows + columns
    for tensor, (x, (down, across)) in enumerate(zip(filter(None, tensors), sides, strict=True)):
        *outer, row, column = (axis.strides[tensor] for axis in (*batch, down, across))
        by_rows, by_columns = column == 1 and row >= across.size, row == 1 and column >= down.size
        if not (by_rows or by_columns) or row >= 2**31 or column >= 2**31:
            return None
        views.append(x.strided((*outer, row, column), 0, [axis.size for axis in (*batch, down, across)]))
        row_major.append(by_rows)
    # BLAS conjugates an operand only while it transposes it. PyTorch would copy any other first.
    as_result = {
        x.conjugated for x, order in zip(tensors[:2], row_major, strict=False) if x and order == row_major[RESULT]
    }
    if len(as_result) > 1 or problem.result.conjugated or (batch and any(x and x.conjugated for x in tensors)):
        return None
    return Matrices(views[FIRST], views[SECOND], views[RESULT], True in as_result)
