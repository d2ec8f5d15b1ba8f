"""The front end for NumPy: formulas that take arrays and give arrays."""

from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from anystride.core.arrays import check_writeable
from anystride.lazy.tensor import LazyTensor


def to_tensors(x: Any) -> Any:
    """Arrays as tensors. Only one that PyTorch cannot view, such as a reversed one, is copied."""
    if isinstance(x, tuple | list):
        return type(x)(map(to_tensors, x))
    if not isinstance(x, numpy.ndarray):
        return x
    return torch.from_numpy(x if _viewable(x) else x.astype(x.dtype.newbyteorder("=")))


def to_arrays(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return type(x)(map(to_arrays, x))
    return x.numpy(force=True) if isinstance(x, Tensor) else x


def _viewable(x: NDArray[Any]) -> bool:
    whole_steps = all(n >= 0 and n % x.itemsize == 0 for n in x.strides)
    return x.flags.writeable and x.flags.aligned and x.dtype.isnative and whole_steps


class NumpyLazyTensor(LazyTensor):
    _converted = staticmethod(to_tensors)

    @staticmethod
    def _destination(out: Any) -> Any:
        if not isinstance(out, numpy.ndarray):
            return out
        check_writeable(out)
        return to_tensors(out)

    @staticmethod
    def _returned(x: Any, out: Any = None) -> Any:
        if not isinstance(out, numpy.ndarray):
            return to_arrays(x)
        if not _viewable(out):
            out[...] = to_arrays(x)
        return out

    @property
    def dtype(self) -> Any:
        return super().dtype and torch.empty(0, dtype=super().dtype, device="cpu").numpy().dtype
