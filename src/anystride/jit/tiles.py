"""Elementwise routines on tiles in scratch, whose rows are padded to whole vectors."""

from anystride.jit.control import loop
from anystride.jit.routine import Routine
from anystride.jit.values import Index, Value
from anystride.jit.views import View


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
