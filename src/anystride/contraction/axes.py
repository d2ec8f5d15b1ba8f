"""A contraction in terms of strides alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from anystride.contraction.problem import Labels, Settings, accumulation_type, label_sizes, label_strides
from anystride.core import axes
from anystride.core.layouts import Layout
from anystride.core.plan import Buffer, Plan

FIRST, SECOND, RESULT = range(3)


@dataclass(frozen=True)
class Axis(axes.Axis):
    """Its strides are in the first operand, the second and the result."""

    @property
    def summed(self) -> bool:
        return not self.strides[RESULT]

    def only_in(self, operand: int) -> bool:
        """Whether it is one of the result's axes, and of the two operands only this one varies along it."""
        return not self.summed and bool(self.strides[operand]) and not self.strides[1 - operand]


class Update(NamedTuple):
    """result = beta · result + alpha · Σ first · second."""

    labels: tuple[Labels, Labels, Labels]
    backend: str
    precision: torch.dtype | None = None
    input_precision: str | None = None
    """How a GPU multiplies float32, if not as PyTorch's setting says."""
    alpha: str = ""
    """"real", "complex", or "" for 1."""
    beta: str = ""
    """Likewise, with "" for 0."""
    blas: bool = True
    """Whether BLAS treats alpha and beta as the kernels do."""
    factors: tuple[float, float, float, float] = (1.0, 0.0, 0.0, 0.0)
    """The real and imaginary parts of alpha, and of beta."""
    reversed: tuple[tuple[int, ...], ...] = ()
    """For each of the three tensors, the axes along which its values run backwards. It is empty if none has any."""

    @staticmethod
    def of(settings: Settings) -> "Update":
        return Update((settings.first, settings.second, settings.result), settings.backend, settings.precision)


@dataclass(frozen=True)
class Problem:
    tensors: tuple[Buffer | None, ...]
    """The two operands and the result."""
    axes: Sequence[Axis]
    update: Update

    @property
    def result(self) -> Buffer:
        result = self.tensors[RESULT]
        assert result is not None
        return result

    @property
    def complex(self) -> bool:
        return any(x and x.dtype.is_complex for x in self.tensors)

    @property
    def dtype(self) -> torch.dtype:
        """The real one computed in."""
        return accumulation_type([x for x in self.tensors[:RESULT] if x], self.result.dtype)

    def forwards(self) -> "Problem":
        """The same sums, with each axis walked upwards in the tensor where its elements lie closest together.

        Only a stride of +1 is read as vectors. Of tensors with equal strides, the largest decides.
        """
        elements = [axes.extent(axis for axis in self.axes if axis.strides[tensor]) for tensor in range(3)]
        turned, offsets = [], [0, 0, 0]
        for axis in self.axes:
            strides = axis.strides
            holders = [tensor for tensor in range(3) if strides[tensor]]
            if holders and strides[min(holders, key=lambda n: (abs(strides[n]), -elements[n]))] < 0:
                offsets = [offset + (axis.size - 1) * stride for offset, stride in zip(offsets, strides, strict=True)]
                strides = tuple([-stride for stride in strides])
            turned.append(Axis(axis.size, strides))
        tensors = [x and replace(x, offset=x.offset + offset) for x, offset in zip(self.tensors, offsets, strict=True)]
        return Problem(tuple(tensors), axes.merged(turned), self.update)

    def split_k(self, plan: Plan, num_splits: int) -> tuple["Problem", "Problem", int]:
        """For a sum that is cut into splits, each with a dense copy of the result: the problem of a split, the one that
        adds up the copies, and the stride between those."""
        scattering, gathering, step = list(self.axes), [], 1
        for n, axis in sorted(enumerate(self.axes), key=lambda entry: abs(entry[1].strides[RESULT])):
            if not axis.summed:
                scattering[n] = Axis(axis.size, (axis.strides[FIRST], axis.strides[SECOND], step))
                gathering.append(Axis(axis.size, (step, 0, axis.strides[RESULT])))
                step *= axis.size
        partials = plan.workspace((num_splits * step,), self.dtype.to_complex() if self.complex else self.dtype)
        plain = Update(*self.update[:4])
        gathered = axes.merged([*gathering, Axis(num_splits, (step, 0, 0))])
        gather = replace(self, tensors=(partials, None, self.result), axes=gathered)
        return Problem((*self.tensors[:RESULT], partials), scattering, plain), gather, step


def axes_of(tensors: Sequence[Layout | None], labels: Sequence[Labels]) -> list[Axis] | None:
    """Merged, or None if there is nothing to sum."""
    labelled = list(zip(labels, tensors, strict=True))
    sizes = label_sizes([(own, x.shape) for own, x in labelled if x])
    if 0 in sizes.values():
        return None
    strides = [label_strides(own, x.shape, x.strides) if x else {} for own, x in labelled]
    return axes.merged(Axis(size, tuple([x.get(label, 0) for x in strides])) for label, size in sizes.items())
