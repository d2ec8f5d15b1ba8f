"""A tensor as a kernel sees it."""

from dataclasses import dataclass

import torch

from anystride.jit.bounds import guard
from anystride.jit.control import cases
from anystride.jit.routine import call_at
from anystride.jit.values import Index, Number, Value, lanes_of, lift
from anystride.jit.views import Region, View


@dataclass(frozen=True, eq=False)
class Operand(Region):
    """A program's planes × rows × columns of a tensor. With its own loader or storer, it may have any dtype."""

    mover: Value
    adds: Value
    """Whether `store` adds to what is there."""
    native: Value
    """Whether it holds the type computed in, as it is."""

    @property
    def present(self) -> Value:
        return self.mover != 0

    def load(self, tiles: View, planes: Index, rows: Index, columns: Index, prefetched: bool = False) -> None:
        """Copy a block into scratch, and fill the rest of each row's last vector with zeros."""
        self._move(tiles, planes, rows, columns, not prefetched)

    def store(self, tiles: View, planes: Index, rows: Index, columns: Index) -> None:
        self._move(tiles, planes, rows, columns, self.adds)

    def _move(self, *arguments: View | Number) -> None:
        if self.bounds is None:
            return call_at(self.mover, self, *arguments)
        with cases() as case:
            with case(self.present):
                call_at(self.mover, self, *arguments)
            with case():  # An absent operand has no memory, so this counts as a stray access.
                guard(self.pointer, 1, self.bounds)

    def as_view(self, dtype: torch.dtype) -> View:
        """Direct access, for an operand whose type is fixed."""
        return View(self.pointer, self.strides, self.bounds, dtype)

    def needs_no_loading(self, dtype: torch.dtype, columns: Value) -> Value:
        """Whether rows of so many columns lie in memory as whole vectors, which `as_view` can read."""
        return self.native & (lift(self.strides[-1]) == dtype.itemsize) & (columns % lanes_of(dtype) == 0)
