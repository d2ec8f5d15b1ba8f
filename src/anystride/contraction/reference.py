"""A contraction in plain PyTorch: the specification, and the `reference` back end."""

import math

import torch
from torch import Tensor

from anystride.contraction.problem import Settings, accumulation_type, label_sizes, label_strides
from anystride.core.allocation import allocate
from anystride.core.layouts import layout_of
from anystride.core.operands import cast_bytes, deep_sum_type, without_autocast


def contract(operands: list[Tensor], settings: Settings) -> tuple[Tensor, int]:
    """The result, and the bytes of operands that were cast."""
    labelled = list(zip((settings.first, settings.second), operands, strict=False))
    sizes = label_sizes([*((labels, x.shape) for labels, x in labelled), (settings.result, settings.shape)])
    result = allocate(settings.layout, operands[0].device).zero_()
    if 0 in sizes.values():
        return result, 0

    dtype = torch.int64
    if settings.dtype.is_floating_point or settings.dtype.is_complex:
        dtype = accumulation_type(list(map(layout_of, operands)), settings.dtype)
        if isinstance(settings.alpha, complex) or any(x.is_complex() for x in operands):
            dtype = dtype.to_complex()
        dtype = deep_sum_type(dtype, math.prod(sizes.values()) // result.numel(), result.device)

    # Axes of size 1 are dropped, since `torch.einsum` has only 52 labels.
    numbers = {label: number for number, label in enumerate(label for label in sizes if sizes[label] > 1)}
    arguments: list[object] = []
    held: set[int] = set()
    for labels, x in labelled:
        varying = [label for label, size in zip(labels, x.shape, strict=True) if size > 1]
        arguments += [x.squeeze().to(dtype), [numbers[label] for label in varying]]
        held.update(varying)
    strides = label_strides(settings.result, result.shape, result.stride())
    with without_autocast(result.device.type):
        total = torch.einsum(*arguments, [numbers[label] for label in strides if label in held])
    total = total[(*(slice(None) if label in held else None for label in strides), ...)]
    if total.is_complex() and not settings.alpha.imag:  # a complex product would make NaN of an infinite part
        total = torch.complex(total.real * settings.alpha.real, total.imag * settings.alpha.real)
    else:
        total = total * settings.alpha
    diagonal = result.as_strided([sizes[label] for label in strides], list(strides.values()))
    diagonal.copy_(total if result.is_complex() else total.real)
    return result, cast_bytes(operands, dtype)
