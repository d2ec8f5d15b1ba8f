"""How a projection's positions are cut into tiles, and dealt to threads. All here is pure."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from anystride.core.axes import Axis
from anystride.core.division import ceil_div, piece_size, threads_for
from anystride.core.layouts import Layout, Shape
from anystride.core.symbolic import sym_max, sym_min
from anystride.pair.problem import MOVING, position_axes, result_shape

_TILE_BYTES, _MOST_POSITIONS, _FEWEST_POSITIONS = 96 * 512, 192, 12
_POSITION_MULTIPLE = 48  # whole register tiles and whole cache lines
_SQUARE = 16  # positions along each of two axes, where tensors disagree on which is dense
_BLOCK = 64  # features of the result that are formed together
_PROGRAM_WORK = 60_000_000
_FEWEST_TILES, _MOST_TILES = 16, 256  # in a program: to repay packing the weights, and to keep its sums short
_PARTIAL_BYTES = 6_000_000  # for each thread


class Tiling(NamedTuple):
    """A tile is a block of the first two axes, its rows and its planes. A program takes consecutive tiles."""

    axes: tuple[Axis, ...]
    tile: Shape
    """Its length along each axis."""
    tiles: int
    block: int
    tiles_per_program: int
    num_splits: int
    """The tasks. Each sums the parameters' gradients into a copy of its own, over its programs in order."""
    steps: int
    threads: int
    program_work: int
    partial_type: torch.dtype
    """Of the splits' copies: float64 if many programs add to one."""


def plan_projection(
    moving: Mapping[str, Layout], work: int, summed: int, dtype: torch.dtype, threads: int, samples: int
) -> Tiling:
    """`work` is the multiply-adds for one position, and `summed` the elements of the parameters' gradients.

    The tiling is that of one of the `samples` that have parameters of their own, but for its threads.
    """
    widest = sym_max(1, *[x.shape[-1] for name, x in moving.items() if name.endswith("source")])
    positions = sym_max(_FEWEST_POSITIONS, sym_min(_TILE_BYTES // (widest * dtype.itemsize), _MOST_POSITIONS))
    positions = sym_max(positions // _POSITION_MULTIPLE * _POSITION_MULTIPLE, sym_min(positions, _POSITION_MULTIPLE))
    axes, tile = _tiled(moving, positions)
    tiles = math.prod(ceil_div(axis.size, length) for axis, length in zip(axes, tile, strict=True))
    tile_work = math.prod(tile) * work

    together = sym_min(threads_for(samples * tiles * tile_work // 2, threads), samples * tiles)
    threads = ceil_div(together, samples)
    per_program = sym_max(_FEWEST_TILES, sym_min(_PROGRAM_WORK // tile_work, tiles // (16 * threads), _MOST_TILES))
    programs = ceil_div(ceil_div(tiles, per_program), threads) * threads
    partial_type = torch.float64 if programs > _MOST_TILES * threads else dtype
    num_splits = programs
    if summed:
        num_splits = sym_min(
            programs, threads * sym_max(1, sym_min(_PARTIAL_BYTES // (samples * summed * partial_type.itemsize), 8))
        )
    steps = programs // num_splits
    per_program = ceil_div(tiles, num_splits * steps)
    width = result_shape(moving)[-1]
    block = piece_size(width, ceil_div(width, _BLOCK), 16)
    program_work = per_program * tile_work
    return Tiling(axes, tile, tiles, block, per_program, num_splits, steps, together, program_work, partial_type)


def _tiled(moving: Mapping[str, Layout], positions: int) -> tuple[tuple[Axis, ...], Shape]:
    """A tensor that is denser along its positions than along its features needs a tile to reach along that axis."""
    found = position_axes(moving)
    found += [Axis(1, (0,) * len(MOVING))] * (2 - len(found))
    needs: dict[int, int] = {}
    for name, layout in moving.items():
        stride, axis = min((x.strides[MOVING.index(name)] or math.inf, n) for n, x in enumerate(found))
        if layout.shape[-1] > 1 and stride < layout.strides[-1]:
            needs[axis] = needs.get(axis, 0) + layout.shape[-1]
    rows, planes, *others = (found[n] for n in sorted(range(len(found)), key=lambda n: -needs.get(n, 0)))
    if len(needs) > 1:
        length, depth = sym_min(rows.size, _SQUARE), _SQUARE
    else:
        length = piece_size(rows.size, ceil_div(rows.size, positions), 16)
        depth = sym_max(1, positions // length)
    return (rows, planes, *others), (length, sym_min(planes.size, depth), *[1] * len(others))
