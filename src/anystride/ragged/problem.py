"""The ragged product, as every back end sees it. For each component::

    result[labels] = addend[labels] + Σ first[labels] · second[labels]

The sum is over the labels, and the components, along which the result doesn't vary. The addend or the two factors may
be absent, so this is also the copy that pads and unpads. What no component covers is `padding`, or 0. Each gradient
is the same operator, with the tensors' roles exchanged.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anystride.core.layouts import Layout, Shape, dense
from anystride.ragged.geometry import Term, Terms

OPERANDS = ("first", "second", "addend")
TENSORS = (*OPERANDS, "result")
TABLES = (*(f"{name}_table" for name in TENSORS), "grad_table")
"""They follow the operands. The last is that of the result's gradient, if it is not the result's own."""
ABSENT = Term("", None, ())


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
        return dense(self.shape, self.dtype, self.order)

    def terms(self, tensors: Sequence[Any]) -> list[Term]:
        """The four, from the operator's tensors or a plan's buffers. The result's has no tensor."""
        operands, tables = tensors[: len(OPERANDS)], tensors[len(OPERANDS) :]
        labels = self.first, self.second, self.addend, self.result
        return list(map(Term, self.names.split(","), (*operands, None), labels, self.packed, tables))


def present(terms: Sequence[Term], result: Any) -> Terms:
    """Those that have a tensor, by the names in TENSORS."""
    *operands, last = terms
    named = zip(TENSORS, (*operands, last._replace(tensor=result)), strict=True)
    return {key: term for key, term in named if term.tensor is not None}
