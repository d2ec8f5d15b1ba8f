"""The sizes, starts and strides of components, as a kernel reads them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy
import torch

from anystride.contraction.gpu.plan import Groups
from anystride.core.operands import HALF
from anystride.core.segments import Integers


class Listed(NamedTuple):
    """A number for each component: the factor, times a word of the component's row if they differ.

    The compiler thus still sees a stride that is always 1, or a start that is always a multiple of 16.
    """

    factor: int
    word: int | None


class Strides(NamedTuple):
    start: Listed
    groups: Groups


class Table:
    """A row for each component."""

    def __init__(self, count: int) -> None:
        self._words = [numpy.zeros(count, numpy.int64)]

    @property
    def rows(self) -> Integers:
        return numpy.stack(self._words, 1)

    def add(self, numbers: Integers) -> Listed:
        if (numbers == numbers[0]).all():
            return Listed(int(numbers[0]), None)
        factor = 1 if (numbers % 16).any() else 16
        self._words.append(numbers // factor)
        return Listed(factor, len(self._words) - 1)

    def add_groups(self, by_label: Integers, groups: Sequence[Sequence[int]], absent: int) -> Groups:
        return Groups(*(tuple([self.add(by_label[n]) for n in group]) or (Listed(absent, None),) for group in groups))


def needed_type(dtypes: Mapping[str, torch.dtype]) -> tuple[torch.dtype, list[torch.dtype]]:
    """The type whose digits a product needs, and its factors'.

    Factors differ in type only under autocast, or beside a result of another type. Then a half type's digits do.
    """
    factors = [dtypes[name] for name in ("first", "second") if name in dtypes]
    if torch.float64 in dtypes.values():
        return torch.float64, factors
    return next((x for x in factors if x in HALF), torch.float32 if len(factors) < 2 else dtypes["result"]), factors


def evened(strides: Integers, sizes: Integers) -> Integers:
    """The stride of an axis of size 1 means nothing, so it may as well be that of the other components."""
    idle = sizes <= 1
    return numpy.where(idle, numpy.where(idle, 0, strides).max(1, keepdims=True), strides)
