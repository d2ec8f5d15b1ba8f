"""What GEMM needs to know of each target: its register tiles, its packed formats and its cache blocks.

::

      ┌ ┌────┬────┬────┐          A block of the right factor is packed once, and stays in the second-level cache.
    depth │▒▒▒▒│    │    │        Strips of the left factor pass by it, read where they lie if they can be. One
      └ └────┴────┴────┘          register tile of the result is summed at a time.

There are two packed formats, both with rows that are padded to whole vectors. The plain one holds numbers of the dtype
computed in. In the paired one, which `pairs.py` writes, each 32-bit word holds two bfloat16 that follow each other
along K, for processors that multiply and add both in one instruction.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from anystride.jit.target import Target

TILE_ROWS = 6
"""Of the main one among `tiles`, on every target."""
STRIP_ROWS = 48
"""Rows of a left factor that are packed together: whole register tiles, and whole vectors if they are transposed."""
NEAR = 256
"""Bytes between the rows of a block, up to which it is as good where it lies as it would be packed."""


@dataclass(frozen=True)
class Microkernel:
    tiles: Mapping[int, tuple[int, ...]]
    """For each height of a register tile, its widths in vectors. Those after the first finish edges and serve thin
    products, with enough independent sums to hide the latency of a multiply-add."""
    block_tiles: Mapping[int, tuple[int, ...]]
    """The same where the right factor streams from the second-level cache, so that a taller tile loads less."""
    gemv_lines: int
    """Rows of the right factor that a product with very few rows holds at once."""
    gemv_columns: int
    """Or columns, if it is dense along K."""
    gemv_vectors: float
    """The rows up to which such a product is quicker that way, counted in a vector's lanes."""
    depth: int
    """Packed words along K in a block."""
    transposing_columns: int
    """Of a product, from which it repays packing a transposed left factor by rows."""
    masks: bool = False
    """Whether part of a vector is stored as cheaply as all of it."""

    @staticmethod
    def of(target: Target) -> "Microkernel":
        return replace(_BY_REGISTERS[target.registers], masks=target.vector_bytes == 64)


_BY_REGISTERS = {
    16: Microkernel(
        {TILE_ROWS: (2, 1), 4: (3, 2, 1), 2: (4, 1), 1: (8, 2, 1)},
        {6: (2, 1), 4: (3, 2, 1), 2: (4, 1)},
        gemv_lines=4,
        gemv_columns=3,
        gemv_vectors=2.5,
        depth=256,
        transposing_columns=32,
    ),
    32: Microkernel(
        {TILE_ROWS: (4, 3, 2, 1), 4: (4, 2, 1), 2: (4, 1), 1: (8, 4, 1)},
        {8: (3, 2, 1), 6: (4, 2, 1), 4: (4, 2, 1), 2: (4, 1)},
        gemv_lines=8,
        gemv_columns=4,
        gemv_vectors=1,
        depth=512,
        transposing_columns=128,
    ),
}


def block_tile(target: Target, dtype: torch.dtype) -> tuple[int, int]:
    """The rows and columns of the main one among `block_tiles`."""
    (height, widths), *_ = Microkernel.of(target).block_tiles.items()
    return height, widths[0] * target.lanes(dtype)


def block_bytes(target: Target) -> int:
    """Of a packed block of the right factor. The rest of the cache is for what streams past it."""
    return target.cache_bytes * 3 // 8
