"""A contraction in terms of strides alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from anystride.contraction.problem import Settings, label_sizes, label_strides
from anystride.core import axes
from anystride.core.layouts import Layout

FIRST, SECOND, RESULT = range(3)

Run = Callable[[Tensor | None, Tensor | None, Tensor, complex, complex], None]
"""A planned contraction. It takes the two operands, the result, alpha and beta."""


@dataclass(frozen=True)
class Axis(axes.Axis):
    """Its strides are in the first operand, the second and the result."""

    @property
    def summed(self) -> bool:
        return not self.strides[RESULT]

    def only_in(self, operand: int) -> bool:
        """Whether it is one of the result's axes, and of the two operands only this one varies along it."""
        return not self.summed and bool(self.strides[operand]) and not self.strides[1 - operand]


def axes_of(
    tensors: Sequence[Layout | None], settings: Settings, unit: Callable[[Layout], int] = lambda _: 1
) -> list[Axis] | None:
    """Merged, with each tensor's strides multiplied by its `unit`. None if there is nothing to sum."""
    labelled = list(zip((settings.first, settings.second, settings.result), tensors, strict=True))
    sizes = label_sizes([(labels, x.shape) for labels, x in labelled if x])
    if 0 in sizes.values():
        return None
    strides = [label_strides(labels, x.shape, [n * unit(x) for n in x.strides]) if x else {} for labels, x in labelled]
    return axes.merged(Axis(size, tuple([x.get(label, 0) for x in strides])) for label, size in sizes.items())


def in_chunks(given: Sequence[Axis], chunks: int, unit: int) -> tuple[list[Axis], list[Axis], int]:
    """For a sum cut into chunks, each with a dense copy of the result, in which an element counts `unit`: the axes
    of a chunk, those of the contraction that sums the copies, and the stride between the copies."""
    scattering, gathering, step = list(given), [], unit
    for n, axis in sorted(enumerate(given), key=lambda entry: entry[1].strides[RESULT]):
        if not axis.summed:
            scattering[n] = Axis(axis.size, (axis.strides[FIRST], axis.strides[SECOND], step))
            gathering.append(Axis(axis.size, (step, 0, axis.strides[RESULT])))
            step *= axis.size
    return scattering, axes.merged([*gathering, Axis(chunks, (step, 0, 0))]), step
