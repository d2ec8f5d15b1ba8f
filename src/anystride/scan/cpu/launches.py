"""Dividing a recurrence among programs, and binding those to the kernels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anystride.core.division import ceil_div, piece_size, pieces_to_fill, threads_for
from anystride.core.layouts import dense, moving_strides
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.splitk import add_partials
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import Added, Grid, Scratch, at_most
from anystride.jit.target import selected
from anystride.scan.cpu import chunked
from anystride.scan.cpu.kernels import ByKey, ByRow, Fixed, Square, kernel
from anystride.scan.cpu.sequences import table_for
from anystride.scan.problem import RECURRENCE, TABLES, Recurrence, chunk_length, recurrence_layouts, sizes_of

LEAST_SIDE = 16
"""Of a chunk and of a state, from which it is taken in matrix products."""

_MOST_ROWS, _ROW_MULTIPLE, _SQUARE_ELEMENTS = 128, 16, 1 << 16  # of a program
_OPERANDS = [name for name in RECURRENCE if name not in TABLES]
_PARAMETERS = "rate", "bias", "skip"


class _Sweep:
    """A task takes some rows of a head through all the chunks in order.

    In backward, heads that share keys add to one gradient, and so do all the rows of a head. They are then steps of one
    task too, unless threads would be idle: then they are dealt out to a few splits, each with its own copy of the sums.
    """

    def __init__(self, plan: Plan, tensors: Mapping[str, Buffer], settings: Recurrence, backward: bool) -> None:
        self._plan, self._tensors, self._settings, self._backward = plan, tensors, settings, backward
        self.sizes = sizes_of(RECURRENCE, tensors)
        self.dtype = compute_type(settings.dtype)
        self.table = table_for(plan, tensors, self.sizes["b"], self.sizes["t"])
        self.empty = 0 in [self.sizes[axis] for axis in "bthv"]
        if not self.empty:
            self._divide()

    def _divide(self) -> None:
        batch, length, groups, heads, values, keys = (self.sizes[axis] for axis in "btghvk")
        self.members, self._length = heads // groups, chunk_length(keys)
        # An operand that is expanded acts as one number in forward, but has a gradient for each element.
        per_row = [x for name, x in self._tensors.items() if name in ("step", "rate", "bias")]
        self._elementwise = any(
            size != 1 and (self._backward or stride != 0 or size == 0)
            for x in per_row
            for size, stride in list(zip(x.shape, x.strides, strict=True))[3 if len(x.shape) == 4 else 1 :]
        )
        one_decay = not self._elementwise and ("gate" not in self._tensors or self._tensors["gate"].shape[-1] == 1)
        long = sym_min(self._length, length, values) >= LEAST_SIDE
        self.in_products = one_decay and long and keys >= LEAST_SIDE
        self._transposed = not self._backward and (
            self.in_products or (self._elementwise and long and not self._settings.delta_rule)
        )
        self._row_work = sym_min(length, self._length) * (keys + 32) * (12 if self._elementwise else 4)
        self._row_work *= 4 if self._backward else 1
        chunks = ceil_div(length, self._length)
        self._threads = int(threads_for(batch * heads * values * chunks * self._row_work, self._plan.threads))

        most = sym_max(_ROW_MULTIPLE, sym_min(_MOST_ROWS, _SQUARE_ELEMENTS // sym_max(keys, 1)))
        self.splits, self.splits_rows, blocks = 1, self.members == 1, ceil_div(values, most)
        if not self._backward:
            blocks = pieces_to_fill(batch * heads, self._threads, blocks)
        else:
            available = ceil_div(values, _ROW_MULTIPLE) if self.splits_rows else self.members
            self.splits = int(sym_min(pieces_to_fill(batch * groups, self._threads), available))
            blocks = ceil_div(blocks, self.splits) * self.splits if self.splits_rows else blocks
        self._rows = piece_size(values, blocks, _ROW_MULTIPLE)
        self.blocks = ceil_div(values, self._rows)

        self._grid = grid = Grid()
        entry, group, self.split = grid.axis(batch), grid.axis(groups), grid.axis(self.splits)
        member, block = (
            grid.axis(ceil_div(count, self.splits), self._backward) * self.splits + self.split
            if dealt
            else grid.axis(count, self._backward)
            for count, dealt in ((self.members, not self.splits_rows), (self.blocks, self.splits_rows))
        )
        self.chunk = chunks - 1 - grid.axis(chunks, True) if self._backward else grid.axis(chunks, True)
        head, self._heads_left = group * self.members + member, self.members - member
        self.corner = {"b": entry, "n": entry, "g": group, "h": head, "v": block * self._rows, "c": self.chunk}

    def block(self, x: Buffer | None, axes: str, start: int = 0) -> Buffer | None:
        """A program's planes, rows and columns of a tensor."""
        if x is None:
            return None
        strides = dict(zip(axes.lower(), moving_strides(x), strict=True))
        start += sum(self.corner.get(axis, 0) * stride for axis, stride in strides.items())
        return x.strided([strides[axis] for axis in "ntvk" if axis in strides], start)

    def _padded_sides(self) -> list[int]:
        lanes, steps = selected().lanes(self.dtype), sym_min(self.sizes["t"], self._length)
        rows, keys = (ceil_div(sym_max(size, 1), lanes) * lanes for size in (self._rows, self.sizes["k"]))
        return [ceil_div(steps, lanes) * lanes if self.in_products else steps, rows, keys]

    def _products(self) -> dict[str, Scratch]:
        steps, rows, keys = self._padded_sides() if self.in_products else (0, 0, 0)
        return {
            "keys_by_step": Scratch(1, keys, steps),
            "rows_by_step": Scratch(1, rows, steps),
            "pairs": Scratch(len(chunked.Pairs), steps, steps),
            "steps": Scratch(1, len(chunked.Steps), steps),
            "by_row": Scratch(len(chunked.Rows), steps, rows),
        }

    def tiles(self, planes_by_row: int) -> dict[str, Scratch]:
        lanes = selected().lanes(self.dtype)
        steps, rows, keys = self._padded_sides()
        return {
            "by_key": Scratch(len(ByKey), steps, keys),
            "by_row": Scratch(planes_by_row, steps, rows),
            "fixed": Scratch(len(Fixed), 1, rows),
            "square": Scratch(len(Square), *((keys, rows) if self._transposed else (rows, keys))),
            "interleaved": Scratch(1, len(Square), keys * lanes),
        }

    def launch(self, **arguments: Any) -> None:
        settings, sizes, first = self._settings, self.sizes, self.chunk * self._length
        chunk = {
            "table": self.block(self.table, "btk"),
            "own_states": "offsets" in self._tensors,
            "first": first,
            "count": at_most(sizes["t"] - first, self._length),
            "length": sizes["t"],
        }
        scan = {name: self.block(self._tensors.get(name), RECURRENCE[name]) for name in _OPERANDS} | {
            "chunk": chunk,
            "heads": self._heads_left,
            "rows": at_most(sizes["v"] - self.corner["v"], self._rows),
            "keys": sizes["k"],
            "scale": settings.scale_for(sizes["k"]),
            **{name: getattr(settings, name) for name in ("low", "high", "normalises", "softplus")},
            "tiles": self.tiles(len(ByRow)),
            "norms": Scratch(1, 2, self._length),
        }
        arguments |= {"x": scan, "products": self._products()}
        kernel(self._backward, settings.delta_rule, self._elementwise, self.in_products or self._transposed).launch(
            self._plan, self._grid, self.dtype, self._rows * self._row_work, self._threads, **arguments
        )


