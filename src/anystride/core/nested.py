"""Taking PyTorch's nested tensors apart and putting them together. No other file uses their private interface."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from anystride.core.operators import read_once
from anystride.core.segments import Sizes, own_offsets

_contiguous_strides_and_starts = torch._nested_compute_contiguous_strides_offsets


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
    def table(self) -> Tensor:
        """In the form from `core.segments` that is cheapest to make."""
        if self.lengths is None:
            return own_offsets(self.offsets)
        return read_once(torch.stack([self.offsets[:-1].long(), self.lengths], 1))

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


def _table_of(nested: Any, sizes: Tensor) -> Tensor:
    return torch.column_stack((nested._nested_tensor_storage_offsets(), sizes, nested._nested_tensor_strides()))


def open_strided(nested: Any) -> tuple[Tensor, Tensor, list[Sizes]]:
    """The whole buffer, differentiably; a row for each component with its start, sizes and strides; and their shape."""
    sizes = nested._nested_tensor_size()
    shape = [x[0] if x.count(x[0]) == len(x) else x for x in sizes.numpy().T.tolist()]
    return nested.values(), _table_of(nested, sizes), shape


class Strided:
    """What makes a strided nested tensor of a buffer that holds contiguous components, one after another.

    PyTorch passes on only a gradient's buffer, without the strides that give it meaning. So backward writes the
    gradient's table into `grad_table`.
    """

    def __init__(self, shape: Sequence[Sizes], count: int) -> None:
        by_axis = [x if isinstance(x, list) else [x] * count for x in shape]
        self.shape = (sum(map(math.prod, zip(*by_axis, strict=True))),)
        """The buffer's."""
        self._sizes = sizes = torch.from_numpy(numpy.array(by_axis, numpy.int64).T).contiguous()
        # With no components, PyTorch's function would crash.
        self._strides, self._starts = _contiguous_strides_and_starts(sizes) if count else (sizes, sizes[:, 0])
        self.table = torch.column_stack((self._starts, sizes, self._strides))
        self.grad_table = self.table.clone()

    def wrap(self, buffer: Tensor) -> Tensor:
        nested: Tensor = torch._nested_view_from_buffer(buffer, self._sizes, self._strides, self._starts)
        if (node := nested.grad_fn) is not None:
            node.register_prehook(self._note_layout)
        return nested

    def _note_layout(self, gradients: Any) -> None:
        _refuse_second_derivatives(gradients)
        if (gradient := gradients[0]) is None:
            return
        strides, starts = gradient._nested_tensor_strides(), gradient._nested_tensor_storage_offsets()
        if strides is self._strides and starts is self._starts:  # which `grad_table` holds already
            return
        if (held := gradient.values().numel()) != self.shape[0]:  # Autograd would refuse it. A hook cannot replace it.
            raise RuntimeError(
                f"the gradient is part of a buffer of {held} elements, but PyTorch expects one of {self.shape[0]}: "
                "rebuild it with torch.nested.as_nested_tensor(list(gradient.unbind()))"
            )
        # Through NumPy, so that autograd, which has saved the table, sees no change.
        self.grad_table.numpy()[:] = _table_of(gradient, gradient._nested_tensor_size()).numpy()
        self._strides, self._starts = strides, starts


def first_derivatives_only(buffer: Tensor) -> None:
    """Refuse to record the way from a buffer's gradient to its nested tensor's, which would lose the strides."""
    if buffer.grad_fn is not None:
        buffer.grad_fn.register_prehook(_refuse_second_derivatives)


def _refuse_second_derivatives(_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "strided nested tensors, which include products with two ragged axes, have first derivatives only"
        )
