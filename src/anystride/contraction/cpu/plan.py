"""From sizes and strides to a route and a tile. All here is pure.

A tile is a box: a block of each axis. The loader permutes an operand's part of it while packing, and the storer
permutes the result's part back, so nothing is ever transposed in memory. Blocks are grown by a rough model of cost,
which asks for long runs of memory in every large tensor at once.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.core.axes import extent
from anystride.core.division import ceil_div, occupancy, piece_size, pieces_to_fill
from anystride.core.layouts import Shape
from anystride.core.symbolic import sym_min
from anystride.jit.gemm import DEPTH

PARTIAL_BYTES = 8_000_000  # for each thread
STREAMED_SUMS = 4  # vectors that are summed side by side along a row
_THREAD_CYCLES, _SPLIT_CYCLES = 15_000, 200_000  # that repay waking a thread, and combining its partial sums
_STREAMING_BYTES, _PRODUCT_BYTES, _DEEP_PRODUCT_BYTES = 200_000, 1_000_000, 2_000_000
_TASK_CYCLES = 1e9  # Ctrl-C is answered only between tasks
_TILE_POINTS = 1 << 28  # Bytes do not bound a tile along an axis on which both operands are expanded.
_LONGEST_CHAIN = 256  # additions to one number within a tile, since the kernel carries its sums only between tiles
_RELOAD = 12  # steps of the depth that take as long as loading and storing the sums around them
_CACHED_BYTES = 256_000


class Route(enum.Enum):
    PRODUCT = "tile product"
    """Packed tiles go through the GEMM microkernel. The first operand gives the rows."""
    STREAMING = "streaming"
    """For thin shapes. Vectors are multiplied lane by lane, and read in place where they are dense."""
    COPY = "permutation"
    """One operand and no sum: a tile is loaded and stored."""


@dataclass(frozen=True)
class Machine:
    lanes: int
    itemsize: int
    """Of an element in scratch, both parts of a complex one together."""
    threads: int


@dataclass(frozen=True)
class Tiling:
    """Axes are referred to by their positions in `axes`."""

    route: Route
    axes: tuple[Axis, ...]
    itemsizes: Shape
    """Of the three tensors as they are stored; 0 for an absent second operand."""
    swapped: bool
    """Whether the operands have changed places."""
    column: int
    """The axis that lies across the vector lanes."""
    blocks: tuple[int, ...]
    threads: int = 1
    num_splits: int = 1
    """Among how many partial results the sum is divided."""

    @cached_property
    def programs(self) -> list[int]:
        return [ceil_div(axis.size, block) for axis, block in zip(self.axes, self.blocks, strict=True)]

    @cached_property
    def steps(self) -> int:
        """How many tiles are summed into each of the result's."""
        return math.prod(programs for axis, programs in zip(self.axes, self.programs, strict=True) if axis.summed)

    @cached_property
    def tiles(self) -> int:
        """How many the result has."""
        return math.prod(self.programs) // self.steps

    def fitted(self, axes: Sequence[Axis], lanes: int) -> "Tiling":
        """For axes that are no longer than its own: as many blocks or fewer, of even sizes that are no larger."""
        rows = zip(axes, self.blocks, self.programs, strict=True)
        blocks = [
            axis.size if programs == 1 else sym_min(block, piece_size(axis.size, programs, lanes))
            for axis, block, programs in rows
        ]
        return replace(self, axes=_exchanged(axes) if self.swapped else tuple(axes), blocks=tuple(blocks))

    def held_by(self, tensor: int) -> list[int]:
        """The axes of a tensor's tile. Packing repeats an operand where the route needs it to vary."""
        if self.route is Route.COPY:
            return list(range(len(self.axes)))
        packed = self.route is Route.PRODUCT and tensor != RESULT
        return [n for n, axis in enumerate(self.axes) if axis.strides[tensor] or (packed and axis.summed)]

    def additions(self, lanes: int) -> int:
        """How many one tile makes to a number, one after another."""
        summed = {n: block for n, block in enumerate(self.blocks) if self.axes[n].summed}
        if self.route is Route.PRODUCT:
            return ceil_div(math.prod(summed.values()), DEPTH)
        along_lanes = ceil_div(summed.pop(self.column, 1), STREAMED_SUMS * lanes)
        return max(along_lanes, math.prod(summed.values()))

    def run(self, tensor: int) -> int:
        """The bytes of a tensor's tile that lie together in memory."""
        run = self.itemsizes[tensor]
        for stride, block in sorted((x.strides[tensor], n) for x, n in zip(self.axes, self.blocks, strict=True)):
            if 0 < stride <= max(run, 32):
                run += stride * (block - 1)
        return run


