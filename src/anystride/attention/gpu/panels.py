"""Packing a mask or a bias that tiles cannot read in whole vectors, such as one whose heads are innermost.

A tile of one head would use 2 bytes of each 32 that it fetches. So, as a GEMM does with its operands, a sweep takes
such a bias a panel at a time: it is transposed into scratch, and the programs that read it are launched. A gradient
goes the other way.

A strip is a run of a sweep's own queries or keys, at one point of the axes that lie outside those in memory. Its
programs have consecutive numbers. A panel is as many strips as the scratch holds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from anystride.attention.gpu.plan import Step, Sweep
from anystride.attention.space import BIASES, KEYS, QUERIES, Space, Strides
from anystride.core.axes import Axis, extent, merged
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, Shape
from anystride.core.plan import Buffer, Frame, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.gpu.language import coordinates, count, indices, offset, on_gpu, program
from anystride.gpu.launch import Launch
from anystride.gpu.machine import Types
from anystride.gpu.tiling import Tiling, side
from anystride.gpu.views import View, sizes_of, strides_of, view_of

SCRATCH_BYTES = 64 << 20
"""Enough for a panel's programs to fill a large GPU."""
LEAST_SCORES = 1 << 24
"""Below which the launches cost more than they save."""
UNIT = 128
"""Both sides of a strip are multiples of this, and so of any tile's."""

_LEAST_READS, _TILE = 4, 4096  # of a bias that is merely unaligned; and the elements that a program moves


def slow_biases(space: Space, tensors: Mapping[str, Buffer]) -> list[str]:
    """The masks, biases and their gradients that are worth packing."""
    if math.prod(space.sizes) < LEAST_SCORES:
        return []

    def is_slow(name: str) -> bool:
        along = space.operands[name].along
        if not all(along[QUERIES:]):
            return False
        # Triton cannot fetch a transposed tile ahead. In forward it would then compute softmax twice, in two layouts.
        if 1 not in (along[QUERIES:] if "grad_result" in tensors else along[KEYS:]):
            return True
        reads = math.prod(size for size, stride in zip(space.sizes, along, strict=True) if not stride)
        numbers = [x for x in along if x != 1] + [space.sizes[KEYS if along[KEYS] == 1 else QUERIES]]
        return not name.startswith("grad_") and reads >= _LEAST_READS and any(x % 16 for x in numbers)

    return [name for name in BIASES if name in tensors and is_slow(name)]


@dataclass(frozen=True)
class Panels:
    """How a sweep is cut into strips, and how its packed biases lie in the scratch."""

    sweep: Sweep
    outer: Sequence[int]
    """The batch's axes that number the strips, in the order of their digits."""
    height: int
    """Of a strip."""
    per_panel: int
    packed: Mapping[str, Strides]
    """Within a strip."""
    elements: Mapping[str, int]
    """Of a strip."""

    @property
    def axis(self) -> int:
        return KEYS if self.sweep.step is Step.KEY else QUERIES

    @property
    def along(self) -> int:
        """The strips at one point of the outer axes."""
        return ceil_div(self.sweep.space.sizes[self.axis], self.height)

    @property
    def strips(self) -> int:
        return self.along * math.prod(self.sweep.space.sizes[n] for n in self.outer)

    def placement(self, name: str) -> tuple[int, int, int]:
        """`Strides.panel`."""
        return self.per_panel, self.elements[name], self.packed[name].along[self.axis]


