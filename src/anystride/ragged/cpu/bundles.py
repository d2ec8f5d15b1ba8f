"""For a stack of matrices whose component axis is its densest, as in (K, N, B).

Each cache line then holds one element of many components. So neighbouring components are loaded, or stored, together.
"""

from typing import NamedTuple

import numpy

from anystride.ragged.cpu.pieces import Pieces
from anystride.ragged.geometry import Placed

MEMBERS, COLUMNS = 16, 64
"""Components in a bundle, and the most columns of its pieces."""
_NEAR = 4  # elements
_MOST_BYTES = 5_000_000  # of a bundle in scratch


class Bundles(NamedTuple):
    """The bytes from one component to the next, in the right factor and in the result. 0 where there are no bundles."""

    right: int = 0
    result: int = 0


def interleaved(placed: Placed | None) -> bool:
    """Whether several components start at even, short steps, within the stride of every other axis."""
    if placed is None or len(placed.starts) < 4 or not 0 < (step := placed.starts[1] - placed.starts[0]) <= _NEAR:
        return False
    moving = placed.strides[placed.strides > 0]
    return bool(len(moving) and step < moving.min() and (numpy.diff(placed.starts) == step).all())


def fit(rows: int, itemsize: int) -> bool:
    return MEMBERS * rows * (COLUMNS + 16) * itemsize <= _MOST_BYTES


def in_bundles(pieces: Pieces, rows: int, columns: int, by_rows: bool) -> Pieces:
    """Ordered so that those of a bundle with the same columns, and if `by_rows` the same rows, are neighbours."""
    keys = pieces.components, pieces.corners[rows] * by_rows, pieces.corners[columns], pieces.components // MEMBERS
    return pieces.taken(numpy.lexsort(keys))
