"""The vendor's mathematical functions. Triton's interpreter has none of them, so NumPy's stand in there."""

import types
from collections.abc import Callable
from typing import Any

import numpy
import triton.language as tl
from triton.language.extra import libdevice

from anystride.gpu.machine import INTERPRETED

__all__ = ["libdevice"]

_STAND_INS = {
    "acos": numpy.arccos,
    "asin": numpy.arcsin,
    "atan2": numpy.arctan2,
    "pow": numpy.power,
    "nearbyint": numpy.rint,  # Triton 3.6 has no rint for ROCm.
    "fmod": numpy.fmod,
    "log1p": numpy.log1p,
    "expm1": numpy.expm1,
    "tanh": numpy.tanh,
}


def _interpreted(function: Callable[..., Any]) -> Callable[..., tl.tensor]:
    from triton.runtime.interpreter import TensorHandle

    def call(*arguments: tl.tensor) -> tl.tensor:
        arguments = tuple(tl.broadcast(*arguments)) if len(arguments) > 1 else arguments
        first = arguments[0]
        return tl.tensor(TensorHandle(function(*(x.handle.data for x in arguments)), first.handle.dtype), first.type)

    return call


if INTERPRETED:
    libdevice = types.SimpleNamespace(**{name: _interpreted(function) for name, function in _STAND_INS.items()})
