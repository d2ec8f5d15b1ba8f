"""How a projection's positions are cut into tiles, and dealt to threads. All here is pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from anystride.core.axes import Axis as Plain
from anystride.core.axes import merged
from anystride.core.division import ceil_div, piece_size
from anystride.core.layouts import Layout

_TILE_BYTES, _MOST_POSITIONS, _FEWEST_POSITIONS = 96 * 512, 192, 12
_POSITION_MULTIPLE = 48  # whole register tiles and whole cache lines
_SQUARE = 16  # positions along each of two axes, where tensors disagree on which is dense
_BLOCK = 64  # features of the result that are formed together
_THREAD_WORK, _CELL_WORK = 200_000, 60_000_000
_FEWEST_TILES, _MOST_TILES = 4, 256  # in a cell: to repay packing the weights, and to keep its sums short
_PARTIAL_BYTES = 6_000_000  # for each thread


@dataclass(frozen=True)
class Axis:
    size: int
    strides: Mapping[str, int]
    block: int = 1

    @property
    def cells(self) -> int:
        return ceil_div(self.size, self.block)


@dataclass(frozen=True)
class Plan:
    """A tile is a block of the first two axes, its rows and its planes. A cell takes consecutive tiles."""

    axes: tuple[Axis, ...]
    block: int
    tiles_per_cell: int
    chunks: int
    """The tasks. Each sums the parameters' gradients into a copy of its own, over its cells in order."""
    steps: int
    threads: int
    cell_work: int
    partial_type: torch.dtype
    """Of the chunks' copies: float64 if many cells add to one."""

    @property
    def positions(self) -> int:
        return self.axes[0].block * self.axes[1].block

    @property
    def tiles(self) -> int:
        return math.prod(axis.cells for axis in self.axes)


def plan_projection(moving: Mapping[str, Layout], work: int, summed: int, dtype: torch.dtype, threads: int) -> Plan:
    """`work` is the multiply-adds for one position, and `summed` the elements of the parameters' gradients."""
    widest = max(x.shape[-1] for name, x in moving.items() if name.endswith("source"))
    positions = max(_FEWEST_POSITIONS, min(_TILE_BYTES // max(widest * dtype.itemsize, 1), _MOST_POSITIONS))
    axes = _tiled(_merged(moving), moving, positions // _POSITION_MULTIPLE * _POSITION_MULTIPLE or positions)
    tiles, tile_work = math.prod(axis.cells for axis in axes), axes[0].block * axes[1].block * work

    threads = max(1, min(threads, tiles, tiles * tile_work // _THREAD_WORK))
    per_cell = max(_FEWEST_TILES, min(_CELL_WORK // tile_work, tiles // (16 * threads), _MOST_TILES))
    cells = ceil_div(ceil_div(tiles, per_cell), threads) * threads
    partial_type = torch.float64 if cells > _MOST_TILES * threads else dtype
    summed_bytes = summed * partial_type.itemsize
    chunks = min(cells, threads * max(1, min(_PARTIAL_BYTES // summed_bytes, 8))) if summed_bytes else cells
    steps = cells // chunks
    per_cell = ceil_div(tiles, chunks * steps)
    width = moving["grad_result" if "grad_result" in moving else "result"].shape[-1]
    block = piece_size(width, ceil_div(width, _BLOCK), 16)
    return Plan(axes, block, per_cell, chunks, steps, threads, per_cell * tile_work, partial_type)


def _merged(moving: Mapping[str, Layout]) -> list[Axis]:
    """The axes of the positions, with those joined that step over one another alike in every tensor."""
    shape = moving["value_source"].shape[:-1]
    joined = merged(Plain(size, tuple([x.strides[n] for x in moving.values()])) for n, size in enumerate(shape))
    found = [Axis(axis.size, dict(zip(moving, axis.strides, strict=True))) for axis in joined]
    return found + [Axis(1, dict.fromkeys(moving, 0))] * (2 - len(found))


def _tiled(axes: list[Axis], moving: Mapping[str, Layout], positions: int) -> tuple[Axis, ...]:
    """A tensor that is denser along its positions than along its features needs a tile to reach along that axis."""
    needs: dict[int, int] = {}
    for name, layout in moving.items():
        stride, axis = min((x.strides[name] or math.inf, n) for n, x in enumerate(axes))
        if layout.shape[-1] > 1 and stride < layout.strides[-1]:
            needs[axis] = needs.get(axis, 0) + layout.shape[-1]
    rows, planes, *others = sorted(range(len(axes)), key=lambda n: -needs.get(n, 0))
    if len(needs) > 1:
        length, depth = min(axes[rows].size, _SQUARE), _SQUARE
    else:
        length = piece_size(axes[rows].size, ceil_div(axes[rows].size, positions), 16)
        depth = max(1, positions // length)
    blocks = {rows: length, planes: min(axes[planes].size, depth)}
    return tuple(Axis(axes[n].size, axes[n].strides, blocks.get(n, 1)) for n in (rows, planes, *others))
