"""The layout generator: one tensor's shape, laid out in every way that real programs produce."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from anystride.core.layouts import Shape, dense_strides, may_overlap
from anystride.testing.storage import is_vast, poison, reserve

Strides = Callable[[Shape], Sequence[int] | None]

CONTIGUOUS = "contiguous"
FAR_APART = "offsets past 2**31"
MARGIN = 64


def strided(
    x: Tensor, strides: Sequence[int], offset: int = 0, *, lead: int = MARGIN, fill: complex | None = None
) -> Tensor:
    """The values of `x` at these strides, with `fill` in the gaps, in `lead` elements before, and after.

    The default fill is NaN, or an integer in the values' own range. Of elements that share memory, the last stays.
    """
    # A kernel that takes this tensor to be dense, or to have another's strides, should still stay inside our memory.
    room = max(_extent(x, strides), x.numel(), min(4 * x.numel(), 2**22))
    memory = x.new_full((lead + offset + room + MARGIN,), poison(x) if fill is None else fill)
    return _store(x, memory, strides, lead + offset)


def _extent(x: Tensor, strides: Sequence[int]) -> int:
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(x.shape, strides, strict=True))


def _store(x: Tensor, memory: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    view = memory.as_strided(x.shape, strides, offset)
    distinct = tuple(slice(None) if stride else slice(-1, None) for stride in strides)
    source, target = x.detach()[distinct], view[distinct]
    if not may_overlap(tuple(target.shape), target.stride()):
        target.copy_(source)
    elif x.numel():
        # Each place is written once, since a race between its elements would make the values differ from run to run.
        places, order = places_of(target).sort(stable=True)
        last = torch.cat([places[1:] != places[:-1], places.new_ones(1, dtype=torch.bool)])
        values = source.clone(memory_format=torch.contiguous_format)
        _as_bytes(memory)[places[last]] = _as_bytes(values)[order[last]]
    return view


def places_of(view: Tensor) -> Tensor:
    """Where each element lies in the storage, in a flat list."""
    places = torch.tensor(view.storage_offset(), device=view.device)
    for size, stride in zip(view.shape, view.stride(), strict=True):
        places = places[..., None] + stride * torch.arange(size, device=view.device)
    return places.flatten()


def _as_bytes(x: Tensor) -> Tensor:
    """A row for each element, since not every dtype can be indexed."""
    return x.view(-1, 1).view(torch.uint8)


@dataclass(frozen=True)
class Recipe:
    """One kind of layout."""

    origin: str
    """Ordinary code that produces it."""
    strides: Strides
    offset: int = 0
    bit: Literal["negative", "conjugate"] | None = None
    reverses: slice | None = None
    """The axes that run backwards. Only a NumPy array can have this, or the next."""
    read_only: bool = False

    def suits(self, is_array: bool) -> bool:
        return not (self.bit if is_array else self.reverses or self.read_only)

    def arrange(self, x: Tensor, lead: int = MARGIN) -> Tensor | None:
        """A new tensor in this layout, after `lead` elements of poison, or None where the layout doesn't apply."""
        strides = self.strides(tuple(x.shape))
        if strides is None:
            return None
        if self.bit == "negative":
            if x.dtype not in (torch.float32, torch.float64):
                return None
            pairs = torch.complex(torch.full_like(x.detach(), math.nan), -x.detach())
            return strided(pairs, strides, lead=lead, fill=complex(math.nan, math.nan)).conj().imag
        if self.bit == "conjugate":
            return strided(x.detach().conj(), strides, self.offset, lead=lead).conj() if x.is_complex() else None
        if is_vast(extent := self.offset + _extent(x, strides), x):
            memory = reserve(extent + x.numel(), x.dtype) if x.is_cpu else None
            return None if memory is None else _store(x, memory, strides, self.offset)
        return strided(x, strides, self.offset, lead=lead)


def recipe_of(x: Tensor) -> Recipe:
    """The layout that `x` has now. Of its offset, only the alignment is kept, and that it isn't 0."""
    strides, offset = x.stride(), int(x.storage_offset())
    offset = offset and (offset % MARGIN or MARGIN)
    return Recipe("the arguments of this check", lambda _: strides, offset, "conjugate" if x.is_conj() else None)


def _moved(source: int, destination: int, least_rank: int) -> Strides:
    """Dense, with one axis in another place in memory."""

    def strides(shape: Shape) -> Shape:
        order = list(range(len(shape)))
        order.insert(destination % len(shape), order.pop(source))
        return dense_strides(shape, order)

    return _from_rank(least_rank, strides)


def _reversed(shape: Shape) -> Shape:
    return dense_strides(shape, range(len(shape))[::-1])


