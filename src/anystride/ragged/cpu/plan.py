"""From a ragged product's geometry to a list of small matrix products. All here is pure.

Pieces that add to the same block of the result are neighbours in the list, and one task takes them in order. A block
with too much work for one task is summed in chunks, each into a partial result, and a second list adds those in order.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from anystride.core.segments import Integers
from anystride.jit.multiply import DEPTH
from anystride.ragged.cpu import bundles
from anystride.ragged.cpu.bundles import Bundles
from anystride.ragged.cpu.pieces import PLACE_WORDS, Costs, Listing, Pieces, share_of
from anystride.ragged.geometry import COMPONENT, Geometry

MOST_ROWS, MOST_COLUMNS, STRIP = 768, 256, 48
_FEWEST_ROWS = 96
_CHUNKS_PER_THREAD = 24


class Word(enum.IntEnum):
    """An entry of the table."""

    ROWS, COLUMNS, DEPTH = range(3)
    OPENS, CLOSES = 3, 4
    """Whether it is the first of those that add to a block, and the last."""
    ADDS, IS_PARTIAL = 5, 6
    """Whether it takes the addend, and whether its block is a partial result."""
    MEMBER, MEMBERS = 7, 8
    """Its component's place in its bundle, and the size of that."""
    LEFT, RIGHT, ADDEND, RESULT, END = range(9, 9 + 5 * PLACE_WORDS, PLACE_WORDS)


@dataclass(frozen=True)
class Plan:
    swapped: bool
    """Whether the second factor is the left one."""
    bundles: Bundles
    covered: int
    """How many of the result's elements are written."""
    products: Listing
    sums: Listing | None = None
    """Its addend is the partial results."""
    partial_bytes: int = 0


class _Matrices(NamedTuple):
    """The labels of the products' three axes. COMPONENT, whose size is 1, stands in where there is none."""

    rows: int
    columns: int
    depth: int
    swapped: bool

    def costs(self, pieces: Pieces) -> Costs:
        rows, columns, depth = (pieces.sizes[label] for label in self[:3])
        costs: Costs = (rows + 6.0) * (columns + 4.0) * (depth + 8.0) + 2000
        return costs


