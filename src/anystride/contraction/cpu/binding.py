"""Binding a tiling to the contraction kernel."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis, Problem
from anystride.contraction.cpu import arithmetic, costs, kernel
from anystride.contraction.cpu.plan import plan_tiling
from anystride.contraction.cpu.tiling import Route, Stored, Tiling, exchanged
from anystride.core.axes import extent, typical
from anystride.core.division import ceil_div
from anystride.core.plan import Buffer, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import Grid, Scratch, boxes, fetching
from anystride.jit.boxes import Access
from anystride.jit.scratch import padded_row
from anystride.jit.summation import RUN
from anystride.jit.target import selected
from anystride.jit.views import CACHE_LINE

_PROGRAM_CYCLES = 20_000_000
_PROGRAMS_PER_THREAD = 4
_ALIGNMENTS = 1 << 10, 1 << 12, 1 << 14, 1 << 16
_SLIGHT_CYCLES = 150  # for each line
_MOST_LINES = 1 << 14  # of a tensor's box, that are prefetched
_SPARE_WORDS = 8  # past the end of a table of lines


def typical_tiling(problem: Problem, threads: int) -> Tiling:
    """For all problems like this one."""

    def stored(tensor: int, x: Buffer | None) -> Stored:
        if x is None:
            return Stored(0, native=False)
        updated = problem.complex or problem.update.alpha or problem.update.beta or _negates(problem)
        native = x.dtype.to_real() == problem.dtype and not (tensor == RESULT and updated)
        alignments = [_alignment(axis.strides[tensor]) for axis in axes] if x.nbytes >= selected().cache_bytes else []
        return Stored(x.dtype.itemsize, x.dtype.is_complex, native, tuple(alignments))

    axes = _in_bytes(problem)
    tensors = [stored(tensor, x) for tensor, x in enumerate(problem.tensors)]
    return plan_tiling(typical(axes, extent(problem.axes)), tensors, _machine(problem, threads))


def fitted(model: Tiling, problem: Problem) -> Tiling:
    axes = _in_bytes(problem)
    return model.fitted(exchanged(axes) if model.roles.swapped else axes, selected().lanes(problem.dtype))


def _machine(problem: Problem, threads: int) -> costs.Machine:
    return costs.Machine(selected().lanes(problem.dtype), problem.dtype.itemsize, threads, selected().cache_bytes)


def _in_bytes(problem: Problem) -> list[Axis]:
    sizes, axes = [x.dtype.itemsize if x else 0 for x in problem.tensors], problem.axes or [Axis(1, (0, 0, 1))]
    return [Axis(x.size, tuple([a * b for a, b in zip(x.strides, sizes, strict=True)])) for x in axes]


def _alignment(stride: int) -> int:
    return max(takewhile(lambda power: stride % power == 0, _ALIGNMENTS), default=1)


def _negates(problem: Problem) -> bool:
    """The result's negative bit counts as an operand's does."""
    return sum(x.negated for x in problem.tensors if x) % 2 == 1


class Stage:
    """One launch of the kernel. Its choices and its scratch are those for a typical problem, the `model`."""

    def __init__(self, problem: Problem, model: Tiling) -> None:
        self._problem, self._model, self._tiling, self._roles = problem, model, fitted(model, problem), model.roles
        self._machine = _machine(problem, model.threads)
        self._in_place = [model.in_place(tensor, self._machine.lanes) and self._is_dense(tensor) for tensor in range(3)]

    def launch(self, plan: Plan, num_splits: int = 1, split_stride: int = 0) -> None:
        problem, model, tiling, roles = self._problem, self._model, self._tiling, self._roles
        steps_per_split = ceil_div(tiling.steps, num_splits)
        steps_per_carry = max(1, RUN // model.additions(self._machine.lanes))
        tile_cycles = ceil_div(int(costs.cycles(model, self._machine)), model.tiles * model.steps) * steps_per_split
        share = ceil_div(tiling.tiles * num_splits, _PROGRAMS_PER_THREAD * model.threads)
        tiles_per_program = sym_max(1, sym_min(_PROGRAM_CYCLES // tile_cycles, share, tiling.tiles))
        grid = Grid()
        split_id = grid.axis(num_splits)
        first_tile, tiles = grid.split(tiling.tiles, tiles_per_program)

        result = replace(problem.result, offset=problem.result.offset + split_id * split_stride)
        left, right = (problem.tensors[n] for n in ((SECOND, FIRST) if roles.swapped else (FIRST, SECOND)))
        side = max(boxes.POINTS, *model.blocks)
        tensors = [self._tensor(tensor, x, side) for tensor, x in enumerate((left, right, result))]
        sums = tensors[RESULT]["tile"]
        table = [
            [tiling.axes[n].size, tiling.blocks[n], tiling.programs[n], *tiling.axes[n].strides] for n in roles.order
        ]
        kernel.contract.launch(
            plan,
            grid,
            problem.dtype,
            tile_cycles * tiles_per_program * 2 * self._machine.lanes,
            model.threads,
            **dict(zip(("left", "right", "result"), tensors, strict=True)),
            axes={"table": table, "count": len(table), "free": sum(not axis.summed for axis in roles.axes)},
            arithmetic=self._arithmetic(),
            share={
                "first_tile": first_tile,
                "tiles": tiles,
                "first_step": split_id * steps_per_split,
                "steps_per_split": steps_per_split,
                "steps": tiling.steps,
                "steps_per_carry": steps_per_carry,
            },
            update=self._update(sums),
            side=side,
            lines=self._words(1, fetching.HEADER + sum(x["most_lines"] for x in tensors) + _SPARE_WORDS),
            total=sums._replace(planes=sym_min(1, (steps_per_split - 1) // steps_per_carry)),
        )

    def _is_dense(self, tensor: int) -> bool:
        """Whether the columns run forwards in this call too, if it matters. The model has no negative strides."""
        row = self._active(self._roles.tiles[tensor][0]) if self._roles.route is Route.STREAMING else []
        return all(self._tiling.axes[n].strides[tensor] > 0 for n in row if self._model.blocks[n] > 1)

    def _streams(self) -> bool:
        """Whether the result is stored past the caches in this call too."""
        if not costs.streams(self._model, self._machine) or self._problem.update.beta:
            return False
        dense = self._model.dense(RESULT)
        last = self._tiling.axes[dense[-1]]
        steps = [last.strides[RESULT] * count for count in (last.size, self._tiling.blocks[dense[-1]])]
        return all(step % CACHE_LINE == 0 for step in steps)

    def _active(self, axes: Sequence[int]) -> list[int]:
        return [n for n in axes if self._model.blocks[n] > 1 or n == self._roles.columns[0]]

    def _group(self, axes: Sequence[int], *others: Sequence[int]) -> dict[str, Any]:
        """Each axis's row in the table of axes, and its place in each of the `others`."""
        rows = [[x.index(n) for x in (self._roles.order, *others)] for n in self._active(axes)]
        return {"axes": rows, "count": len(rows)}

    def _words(self, rows: int, count: int) -> Scratch:
        return Scratch(1, rows, count * 8 // self._machine.itemsize)

    def _tensor(self, tensor: int, x: Buffer | None, side: int) -> dict[str, Any]:
        model, roles, dtype = self._model, self._roles, self._problem.dtype
        (row, others), moves = roles.tiles[tensor], x is not None and not self._in_place[tensor]
        stored = self._active([*roles.stored[tensor], *[n for n in (*row, *others) if n not in roles.stored[tensor]]])
        pitch = padded_row(model.points(row) * dtype.itemsize) // dtype.itemsize if self._active(row) else 1
        has_tile = x is None or (moves and not (roles.route is Route.COPY and tensor == FIRST))
        access = Access.LOAD if tensor != RESULT else Access.STREAM if self._streams() else Access.STORE
        lines = 0 if access == Access.STREAM else self._lines(tensor)
        real, parts = (x.dtype.to_real(), 1 + x.dtype.is_complex) if x else (dtype, 1)
        return {
            "memory": x and replace(x, dtype=real, shape=(), strides=(), offset=x.offset * parts, negated=False),
            "mover": boxes.mover(real, access, dtype, selected()) if moves else 0,
            "itemsize": real.itemsize,
            "parts": parts,
            "conjugated": bool(x and x.dtype.is_complex and x.conjugated != self._problem.result.conjugated),
            "tile": Scratch(int(has_tile), 1 + self._problem.complex, pitch * model.points(others)),
            "layout": self._group((*row, *others), stored),
            "columns": len(self._active(row)),
            "stored": self._group(stored),
            "route": self._words(1, boxes.route_words(side)),
            "lines": self._words(1, lines + _SPARE_WORDS),
            "most_lines": lines,
            "cycles": int(costs.moving(model, tensor, self._machine)) if x else 0,
        }

    def _lines(self, tensor: int) -> int:
        """The most that are prefetched for a box."""
        model, machine, (runs, span) = self._model, self._machine, costs.runs(self._model, tensor)
        lines = runs * (ceil_div(span, CACHE_LINE) + 1)
        # Beside so much arithmetic their time is slight, and they would only push the tiles out of the cache.
        slight = costs.computing(model, machine) > _SLIGHT_CYCLES * lines and runs * span > machine.cache_bytes // 4
        if slight or not costs.distance(model, tensor, machine) or costs.is_foreseen(model, tensor, machine):
            return 0
        return min(lines, _MOST_LINES)

    def _arithmetic(self) -> dict[str, Any]:
        roles, dtype, routine = self._roles, self._problem.dtype, 0
        if roles.route is Route.PRODUCT:
            routine = arithmetic.address(arithmetic.product, dtype, selected())
        elif roles.route is Route.STREAMING:
            summed, repeated = roles.axes[roles.columns[0]].summed, not roles.tiles[SECOND][0]
            padded = summed or not self._in_place[RESULT]
            routine = arithmetic.address(
                arithmetic.stream, dtype, selected(), summed=summed, repeated=repeated, padded=padded
            )
        groups = {name: getattr(roles, name) if routine else () for name in ("outer", "rows", "depth", "columns")}
        longest = max(self._model.points(groups[name]) for name in ("outer", "rows", "depth"))
        return {name: self._group(axes) for name, axes in groups.items()} | {
            "routine": routine,
            "offsets": self._words(len(arithmetic.Offsets), longest),
            "cycles": int(costs.computing(self._model, self._machine)),
        }

    def _update(self, sums: Scratch) -> dict[str, Any]:
        """Lazy bits pass to the factors, so that no loader or storer needs them."""
        problem, result = self._problem, self._problem.result
        alpha_real, alpha_imaginary, beta_real, beta_imaginary = problem.update.factors
        if _negates(problem):
            alpha_real, alpha_imaginary = -alpha_real, -alpha_imaginary
        if result.conjugated:
            alpha_imaginary, beta_imaginary = -alpha_imaginary, -beta_imaginary
        reads = bool(problem.update.beta)
        return {
            "alpha_real": alpha_real,
            "alpha_imaginary": alpha_imaginary,
            "beta_real": beta_real,
            "beta_imaginary": beta_imaginary,
            "is_complex": problem.complex,
            "loader": boxes.mover(result.dtype.to_real(), Access.LOAD, problem.dtype, selected()) if reads else 0,
            "old": sums._replace(planes=int(reads)),
        }
