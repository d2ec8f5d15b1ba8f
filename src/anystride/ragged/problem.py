"""The ragged product, as every back end sees it. For each component::

    result[labels] = addend[labels] + Σ first[labels] · second[labels]

The sum is over the labels, and the components, along which the result doesn't vary. The addend or the two factors may
be absent, so this is also the copy that pads and unpads. What no component covers is `padding`, or 0. Each gradient
is the same operator, with the tensors' roles exchanged.
"""

from typing import NamedTuple

import torch

from anystride.core.layouts import Layout, Shape, dense_strides, layout_of
from anystride.core.operators import Tensors
from anystride.ragged.geometry import Geometry, Role, geometry_of

OPERANDS = ("first", "second", "addend")
TENSORS = (*OPERANDS, "result")
TABLES = (*(f"{name}_table" for name in TENSORS), "incoming_table")
"""They follow the operands. The last is that of the result's gradient, if it is not the result's own."""


class Settings(NamedTuple):
    first: Shape
    second: Shape
    addend: Shape
    result: Shape
    packed: Shape
    """The packed axis of each of the four."""
    shape: Shape
    order: Shape
    """The result's axes as they lie in memory, outermost first."""
    padding: float | None
    """If given, this is a copy between tensors of different sizes."""
    dtype: torch.dtype
    backend: str
    names: str
    """What errors call the four, with commas between."""

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, dense_strides(self.shape, self.order), self.dtype)

    def roles(self, tensors: Tensors) -> list[Role]:
        labels = self.first, self.second, self.addend, self.result
        return list(map(Role, labels, self.packed, tensors[len(OPERANDS) :]))


def geometry_for(tensors: Tensors, settings: Settings) -> Geometry:
    """By the names in TENSORS."""
    layouts = [*(None if x is None else layout_of(x) for x in tensors[: len(OPERANDS)]), settings.layout]
    rows = zip(TENSORS, settings.names.split(","), layouts, settings.roles(tensors), strict=True)
    present = [(key, name, layout, role) for key, name, layout, role in rows if layout is not None]
    found = geometry_of({name: (layout, role) for _, name, layout, role in present}, settings.padding is not None)
    return Geometry(found.sizes, {key: found.tensors[name] for key, name, _, _ in present})
