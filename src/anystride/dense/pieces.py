"""Taking a hidden layer that nothing keeps a few rows at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from anystride.core.symbolic import sym_max, sym_min

_BYTES, _MOST_BYTES = 2 << 20, 6 << 20
_FEWEST_ROWS = 192  # that repay a pass over the weights


def rows_at_once(width: int, dtype: torch.dtype) -> int:
    row = sym_max(width, 1) * dtype.itemsize
    return sym_max(_BYTES // row, sym_min(_FEWEST_ROWS, _MOST_BYTES // row), 1)


def pieces(x: Tensor, rows: int) -> Iterator[Tensor]:
    """Views of at most so many rows, in order."""
    inner = math.prod(x.shape[1:-1])
    if x.ndim == 1:
        yield x
    elif inner <= rows:
        yield from x.tensor_split(max(math.ceil(len(x) / (rows // max(inner, 1))), 1))
    else:
        for part in x:
            yield from pieces(part, rows)
