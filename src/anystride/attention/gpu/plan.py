"""Which launches a call makes, what each writes, and on what tiles. All here is pure."""

import enum
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from anystride.attention.space import BIASES, GRAD_CAPTURED, KEYS, QUERIES, Space, Strides, with_heads_as_queries
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, dense_strides
from anystride.core.symbolic import sym_max, sym_min
from anystride.gpu.machine import Machine, Types
from anystride.gpu.tiling import Tiling, side

_SHORTEST_PART, _PARTS_ELEMENTS = 256, 2_000_000  # keys, and numbers held for all parts together
_HOPPER_BYTES = 227 * 1024  # of shared memory
_USUAL_SIDE = 64  # of a tile
SPLIT_COUNTERS = _BY_POINTS, _BY_WALK = "point_split", "walk_split"


class Step(enum.Enum):
    ATTEND, MERGE, DELTA, QUERY, KEY, BIAS = range(6)


@dataclass(frozen=True)
class Sweep:
    """One launch. Its programs have a point each of the batch's `own` axes, and walk the others."""

    step: Step
    space: Space
    written: tuple[str, ...]
    own: tuple[int, ...]
    partials: tuple[str, ...] = ()
    """With split-K, the gradients of which each split writes a copy. The first axis then numbers the splits."""

    @property
    def splits(self) -> int:
        return self.space.sizes[0] if self.partials else 1

    @property
    def points(self) -> int:
        return math.prod(self.space.sizes[axis] for axis in self.own)


def plan_forward(space: Space, machine: Machine, packed: bool) -> list[Sweep]:
    space = space if packed else with_heads_as_queries(space)
    batch, written = range(len(space.sizes) - 2), ("result", "statistics")
    programs = math.prod(space.sizes[:QUERIES]) * ceil_div(space.sizes[QUERIES], _USUAL_SIDE)
    elements = math.prod(space.sizes[:KEYS]) * (space.operands["value"].width + 2)
    parts = sym_min(
        2 * machine.processors // programs, space.sizes[KEYS] // _SHORTEST_PART, _PARTS_ELEMENTS // elements
    )
    if packed or parts < 2:
        return [Sweep(Step.ATTEND, space, written, tuple(batch))]
    space = space.reordered([*batch, None, QUERIES, KEYS])
    space = replace(space, sizes=(*space.sizes[:-3], parts, *space.sizes[QUERIES:]))
    space = _with_rows(_with_rows(space, "part_result", space.operands["value"].width), "part_statistics", 2)
    return [
        Sweep(Step.ATTEND, space, ("part_result", "part_statistics"), tuple(batch)),
        Sweep(Step.MERGE, space, written, tuple(batch)),
    ]


def plan_backward(space: Space, quick: bool, packed: Collection[str]) -> Iterator[Sweep]:
    """`packed` are the biases that pass through panels."""
    *along, _ = dense_strides((*space.sizes[:KEYS], 1))
    delta = Strides((*along, 0), 1 + quick, math.prod(space.sizes[:KEYS]))
    space = replace(space, operands={**space.operands, "delta": delta})

    def own(name: str) -> tuple[int, ...]:
        along = space.operands[name].along
        return tuple([n for n, size in enumerate(space.sizes[:QUERIES]) if along[n] or size == 1])

    def wanted(*names: str) -> list[str]:
        return [name for name in names if name in space.operands]

    yield Sweep(Step.DELTA, space, ("delta", *wanted("sink_delta")), own("delta"))
    biases = wanted("grad_mask", "grad_bias")
    if wanted("grad_query", GRAD_CAPTURED):
        whole = [
            x for x in biases if all(n == 1 or s for n, s in zip(space.sizes, space.operands[x].along, strict=True))
        ]
        whole = [x for x in whole if 1 not in space.sizes[QUERIES:] and x not in packed]
        biases = [name for name in biases if name not in whole]
        yield Sweep(
            Step.QUERY, space, (*wanted("grad_query"), *whole), own("grad_query" if wanted("grad_query") else "delta")
        )
    of_keys = wanted("grad_key", "grad_value")
    for axes in dict.fromkeys(map(own, of_keys)):
        yield Sweep(Step.KEY, space, tuple([name for name in of_keys if own(name) == axes]), axes)
    for name in biases:
        yield Sweep(Step.BIAS, space, (name,), own(name))


