"""The grid of a launch, and numbers that depend on a program's place in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, cast

from anystride.core.division import ceil_div

_UNLIMITED = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Affine:
    """start + Σ steps[axis] · the program's index along that axis, but no more than `most`.

    To a type checker it is an int.
    """

    start: int
    steps: dict[int, int] = field(default_factory=dict)
    most: int = _UNLIMITED

    def __add__(self, other: Any) -> Affine:
        other = other if isinstance(other, Affine) else Affine(other)
        _require_unlimited(self, other)
        steps = {axis: self.steps.get(axis, 0) + other.steps.get(axis, 0) for axis in self.steps | other.steps}
        return Affine(self.start + other.start, steps)

    def __mul__(self, factor: int) -> Affine:
        _require_unlimited(self)
        return Affine(self.start * factor, {axis: step * factor for axis, step in self.steps.items()})

    def __sub__(self, other: int) -> Affine:
        return self + other * -1

    def __rsub__(self, other: int) -> Affine:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


def _require_unlimited(*numbers: Affine) -> None:
    if any(x.most is not _UNLIMITED for x in numbers):
        raise TypeError("a block's length cannot be computed with in a plan: pass it to the kernel, and compute there")


def at_most(number: Any, most: int) -> int:
    """The lesser of a coordinate and a number. It can be passed to a kernel, but not computed with."""
    number = number + Affine(0)
    return cast(int, Affine(number.start, number.steps, most))


class Grid:
    """The programs of a launch. Threads claim its tasks, and one thread takes all the steps of a task, in order.

    Of the axes of either kind, the one that is added last moves fastest.
    """

    def __init__(self, even: bool = False) -> None:
        """If the tasks take an `even` time, a thread claims long runs of them, and shorter ones towards the end."""
        self.even = even
        self.sizes: list[int] = []
        self._serial: list[bool] = []

    def axis(self, size: int, serial: bool = False) -> int:
        """Add an axis of tasks, or of steps if it is `serial`. Return a program's index along it."""
        if type(size) is int and size == 1:
            return 0
        self.sizes.append(size)
        self._serial.append(serial)
        return cast(int, Affine(0, {len(self.sizes) - 1: 1}))

    def split(self, size: int, block: int, serial: bool = False) -> tuple[int, int]:
        """Add an axis that cuts a size into blocks. Return the start and the length of a program's block."""
        start = self.axis(ceil_div(size, block), serial) * block
        return start, at_most(size - start, block)

    @property
    def order(self) -> list[int]:
        """The axes, fastest first."""
        return sorted(range(len(self.sizes)), key=self._serial.__getitem__)[::-1]

    @property
    def tasks(self) -> int:
        return math.prod(size for size, serial in zip(self.sizes, self._serial, strict=True) if not serial)

    @property
    def steps(self) -> int:
        return math.prod(size for size, serial in zip(self.sizes, self._serial, strict=True) if serial)
