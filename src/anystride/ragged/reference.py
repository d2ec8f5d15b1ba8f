"""The ragged product as a loop over components: the specification, and the `reference` back end."""

import math

import torch
from torch import Tensor

from anystride.core.allocation import allocate
from anystride.core.layouts import Shape
from anystride.core.operands import cast_bytes, compute_type, deep_sum_type, without_autocast
from anystride.core.operators import Tensors
from anystride.ragged.geometry import Term, geometry_of
from anystride.ragged.problem import OPERANDS, Settings, present


def product(tensors: Tensors, settings: Settings, device: torch.device) -> tuple[Tensor, int]:
    """The result, and the bytes of operands that were cast."""
    dtype = compute_type(settings.dtype) if settings.dtype.is_floating_point else settings.dtype
    terms = settings.terms(tensors)
    summed = [_summed_length(term, settings.result) for term in terms[:2] if term.tensor is not None]
    dtype = deep_sum_type(dtype, max(summed, default=1), device)
    total = allocate(settings._replace(dtype=dtype).layout, device)
    geometry = geometry_of(present(terms, total), settings.padding is not None)
    total.fill_(0 if settings.padding is None else settings.padding)
    operands = tensors[: len(OPERANDS)]
    components = geometry.volumes().nonzero()[0].tolist()
    parts = {n: geometry.view("result", total, n, own=True).zero_() for n in components if total.numel()}
    labels = list(range(len(geometry.sizes)))
    for n, part in parts.items():
        first, second, addend = (
            None if x is None else geometry.view(name, x, n, own=name == "addend").to(dtype)
            for name, x in zip(OPERANDS, operands, strict=True)
        )
        if addend is not None:
            part += addend
        if first is not None and second is not None and geometry.sizes[:, n].all():
            with without_autocast(device.type):
                kept = [label for label in labels if part.shape[label] > 1]
                part += torch.einsum(first, labels, second, labels, kept).view(part.shape)
    return total.to(settings.dtype), cast_bytes(operands, dtype)


def _summed_length(factor: Term, kept: Shape) -> int:
    """An upper bound."""
    shape: Shape = factor.tensor.shape
    return (
        shape[0] if factor.is_flat else math.prod(n for n, x in zip(shape, factor.labels, strict=True) if x not in kept)
    )
