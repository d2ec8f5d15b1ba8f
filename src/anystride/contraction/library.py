"""Handing a plain matrix product to PyTorch's own, which is tuned for each device, where that copies nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.core.layouts import Layout, Shape
from anystride.core.operands import without_autocast

NAME = "torch.mm"


@dataclass(frozen=True)
class Matrices:
    """The shape and strides of the two operands and of the result."""

    views: Sequence[tuple[Shape, Shape]]
    mirrored: bool = False
    """Whether the conjugate of the whole equation is computed, and the result then conjugated where it lies."""

    def run(self, first: Tensor | None, second: Tensor | None, result: Tensor, alpha: complex, beta: complex) -> None:
        assert first is not None and second is not None
        with torch.no_grad(), without_autocast(result.device.type):
            a, b, c = (
                x.detach().as_strided(*view) for x, view in zip((first, second, result), self.views, strict=True)
            )
            if self.mirrored:
                a, b, alpha, beta = a.conj(), b.conj(), alpha.conjugate(), beta.conjugate()
                if beta:
                    c.conj_physical_()
            (c.addmm_ if c.ndim == 2 else c.baddbmm_)(a, b, beta=beta * 1.0, alpha=alpha * 1.0)
            if self.mirrored:
                c.conj_physical_()


def takes(alpha: complex, beta: complex) -> bool:
    """Whether BLAS treats these as the kernel does. It skips the product if alpha is 0, and refuses vast numbers."""
    return 1e-30 < abs(alpha) < 1e30 and abs(beta) < 1e30


def as_matrices(tensors: Sequence[Layout | None], axes: Sequence[Axis], unit: int) -> Matrices | None:
    """The contraction as a product of matrices that BLAS reads in place, or as one batch of them, if it is that.

    The axes' strides count `unit` for each element.
    """
    dtypes = {x.dtype if x and not x.negated else None for x in tensors}
    rows, columns = ([axis for axis in axes if axis.only_in(operand)] for operand in (FIRST, SECOND))
    depth, batch = [axis for axis in axes if axis.summed], [axis for axis in axes if all(axis.strides)]
    plain = len(rows) == len(columns) == len(depth) == 1 and len(axes) == 3 + bool(batch)
    if len(dtypes) > 1 or None in dtypes or not plain or max(axis.size for axis in axes) >= 2**31:
        return None
    views, row_major = [], []
    for tensor, (down, across) in ((FIRST, rows + depth), (SECOND, depth + columns), (RESULT, rows + columns)):
        *outer, row, column = (axis.strides[tensor] // unit for axis in (*batch, down, across))
        by_rows, by_columns = column == 1 and row >= across.size, row == 1 and column >= down.size
        if not (by_rows or by_columns) or max(row, column) >= 2**31:
            return None
        views.append((tuple([axis.size for axis in (*batch, down, across)]), (*outer, row, column)))
        row_major.append(by_rows)
    # BLAS conjugates an operand only while it transposes it. PyTorch would copy any other first.
    as_result = {
        x.conjugated for x, order in zip(tensors[:2], row_major, strict=False) if x and order == row_major[RESULT]
    }
    result = tensors[RESULT]
    if (
        len(as_result) > 1
        or result is None
        or result.conjugated
        or (batch and any(x and x.conjugated for x in tensors))
    ):
        return None
    return Matrices(views, True in as_result)