def plan_product(geometry: Geometry, itemsizes: Mapping[str, int], itemsize: int, threads: int) -> Plan | None:
    """None if no component has any part in the result. `itemsize` is that of the type computed in."""
    result = geometry.tensors["result"]
    summed = (result.strides == 0) & (geometry.sizes != 1)
    matrices = rows, columns, depth, swapped = _matrices(geometry, summed)
    pieces = Pieces.whole(geometry, depth)
    if not len(pieces):
        return None
    heads = [label for label in range(len(geometry.sizes)) if label not in (rows, columns, depth)]
    for label in heads:
        pieces = pieces.cut(label, 1)
    ends = result.starts[pieces.components[[0, -1]]]
    shared = summed[heads].any() or (geometry.count > 1 and ends[0] == ends[1])
    costs = matrices.costs(pieces)
    threads, share = share_of(float(costs.sum()), threads)
    bundled = Bundles()
    if "first" in geometry.tensors and not shared and (geometry.sizes[heads] == 1).all():
        bundled = _bundles(geometry, matrices, itemsizes, itemsize, even=costs.max() <= 4 * share)

    pieces = pieces.cut(columns, bundles.COLUMNS if any(bundled) else MOST_COLUMNS, 16)
    per_row = (pieces.sizes[columns] + 4.0) * (pieces.sizes[depth] + 8.0)
    tallest = numpy.clip(share // per_row // STRIP * STRIP, _FEWEST_ROWS, MOST_ROWS).astype(numpy.int64)
    pieces = pieces.cut(rows, _FEWEST_ROWS if shared or bundled.result else tallest, 6)
    if shared:
        pieces = pieces.taken(numpy.argsort(pieces.starts(result), kind="stable"))
    chunk = max(2 * share, float(costs.sum()) / (_CHUNKS_PER_THREAD * threads))
    if any(bundled):
        pieces = bundles.in_bundles(pieces, rows, columns, bool(bundled.result))
    else:
        blocks = chunk // (pieces.sizes[rows] * pieces.sizes[columns] * DEPTH)
        pieces = pieces.cut(depth, numpy.maximum(blocks, 1).astype(numpy.int64) * DEPTH)

    table, costs = _table(geometry, pieces, matrices, itemsizes), matrices.costs(pieces)
    opens = table[Word.OPENS] != 0
    described = swapped, bundled, int((table[Word.ROWS] * table[Word.COLUMNS])[opens].sum())
    if any(bundled):  # A task begins with a bundle; or, if it need not store one whole, where one has much work.
        opens = numpy.diff(table[Word.MEMBER], prepend=bundles.MEMBERS) < 0
        opens |= table[Word.MEMBER] == 0 if bundled.result else costs > share / 2
        return Plan(*described, Listing(table, costs, opens))
    listing = Listing(table, costs, opens)
    return Plan(*described, *((listing,) if opens.all() else _chunked(listing, chunk, itemsize)))


def _matrices(geometry: Geometry, summed: NDArray[numpy.bool_]) -> _Matrices:
    """The labels that make the largest products, and whether the factors change places.

    Columns lie across the lanes, so they are the axis along which the result is denser. But a factor whose components
    are interleaved goes on the right, where it can be bundled.
    """
    labels, totals, free = range(len(summed)), geometry.sizes.sum(1).tolist(), [not x.any() for x in summed]
    first, second, result = map(geometry.tensors.get, ("first", "second", "result"))
    assert result is not None
    still = [[x is None or not x.strides[n].any() for n in labels] for x in (second, first, result)]
    rows, columns = ([COMPONENT, *(n for n in labels if free[n] and still[side][n])] for side in (0, 1))
    pairs = [(m, n) for m in rows for n in columns if m != n or m == COMPONENT]
    m, n = max(pairs, key=lambda pair: totals[pair[0]] * totals[pair[1]])
    depth = max((k for k in labels if still[2][k] and not free[k]), key=totals.__getitem__, default=COMPONENT)
    steps = [float(result.strides[label].max(initial=0)) or numpy.inf for label in (m, n)]
    swapped = bundles.interleaved(first) or (steps[0] < steps[1] < numpy.inf and not bundles.interleaved(second))
    return _Matrices(n, m, depth, True) if swapped else _Matrices(m, n, depth, False)


def _bundles(
    geometry: Geometry, matrices: _Matrices, itemsizes: Mapping[str, int], itemsize: int, even: bool
) -> Bundles:
    """A result is bundled only if the work is `even`, since a long sum could then not be divided."""

    def step(name: str, labels: list[int], rows: int) -> int:
        placed, sizes = geometry.tensors[name], geometry.sizes[labels]
        regular = bundles.interleaved(placed) and sizes.all() and (sizes == sizes[:, :1]).all()
        return (
            int(placed.starts[1] - placed.starts[0]) * itemsizes[name] if regular and bundles.fit(rows, itemsize) else 0
        )

    rows, columns, depth, swapped = matrices
    right = step("first" if swapped else "second", [depth, columns], int(geometry.sizes[depth, 0]))
    return Bundles(right, step("result", [rows, columns], _FEWEST_ROWS) * bool(even))


def _table(geometry: Geometry, pieces: Pieces, matrices: _Matrices, itemsizes: Mapping[str, int]) -> Integers:
    (rows, columns, depth, swapped), tensors = matrices, geometry.tensors
    table = numpy.zeros((Word.END, len(pieces)), numpy.int64)
    table[: Word.OPENS] = pieces.sizes[rows], pieces.sizes[columns], pieces.sizes[depth] * ("first" in tensors)
    for word, name, axes in (
        (Word.LEFT, "second" if swapped else "first", (rows, depth)),
        (Word.RIGHT, "first" if swapped else "second", (depth, columns)),
        (Word.ADDEND, "addend", (rows, columns)),
        (Word.RESULT, "result", (rows, columns)),
    ):
        if name in tensors:
            table[word : word + PLACE_WORDS] = pieces.place(tensors[name], *axes, itemsizes[name])
    _mark(table, numpy.diff(table[Word.RESULT], prepend=-1) != 0)
    table[Word.ADDS] = table[Word.OPENS] * ("addend" in tensors)
    table[Word.MEMBER] = pieces.components % bundles.MEMBERS
    table[Word.MEMBERS] = numpy.minimum(geometry.count - pieces.components + table[Word.MEMBER], bundles.MEMBERS)
    return table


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
