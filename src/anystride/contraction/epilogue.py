"""What is done to a product's sums before they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass

from anystride.core.plan import Buffer
from anystride.expr.graph import Node, leaf, to_text

SUM = leaf(0, 1)
SCALARS = 2


@dataclass(frozen=True)
class Epilogue:
    """Elementwise formulas, one for the result and then one for each further output.

    Their leaves are numbered: the sum, then each input, then the scalars. All tensors have the result's labels.
    """

    formulas: Sequence[Node]
    inputs: Sequence[Buffer] = ()
    outputs: Sequence[Buffer] = ()
    """At most two."""
    scalars: Sequence[float] = ()

    @property
    def text(self) -> str:
        return to_text(self.formulas, range(1 + len(self.inputs) + SCALARS))[0]


def given(position: int) -> Node:
    """The input with this position. The scalars follow the inputs."""
    return leaf(1 + position, 1)
