"""Packed sequences, as the kernels see them: a table with two words for each step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.core.layouts import dense
from anystride.core.plan import Buffer, Plan
from anystride.jit import Coordinate, Flag, Int, MaybeDirect, Value, Var, maximum, minimum, repeat, when
from anystride.scan.packing import lengths_of, origins

_ORIGIN, _SLOT = 0, 1  # the first step of a step's sequence, and the place of its state


def table_for(plan: Plan, tensors: Mapping[str, Buffer], batch: int, length: int) -> Buffer | None:
    if "offsets" not in tensors and "seq_idx" not in tensors:
        return None
    table = plan.empty(dense((batch, length, 2), torch.int64))
    plan.then(_fill, table, tensors.get("offsets"), tensors.get("seq_idx"))
    return table


def _fill(table: Tensor, offsets: Tensor | None, seq_idx: Tensor) -> None:
    if offsets is not None:
        seq_idx = torch.repeat_interleave(torch.tensor(lengths_of(offsets, table.shape[1]), device=table.device))[None]
    table[..., _ORIGIN], table[..., _SLOT] = origins(seq_idx), 0 if offsets is None else seq_idx


@dataclass(frozen=True, eq=False)
class Piece:
    """The steps of one sequence within a chunk."""

    start: Value
    count: Value
    slot: Value
    begins: Value
    ends: Value
    """Whether the sequence does so here."""
    takes_initial: Value
    gives_final: Value


@dataclass(frozen=True, eq=False)
class Chunk:
    """A program's steps, within one entry of the batch."""

    table: MaybeDirect
    own_states: Flag
    """Whether each sequence has an initial and a final state. Otherwise only the first and the last have them."""
    first: Coordinate
    count: Coordinate
    length: Int

    def word(self, step: Value, which: int = _ORIGIN) -> Value:
        found = Var(0)
        with when(self.table.present):
            found.value = self.table.as_view(torch.int64).get(0, minimum(step, self.length - 1), which)
        return found.value

    def pieces(self) -> Iterator[Piece]:
        start, stop = Var(self.first), self.first + self.count
        with repeat(lambda: start.value < stop):
            end = Var(stop)
            with when(self.word(stop - 1) > start.value):
                end.value = start.value + 1
                with repeat(lambda: self.word(end.value) != end.value):
                    end.value += 1
            yield self._piece(start.value, end.value)
            start.value = end.value

    def pieces_reversed(self) -> Iterator[Piece]:
        end = Var(self.first + self.count)
        with repeat(lambda: end.value > self.first):
            start = maximum(self.word(end.value - 1), self.first)
            yield self._piece(start, end.value)
            end.value = start

    def _piece(self, start: Value, end: Value) -> Piece:
        begins, ends = self.word(start) == start, (end == self.length) | (self.word(end) == end)
        states = begins & (self.own_states | (start == 0)), ends & (self.own_states | (end == self.length))
        return Piece(start, end - start, self.word(start, _SLOT), begins, ends, *states)