def plan_tiling(axes: Sequence[Axis], itemsizes: Shape, machine: Machine) -> Tiling:
    """`axes` are merged ones, at least one, with strides in bytes."""
    tiling = min(_candidates(tuple(axes), itemsizes), key=_column_cost(machine))
    whole = replace(tiling, blocks=tuple(axis.size for axis in tiling.axes))
    threads = max(1, min(machine.threads, int(_cycles(whole, machine) // _THREAD_CYCLES)))
    machine, budget = replace(machine, threads=threads), _budget(tiling)
    if threads == 1 and _tile_bytes(whole, machine) <= budget and _is_bounded(whole, machine):
        return whole

    tiling = _with_block(tiling, tiling.column, 2 * machine.lanes)
    while True:
        cycles, size = _duration(tiling, machine), _tile_bytes(tiling, machine)
        gains = []
        for axis, block in enumerate(tiling.blocks):
            grown = _with_block(tiling, axis, 2 * block)
            grows = tiling.programs[axis] > 1 and _is_bounded(grown, machine)
            if grows and (new_size := _tile_bytes(grown, machine)) <= budget:
                gains.append(((cycles - _duration(grown, machine)) / (new_size - size + 1), axis))
        gain, axis = max(gains, default=(0, 0))
        if gain <= 0:
            break
        tiling = _with_block(tiling, axis, 2 * tiling.blocks[axis])

    even = replace(tiling, swapped=False).fitted(tiling.axes, machine.lanes)
    tiling = replace(tiling, blocks=even.blocks, threads=threads)
    return replace(tiling, num_splits=_num_splits(tiling, machine, _cycles(tiling, machine)))


def _candidates(axes: tuple[Axis, ...], itemsizes: Shape) -> list[Tiling]:
    """A tiling with blocks of 1 for each axis that could lie across the lanes."""
    ones, depth = (1,) * len(axes), extent(axis for axis in axes if axis.summed)
    if not itemsizes[SECOND] and depth == 1:
        return [Tiling(Route.COPY, axes, itemsizes, False, column, ones) for column in range(len(axes))]
    tilings = [Tiling(Route.STREAMING, axes, itemsizes, False, column, ones) for column in range(len(axes))]
    if depth > 1 and all(any(axis.only_in(operand) for axis in axes) for operand in (FIRST, SECOND)):
        exchanged = _exchanged(axes), (itemsizes[SECOND], itemsizes[FIRST], itemsizes[RESULT])
        sides = (False, axes, itemsizes), (True, *exchanged)
        for swapped, view, sizes in sides:
            tilings += [
                Tiling(Route.PRODUCT, view, sizes, swapped, n, ones) for n, x in enumerate(view) if x.only_in(SECOND)
            ]
    return tilings


def _exchanged(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple([Axis(x.size, (x.strides[SECOND], x.strides[FIRST], x.strides[RESULT])) for x in axes])


def _column_cost(machine: Machine) -> Callable[[Tiling], float]:
    return lambda tiling: _cycles(replace(tiling, blocks=tuple(axis.size for axis in tiling.axes)), machine)


def _budget(tiling: Tiling) -> int:
    """Larger tiles give longer runs of memory and fewer repeats, until they fall out of the caches."""
    if tiling.route is not Route.PRODUCT:
        return _STREAMING_BYTES
    sides = [extent(axis for axis in tiling.axes if axis.only_in(operand)) for operand in (FIRST, SECOND)]
    return _DEEP_PRODUCT_BYTES if min(sides) >= 192 else _PRODUCT_BYTES


def _is_bounded(tiling: Tiling, machine: Machine) -> bool:
    return math.prod(tiling.blocks) <= _TILE_POINTS and tiling.additions(machine.lanes) <= _LONGEST_CHAIN


def _with_block(tiling: Tiling, axis: int, block: int) -> Tiling:
    return replace(
        tiling, blocks=(*tiling.blocks[:axis], min(block, tiling.axes[axis].size), *tiling.blocks[axis + 1 :])
    )


def _tile_bytes(tiling: Tiling, machine: Machine) -> int:
    blocks = list(tiling.blocks)
    blocks[tiling.column] = ceil_div(blocks[tiling.column], machine.lanes) * machine.lanes
    tensors = [RESULT] if tiling.route is Route.COPY else [n for n in range(3) if tiling.itemsizes[n]]
    return sum(math.prod(blocks[axis] for axis in tiling.held_by(tensor)) for tensor in tensors) * machine.itemsize


def _cycles(tiling: Tiling, machine: Machine) -> float:
    """A rough count for one thread, good only for comparing tilings."""
    axes, blocks, programs, lanes = tiling.axes, tiling.blocks, tiling.programs, machine.lanes
    columns = blocks[tiling.column]
    vectors = ceil_div(columns, lanes) / columns  # for each element along the column axis
    cycles = 500.0 * math.prod(programs)
    if tiling.route is Route.PRODUCT:
        rows, width = (
            math.prod(block for axis, block in zip(axes, blocks, strict=True) if axis.only_in(operand))
            for operand in (FIRST, SECOND)
        )
        depth = math.prod(block for axis, block in zip(axes, blocks, strict=True) if axis.summed)
        idle = max(1, 8 / (min(rows, 6) * width * vectors))  # too few sums to hide their latency
        cycles += extent(axes) * (vectors / 2 * (idle + _RELOAD / depth) + 100 / (rows * width * depth))
    elif tiling.route is Route.STREAMING:
        cycles += extent(axes) * (1.5 * vectors + (16 if axes[tiling.column].summed else 4) / columns)

    for tensor, itemsize in enumerate(tiling.itemsizes):
        held = tiling.held_by(tensor)
        elements = extent(axes[n] for n in held) if itemsize else 0
        if tensor != RESULT and any(programs[n] > 1 for n in held):
            moves = elements * math.prod(count for n, count in enumerate(programs) if n not in held)
        else:
            moves = elements
        cost = 2 / lanes
        if tiling.column in held:
            cost = (
                vectors * (2 if axes[tiling.column].strides[tensor] == itemsize else 8 if tensor == RESULT else 5)
                + 6 / columns
            )
        waiting = 2 if elements * itemsize <= _CACHED_BYTES else 200  # at the start of each run
        cycles += moves * (cost + waiting * itemsize / max(tiling.run(tensor), 1))
    return cycles


def _num_splits(tiling: Tiling, machine: Machine, cycles: float) -> int:
    result_bytes = extent(axis for axis in tiling.axes if not axis.summed) * machine.itemsize
    affordable = min(PARTIAL_BYTES * machine.threads // result_bytes, cycles // (_SPLIT_CYCLES + result_bytes))
    for_interrupts = math.ceil(cycles / tiling.tiles / _TASK_CYCLES)
    num_splits = max(
        1, min(pieces_to_fill(tiling.tiles, machine.threads, for_interrupts), tiling.steps, int(affordable))
    )
    return ceil_div(tiling.steps, ceil_div(tiling.steps, num_splits))  # none is left empty


def _duration(tiling: Tiling, machine: Machine) -> float:
    cycles = _cycles(tiling, machine)
    tasks = tiling.tiles * _num_splits(tiling, machine, cycles)
    return cycles / (1 if tasks >= 8 * machine.threads else occupancy(tasks, machine.threads))