def with_split_k(sweep: Sweep, machine: Machine, packed: Collection[str]) -> Sweep:
    """If a gradient has too few programs to fill the device, cut each one's sum among several."""
    space, step = sweep.space, sweep.step
    summed = tuple([name for name in sweep.written if step is Step.BIAS or name not in BIASES])
    if step is Step.DELTA or not summed or summed[0] in packed:
        return sweep
    moves = space.operands[summed[0]].along
    owned = {Step.QUERY: [QUERIES], Step.KEY: [KEYS], Step.BIAS: [n for n in (QUERIES, KEYS) if moves[n]]}[step]
    programs = sweep.points * math.prod(ceil_div(space.sizes[n], _USUAL_SIDE) for n in owned)
    if programs > machine.processors:
        return sweep
    points = math.prod(size for n, size in enumerate(space.sizes[:QUERIES]) if n not in sweep.own)
    tiles = math.prod(ceil_div(space.sizes[n], _USUAL_SIDE) for n in (QUERIES, KEYS) if n not in owned)
    if step is Step.BIAS:  # whose one loop runs over both
        points, tiles = points * tiles, 1
    strides = {name: ceil_div(_extent(space, name), 16) * 16 for name in summed}
    splits = sym_min(
        2 * machine.processors // programs,
        sym_max(points, tiles),
        points * tiles * _USUAL_SIDE // _SHORTEST_PART,
        _PARTS_ELEMENTS // sum(strides.values()),
    )
    if splits < 2:
        return sweep
    space = space.reordered([None, *range(len(space.sizes))])
    moving = {name: replace(x, along=(strides.get(name, 0), *x.along[1:])) for name, x in space.operands.items()}
    moving[_BY_POINTS if points >= tiles else _BY_WALK] = Strides((1, *[0] * len(sweep.space.sizes)))
    space = replace(space, sizes=(splits, *space.sizes[1:]), operands=moving)
    return Sweep(step, space, sweep.written, (0, *[n + 1 for n in sweep.own]), summed)


def _extent(space: Space, name: str) -> int:
    x = space.operands[name]
    return Layout((*space.sizes, sym_max(x.width, 1)), (*x.along, x.feature), torch.float32).extent


def _with_rows(space: Space, name: str, width: int) -> Space:
    """With one more operand, a dense one, which has so many numbers for each query."""
    *along, feature = dense_strides((*space.sizes[:KEYS], width))
    return replace(space, operands={**space.operands, name: Strides((*along, 0), width, feature)})


def tiling_for(sweep: Sweep, lengths: Sequence[int], types: Types, machine: Machine, bias_bytes: int) -> Tiling:
    """`lengths` are the longest queries and keys, and `bias_bytes` what is read of masks and biases for a score."""
    width = max(sweep.space.operands[name].width for name in ("query", "value"))
    depth = side(width, 512 // types.factor_bytes)
    own, walked = lengths[::-1] if sweep.step is Step.KEY else lengths
    involved = "seed" in sweep.space.operands or "query_index" in sweep.space.operands or types.summing(walked).long
    tiling = _largest(sweep.step, depth, types, light=not bias_bytes and not involved)
    if involved or machine.shared_bytes < _HOPPER_BYTES:  # Older matrix units hold their factors in registers.
        tiling = tiling._replace(registers=0)
    if sweep.space.masked or GRAD_CAPTURED in sweep.space.operands:  # Their 64-bit indices take many registers.
        tiling = tiling._replace(rows=min(tiling.rows, 64), columns=min(tiling.columns, 32))
    tiling = tiling._replace(rows=side(own, tiling.rows), columns=side(walked, tiling.columns))
    if tiling.rows > 64 and sweep.points * ceil_div(own, tiling.rows) < machine.processors:
        tiling = tiling._replace(rows=64)
    if tiling.rows <= 64 and types.tensor_cores and depth <= 128:
        tiling = tiling._replace(warps=4)

    def shared_bytes(tile: Tiling) -> int:
        held, walking = (1 if sweep.step is Step.ATTEND else 2) * tile.rows, 2 * tile.columns * max(tile.stages - 1, 1)
        of_biases = bias_bytes * tile.rows * tile.columns * max(tile.stages - 1, 1)
        return (held + walking) * tile.depth * types.factor_bytes + of_biases

    return tiling.within(machine.shared_bytes, shared_bytes)


def _largest(step: Step, depth: int, types: Types, light: bool) -> Tiling:
    """Where it can, a tiling lets two programs share a processor, so that one's softmax overlaps the other's products.

    A `light` kernel reads no tile of a mask, and has no mod, dropout or carried sum.
    """
    row_bytes = depth * types.factor_bytes
    if step in (Step.MERGE, Step.DELTA):
        return Tiling(32, 32, min(depth, 128), stages=1)
    if not types.tensor_cores:
        return Tiling(32, 32 if row_bytes <= 256 else 16, depth, 4 if row_bytes <= 128 else 8)
    if types.factor_bytes == 4:
        return Tiling(64, 16 if step in (Step.KEY, Step.BIAS) or depth > 64 else 32, depth)
    if step is Step.BIAS:
        return Tiling(64, 32, depth, 4, 3 if depth <= 64 else 2)
    if depth > 128:
        return Tiling(32 if step is Step.KEY else 64, 64 if step is Step.ATTEND else 32, depth, 8)
    if step is Step.KEY:
        return Tiling(64, 64 if light and depth <= 64 else 32, depth, 4, 3)
    columns = 64 if step is Step.ATTEND or light else 32
    if depth <= 64:
        return Tiling(128, columns, depth, 8, 3, 128)
    return Tiling(128, 128 if step is Step.ATTEND and light else columns, depth, 8, 3)
