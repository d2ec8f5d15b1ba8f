"""Checks of shapes and dtypes that the pair operators share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.operands import HALF, REAL, autocast_type, check_operands, result_type


def check_tensors(
    leading: Mapping[str, Tensor], others: Mapping[str, Tensor | None], required: tuple[str, ...], backend: str | None
) -> tuple[torch.dtype, str]:
    """Return the result's dtype and the back end.

    The `leading` tensors give that dtype. The others may be float32 instead, and a mask of any real dtype.
    """
    for name in required:
        if others[name] is None:
            raise TypeError(f"{name} is None, but a tensor is expected")
    given = {name: x for name, x in others.items() if x is not None}
    device = check_operands({**leading, **given})
    autocast = autocast_type(device.type)
    dtype = result_type({name: x.dtype for name, x in leading.items()}, autocast)
    for name, x in given.items():
        if name == "mask":
            if x.dtype not in REAL:
                raise TypeError(f"mask has dtype {x.dtype}, but a boolean, integer or floating one is expected")
        elif x.dtype not in (torch.float32, dtype) and not (dtype == autocast and x.dtype in HALF):
            first, like = next(iter(leading.items()))
            raise TypeError(f"{name} has dtype {x.dtype}, but float32 or {first}'s dtype, {like.dtype}, is expected")
    return dtype, backends.choose(backend, device)


def check_rank(name: str, tensor: Tensor, axes: str) -> None:
    if len(tensor.shape) != axes.count(",") + 1:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {axes} is expected")


def check_shape(name: str, tensor: Tensor | None, axes: str, *sizes: int) -> None:
    if tensor is not None and tuple(tensor.shape) != sizes:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but {axes} = {sizes} is expected")
