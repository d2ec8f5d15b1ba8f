"""Binding a tiling to the kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from anystride.contraction import library
from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis, Problem
from anystride.contraction.cpu import kernel
from anystride.contraction.cpu.gemm_plan import LONGEST_UNSPLIT, Matrices, needs_split, plan_product, sides_of
from anystride.contraction.cpu.packing import NO_AXIS, Loop, Packing
from anystride.contraction.cpu.plan import Machine, Route, Tiling, plan_tiling
from anystride.contraction.epilogue import SUM, Epilogue, given
from anystride.core.axes import extent, typical
from anystride.core.division import ceil_div
from anystride.core.plan import Buffer, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import Grid, Scratch
from anystride.jit.summation import RUN
from anystride.jit.target import selected

_SHORTEST_SIDE = 5  # Smaller matrices are better taken a lane for each.
_FEW_AXES, _BRIEF_WORK = 6, 1 << 22
_PROGRAM_WORK = 30_000_000
_SHORTEST_FOR_BLAS = 256  # below this, along any side, the tile product is at least as fast


def contract(plan: Plan, problem: Problem) -> None:
    if matrices := _for_blas(problem):
        return plan.then(library.gemm, *matrices, problem.update.factors)
    if _is_matrix_product(problem, plan.threads):
        return _plan_matrix_product(plan, problem)
    model = _typical_tiling(problem, plan.threads)
    if model.num_splits == 1:
        return _Stage(problem, model).launch(plan)
    steps = model.fitted(_in_bytes(problem), _lanes(problem)).steps
    num_splits = ceil_div(steps, ceil_div(steps, model.num_splits))  # none is left empty
    scatter, gather, stride = problem.split_k(plan, num_splits)
    _Stage(scatter, model).launch(plan, num_splits, stride)
    _Stage(gather, _typical_tiling(gather, plan.threads)).launch(plan)


def route(problem: Problem) -> str:
    """The name of the route that a call would take."""
    if _for_blas(problem):
        return library.NAME
    threads = torch.get_num_threads()
    return "matrix product" if _is_matrix_product(problem, threads) else _typical_tiling(problem, threads).route.value


def _is_matrix_product(problem: Problem, threads: int) -> bool:
    """Whether it is one, or a batch of them, that needs no split-K and has no batch axis innermost; or a brief one."""
    if problem.complex or problem.tensors[SECOND] is None or problem.result.negated:
        return False
    (rows, columns), depth = sides_of(problem.axes), [axis for axis in problem.axes if axis.summed]
    if len(depth) not in (1, 2) or not ((rows and columns) or ((rows or columns) and all(depth[0].strides[:RESULT]))):
        return False
    if max(len(rows), len(columns), len(depth)) > 1:  # Loops over its further axes cost less than planning tiles would.
        brief = len(problem.axes) <= _FEW_AXES and extent(problem.axes) <= _BRIEF_WORK
        expanded = not all(any(axis.strides[:RESULT]) for axis in (*rows, *columns))  # which no tile product takes
        return bool(rows and columns) and (brief or (expanded and extent(depth) <= LONGEST_UNSPLIT))
    sides, (k,) = (extent(rows), extent(columns)), depth
    batch = [axis for axis in problem.axes if not any(axis is x for x in (*rows, *columns, k))]
    for tensor in range(3):
        own = [x.strides[tensor] for x in (*rows, *columns, k) if x.strides[tensor]]
        if own and any(0 < x.strides[tensor] < sym_min(*own) for x in batch):
            return False
    return sym_max(*sides) >= _SHORTEST_SIDE and not needs_split(extent(batch) * sides[0] * sides[1], k.size, threads)


def _plan_matrix_product(plan: Plan, problem: Problem) -> None:
    update, tensors, axes, epilogue = problem.update, list(filter(None, problem.tensors)), problem.axes, None
    alpha, _, beta, _ = update.factors
    if update.beta:
        tensors, axes = [*tensors, problem.result], [Axis(x.size, (*x.strides, x.strides[RESULT])) for x in axes]
        epilogue = Epilogue([SUM * given(1) + given(0) * given(2)], [problem.result], scalars=(alpha, beta))
    elif update.alpha:
        epilogue = Epilogue([SUM * given(0)], scalars=(alpha,))
    plan_product(plan, Matrices.of(tensors, axes), problem.dtype, update.precision == torch.bfloat16, epilogue)


def _for_blas(problem: Problem) -> library.Matrices | None:
    """It has complex microkernels, and on Arm, where ours are not tuned, it may have a matrix unit."""
    if not problem.complex and selected().name != "neon":
        return None
    large = len(problem.axes) == 3 and all(axis.size >= _SHORTEST_FOR_BLAS for axis in problem.axes)
    return library.as_matrices(problem) if large and problem.result.dtype.itemsize >= 4 else None


def _lanes(problem: Problem) -> int:
    return selected().lanes(problem.dtype)


def _itemsizes(problem: Problem) -> tuple[int, ...]:
    return tuple([x.dtype.itemsize if x else 0 for x in problem.tensors])


def _in_bytes(problem: Problem) -> list[Axis]:
    axes = problem.axes or [Axis(1, (0, 0, 1))]
    return [Axis(x.size, tuple(map(math.prod, zip(x.strides, _itemsizes(problem), strict=True)))) for x in axes]


def _typical_tiling(problem: Problem, threads: int) -> Tiling:
    machine = Machine(_lanes(problem), problem.dtype.itemsize * (1 + problem.complex), threads)
    return plan_tiling(typical(_in_bytes(problem), extent(problem.axes)), _itemsizes(problem), machine)


class _Stage:
    """One launch of the kernel. Its choices are those for a typical problem, the `model`."""

    def __init__(self, problem: Problem, model: Tiling) -> None:
        self._problem, self._model, self._tiling = problem, model, model.fitted(_in_bytes(problem), _lanes(problem))
        self._tensors = [problem.tensors[n] for n in ((SECOND, FIRST, RESULT) if model.swapped else range(3))]
        self._in_place = list(map(self._is_used_in_place, range(3)))
        self._packing = Packing(model, self._tiling, _lanes(problem), problem.dtype.itemsize, self._in_place)
        # The result's axes, then the summed ones. Fastest is the one along which large tensors' tiles lie closest.
        self._order = sorted(range(len(model.axes)), key=lambda n: (model.axes[n].summed, self._distance(n)))

    def launch(self, plan: Plan, num_splits: int = 1, split_stride: int = 0) -> None:
        problem, tiling, parts = self._problem, self._tiling, 1 + self._problem.complex
        steps_per_split = ceil_div(tiling.steps, num_splits)
        steps_per_carry = max(1, RUN // self._model.additions(_lanes(problem)))
        tile_work = (math.prod(tiling.blocks) * (1 if tiling.route is Route.PRODUCT else 16) + 8000) * parts**2
        tile_work *= steps_per_split
        tiles_per_program = sym_max(
            1, sym_min(_PROGRAM_WORK // tile_work, tiling.tiles * num_splits // (8 * tiling.threads))
        )
        grid = Grid()
        split_id = grid.axis(num_splits)
        first_tile, tiles = grid.split(tiling.tiles, tiles_per_program)

        sizes = [tile.size * parts for tile in self._packing.tiles]
        # A permutation has one tile, which it loads and stores.
        offsets = [0, 0, 0] if tiling.route is Route.COPY else [0, sizes[FIRST], sizes[FIRST] + sizes[SECOND]]
        end, reads = offsets[RESULT] + sizes[RESULT], bool(problem.update.beta)
        result = replace(problem.result, offset=problem.result.offset + split_id * split_stride)
        alpha_real, alpha_imaginary, beta_real, beta_imaginary = problem.update.factors
        # A result's lazy bits pass to the other side of the equation, so that the storer needs none.
        if result.negated:
            alpha_real, alpha_imaginary = -alpha_real, -alpha_imaginary
        if result.conjugated:
            alpha_imaginary, beta_imaginary = -alpha_imaginary, -beta_imaginary
        kernel.contract.launch(
            plan,
            grid,
            problem.dtype,
            tile_work * tiles_per_program,
            tiling.threads,
            first=self._source(FIRST, self._tensors[FIRST], offsets[FIRST]),
            second=self._source(SECOND, self._tensors[SECOND], offsets[SECOND]),
            result=self._source(RESULT, result, offsets[RESULT]),
            old=self._source(RESULT, result if reads else None, end),
            axes=self._axes(),
            arithmetic=self._nest(self._packing.arithmetic),
            share={
                "first_tile": first_tile,
                "tiles": tiles,
                "first_step": split_id * steps_per_split,
                "steps_per_split": steps_per_split,
                "steps": tiling.steps,
                "steps_per_carry": steps_per_carry,
            },
            mode={
                "is_product": tiling.route is Route.PRODUCT,
                "is_copy": tiling.route is Route.COPY,
                "is_complex": problem.complex,
                "starts_from_zero": (tiling.route is Route.STREAMING and not self._in_place[RESULT]) or problem.complex,
            },
            alpha={"real": alpha_real, "imaginary": alpha_imaginary},
            beta={"real": beta_real, "imaginary": beta_imaginary},
            memory=Scratch(1, 1, (end + reads * sizes[RESULT]) // problem.dtype.itemsize),
            total=Scratch(
                sym_min(1, (steps_per_split - 1) // steps_per_carry), 1, sizes[RESULT] // problem.dtype.itemsize
            ),
        )

    def _is_used_in_place(self, tensor: int) -> bool:
        """Streaming needs no tile for what is dense and of its own type, nor for a result that it writes just once."""
        x, problem, tiling = self._tensors[tensor], self._problem, self._tiling
        if tensor == RESULT and (problem.complex or problem.update.beta or any(axis.summed for axis in tiling.axes)):
            return False
        if x is None or x.dtype != problem.dtype or x.negated or tiling.route is not Route.STREAMING:
            return False
        return tiling.axes[tiling.column].strides[tensor] == x.dtype.itemsize

    def _distance(self, axis: int) -> float:
        axes, block = self._model.axes, self._model.blocks[axis]
        elements = [extent(x for x in axes if x.strides[tensor]) for tensor in range(3)]
        return sum(n * math.log2(stride * block + 1) for n, stride in zip(elements, axes[axis].strides, strict=True))

    def _axes(self) -> dict[str, Any]:
        tiling, rows, numbering = self._tiling, [], [1, 1]
        for n in self._order:
            axis, block = tiling.axes[n], tiling.blocks[n]
            rows.append([axis.size, block, tiling.programs[n], *(stride * block for stride in axis.strides)])
            for operand in (FIRST, SECOND):
                held = n in self._model.held_by(operand)
                rows[-1].append(numbering[operand] * held)
                numbering[operand] *= tiling.programs[n] if held else 1
        return {"table": rows, "count": len(rows), "free": sum(not x.summed for x in self._model.axes)}

    def _nest(self, loops: Sequence[Loop]) -> dict[str, Any]:
        rows = [(NO_AXIS if x.axis == NO_AXIS else self._order.index(x.axis), x.factor, *x.strides, 0) for x in loops]
        return {"loops": [row[: kernel.LOOP_WORDS] for row in rows], "outer": len(loops) - 3}

    def _source(self, tensor: int, x: Buffer | None, offset: int) -> dict[str, Any]:
        """A tensor's real and imaginary parts, and its tile."""
        loops, parts = self._packing.transfer(tensor), dict.fromkeys(("real", "imaginary"))
        for part, name in enumerate(list(parts)[: 0 if x is None else 1 + x.dtype.is_complex]):
            assert x is not None
            real, flipped = x.dtype.to_real(), part and x.conjugated != self._problem.result.conjugated
            parts[name] = replace(
                x,
                dtype=real,
                strides=tuple([loop.strides[0] // real.itemsize for loop in loops[-3:]]),
                offset=x.offset * (x.dtype.itemsize // real.itemsize) + part,
                negated=tensor != RESULT and x.negated != flipped,
            )
        tile = {"offset": offset, "size": self._packing.tiles[tensor].size, "nest": self._nest(loops)}
        return {**parts, **tile, "in_place": self._in_place[tensor] and x is not None}
