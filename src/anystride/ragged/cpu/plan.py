"""From a ragged product's geometry to a list of small matrix products. All here is pure.

Pieces that add to the same block of the result are neighbours in the list, and one task takes them in order. A block
with too much work for one task is summed in chunks, each into a partial result, and a second list adds those in order.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from anystride.core.segments import Integers
from anystride.ragged.cpu.pieces import PLACE_WORDS, Costs, Listing, Pieces, share_of
from anystride.ragged.geometry import COMPONENT, Geometry, Placed

MOST_ROWS, MOST_COLUMNS, DEPTH, STRIP = 768, 256, 256, 48
_FEWEST_ROWS = 96
_CHUNKS_PER_THREAD = 24


class Word(enum.IntEnum):
    """An entry of the table."""

    ROWS, COLUMNS, DEPTH = range(3)
    OPENS, CLOSES = 3, 4
    """Whether it is the first of those that add to a block, and the last."""
    ADDS, IS_PARTIAL = 5, 6
    """Whether it takes the addend, and whether its block is a partial result."""
    LEFT, RIGHT, ADDEND, RESULT, END = range(7, 7 + 5 * PLACE_WORDS, PLACE_WORDS)


@dataclass(frozen=True)
class Plan:
    swapped: bool
    """Whether the second factor is the left one."""
    covered: int
    """How many of the result's elements are written."""
    products: Listing
    sums: Listing | None = None
    """Its addend is the partial results."""
    partial_bytes: int = 0


