"""Binding one box of a sweep to a kernel's arguments."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from anystride.attention import dropout
from anystride.attention.cpu.backward_kernel import attend_backward
from anystride.attention.cpu.forward_kernel import attend, merge_chunks
from anystride.attention.cpu.plan import Box, Sweep
from anystride.attention.cpu.scores import Listed, Rule
from anystride.attention.cpu.tiling import MEMBERS, scratch_shapes
from anystride.attention.problem import (
    BACKWARD_TENSORS,
    FORWARD_RESULTS,
    FORWARD_TENSORS,
    GRADIENTS,
    Settings,
)
from anystride.attention.space import ALONG_KEYS, ALONG_QUERIES, KEYS, QUERIES, Strides
from anystride.core.division import ceil_div
from anystride.core.layouts import Layout, Shape, dense_strides
from anystride.core.operands import compute_type
from anystride.core.operators import Tensors
from anystride.jit import scratch
from anystride.jit.launch import Argument, Counter, Grid, Launch, Placement
from anystride.jit.target import Target


@dataclass(frozen=True)
class _Partial:
    """The copies that stand in for a box's part of an output."""

    tensor: int
    """The output's position in the call."""
    start: int
    """Where the copies start among all partial results."""
    shape: Shape
    """Their number, and then the shape of each."""
    strides: Shape
    offset: int
    """The strides and offset of that part in the output itself."""


