"""The sizes in which the kernels take a problem, and the scratch that those need."""

from dataclasses import dataclass, replace

import torch

from anystride.attention.cpu.hoisting import MOST_COLUMNS, MOST_ROWS
from anystride.attention.space import GRAD_CAPTURED, KEYS, QUERIES, Space
from anystride.core.division import ceil_div, piece_size
from anystride.core.symbolic import sym_min
from anystride.jit.microkernel import TILE_ROWS
from anystride.jit.scratch import Scratch
from anystride.jit.summation import RUN

MEMBERS = -3
"""The batch axis of which a program takes several entries side by side."""

SCRATCH_BYTES = 6_000_000
ROW_MULTIPLE, KEY_MULTIPLE = TILE_ROWS, 16  # whole register tiles and whole vectors, on every target
_QUERY_BLOCK, _KEY_BLOCK = 48, MOST_COLUMNS
_MASKED = MOST_ROWS, 128  # a tile that divides PyTorch's usual blocks, so that it seldom lies across two
_KEY_BYTES = 1536  # a key and its value, in a full block; wider ones get shorter blocks


@dataclass(frozen=True)
class Tiling:
    """A program is group × query_span × key_span scores. It is worked in tiles of tile_rows × key_block."""

    group: int
    query_span: int
    key_span: int
    tile_rows: int
    key_block: int
    width: int
    value_width: int


def multiple_along(space: Space, axis: int) -> int:
    """What a program's span should be a multiple of."""
    return (_MASKED if space.masked else (ROW_MULTIPLE, KEY_MULTIPLE))[axis]


def scratch_shapes(tiling: Tiling, space: Space) -> dict[str, Scratch]:
    group, span, rows, block = tiling.group, tiling.query_span, tiling.tile_rows, tiling.key_block
    width, value_width = tiling.width, tiling.value_width
    # A page may start anywhere in a vector, and so may the statistics of a tile.
    block, padded_span = block + KEY_MULTIPLE * ("pages" in space.operands), span + KEY_MULTIPLE
    shapes = {
        "queries": Scratch(group, span, width),
        "row_numbers": Scratch(group, 4, padded_span),
        "keys_transposed": Scratch(group, width, block),
        "scores": Scratch(1, rows, block),
        "visible": Scratch(int(space.masked), rows, block),
    }
    long = group * sym_min(1, (tiling.key_span - 1) // (RUN * block))  # The sums over the keys then need totals.
    for bias_like in ("mask", "bias"):
        shapes[f"{bias_like}_tile"] = Scratch(group if bias_like in space.operands else 0, rows, block)
    packed = (1, rows) if space.few else (group, block)  # as `Cache.add_times` uses it
    if "grad_result" not in space.operands:
        return shapes | {
            "values": Scratch(*packed, value_width),
            "output": Scratch(group, span, value_width),
            "total": Scratch(long, span, value_width),
            "total_numbers": Scratch(long, 2, span),
        }
    return shapes | {
        "grad_output": Scratch(group, span, value_width),
        "results": Scratch(group, rows, value_width) if space.few else Scratch(group, value_width, rows),
        "keys": Scratch(*packed, width),
        "values_transposed": Scratch(group, value_width, block),
        "products": Scratch(int(GRAD_CAPTURED in space.operands), rows, block),
        "slopes": Scratch(1, rows, block),
        "d_scores": Scratch(group, rows, block),
        "d_queries": Scratch(group, span, width),
        "total": Scratch(long, span, width),
        "d_keys": Scratch(group, block, width),
        "d_values": Scratch(group, block, value_width),
    }


def largest_tiling(space: Space, group: int, dtype: torch.dtype) -> Tiling:
    """Tiles that suit the caches, and the longest spans that fit in scratch.

    Keys and values are packed once for each span of queries, so the longer that is, the less their layout matters.
    """
    queries, keys = space.sizes[QUERIES], space.sizes[KEYS]
    width, value_width = space.operands["query"].width, space.operands["value"].width
    # A block of keys and values should stay in the second-level cache. With many queries it is reused for each
    # member in turn; with few, it is used once, and all the members' blocks should stay.
    rows, block = _QUERY_BLOCK, _KEY_BLOCK // 2 if "grad_result" in space.operands or group > 1 else _KEY_BLOCK
    rows, block = _MASKED if space.masked else (rows, block)
    key_bytes = (
        (width + value_width)
        * dtype.itemsize
        * (group if queries < rows and space.operands["key"].along[MEMBERS] else 1)
    )
    block = max(2 * KEY_MULTIPLE, min(block, block * _KEY_BYTES // key_bytes))
    block = piece_size(
        keys, ceil_div(keys, block), sym_min(multiple_along(space, KEYS), block) if space.masked else KEY_MULTIPLE
    )
    tiling = Tiling(group, queries, keys, min(rows, queries), block, width, value_width)

    while sum(shape.size(dtype) for shape in scratch_shapes(tiling, space).values()) > SCRATCH_BYTES:
        if tiling.query_span > 2 * tiling.tile_rows:
            pieces = ceil_div(queries, tiling.query_span)
            span = piece_size(queries, pieces + ceil_div(pieces, 4), multiple := multiple_along(space, QUERIES))
            tiling = replace(tiling, query_span=min(span, tiling.query_span - min(multiple, tiling.tile_rows)))
        elif tiling.group > 1:
            tiling = replace(tiling, group=tiling.group // 2)
        elif tiling.query_span > tiling.key_block or tiling.query_span > 1 == tiling.key_block:
            span = tiling.query_span // 2
            tiling = replace(tiling, query_span=span, tile_rows=min(span, tiling.tile_rows))
        elif tiling.key_block > 1:
            tiling = replace(tiling, key_block=tiling.key_block // 2)
        else:
            break  # A single row is wider than the budget.
    return tiling
