"""Elementwise routines on tiles in scratch, whose rows are padded to whole vectors."""

from collections.abc import Iterator

from anystride.jit.control import Var, loop
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Value, constant
from anystride.jit.views import View


def accumulators(like: View, count: int) -> list[Var]:
    """So many vectors of this tile's type, to sum into. They start as zeros."""
    return [Var(constant(0, like.dtype, like.lanes)) for _ in range(count)]


def vectors_of(columns: Value, lanes: int, together: int = 4) -> Iterator[tuple[Value, int]]:
    """Loop over a row, giving each step's start and lanes: several vectors at a time, and then the rest one by one.

    That hides the cost of the loop where its body is short, and the latency where its body is one long chain.
    """
    whole = columns & -(together * lanes)
    yield from ((c, together * lanes) for c in loop(0, whole, together * lanes))
    yield from ((c, lanes) for c in loop(whole, columns, lanes))


@Routine
def fill(tile: View, rows: Index, columns: Index, number: Value) -> None:
    for r in loop(0, rows):
        for c in loop(0, columns, tile.lanes):
            tile[r, c] = number


@Routine
def rescale(tile: View, rows: Index, columns: Index, factor: Value) -> None:
    for r in loop(0, rows):
        for c in loop(0, columns, tile.lanes):
            tile[r, c] *= factor


@Routine
def multiply(out: View, a: View, b: View, rows: Index, columns: Index) -> None:
    for r in loop(0, rows):
        for c in loop(0, columns, out.lanes):
            out[r, c] = a[r, c] * b[r, c]