def panels_for(sweep: Sweep, biases: Mapping[str, Buffer]) -> Panels | None:
    """None if there are no biases, or if not even the shortest strip fits."""
    space, axis = sweep.space, KEYS if sweep.step is Step.KEY else QUERIES
    if not biases or not space.operands[(sweep.written or ("delta",))[0]].along[axis]:  # or a program walks both ways
        return None
    moves = [space.operands[name].along for name in biases]
    outer = [n for n in sweep.own if all(x[n] > sym_min(*x[QUERIES:]) for x in moves)]
    within = {
        name: [n for n in range(len(space.sizes) - 2) if space.operands[name].along[n] and n not in outer]
        for name in biases
    }
    length, walked = (ceil_div(space.sizes[n], UNIT) for n in (axis, KEYS + QUERIES - axis))
    copies = {name: math.prod(space.sizes[n] for n in axes) for name, axes in within.items()}
    units = SCRATCH_BYTES // (UNIT * UNIT * walked * sum(copies[name] * x.dtype.itemsize for name, x in biases.items()))
    if units < 1:
        return None
    height = ceil_div(length, ceil_div(length, units))
    per_panel = sym_min(sym_max(1, units // length), math.prod(space.sizes[n] for n in outer))
    sides = {axis: height * UNIT, KEYS + QUERIES - axis: walked * UNIT}

    def packed(name: str) -> Strides:
        along, stride = [0] * len(space.sizes), 1
        for n in (KEYS + QUERIES - axis, axis, *within[name]):
            along[n], stride = stride, stride * (sides[n] if n < 0 else space.sizes[n])
        return Strides(tuple(along))

    elements = {name: copies[name] * math.prod(sides.values()) for name in biases}
    return Panels(sweep, outer, height * UNIT, per_panel, {name: packed(name) for name in biases}, elements)


def scratch_for(plan: Plan, panels: Sequence[Panels], tensors: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """For each bias. The sweeps take turns with it."""
    sizes: dict[str, int] = {}
    for x in panels:
        sizes |= {name: sym_max(sizes.get(name, 0), n * x.per_panel) for name, n in x.elements.items()}
    return {name: plan.empty(Layout((n,), (1,), tensors[name].dtype)) for name, n in sizes.items()}


def launch_in_panels(
    plan: Plan, panels: Panels, main: Launch, tensors: Mapping[str, Buffer], scratch: Mapping[str, Buffer], types: Types
) -> None:
    moves = {name: _mover(plan, panels, name, tensors[name], scratch[name], types) for name in panels.packed}
    before, after = ([x for name, x in moves.items() if name.startswith("grad_") == y] for y in (False, True))
    counts = plan.filler((panels.strips, panels.per_panel))

    def run(frame: Frame, held: list[Any]) -> None:
        strips, per_panel = counts(frame, held)
        for start in range(0, strips, per_panel):
            for step in (*before, main, *after):
                step(frame, held, (start, min(start + per_panel, strips), strips))

    plan.steps.append(run)


class _Axes(NamedTuple):
    """Sizes, or a tensor's strides. In the scratch, the queries or keys that a program walks lie side by side."""

    inner: Shape
    outer: Shape
    own: int
    walked: int


class _Mode(NamedTuple):
    """A tile's rows are own, its columns walked, and its depth is inner."""

    types: Types
    tile: Tiling
    unpacks: bool


def _mover(plan: Plan, panels: Panels, name: str, bias: Buffer, scratch: Buffer, types: Types) -> Launch:
    space = panels.sweep.space
    given, packed = space.operands[name].along, panels.packed[name].along
    own, walked = panels.axis, KEYS + QUERIES - panels.axis
    batch = [Axis(size, (given[n], packed[n])) for n, size in enumerate(space.sizes[:QUERIES])]
    inner = sorted(merged(x for x in batch if x.strides[1]), key=lambda x: x.strides[0])
    outer = [batch[n] for n in panels.outer]
    sizes = _Axes(sizes_of(inner), sizes_of(outer), space.sizes[own], space.sizes[walked])
    views = [
        view_of(x, _Axes(strides_of(inner, n), strides_of(outer, n), along[own], along[walked]))
        for n, (x, along) in enumerate(((bias, given), (scratch, packed)))
    ]
    depth = side(extent(inner), 16, 1) if inner and inner[0].strides[0] < sym_min(*given[QUERIES:]) else 1

    def bind(tiling: Tiling) -> tuple[int, Sequence[Any]]:
        blocks = (
            ceil_div(extent(inner), tiling.depth),
            ceil_div(sizes.walked, UNIT) * (UNIT // tiling.columns),
            panels.height // tiling.rows,
        )
        mode = _Mode(types, tiling, name.startswith("grad_"))
        strip = panels.height, panels.along, panels.per_panel, panels.elements[name]
        return math.prod(blocks) * panels.strips, (*views, sizes, (*blocks, 1), strip, mode)

    return Launch(plan, move_panel, Tiling(_TILE // UNIT // depth, UNIT, depth, stages=1), bind)


@on_gpu
def move_panel(
    first_program: tl.tensor,
    bias: View,
    scratch: View,
    sizes: _Axes,
    blocks: "tuple[tl.tensor, ...]",
    strips: "tuple[tl.tensor, ...]",
    C: tl.constexpr,
) -> None:
    """Copy a tile's bits into the scratch, with zeros past the bias's ends, or out of it."""
    inner, walked, own, strip = coordinates(program(first_program, C.types), blocks)
    height, along, per_panel, elements = strips
    own = indices(own * C.tile.rows, C.tile.rows, C.types)[:, None, None]
    walked = indices(walked * C.tile.columns, C.tile.columns, C.types)[None, :, None]
    inner = indices(inner * C.tile.depth, C.tile.depth, C.types)[None, None, :]
    index, present = coordinates(inner, sizes.inner), inner < count(sizes.inner, C.types)
    packed = scratch.pointer + strip % per_panel * elements + offset(index, scratch.strides.inner)
    packed += own * scratch.strides.own + walked * scratch.strides.walked
    own += strip % along * height
    given = bias.pointer + offset(coordinates(strip // along, sizes.outer), bias.strides.outer)
    given += offset(index, bias.strides.inner) + own * bias.strides.own + walked * bias.strides.walked
    inside = present & (own < sizes.own) & (walked < sizes.walked)
    if C.unpacks:
        tl.store(given, tl.load(packed, present), inside)
    else:
        tl.store(packed, tl.load(given, inside, 0), present)
