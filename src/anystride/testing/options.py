"""The checker's options, and their validation."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from anystride.testing.layouts import ALL_RECIPES

AS_GIVEN = "as given"
ALIASED = "aliased"
AGAIN = "contiguous again"
LAYOUT_NAMES = (*ALL_RECIPES, AS_GIVEN, ALIASED, AGAIN)


@dataclass(frozen=True, kw_only=True)
class Options:
    operands: Collection[int | str] | None = None
    layouts: Collection[str] | None = None
    skip: Collection[str] = ()
    in_place: Collection[int | str] = ()
    tolerance: float | None = None
    seed: int = 0
    measure: bool = False

    def __post_init__(self) -> None:
        for name in ("operands", "layouts", "skip", "in_place"):
            given, selects = getattr(self, name), name in ("operands", "layouts")
            if given is None and selects:
                continue
            of_layouts = name in ("layouts", "skip")
            listed = isinstance(given, Collection) and not isinstance(given, str)
            if not listed or not all(type(x) in (int, str) for x in given):
                raise TypeError(
                    f"{name} is {given!r}, but must be a list of {'positions and ' * (not of_layouts)}names"
                )
            if selects and not given:
                raise ValueError(f"{name} is empty, but must name at least one, or be None for all")
            if of_layouts and (unknown := [x for x in given if x not in LAYOUT_NAMES]):
                raise ValueError(f"{name} has {unknown[0]!r}, but the layouts are {', '.join(map(repr, LAYOUT_NAMES))}")
            object.__setattr__(self, name, tuple(given))
        if self.tolerance is not None:
            if isinstance(self.tolerance, bool) or not isinstance(self.tolerance, int | float):
                raise TypeError(f"tolerance is {self.tolerance!r}, but must be a number or None")
            if not 0 <= self.tolerance < math.inf:
                raise ValueError(f"tolerance is {self.tolerance}, but must be finite and at least 0")
        if type(self.seed) is not int:
            raise TypeError(f"seed is {self.seed!r}, but must be an integer")
        if not 0 <= self.seed < 2**32:
            raise ValueError(f"seed is {self.seed}, but must be from 0 to 2**32 - 1")
        if not isinstance(self.measure, bool):
            raise TypeError(f"measure is {self.measure!r}, but must be True or False")
