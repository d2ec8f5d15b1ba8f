"""Running a layer on a few rows at a time, so that what it forms on the way stays in the caches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from anystride.core.allocation import allocate
from anystride.core.layouts import dense
from anystride.core.operands import HALF
from anystride.core.operators import unwatched

_ELEMENTS = 1 << 21, 1 << 22
"""Of the widest tensor in a piece: without a gradient, and with one, which costs more calls for each piece."""
_FOR_A_GPU = 64  # times as many


def in_pieces(function: Callable[..., Tensor], moving: Sequence[Tensor], shared: Any, width: int) -> Tensor:
    """`function(*moving, shared)`, which treats each row alone and forms so many numbers for each position.

    The moving tensors and the result are (..., rows, columns, features). `shared` is any nesting of tuples. The
    result's rows and columns lie in the order of the first tensor's.
    """
    x = moving[0]
    if x.ndim < 3 or torch.compiler.is_compiling():
        return function(*moving, shared)
    leaves, structure = pytree.tree_flatten(shared)
    plain = unwatched([*moving, *[leaf for leaf in leaves if isinstance(leaf, Tensor)]])
    elements = _ELEMENTS[not plain] * (1 if x.is_cpu else _FOR_A_GPU)
    count = min(math.ceil(math.prod(x.shape[:-1]) * width / elements), x.shape[-3])
    if count <= 1:
        return function(*moving, shared)

    length, swapped = math.ceil(x.shape[-3] / count), x.stride(-3) < x.stride(-2)
    pieces = list(zip(*[y.split(length, -3) for y in moving], strict=True))
    if not plain:
        copies = zip(*[_copies(leaf, len(pieces)) for leaf in leaves], strict=True)
        parts = [function(*piece, structure.unflatten(own)) for piece, own in zip(pieces, copies, strict=True)]
        return _swap(torch.cat([_swap(part, swapped) for part in parts], -2 if swapped else -3), swapped)
    for number, piece in enumerate(pieces):
        part = function(*piece, shared)
        if not number:
            shape = *_swap(x, swapped).shape[:-1], part.shape[-1]
            result = _swap(allocate(dense(shape, part.dtype), x.device), swapped)
        result.narrow(-3, number * length, part.shape[-3]).copy_(part)
    return result


def _swap(x: Tensor, swapped: bool) -> Tensor:
    return x.transpose(-2, -3) if swapped else x


def _copies(x: Any, count: int) -> Sequence[Any]:
    """Views for the pieces. Autograd would round a half type's gradient after adding each piece's part."""
    if isinstance(x, Tensor) and x.dtype in HALF and x.requires_grad:
        return x.expand(count, *x.shape).unbind()
    return [x] * count
