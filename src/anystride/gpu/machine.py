"""What a plan may know of a device, and the types that a kernel computes in there."""

import functools
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from anystride.core.layouts import Layout
from anystride.core.operands import HALF
from anystride.core.symbolic import sym_max

INTERPRETED: bool = triton.knobs.runtime.interpret
TYPES = {torch.float64: tl.float64, torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

_NARROW = 2**31 - 2**24  # Indices run past an axis's end, by up to a tile for each split of a sum.
_CHAIN, _COARSE_CHAIN = 1 << 10, 1 << 15  # additions that float32 can take, for its own digits or for a half type's
_interpreter = threading.Lock()  # It keeps a program's number in a global.


class Machine(NamedTuple):
    device: torch.device
    shared_bytes: int
    """For one program."""
    processors: int
    precisions: tuple[str, ...]
    """The ways in which its matrix unit multiplies float32."""
    nvidia: bool
    tf32: bool
    """Whether PyTorch's setting allows TF32."""


def machine_for(device: torch.device) -> Machine:
    return Machine(device, *_properties(device), torch.backends.cuda.matmul.fp32_precision == "tf32")


def entered(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, and on that device's current stream."""
    return _interpreter if INTERPRETED else torch.cuda.device(device)


@functools.cache
def _properties(device: torch.device) -> tuple[int, int, tuple[str, ...], bool]:
    if INTERPRETED:
        return 227 * 1024, 4, ("tf32", "tf32x3"), False
    with entered(device):
        driver = triton.runtime.driver.active
        found, target = driver.utils.get_device_properties(driver.get_current_device()), driver.get_current_target()
    precisions = ("tf32", "tf32x3") if target.backend == "cuda" else ("tf32",) if target.arch == "gfx942" else ()
    return found["max_shared_mem"], found["multiprocessor_count"], precisions, target.backend == "cuda"


class Types(NamedTuple):
    """A constant of every kernel."""

    accumulator: tl.dtype
    """Of sums, and of all that is not a matrix product's factor."""
    factor: tl.dtype
    precision: str
    """How float32 factors are multiplied."""
    index: tl.dtype
    long: bool = False
    """Whether a program's sums have so many terms that they must be carried."""
    flushes: bool = False
    """Whether the library's functions may take a denormal for 0. That halves the cost of an exponential."""

    def summing(self, terms: int) -> "Types":
        """For a kernel in which a thread adds so many terms to one number."""
        chain = _COARSE_CHAIN if self.coarse else _CHAIN
        return self._replace(long=terms > chain and self.accumulator != tl.float64)

    @property
    def coarse(self) -> bool:
        """Whether a product's factors have no more digits than a half type."""
        return self.factor_bytes == 2 or self.precision == "tf32"

    @property
    def factor_bytes(self) -> int:
        return int(self.factor.primitive_bitwidth) // 8

    @property
    def tensor_cores(self) -> bool:
        """If not, a product's factors are held in registers, and its tiles must be small."""
        return self.factor_bytes == 2 or self.precision != "ieee"


def types_for(
    machine: Machine,
    needed: torch.dtype,
    factors: Iterable[torch.dtype],
    layouts: Iterable[Layout],
    counts: Sequence[int] = (),
    precision: str | None = None,
    usual: str = "ieee",
) -> Types:
    """The fastest that give the precision of the type `needed`, or the one that is named. Float32 factors are
    otherwise multiplied in the `usual` way.

    Indices have 64 bits only if a tensor's extent, or one of the counts, needs them.
    """
    extents = [x.extent * (1 + x.dtype.is_complex) for x in layouts]
    index = tl.int32 if sym_max(0, *extents, *counts) < _NARROW else tl.int64
    if needed == torch.float64:
        return Types(tl.float64, tl.float64, "ieee", index)
    stored = set(factors)
    if len(stored) == 1 and stored <= set(HALF):
        factor = stored.pop()
    elif needed == torch.bfloat16 or precision == "bfloat16":
        factor = torch.bfloat16
    else:  # Float16 could overflow. TF32 has its digits and float32's range.
        factor = torch.float32
        precision = "tf32" if needed == torch.float16 or (precision is None and machine.tf32) else precision
        precision = precision or usual
    if INTERPRETED and factor == torch.bfloat16:  # which it multiplies wrongly
        factor, precision = torch.float32, "tf32"
    supported = factor == torch.float32 and precision in machine.precisions
    return Types(tl.float32, TYPES[factor], str(precision) if supported else "ieee", index)