def _pass_through(plan: Plan, target: Buffer, source: Buffer | None) -> None:
    """For sequences of no steps, which no program visits."""
    if source is None:
        plan.zero(target)
    else:
        plan.then(Tensor.copy_, target, source)


def forward(plan: Plan, operands: Buffers, results: Buffers, settings: Recurrence) -> None:
    tensors, (result, final, saved) = by_name(list(RECURRENCE), operands), results
    sweep = _Sweep(plan, tensors, settings, backward=False)
    assert final is not None
    if sweep.empty or "offsets" in tensors:
        _pass_through(plan, final, tensors.get("initial"))
    if not sweep.empty:
        final, saved = sweep.block(final, "nhvk"), sweep.block(saved if settings.saves else None, "bhcvk")
        sweep.launch(result=sweep.block(result, "bthv"), final=final, carried=final, saved=saved)


def backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, wanted: Buffers, settings: Recurrence
) -> None:
    tensors, gradients = (by_name(list(RECURRENCE), x) for x in (operands, wanted))
    sweep, (states, grad_final) = _Sweep(plan, tensors, settings, backward=True), saved
    for name, gradient in gradients.items():
        if name == "initial" and (sweep.empty or "offsets" in tensors):
            _pass_through(plan, gradient, grad_final)
        elif sweep.empty:
            plan.zero(gradient)
    if sweep.empty:
        return
    if not settings.saves:
        settings = settings._replace(saves=True)
        *_, states = results = [plan.empty(x) for x in recurrence_layouts(operands, settings)]
        forward(plan, operands, results, settings)

    partials: dict[str, Buffer] = {}

    def output(name: str) -> Buffer | Added | None:
        x, axes = gradients.get(name), RECURRENCE[name]
        if x is None or 0 in x.shape:
            return None
        over_rows = sweep.blocks > 1 and ("v" not in axes.lower() or x.shape[axes.lower().index("v")] == 1)
        over_heads = sweep.members > 1 and "g" in axes
        if not (over_rows or over_heads or name in _PARAMETERS):
            return sweep.block(x, axes)
        copies, copy = (sweep.splits, sweep.split) if (over_rows if sweep.splits_rows else over_heads) else (1, 0)
        dtype = sweep.dtype
        if name in _PARAMETERS:  # Every chunk adds to them, and each entry of the batch is a task.
            copies, copy, dtype = copies * sweep.sizes["b"], sweep.corner["b"] * copies + copy, torch.float64
        if copies == 1 and x.dtype == dtype:
            return Added(sweep.block(plan.zero(x), axes))  # type: ignore[arg-type]
        partials[name] = sums = plan.zero(plan.empty(dense((copies, *x.shape), dtype)))
        return Added(sweep.block(sums.strided(sums.strides[1:], 0, x.shape), axes, copy * sums.strides[0]))  # type: ignore[arg-type]

    carried = sweep.block(plan.empty(dense(tuple([sweep.sizes[axis] for axis in "bhvk"]), sweep.dtype)), "bhvk")
    d = sweep.tiles(ByRow.RESULT + 1)
    sweep.launch(
        saved=sweep.block(states, "bhcvk"),
        grad_result=sweep.block(grad_result, "bthv"),
        grad_final=sweep.block(grad_final, "nhvk"),
        carried=carried,
        carries=carried,
        gradients={name: output(name) for name in _OPERANDS},
        d=d,
        history=Scratch(int(not sweep.in_products), d["by_key"].rows + 1, d["interleaved"].columns),
    )
    for name, sums in partials.items():
        plan.then(add_partials, gradients[name], sums)
