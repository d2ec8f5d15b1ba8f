"""A kernel's side of the mods: their arguments, how a plan binds those, and the calls on each tile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anystride.attention.cpu import mod_routines
from anystride.attention.cpu.hoisting import Place, Variant
from anystride.attention.cpu.tiling import MEMBERS
from anystride.attention.mods import INDICES, Leaf, Mod, table_of
from anystride.attention.problem import Settings
from anystride.attention.space import COUNTERS, QUERIES, Space
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer
from anystride.jit import Coordinate, Flag, Int, Table, Value, View, local, when
from anystride.jit.parameters import Tensors
from anystride.jit.routine import call_at
from anystride.jit.target import selected


@dataclass(frozen=True, eq=False)
class ModArguments:
    change_scores: Int
    find_visible: Int
    add_gradients: Int
    """These are the routines' addresses, or 0."""
    sloped: Flag
    """Whether `change_scores` also gives its derivative. Otherwise that is 1."""
    batch: Coordinate
    head: Coordinate
    query: Coordinate
    split: Coordinate
    steps: Table
    """For each of those three indices, its step from member to member, and from row to row."""
    numbers: Table
    tensors: Tensors


def bind(
    space: Space,
    corner: Sequence[int],
    split: int,
    tensors: Mapping[str, Buffer],
    sums: Mapping[int, Buffer],
    settings: Settings,
) -> dict[str, Any]:
    """`sums` are what the launch adds the captured tensors' gradients to."""
    arguments: dict[str, Any] = dict.fromkeys(
        ("change_scores", "find_visible", "add_gradients", "batch", "head", "query", "split"), 0
    )
    if not settings.score_mod and not settings.mask_mod:
        return arguments | {"sloped": False, "steps": [], "numbers": [], "tensors": []}
    counters, table = [space.operands[name].along for name in COUNTERS], table_of(tensors, sums)
    along_rows = next((index for index, x in zip(INDICES, counters, strict=False) if x[QUERIES]), Leaf.QUERY)

    def address(routine: Any, text: str, **constants: Any) -> int:
        slots = Mod.of(text).slots(constants.get("slots", ()))  # so that other tensors' dtypes compile nothing
        kinds = [(x.dtype, x.negated) if x and slot in slots else None for slot, x in enumerate(table)]
        variant = Variant(int(along_rows), tuple(kinds[: max(slots, default=-1) + 1]))
        return mod_routines.address(
            routine, compute_type(settings.dtype), selected(), text=text, variant=variant, **constants
        )

    sloped = "grad_result" in tensors and bool(settings.score_mod) and Mod.of(settings.score_mod).is_sloped
    if settings.score_mod:
        arguments["change_scores"] = address(mod_routines.change_scores, settings.score_mod, sloped=sloped)
    if settings.mask_mod:
        arguments["find_visible"] = address(mod_routines.find_visible, settings.mask_mod)
    if settings.score_mod and sums:
        arguments["add_gradients"] = address(mod_routines.add_gradients, settings.score_mod, slots=tuple(sums))
    for name, along in zip(("batch", "head", "query"), counters, strict=True):
        arguments[name] = sum(index * step for index, step in zip(corner, along, strict=True))
    steps = [[x[MEMBERS], x[QUERIES]] for x in counters]
    return arguments | {
        "split": split,
        "sloped": sloped,
        "steps": steps,
        "numbers": [list(settings.numbers)],
        "tensors": table,
    }


class Modding:
    def __init__(self, arguments: ModArguments, sequence: Value, first_key: Value, shift: Value) -> None:
        self.changes, self.masks, self.adds = (
            x != 0 for x in (arguments.change_scores, arguments.find_visible, arguments.add_gradients)
        )
        self.sloped, self._arguments, self._first_key = arguments.sloped, arguments, first_key
        self._firsts = arguments.batch + sequence, arguments.head, arguments.query
        self.place = local(torch.int64, len(Place))
        for word, number in ((Place.SHIFT, shift), (Place.SPLIT, arguments.split), (Place.WHOLE, 1)):
            self.place.set(word, number)

    def run(
        self, routine: Value, views: Sequence[View], member: Value | int, top: Value, left: Value, *size: Value
    ) -> None:
        """On the tile with this corner, and then this height and width. It does nothing if there is no such routine."""
        given = self._arguments
        with when(routine != 0):
            for n, first in enumerate(self._firsts):
                self.place.set(Place.BATCH + n, first + member * given.steps.get(n, 0) + top * given.steps.get(n, 1))
            self.place.set(Place.ROW_STEP, sum(given.steps.get(n, 1) for n in range(len(self._firsts))))
            self.place.set(Place.KEY, self._first_key + left)
            call_at(routine, *[*views, *[views[0]] * 3][:4], *size, self.place, given.numbers.part(0), given.tensors)
