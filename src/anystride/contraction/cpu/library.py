"""Handing a plain, large matrix product to PyTorch's own, which is tuned for each processor and copies nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.contraction.cpu.plan import FIRST, RESULT, SECOND, Axis
from anystride.core.layouts import Layout
from anystride.core.operands import without_autocast

NAME = "torch.mm"
_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_SHORTEST = 256  # below this, along any side, the tile product is at least as fast


@dataclass(frozen=True)
class Matrices:
    """The shape and strides of the two operands and of the result."""

    views: Sequence[tuple[tuple[int, int], tuple[int, int]]]
    mirrored: bool = False
    """Whether the conjugate of the whole equation is computed, and the result then conjugated where it lies."""

    def run(self, first: Tensor | None, second: Tensor | None, result: Tensor, alpha: complex, beta: complex) -> None:
        assert first is not None and second is not None
        with torch.no_grad(), without_autocast("cpu"):
            a, b, c = (
                x.detach().as_strided(*view) for x, view in zip((first, second, result), self.views, strict=True)
            )
            if self.mirrored:
                a, b, alpha, beta = a.conj(), b.conj(), alpha.conjugate(), beta.conjugate()
                if beta:
                    c.conj_physical_()
            c.addmm_(a, b, beta=beta * 1.0, alpha=alpha * 1.0)
            if self.mirrored:
                c.conj_physical_()


def takes(alpha: complex, beta: complex) -> bool:
    """Whether BLAS treats these as the kernel does. It skips the product if alpha is 0, and refuses vast numbers."""
    return 1e-30 < abs(alpha) < 1e30 and abs(beta) < 1e30


def as_matrices(tensors: Sequence[Layout | None], axes: Sequence[Axis]) -> Matrices | None:
    """The contraction as one product of matrices that BLAS reads in place, if it is that and is large."""
    dtypes = {x.dtype if x and not x.negated else None for x in tensors}
    dtype = dtypes.pop()
    if dtypes or dtype not in _TYPES or len(axes) != 3 or min(axis.size for axis in axes) < _SHORTEST:
        return None
    rows, columns = ([axis for axis in axes if axis.only_in(operand)] for operand in (FIRST, SECOND))
    depth = [axis for axis in axes if axis.summed]
    if not (rows and columns and depth):
        return None
    views, row_major = [], []
    for tensor, (down, across) in ((FIRST, rows + depth), (SECOND, depth + columns), (RESULT, rows + columns)):
        strides = down.strides[tensor] // dtype.itemsize, across.strides[tensor] // dtype.itemsize
        by_rows, by_columns = strides[1] == 1 and strides[0] >= across.size, strides[0] == 1 and strides[1] >= down.size
        if not (by_rows or by_columns) or max(*strides, down.size, across.size) >= 2**31:
            return None
        views.append(((down.size, across.size), strides))
        row_major.append(by_rows)
    # BLAS conjugates an operand only while it transposes it. PyTorch would copy any other first.
    as_result = {
        x.conjugated for x, order in zip(tensors[:2], row_major, strict=False) if x and order == row_major[RESULT]
    }
    result = tensors[RESULT]
    return None if len(as_result) > 1 or result is None or result.conjugated else Matrices(views, True in as_result)
