"""Binding a reduction to its kernel."""

import math
from collections.abc import Sequence

import numpy
import torch

from anystride.core.division import ceil_div, piece_size, pieces_to_fill, threads_for
from anystride.core.layouts import Shape, moving_strides
from anystride.core.plan import Buffer, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import Grid, Scratch
from anystride.jit.kernel import brief_work
from anystride.jit.target import selected
from anystride.lazy.cpu.kernel import kernel_for
from anystride.lazy.plan import MOST_LANES, plan_reduction
from anystride.lazy.problem import SELECTING, Settings
from anystride.lazy.ranges import Blocks

_INSTRUCTION_WORK = 2.5  # in the multiply-adds by which threads are woken
_FEW, _LONG = 16, 256  # results for each thread, and terms for each result, between which split-K is used
_PARTIAL_ELEMENTS = 1 << 18  # for each thread


def splits(plan: Plan, kept: Shape, terms: int, keep: int, most: int, elements: int) -> int:
    threads, longest = plan.threads, sym_max(1, *kept)
    if terms < _LONG or (longest >= _FEW and math.prod(kept) >= _FEW * threads):
        return 1
    worthwhile, affordable = sym_max(terms // (_LONG * keep), _FEW), _PARTIAL_ELEMENTS * threads // elements
    count = sym_min(most, MOST_LANES * threads, worthwhile, affordable)
    return count if count > longest else 1


def reduce(
    plan: Plan, leaves: Sequence[Buffer], results: Sequence[Buffer], blocks: Blocks | None, settings: Settings
) -> None:
    """Its tasks are the outer kept axes, the blocks of rows, and the blocks of the lanes' axis."""
    sizes, dtype = settings.sizes, settings.compute_dtype
    lanes = selected().lanes(dtype)
    roles = plan_reduction(settings, leaves, lanes, blocks is not None)
    across, inner, rows = (1 if axis is None else sizes[axis] for axis in roles.axes)
    usual = across if blocks is None else numpy.diff(blocks.kept[:, :2]).mean()
    paired = (selected().pairs_bfloat16 or selected().pairs_int16) and dtype == torch.float32
    kernel, tiles = kernel_for(roles.schedule, dtype, lanes, 4 if usual > 2 * lanes else 1, rows > 1, paired)

    others = [n for n, size in enumerate(sizes) if n not in roles.axes and size > 1]
    grid, summed = Grid(), [n for n in others if n in settings.reduced]
    point = {n: grid.axis(sizes[n]) for n in others if n not in summed}
    first_row, own_rows = grid.split(rows, tiles.rows)
    work, threads = int(roles.work * lanes), threads_for(int(roles.work * _INSTRUCTION_WORK), plan.threads)
    pieces = ceil_div(across, tiles.block)
    if threads > 1:
        pieces = pieces_to_fill(grid.tasks, threads, pieces)
    per_tile = piece_size(across, pieces, tiles.panel)
    points = math.prod(sizes[n] for n in summed)
    task_work, terms = work // (grid.tasks * ceil_div(across, per_tile)), points * inner
    first_lane, own_lanes, block, ranges = 0, 0, None, None
    if blocks is None:
        first_lane, own_lanes = grid.split(across, per_tile)
    else:
        block, ranges = (plan.constant(torch.from_numpy(x)) for x in (blocks.cut(per_tile), blocks.ranges))
        block = block.at(grid.axis(block.shape[0]))
        task_work, terms = task_work * blocks.most_terms // inner, points * blocks.most_terms
    steps = 1
    if work > brief_work(dtype):  # A slice of the launch can end between two steps.
        steps = sym_max(1, sym_min(ceil_div(task_work, brief_work(dtype)), terms // tiles.inner))

    def placed(x: Buffer, *axes: int | None) -> Buffer:
        moving = moving_strides(x)
        row, column = (0 if axis is None else moving[axis] for axis in axes)
        return x.strided((moving[-1], row, column), sum(index * moving[n] for n, index in point.items()))

    used = [leaves[n] for n in roles.leaves]
    arguments = {
        "leaves": [placed(x, *y.sides(*roles.axes, None)) for x, y in zip(used, roles.schedule.leaves, strict=True)],
        "result": placed(results[0], roles.rows, roles.lanes),
        "row_max": placed(results[1], None, roles.lanes) if settings.kind == "softmax" else None,
        "indices": placed(results[1], None, roles.lanes) if settings.kind in SELECTING else None,
        "block": block,
        "ranges": ranges,
        "memory": Scratch(1, 1, tiles.size // dtype.itemsize),
        "first_row": first_row,
        "rows": own_rows,
        "first_lane": first_lane,
        "lanes": own_lanes,
        "inner": inner,
        "outer_axes": [[sizes[n], *(moving_strides(x)[n] * x.dtype.itemsize for x in used)] for n in summed],
        "outer_rank": len(summed),
        "outer_points": points,
        "step": grid.axis(steps, serial=True),
        "steps": steps,
        "terms_per_step": terms // steps,
    }
    kernel.launch(plan, grid, dtype, task_work // steps, threads, x=arguments)
