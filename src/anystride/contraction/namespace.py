"""What cotengra looks up in a back end's module beside the contractions, to join slices and to strip exponents.

Each passes the call to NumPy or to PyTorch, whichever holds the values. They are attributes of `anystride`, but not in
its `__all__`, so that `import *` hides no built-in function.
"""

from collections.abc import Sequence
from typing import Any

import numpy
import torch


def _library(x: object) -> Any:
    return torch if isinstance(x, torch.Tensor) else numpy


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Arrays or tensors of one shape, joined along a new axis."""
    return _library(next(iter(arrays), None)).stack(arrays, axis)


def max(x: Any) -> Any:
    """The largest element."""
    return _library(x).max(x)


def abs(x: Any) -> Any:
    """Each element's magnitude."""
    return _library(x).abs(x)


def log10(x: Any) -> Any:
    """Each element's logarithm to base 10."""
    return _library(x).log10(x)
