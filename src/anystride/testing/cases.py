"""Which tensors to pass in which layouts: each alone, and then all together."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from anystride.testing.arrays import unreversed
from anystride.testing.calls import ALL, Slot
from anystride.testing.layouts import ALL_RECIPES, CONTIGUOUS, Recipe, reaching, recipe_of
from anystride.testing.options import AGAIN, ALIASED, AS_GIVEN
from anystride.testing.running import Prepare
from anystride.testing.tensors import arranged, describe, memory_of, nudged, plain, shares_elements, varied

_ORIGINS = {
    AS_GIVEN: "the arguments of this check",
    ALIASED: "fn(x, x), as in self-attention",
    AGAIN: "any call after one in another layout, if a plan is cached without its strides",
}


@dataclass(frozen=True)
class Member:
    """One tensor's part in a case."""

    slot: Slot
    view: str
    """The description of what is passed."""
    changes_values: bool = False
    recipe: Recipe | None = None
    alias_of: Slot | None = None
    elements: int = 0


@dataclass(frozen=True)
class Case:
    """Tensors that are not members are contiguous."""

    layout: str
    members: tuple[Member, ...] = ()

    @property
    def operand(self) -> int | str:
        return self.members[0].slot.operand if len(self.members) == 1 else ALL

    @property
    def name(self) -> str:
        return self.members[0].slot.name if len(self.members) == 1 else ALL

    @property
    def view(self) -> str:
        if len(self.members) == 1:
            return self.members[0].view
        return "; ".join(f"{x.slot.name} {x.view}" for x in self.members) or "contiguous tensors"

    @property
    def origin(self) -> str:
        return _ORIGINS.get(self.layout) or ALL_RECIPES[self.layout].origin

    @property
    def changes_values(self) -> bool:
        return any(x.changes_values for x in self.members)

    def without(self, names: Collection[str]) -> "Case":
        return replace(self, members=tuple(x for x in self.members if x.slot.name not in names))

    def spread(self, distance: int) -> "Case":
        """The same members, each reaching past this many elements."""
        recipe = Recipe(self.origin, reaching(distance))
        return replace(self, members=tuple(replace(x, recipe=recipe) for x in self.members))

    def preparation(self) -> Prepare:
        """For one run in the layout."""
        members, made = {x.slot: x for x in self.members}, dict[Slot, Tensor]()

        def prepare(slot: Slot, x: Tensor) -> Tensor:
            member, view = members.get(slot), None
            if member and member.alias_of:
                view = made[member.alias_of].detach()
            elif member and member.recipe:
                view = arranged(x, member.recipe)  # None if the result's shape depends on values that have changed
            made[slot] = plain(x) if view is None else view
            return made[slot]

        return prepare

    def contiguous_preparation(self, nudge: int | None = None) -> Prepare:
        """For one run on contiguous copies of the same values, or on values nudged from this seed."""
        in_layout, changed = self.preparation(), self.changes_values
        seeds = itertools.count((nudge or 0) * 10_007 + 1)

        def prepare(slot: Slot, x: Tensor) -> Tensor:
            x = unreversed(in_layout(slot, x)) if changed else x
            return plain(x if nudge is None else nudged(x, next(seeds)))

        return prepare


def on_varied_values(prepare: Prepare, seed: int) -> Prepare:
    """For one run like that of `prepare`, on values that are a few percent off. The seed alone decides how."""
    seeds = itertools.count(seed * 10_007 + 5_003)
    return lambda slot, x: prepare(slot, varied(x, next(seeds)))


BASELINE = Case(CONTIGUOUS)


def plan(
    tensors: Mapping[Slot, Tensor], written: Collection[Slot], declared: Collection[Slot], layouts: Collection[str]
) -> list[Case]:
    """The cases in the order to run them. Layouts that come to the same thing for these shapes are run once.

    `written` are the tensors that the function writes to, and `declared` those of them that PyTorch knows about.
    """
    cases: dict[tuple[tuple[Slot, str], ...], Case] = {}
    for layout in layouts:
        members = [x for x in _members(tensors, layout) if _is_legal(x, written, declared)]
        groups = [(x,) for x in members]
        for group in [*groups, tuple(members)] if len(members) > 1 else groups:
            cases.setdefault(tuple((x.slot, x.view) for x in group), Case(layout, group))
    return [*cases.values(), *[Case(AGAIN)] * (AGAIN in layouts)]


def _is_legal(member: Member, written: Collection[Slot], declared: Collection[Slot]) -> bool:
    if member.slot not in written and member.alias_of not in written:
        return True
    if member.recipe and member.recipe.read_only:
        return False
    # PyTorch resolves a lazy bit in a copy, and copies back only the writes that it knows of.
    return not member.changes_values and (member.slot in declared or not (member.recipe and member.recipe.bit))


def _members(tensors: Mapping[Slot, Tensor], layout: str) -> Iterator[Member]:
    if layout == ALIASED:
        yield from _aliases(tensors)
        return
    for slot, x in tensors.items():
        recipe = _given_recipe(slot, x) if layout == AS_GIVEN else ALL_RECIPES.get(layout)
        if recipe and recipe.suits(slot.is_array) and (view := arranged(x, recipe)) is not None:
            yield Member(slot, describe(view), shares_elements(view), recipe, elements=memory_of(x).numel())


def _given_recipe(slot: Slot, x: Tensor) -> Recipe | None:
    if slot.role == "gradient" or (x.is_nested and memory_of(x).ndim < x.dim() - 1):
        return None
    recipe = recipe_of(memory_of(x))
    return recipe if (view := arranged(x, recipe)) is not None and describe(view) != describe(plain(x)) else None


def _aliases(tensors: Mapping[Slot, Tensor]) -> Iterator[Member]:
    """Each floating argument in the memory of the first that is like it. Integers may not be valid for each other."""
    first: dict[object, Slot] = {}
    for slot, x in tensors.items():
        if slot.role == "argument" and not x.is_nested and (x.is_floating_point() or x.is_complex()):
            other = first.setdefault((x.shape, x.dtype, x.device), slot)
            if other != slot:
                yield Member(slot, f"the memory of {other.name}", changes_values=True, alias_of=other)