class Stage:
    """One launch over one box, and the combining of its partial results.

    If `listed`, the space's first axis counts sequences, and the tensors are followed by a table of those.
    """

    def __init__(
        self,
        sweep: Sweep,
        box: Box,
        layouts: Mapping[str, Layout],
        settings: Settings,
        target: Target,
        listed: bool = False,
    ) -> None:
        dtype = compute_type(settings.dtype)
        self._sweep, self._box, self._dtype = sweep, box, sweep.partial_type(dtype)
        backward = "grad_result" in layouts
        self._names = BACKWARD_TENSORS if backward else FORWARD_TENSORS
        self._partials: list[_Partial] = []
        self._partial_elements = 0
        self._block = sweep.block
        self._cells = list(map(ceil_div, box.sizes, self._block))
        if sweep.chunked is not None:
            self._cells[sweep.chunked] = ceil_div(self._cells[sweep.chunked], sweep.chunks)

        tasks = (*(self._cells[axis] for axis in sweep.owned), sweep.chunks)
        steps = tuple(self._cells[axis] for axis in sweep.serial)
        grid = Grid(tasks, steps, min(sweep.threads, math.prod(tasks)), sweep.cell_work)
        arguments: dict[str, Argument] = {
            **vars(sweep.tiling),
            **scratch_shapes(sweep.tiling, sweep.space),
            **_options(settings, layouts),
            **self._positions(),
            "sequence": self._table() if listed else None,
            **{name: self._place(name, layouts.get(name)) for name in self._names},
        }
        self._launch = Launch(attend_backward if backward else attend, dtype, target, grid, arguments)
        self._merge = self._merging(target) if self._partials and not backward else None

    def run(self, tensors: Tensors) -> None:
        if not self._partials:
            self._launch(*tensors)
            return
        memory = scratch.partials.array(self._partial_elements, self._dtype).zero_()
        self._launch(*tensors, memory)
        if self._merge:
            self._merge(memory)
        for partial in self._partials:
            total, *others = memory.as_strided(partial.shape, dense_strides(partial.shape), partial.start)
            for other in () if self._merge else others:
                total += other
            output = tensors[partial.tensor]
            assert output is not None
            output.as_strided(total.shape, partial.strides, output.storage_offset() + partial.offset).copy_(total)

    def _counter(self, start: int, along: Sequence[int], per_chunk: int = 0) -> Counter:
        """A number that is `start` at the space's origin, and moves by `along` with each score along each axis."""
        sweep = self._sweep
        start += sum(map(math.prod, zip(self._box.origin, along, strict=True)))
        steps = [stride * size for stride, size in zip(along, self._block, strict=True)]
        if sweep.chunked is not None:
            per_chunk += steps[sweep.chunked]
            steps[sweep.chunked] *= sweep.chunks
        if QUERIES not in sweep.serial:  # Later queries see more keys under causality, and long tasks should go first.
            start += steps[QUERIES] * (self._cells[QUERIES] - 1)
            steps[QUERIES] *= -1
        return Counter(start, (*(steps[a] for a in sweep.owned), per_chunk, *(steps[a] for a in sweep.serial)))

    def _positions(self) -> dict[str, Argument]:
        """Where a cell lies in the space."""
        space, chunked = self._sweep.space, self._sweep.chunked or MEMBERS

        def counter(start: int, moves: Mapping[int, int]) -> Counter:
            return self._counter(start, [moves.get(axis, 0) for axis in range(-len(space.sizes), 0)])

        ahead = {"members_ahead": MEMBERS, "queries_ahead": QUERIES, "keys_ahead": KEYS, "chunked_ahead": chunked}
        row = space.operands["row"].along if "row" in space.operands else (0,) * len(space.sizes)
        return {
            **{name: counter(space.sizes[axis], {axis: -1}) for name, axis in ahead.items()},
            "band_low": counter(space.low, {QUERIES: 1, KEYS: -1}),
            "band_high": counter(space.high, {QUERIES: 1, KEYS: -1}),
            "first_key": counter(0, {KEYS: 1}),
            "first_row": self._counter(0, row),
            "rows_per_member": row[MEMBERS],
            "rows_per_query": row[QUERIES],
        }

    def _table(self) -> Placement:
        sizes, words = self._sweep.space.sizes, len(Listed)
        row = self._counter(0, [words, *[0] * (len(sizes) - 1)])
        return Placement(len(self._names), torch.int64, sizes[0] * words, row, (0, 0, 1), moved=False)

    def _place(self, name: str, layout: Layout | None) -> Placement | None:
        """Where the kernel finds a tensor. An output that needs partial results is allotted them here, in order."""
        output = self._sweep.outputs.get(name)
        if layout is None or (name in GRADIENTS and output is None):
            return None
        tensor, strides = self._names.index(name), self._sweep.space.operands[name]
        if output is None or not output.copies:
            offset, written, adds = self._counter(0, strides.along), output is not None, bool(output and output.adds)
            block = _block_strides(name, strides)
            return Placement(
                tensor, layout.dtype, layout.extent, offset, block, layout.negated, written, adds, name != "seed"
            )

        shape = (output.copies, *self._sweep.partial_shape(name, self._box.sizes))
        per_copy, *dense, _ = dense_strides(shape)
        along = tuple(step if stride else 0 for step, stride in zip(dense, strides.along, strict=True))
        origin = self._box.origin
        start, self._partial_elements = self._partial_elements, self._partial_elements + math.prod(shape)
        self._partials.append(
            _Partial(tensor, start, shape, (*strides.along, strides.feature), _dot(origin, strides.along))
        )
        offset = self._counter(start - _dot(origin, along), along, per_copy if output.copies > 1 else 0)
        block = _block_strides(name, dataclasses.replace(strides, along=along, feature=1))
        return Placement(len(self._names), self._dtype, self._partial_elements, offset, block, False, True, output.adds)

    def _merging(self, target: Target) -> Launch:
        """The launch that merges forward's chunks, row by row, into the first."""
        chunks, *rows, width = self._partials[0].shape
        count = math.prod(rows)
        arguments: dict[str, Argument] = {"chunks": chunks, "value_width": width}
        for name, partial in zip(FORWARD_RESULTS, self._partials, strict=True):
            columns = partial.shape[-1]
            offset, strides = Counter(partial.start, (columns,)), (0, count * columns, 1)
            arguments[name] = Placement(0, self._dtype, self._partial_elements, offset, strides)
        return Launch(merge_chunks, self._dtype, target, Grid((count,), (), 1, chunks * width), arguments)


def _dot(a: Shape, b: Shape) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _block_strides(name: str, strides: Strides) -> tuple[int, int, int]:
    """An operand's strides along the planes, rows and columns of its block in a cell."""
    members, queries, keys = strides.along[MEMBERS:]
    if name in ALONG_QUERIES:
        return members, queries, strides.feature
    if name in ALONG_KEYS:
        return members, keys, strides.feature
    return members, queries, keys


def _mask_rule(mask: Layout | None, settings: Settings) -> Rule:
    if settings.penalty is not None:
        return Rule.PENALTY
    if mask is None or mask.dtype.is_floating_point:
        return Rule.ADDITIVE
    return Rule.BOOLEAN if mask.dtype == torch.bool else Rule.LENGTHS


def _options(settings: Settings, layouts: Mapping[str, Layout]) -> dict[str, Argument]:
    return {
        "scale": float(settings.scale_for(layouts["query"].shape[-1])),
        "softcap": float(settings.softcap or 0),
        "mask_rule": _mask_rule(layouts.get("mask"), settings),
        "penalty": float(settings.penalty or 0),
        "dropout_threshold": dropout.threshold(settings.dropout_p),
        "dropout_gain": dropout.gain(settings.dropout_p),
    }
