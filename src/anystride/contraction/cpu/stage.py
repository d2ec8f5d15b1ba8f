"""Binding a plan to the kernel's arguments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anystride.contraction import library
from anystride.contraction.axes import FIRST, RESULT, SECOND, Axis
from anystride.contraction.cpu.kernel import LOOP_WORDS, PARTS, TENSORS
from anystride.contraction.cpu.kernel import contract as kernel
from anystride.contraction.cpu.packing import NO_AXIS, Loop, Packing
from anystride.contraction.cpu.plan import Machine, Plan, Route, plan_contraction
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout
from anystride.jit.launch import Argument, Counter, Grid, Launch, Placement, slice_work
from anystride.jit.scratch import Scratch
from anystride.jit.summation import RUN
from anystride.jit.target import Target

_CELL_WORK = 30_000_000
_SHORTEST_FOR_BLAS = 256  # below this, along any side, the tile product is at least as fast


@dataclass(frozen=True)
class Problem:
    """A contraction in terms of strides alone."""

    tensors: tuple[Layout | None, ...]
    """The two operands and the result."""
    axes: Sequence[Axis]
    dtype: torch.dtype
    complex: bool
    reads_result: bool

    @property
    def matrices(self) -> library.Matrices | None:
        result = self.tensors[RESULT]
        large = len(self.axes) == 3 and min(axis.size for axis in self.axes) >= _SHORTEST_FOR_BLAS
        if result is None or not large or result.dtype.itemsize < 4:
            return None
        return library.as_matrices(self.tensors, self.axes, result.dtype.itemsize)

    def plan(self, threads: int, target: Target) -> Plan:
        first, second, result = (x.dtype.itemsize if x else 0 for x in self.tensors)
        machine = Machine(target.lanes(self.dtype), self.dtype.itemsize * (1 + self.complex), threads)
        return plan_contraction(self.axes, (first, second, result), machine)


class Stage:
    """One launch of the kernel."""

    def __init__(self, problem: Problem, plan: Plan, target: Target, chunk_bytes: int = 0) -> None:
        self._problem, self._plan = problem, plan
        self._positions = (SECOND, FIRST, RESULT) if plan.swapped else (FIRST, SECOND, RESULT)
        self._tensors = [problem.tensors[position] for position in self._positions]
        self._result = problem.tensors[RESULT]
        in_place = [self._is_used_in_place(tensor) for tensor in range(3)]
        self._packing = Packing(plan, target.lanes(problem.dtype), problem.dtype.itemsize, in_place)
        # The result's axes, then the summed ones. Fastest is the one along which large tensors' tiles lie closest.
        self._order = sorted(range(len(plan.axes)), key=lambda n: (plan.axes[n].summed, self._distance(n)))

        steps_per_chunk = ceil_div(plan.steps, plan.chunks)
        steps_per_carry = max(1, RUN // plan.additions(target.lanes(problem.dtype)))
        result_bytes = self._packing.tiles[RESULT].size * (1 + problem.complex)
        tile_work = (math.prod(plan.blocks) * (1 if plan.route is Route.PRODUCT else 16) + 8000) * steps_per_chunk
        tile_work *= 4 if problem.complex else 1
        limit = min(_CELL_WORK, slice_work(problem.dtype, target))
        per_cell = max(1, min(limit // tile_work, plan.tiles * plan.chunks // (8 * plan.threads)))
        tasks = (plan.chunks, ceil_div(plan.tiles, per_cell))
        arguments: dict[str, Argument] = {
            "first_tile": Counter(0, (0, per_cell)),
            "first_step": Counter(0, (steps_per_chunk, 0)),
            "tiles_per_cell": per_cell,
            "steps_per_chunk": steps_per_chunk,
            "steps_per_carry": steps_per_carry,
            "total": Scratch(steps_per_chunk > steps_per_carry, 1, result_bytes // problem.dtype.itemsize),
            "tiles": plan.tiles,
            "steps": plan.steps,
            "is_product": plan.route is Route.PRODUCT,
            "is_copy": plan.route is Route.COPY,
            "starts_from_zero": (plan.route is Route.STREAMING and not in_place[RESULT]) or problem.complex,
            "is_complex": problem.complex,
            **{f"{name}_in_place": used for name, used in zip(TENSORS, in_place, strict=True)},
            "old_in_place": False,
            **self._axes(),
            **self._nest("arithmetic", self._packing.arithmetic),
            **self._tiles(),
            **self._operands(chunk_bytes),
            **self._scalars(1, 0),
        }
        grid = Grid(tasks, (), min(plan.threads, math.prod(tasks)), tile_work * per_cell)
        self._launch = Launch(kernel, problem.dtype, target, grid, arguments)

    def run(self, first: Tensor | None, second: Tensor | None, result: Tensor, alpha: complex, beta: complex) -> None:
        launch = self._launch if alpha == 1 and beta == 0 else self._launch.with_reals(self._scalars(alpha, beta))
        launch(first, second, result)

    def _scalars(self, alpha: complex, beta: complex) -> dict[str, float]:
        """A result's lazy bits pass to the other side of the equation, so that the storer needs none."""
        assert self._result is not None
        alpha, beta = complex(-alpha if self._result.negated else alpha), complex(beta)
        if self._result.conjugated:
            alpha, beta = alpha.conjugate(), beta.conjugate()
        return {
            "alpha_real": alpha.real,
            "alpha_imaginary": alpha.imag,
            "beta_real": beta.real,
            "beta_imaginary": beta.imag,
        }

    def _is_used_in_place(self, tensor: int) -> bool:
        """Streaming needs no tile for what is dense and of its own type, nor for a result that it writes just once."""
        layout, plan = self._tensors[tensor], self._plan
        if tensor == RESULT and (
            self._problem.complex or self._problem.reads_result or any(x.summed for x in plan.axes)
        ):
            return False
        native = layout is not None and layout.dtype == self._problem.dtype and not layout.negated
        return (
            native
            and plan.route is Route.STREAMING
            and plan.axes[plan.column].strides[tensor] == plan.itemsizes[tensor]
        )

    def _distance(self, axis: int) -> float:
        plan = self._plan
        spans = [
            (x.extent if x else 0, stride * plan.blocks[axis])
            for x, stride in zip(self._tensors, plan.axes[axis].strides, strict=True)
        ]
        return sum(weight * math.log2(span + 1) for weight, span in spans)

    def _axes(self) -> dict[str, Argument]:
        plan, words, numbering = self._plan, [], [1, 1]
        for n in self._order:
            axis, block = plan.axes[n], plan.blocks[n]
            words += [axis.size, block, plan.cells[n], *(stride * block for stride in axis.strides)]
            for operand in (FIRST, SECOND):
                held = n in plan.held_by(operand)
                words.append(numbering[operand] * held)
                numbering[operand] *= plan.cells[n] if held else 1
        return {"axes": tuple(words), "all_axes": len(plan.axes), "free_axes": sum(not x.summed for x in plan.axes)}

    def _nest(self, name: str, loops: Sequence[Loop]) -> dict[str, Argument]:
        rows = [(NO_AXIS if x.axis == NO_AXIS else self._order.index(x.axis), x.factor, *x.strides, 0) for x in loops]
        return {
            f"{name}_nest": tuple(word for row in rows for word in row[:LOOP_WORDS]),
            f"{name}_outer": len(loops) - 3,
        }

    def _tiles(self) -> dict[str, Argument]:
        """Where each tile lies in scratch. A permutation has one tile, which it loads and stores."""
        arguments: dict[str, Argument] = {}
        offset = 0
        for tensor, (name, tile) in enumerate(zip(TENSORS, self._packing.tiles, strict=True)):
            offset = 0 if self._plan.route is Route.COPY else offset
            arguments |= {
                f"{name}_offset": offset,
                f"{name}_bytes": tile.size,
                **self._nest(name, self._packing.transfer(tensor)),
            }
            offset += tile.size * (1 + self._problem.complex)
        total = offset + self._problem.reads_result * self._packing.tiles[RESULT].size * (1 + self._problem.complex)
        return arguments | {"old_offset": offset, "tiles_memory": Scratch(1, 1, total // self._problem.dtype.itemsize)}

    def _operands(self, chunk_bytes: int) -> dict[str, Argument]:
        """Each part of each tensor. The result is also read, as "old", if beta needs it."""
        assert self._result is not None
        arguments: dict[str, Argument] = {}
        for name, tensor in (*zip(TENSORS, range(3), strict=True), ("old", RESULT)):
            layout = self._tensors[tensor] if name != "old" or self._problem.reads_result else None
            arguments |= {f"{name}_{part}": None for part in PARTS}
            for part in range(0 if layout is None else 1 + layout.dtype.is_complex):
                assert layout is not None
                dtype = layout.dtype.to_real()
                planes, rows, columns = (x.strides[0] // dtype.itemsize for x in self._packing.transfer(tensor)[-3:])
                offset = Counter(part, (chunk_bytes // dtype.itemsize if tensor == RESULT else 0, 0))
                negated = tensor != RESULT and layout.negated != (part and layout.conjugated != self._result.conjugated)
                reach = layout.extent * layout.dtype.itemsize // dtype.itemsize
                place = self._positions[tensor], dtype, reach, offset, (planes, rows, columns), negated
                arguments[f"{name}_{PARTS[part]}"] = Placement(*place, written=name == "result")
        return arguments
