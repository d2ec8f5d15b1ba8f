"""Between nested tensors and padded ones."""

import math
import numbers
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from anystride.core import backends
from anystride.core.allocation import check_fits
from anystride.core.nested import Jagged
from anystride.core.operands import FLOATING, REAL, check_operands, integer, refuse_jit_tracing
from anystride.core.operators import on_host
from anystride.core.segments import check_vector, read_segments
from anystride.ragged.autograd import product
from anystride.ragged.batches import Batch
from anystride.ragged.geometry import COMPONENT, Term
from anystride.ragged.problem import ABSENT


def to_padded_tensor(
    nested: Tensor, padding: float, output_size: Sequence[int] | None = None, *, backend: str | None = None
) -> Tensor:
    """A dense, contiguous tensor that holds each component at the start of its entry, and `padding` elsewhere.

    >>> import anystride, torch
    >>> nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(3)], layout=torch.jagged)
    >>> anystride.ragged.to_padded_tensor(nested, -1.0).tolist()
    [[1.0, -1.0, -1.0], [1.0, 1.0, 1.0]]

    `output_size` may be larger than needed along any axis. As in PyTorch, it may also cut a jagged tensor's ragged axis
    short. Integer and boolean tensors are padded by the `reference` back end.
    """
    batch = Batch.of("nested", nested)
    backend = _backend_for("nested", batch.tensor, backend)
    padding = _representable(padding, batch.tensor.dtype)
    labels = tuple(range(1, batch.rank + 1))
    ragged = batch.jagged.axis if batch.jagged else None
    longest = [max(x) if isinstance(x, list) else x for x in batch.shape]
    if ragged is not None and (output_size is None or not (torch.compiler.is_compiling() or batch.tensor.is_meta)):
        longest[ragged] = int(read_segments("nested", batch.table, longest[ragged])[1].max(initial=0))
    if output_size is None:
        shape = (batch.components, *longest)
    else:
        shape = tuple([integer("an entry of output_size", size) for size in output_size])
        least = (batch.components, *[0 if axis == ragged else size for axis, size in enumerate(longest)])
        if len(shape) != len(least) or any(size < bound for size, bound in zip(shape, least, strict=True)):
            raise ValueError(f"output_size is {shape}, but sizes of at least {least} are expected")
    if batch.tensor.is_cpu:
        check_fits("the result", shape, batch.tensor.dtype)
    result = Term("the result", None, (COMPONENT, *labels))
    return product((ABSENT, ABSENT, batch.term(labels), result), shape, batch.tensor.dtype, backend, padding=padding)


def from_padded(padded: Tensor, lengths: Tensor | Sequence[int], *, backend: str | None = None) -> Tensor:
    """A jagged tensor, with no holes, whose component b is `padded[b, :lengths[b]]`.

    >>> import anystride, torch
    >>> anystride.ragged.from_padded(torch.arange(6.0).view(2, 3), torch.tensor([1, 3])).values().tolist()
    [0.0, 3.0, 4.0, 5.0]
    """
    refuse_jit_tracing("from_padded")
    check_operands({"padded": padded})
    backend = _backend_for("padded", padded, backend)
    if padded.ndim < 2:
        raise ValueError(f"padded has shape {tuple(padded.shape)}, but (B, longest, ...) is expected")
    if not isinstance(lengths, Tensor):
        listed = [integer("an entry of lengths", length) for length in lengths]
        lengths = torch.tensor(listed, dtype=torch.int64, device=padded.device)
    check_operands({"padded": padded, "lengths": lengths})
    check_vector("lengths", lengths, padded.shape[0])
    known = on_host(lengths)
    for n in numpy.flatnonzero((known < 0) | (known > padded.shape[1]))[:1]:
        raise ValueError(f"component {n} has length {known[n]}, but one from 0 to {padded.shape[1]} is expected")

    extremes = (int(known.min()), int(known.max())) if len(known) else (0, 0)
    jagged = Jagged(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), None, 0, *extremes)
    labels = tuple(range(1, padded.ndim))
    source, result = Term("padded", padded, (COMPONENT, *labels)), Term("the result", None, labels, 0, jagged.table)
    shape = (int(known.sum()), *padded.shape[2:])
    return jagged.wrap(product((ABSENT, ABSENT, source, result), shape, padded.dtype, backend, padding=0.0))


def _representable(padding: float, dtype: torch.dtype) -> float:
    """A floating dtype takes a number beyond its range as infinite, and another dtype only numbers that it holds."""
    if not isinstance(padding, numbers.Real):
        raise TypeError(f"padding is {padding!r}, but a number is expected")
    if dtype.is_floating_point:
        return math.copysign(math.inf, padding) if abs(padding) > torch.finfo(dtype).max else float(padding)
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if not low <= padding <= high or padding != int(padding):
        raise ValueError(f"padding is {padding}, but an integer from {low} to {high} is expected for {dtype}")
    return int(padding)


def _backend_for(name: str, tensor: Tensor, backend: str | None) -> str:
    if tensor.dtype not in REAL:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but a floating, integer or boolean one is expected")
    if tensor.dtype in FLOATING:
        return backends.choose(backend, tensor.device)
    if backends.choose(backend or "reference", tensor.device) != "reference":
        raise RuntimeError(f"backend is {backend!r}, which cannot run this call: {name} has dtype {tensor.dtype}")
    return "reference"
