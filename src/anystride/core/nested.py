"""Taking PyTorch's nested tensors apart and putting them together. No other file uses their private interface."""

from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor

from anystride.core.segments import Integers, own_offsets, segments_of


@dataclass(frozen=True, eq=False)
class Jagged:
    """What makes a jagged tensor of its values. Tensors that share the offsets have the same ragged size."""

    offsets: Tensor
    lengths: Tensor | None
    axis: int
    """The packed one, in the values."""
    shortest: int | None = None
    longest: int | None = None
    """Of the lengths, where they are known. Without the second, PyTorch pads to a wrong size."""

    @property
    def segments(self) -> Tensor:
        return segments_of(self.offsets, self.lengths)

    @property
    def table(self) -> Tensor:
        """In the form from `core.segments` that is cheapest to make."""
        return own_offsets(self.offsets) if self.lengths is None else self.segments

    def along(self, axis: int) -> "Jagged":
        return replace(self, axis=axis)

    def wrap(self, values: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.nested.nested_tensor_from_jagged(
                values, self.offsets, self.lengths, self.axis + 1, self.shortest, self.longest
            )
        nested: Tensor = _Wrap.apply(values, self)  # type: ignore[no-untyped-call]
        return nested


def open_jagged(nested: Any) -> tuple[Tensor, Jagged]:
    """The values, differentiably."""
    known = nested._maybe_min_seqlen, nested._maybe_max_seqlen
    jagged = Jagged(nested.offsets(), nested.lengths(), nested._ragged_idx - 1, *known)
    if torch.compiler.is_compiling():
        return nested.values(), jagged
    return _Unwrap.apply(nested, jagged), jagged  # type: ignore[no-untyped-call]


# PyTorch's own wrapping and unwrapping have no second derivatives. Each of these two is the other's backward.
# Each returns a detached view, which shares its base's version, so that a change in place is noticed.


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, jagged: Jagged) -> Tensor:
        from torch.nested._internal import nested_tensor  # slow to import

        described = jagged.offsets, jagged.lengths, jagged.axis + 1, jagged.shortest, jagged.longest
        nested: Tensor = nested_tensor.nested_view_from_values_offsets_lengths(values, *described)
        return nested.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return open_jagged(gradient)[0], None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nested: Any, jagged: Jagged) -> Tensor:
        ctx.jagged = jagged
        values: Tensor = nested.values().detach()
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.jagged.wrap(gradient), None


def _table_of(nested: Any) -> Integers:
    starts, sizes = nested._nested_tensor_storage_offsets().numpy(), nested._nested_tensor_size().numpy()
    return numpy.concatenate([starts[:, None], sizes, nested._nested_tensor_strides().numpy()], 1)


def open_strided(nested: Tensor) -> tuple[Tensor, Integers]:
    """The whole buffer, differentiably, and a row for each component: its start, its sizes and its strides."""
    buffer = nested.values()
    if buffer.grad_fn is not None:
        buffer.grad_fn.register_prehook(_refuse_second_derivatives)
    return buffer, _table_of(nested)


def wrap_strided(buffer: Tensor, table: Tensor, grad_table: Tensor) -> Tensor:
    """A strided nested tensor that fills its buffer. Backward writes the gradient's table into `grad_table`.

    PyTorch passes on only a gradient's buffer, without the strides that give it meaning.
    """
    rows, rank = table.numpy(), table.shape[1] // 2
    parts = rows[:, 1 : 1 + rank], rows[:, 1 + rank :], rows[:, 0]
    nested: Tensor = torch._nested_view_from_buffer(buffer, *[torch.from_numpy(x.copy()) for x in parts])
    elements = buffer.numel()

    def note_layout(gradients: tuple[Tensor | None]) -> None:
        _refuse_second_derivatives(gradients)
        if (gradient := gradients[0]) is None:
            return
        if (held := gradient.values().numel()) != elements:  # Autograd would refuse it, and a hook cannot replace it.
            raise RuntimeError(
                f"the gradient is part of a buffer of {held} elements, but PyTorch expects one of {elements}: "
                "rebuild it with torch.nested.as_nested_tensor(list(gradient.unbind()))"
            )
        grad_table.numpy()[:] = _table_of(gradient)  # unseen by autograd, which has saved it

    if nested.grad_fn is not None:
        nested.grad_fn.register_prehook(note_layout)
    return nested


def _refuse_second_derivatives(_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "strided nested tensors, which include products with two ragged axes, have first derivatives only"
        )
