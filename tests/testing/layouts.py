"""The checker's layouts, in the forms that the suite's own tests take them."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from anystride.core.layouts import dense_strides
from anystride.testing.layouts import RECIPES, strided

Arrange = Callable[[Tensor], Tensor | None]
"""Makes a new tensor of the same shape and dtype, or None where the layout doesn't apply."""


LAYOUTS: dict[str, Arrange] = {name: recipe.arrange for name, recipe in RECIPES.items()}
"""Expanded and overlapping layouts change the values. All others keep them."""


def layouts(x: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Each layout that applies to `x`, by name."""
    for name, arrange in LAYOUTS.items():
        if (arranged := arrange(x)) is not None:
            yield name, arranged


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with the axes in this order in memory, outermost first."""
    return strided(x, dense_strides(tuple(x.shape), order))