def _from_rank(least: int, strides: Strides) -> Strides:
    return lambda shape: strides(shape) if len(shape) >= least else None


def _padded_rows(shape: Shape) -> Shape:
    return dense_strides((*shape[:-1], shape[-1] + 3))


def _stepped(dense: Callable[[Shape], Shape]) -> Strides:
    return lambda shape: [2 * stride for stride in dense(shape)]


def _expanded(axes: slice) -> Strides:
    def strides(shape: Shape) -> list[int] | None:
        shared = range(len(shape))[axes]
        compact = dense_strides(tuple(1 if axis in shared else size for axis, size in enumerate(shape)))
        return [0 if axis in shared else stride for axis, stride in enumerate(compact)] if shared else None

    return strides


def _odd_unit_strides(shape: Shape) -> list[int] | None:
    strides = [1_000_003 if size == 1 else stride for size, stride in zip(shape, dense_strides(shape), strict=True)]
    return strides if 1 in shape else None


def _overlapping(shape: Shape) -> list[int]:
    *outer, _ = dense_strides((*shape[:-2], shape[-2] + shape[-1]))
    return [*outer, 1, 1]


def reaching(distance: int) -> Strides:
    """One axis reaches past this many elements."""

    def strides(shape: Shape) -> list[int] | None:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        if not axes or not 0 < math.prod(shape) < 2**28:
            return None
        axis, spread = axes[len(axes) // 2], list(dense_strides(shape))
        spread[axis] = distance // (shape[axis] - 1) + math.prod(shape)
        return spread

    return strides


RECIPES: dict[str, Recipe] = {
    CONTIGUOUS: Recipe("x.contiguous()", dense_strides),
    "outer axes exchanged": Recipe("x.transpose(-3, -2), as in splitting heads", _moved(-3, -2, least_rank=3)),
    "transposed": Recipe("x.mT, or the gradient of a transpose", _moved(-2, -1, least_rank=2)),
    "axes reversed": Recipe("x.permute(2, 1, 0), or an array in Fortran order", _from_rank(3, _reversed)),
    "first axis innermost": Recipe("x.movedim(-1, 0)", _moved(0, -1, least_rank=3)),
    "channels last": Recipe("x.movedim(-1, -3), or torch.channels_last", _moved(-3, -1, least_rank=3)),
    "channels last 3d": Recipe("x.movedim(-1, -4), or torch.channels_last_3d", _moved(-4, -1, least_rank=5)),
    "padded rows": Recipe("wide[..., :n], qkv.chunk(3, -1), or the gradient of cat", _from_rank(2, _padded_rows)),
    "stepped": Recipe("wide[..., ::2], or the gradient of stack", _stepped(dense_strides)),
    "stepped and reversed": Recipe("wide[..., ::2].mT", _from_rank(2, _stepped(_reversed))),
    "unaligned": Recipe("buffer[1:], whose storage offset .contiguous() keeps", dense_strides, offset=1),
    "expanded last axis": Recipe("x[..., :1].expand_as(x), or the gradient of sum(-1)", _expanded(slice(-1, None))),
    "expanded rows": Recipe("x[..., :1, :].expand_as(x), or the gradient of sum(-2)", _expanded(slice(-2, -1))),
    "expanded leading axes": Recipe("matrix.expand(batch, -1, -1)", _expanded(slice(None, -2))),
    "expanded scalar": Recipe("scalar.expand(shape), or the gradient of sum()", _expanded(slice(None))),
    "any stride on size 1": Recipe("wide[:1, :n], which counts as contiguous, or torch.compile", _odd_unit_strides),
    "overlapping": Recipe("signal.unfold(-1, n, 1), a sliding window", _from_rank(2, _overlapping)),
    FAR_APART: Recipe("huge[:, :n], a small slice of a tensor of more than 2**31 elements", reaching(2**31)),
    "negative bit": Recipe("z.conj().imag, as in a complex backward", dense_strides, bit="negative"),
    "conjugate bit": Recipe("z.conj() or z.mH, as in a complex backward", dense_strides, bit="conjugate"),
}
ARRAY_RECIPES: dict[str, Recipe] = {
    "last axis backwards": Recipe("x[..., ::-1]", _from_rank(1, dense_strides), reverses=slice(-1, None)),
    "first axis backwards": Recipe("x[::-1], or numpy.flipud", _from_rank(2, dense_strides), reverses=slice(1)),
    "all axes backwards": Recipe("numpy.flip(x)", _from_rank(2, dense_strides), reverses=slice(None)),
    "read-only": Recipe("numpy.frombuffer, numpy.broadcast_to, or a memory-mapped file", dense_strides, read_only=True),
}
"""Those that no tensor can have."""
ALL_RECIPES = RECIPES | ARRAY_RECIPES