def plan_product(geometry: Geometry, itemsizes: Mapping[str, int], itemsize: int, threads: int) -> Plan | None:
    """None if no component has any part in the result. `itemsize` is that of the type computed in."""
    absent = Placed(numpy.zeros(geometry.count, numpy.int64), numpy.zeros_like(geometry.sizes))
    first, second, addend, result = (
        geometry.tensors.get(name, absent) for name in ("first", "second", "addend", "result")
    )
    summed = (result.strides == 0) & (geometry.sizes != 1)
    rows, columns, depth, swapped = _matrix_labels(geometry.sizes, first, second, result, summed)
    pieces = Pieces.whole(geometry, depth)
    if not len(pieces):
        return None
    heads = [label for label in range(len(geometry.sizes)) if label not in (rows, columns, depth)]
    for label in heads:
        pieces = pieces.cut(label, 1)
    shared = summed[heads].any() or (
        len(pieces) > 1 and not numpy.diff(result.starts[pieces.components[[0, -1]]]).any()
    )
    products = "first" in geometry.tensors

    def costs_of(pieces: Pieces) -> Costs:
        costs: Costs = (pieces.sizes[rows] + 6.0) * (pieces.sizes[columns] + 4.0) * (pieces.sizes[depth] + 8.0) + 2000
        return costs

    total = float(costs_of(pieces).sum())
    threads, share = share_of(total, threads)
    pieces = pieces.cut(columns, MOST_COLUMNS, 16)
    per_row = (pieces.sizes[columns] + 4.0) * (pieces.sizes[depth] + 8.0)
    tallest = _FEWEST_ROWS if shared else numpy.clip(share // per_row // STRIP * STRIP, _FEWEST_ROWS, MOST_ROWS)
    pieces = pieces.cut(rows, numpy.asarray(tallest, numpy.int64), 6)
    if shared:
        pieces = pieces.taken(numpy.argsort(pieces.starts(result), kind="stable"))
    chunk = max(2 * share, total / (_CHUNKS_PER_THREAD * threads))
    deepest = (
        numpy.maximum(chunk // (pieces.sizes[rows] * pieces.sizes[columns] * DEPTH), 1).astype(numpy.int64) * DEPTH
    )
    pieces = pieces.cut(depth, deepest)

    left, right = ("second", "first") if swapped else ("first", "second")
    table = numpy.zeros((Word.END, len(pieces)), numpy.int64)
    table[: Word.OPENS] = pieces.sizes[rows], pieces.sizes[columns], pieces.sizes[depth] * products
    for word, name, placed, axes in (
        (Word.LEFT, left, second if swapped else first, (rows, depth)),
        (Word.RIGHT, right, first if swapped else second, (depth, columns)),
        (Word.ADDEND, "addend", addend, (rows, columns)),
        (Word.RESULT, "result", result, (rows, columns)),
    ):
        if placed is not absent:
            table[word : word + PLACE_WORDS] = pieces.place(placed, *axes, itemsizes[name])
    opens = numpy.diff(table[Word.RESULT], prepend=-1) != 0
    _mark(table, opens)
    table[Word.ADDS] = opens & (addend is not absent)
    covered, listing = (
        int((table[Word.ROWS] * table[Word.COLUMNS])[opens].sum()),
        Listing(table, costs_of(pieces), opens),
    )
    return Plan(swapped, covered, *((listing,) if opens.all() else _chunked(listing, chunk, itemsize)))


def _matrix_labels(
    sizes: Integers, first: Placed, second: Placed, result: Placed, summed: NDArray[numpy.bool_]
) -> tuple[int, int, int, bool]:
    """The labels of the rows, columns and depth that make the largest products, and whether the factors change places.

    COMPONENT, whose size is 1, stands in where there is none. Columns lie across the lanes, so they are the axis along
    which the result is denser.
    """
    totals, free = sizes.sum(1).tolist(), [not x.any() for x in summed]
    still = [[not strides.any() for strides in x.strides] for x in (second, first, result)]
    labels = range(len(sizes))
    rows, columns = ([COMPONENT, *(n for n in labels if free[n] and still[side][n])] for side in (0, 1))
    m, n = max(
        ((m, n) for m in rows for n in columns if m != n or m == COMPONENT), key=lambda x: totals[x[0]] * totals[x[1]]
    )
    depth = max((k for k in labels if still[2][k] and not free[k]), key=totals.__getitem__, default=COMPONENT)
    steps = [float(result.strides[label].max(initial=0)) or numpy.inf for label in (m, n)]
    return (n, m, depth, True) if steps[0] < steps[1] < numpy.inf else (m, n, depth, False)


def _mark(table: Integers, opens: NDArray[numpy.bool_]) -> None:
    table[Word.OPENS], table[Word.CLOSES] = opens, numpy.append(opens[1:], True)


def _chunked(listing: Listing, chunk: float, itemsize: int) -> tuple[Listing, Listing | None, int]:
    """Redirect the chunks of costly blocks to partial results. Also gives the list that adds those, and their bytes."""
    table, costs, opens = listing
    blocks, before = numpy.cumsum(opens) - 1, numpy.cumsum(costs) - costs
    begins = opens | (numpy.diff((before - before[opens][blocks]) // chunk, prepend=0) != 0)
    divided = (numpy.bincount(blocks, begins) > 1)[blocks]
    if not divided.any():
        return listing, None, 0
    sums = table[:, begins & divided].copy()
    row = -(-int(sums[Word.COLUMNS].max()) // 16) * 16 * itemsize
    slot = int(sums[Word.ROWS].max()) * row
    _mark(table, begins)
    table[Word.IS_PARTIAL] = divided
    table[Word.RESULT, divided] = (numpy.cumsum(begins[divided]) - 1) * slot
    table[Word.RESULT + 1 : Word.END, divided] = [[row], [itemsize]]

    _mark(sums, sums[Word.OPENS] != 0)
    sums[Word.DEPTH], sums[Word.ADDS] = 0, True
    sums[Word.ADDEND : Word.RESULT] = table[Word.RESULT :, begins & divided]
    adding = Listing(sums, 8.0 * sums[Word.ROWS] * sums[Word.COLUMNS], sums[Word.OPENS] != 0)
    return Listing(table, costs, begins), adding, sums.shape[1] * slot
