"""The ragged softmax's kernel, and its launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anystride.core.division import ceil_div
from anystride.core.operands import compute_type
from anystride.core.plan import Plan
from anystride.jit import (
    Coordinate,
    Grid,
    Input,
    Int,
    Kernel,
    MaybeInput,
    Number,
    Operand,
    Output,
    Routine,
    Scratch,
    Tile,
    Value,
    Var,
    View,
    cases,
    constant,
    exp_nonpositive,
    fill,
    finite_max,
    first_lanes,
    fold,
    lift,
    loop,
    maximum,
    minimum,
    softmax_step,
    sum_lanes,
    when,
    where,
)
from anystride.jit.scratch import padded_row
from anystride.jit.summation import two_sum
from anystride.jit.values import rounded_mul
from anystride.ragged.cpu.components import Components, M, N, Stretch, Word
from anystride.ragged.cpu.space import Space, divide
from anystride.ragged.geometry import COMPONENT, Terms

_ROW_MAX, _TOTAL, _ERROR = range(3)
"""The numbers of a line. The last is what rounding has taken from its total so far."""
_TILE, _ELEMENT_WORK = 8192, 20
_LINES_ACROSS, _LINES_BESIDE = 16, 64  # in a tile


def softmax(plan: Plan, terms: Terms, label: int) -> None:
    """Fill the last tensor: the result from the source, or the source's gradient from the result and its gradient."""
    space, (first, *second, target) = Space(terms), terms
    others = [other for other in reversed(space.labels) if other != label]
    lines = space.longest(others)
    heads = [other for other in others if other != lines]
    keys = first, second[0] if second else "", target
    components, _ = space.measure(plan, keys, (lines, label, COMPONENT, *heads), len(heads))
    work, grid = space.work(_ELEMENT_WORK), Grid()
    threads, tasks = divide(work, plan.threads)
    tensors = [terms[key].tensor.strided(()) if key else None for key in keys]
    softmax_lines.launch(
        plan,
        grid,
        compute_type(terms[target].tensor.dtype),
        work // tasks,
        threads,
        components=components,
        **dict(zip(("first", "second", "target"), tensors, strict=True)),
        task=grid.axis(tasks),
        tasks=tasks,
        memory=Scratch(2, 1, 2 * _TILE),  # with room to pad the rows
        numbers=Scratch(1, 3, _LINES_BESIDE),
    )


@Kernel
def softmax_lines(
    components: Components,
    first: Input,
    second: MaybeInput,
    target: Output,
    task: Coordinate,
    tasks: Int,
    memory: Tile,
    numbers: Tile,
) -> None:
    """target = softmax(first) along N; or, with a second source, the gradient first · (second - Σ first · second).

    A tile is some whole lines along N, and a task owns the tiles that begin in its stretch. Lines lie side by side in
    the lanes, or each `across` them if that is denser.
    """
    own = Stretch(lift(0), components.before(components.count)).part(task, tasks)
    for component in own.components(components, 0, components.count):
        lines, length = components.size(component, M), components.size(component, N)
        line_stride, stride = map(lift, components.matrix(target, 2, component, (M, N)).strides[1:])
        across = (lines < 4) | ((length >= 16) & (stride < line_stride))
        most = where(across, _LINES_ACROSS, _LINES_BESIDE)
        down, spread = ceil_div(lines, most), Stretch(components.before(component), components.before(component + 1))
        for tile in own.items(where(length > 0, down * components.row(component).get(Word.FREE), 0), spread):
            head, top = tile // down, tile % down * most
            matrices = [components.matrix(x, n, component, (M, N), head) for n, x in enumerate((first, second, target))]
            blocks = [x.at(0, top) for x in matrices]
            _softmax_tile(blocks, minimum(most, lines - top), length, across, memory, numbers.part(0))


def _softmax_tile(
    tensors: list[Operand], lines: Value, length: Value, across: Value, memory: View, numbers: View
) -> None:
    """A first pass over the blocks finds each line's numbers, and a second writes."""

    def oriented(x: Operand) -> Operand:
        plane, line, step = x.strides
        return replace(x, strides=(plane, where(across, line, step), where(across, step, line)))

    block = minimum(lift(_TILE) // where(across, lines, (lines + 15) & -16) & -16, length)
    row = padded_row(where(across, block, lines) * memory.dtype.itemsize)
    tiles = replace(memory, strides=(memory.strides[0], row, memory.dtype.itemsize))
    fill(numbers.at(_ROW_MAX), 1, lines, constant(-math.inf, tiles.dtype))
    fill(numbers.at(_TOTAL), 2, lines, constant(0, tiles.dtype))
    for writes in loop(0, 2):
        for start in loop(0, length, block):
            count = minimum(block, length - start)
            shape = 1, where(across, lines, count), where(across, count, lines)
            first, second, target = (oriented(x.at(0, 0, start)) for x in tensors)
            for n, source in enumerate((first, second)):
                with when(source.present & ((writes == 0) | (length > block))):
                    source.load(tiles.at(n), *shape)
            with cases() as case:
                for along_lanes in (True, False):
                    with case(across == lift(along_lanes)):
                        views = tiles.part(0), tiles.part(1), numbers
                        _pass(*views, count, lines, second.present, writes != 0, across=along_lanes)
            with when(writes != 0):
                target.store(tiles, *shape)


@dataclass(frozen=True, eq=False)
class _Lines:
    """One line across the lanes, or a line in each lane."""

    numbers: View
    first: Value
    length: Value
    across: bool

    def places(self) -> Iterator[tuple[tuple[Value, Value], Value]]:
        """Each vector's place in the tile, and which of its lanes count."""
        lanes = self.numbers.lanes
        for n in loop(0, self.length, lanes if self.across else 1):
            yield (
                ((self.first, n), first_lanes(self.length - n, lanes)) if self.across else ((n, self.first), lift(True))
            )

    def get(self, row: int) -> Value:
        return self.numbers.broadcast(row, self.first) if self.across else self.numbers[row, self.first]

    def set(self, row: int, vector: Value) -> None:
        self.numbers.at(row, self.first).write(vector[0] if self.across else vector)

    def add(self, vector: Value, decay: Number = 1) -> None:
        """To the total, which is rescaled first."""
        term = sum_lanes(vector).splat(vector.lanes) if self.across else vector
        total, error = two_sum(rounded_mul(self.get(_TOTAL), decay), term + self.get(_ERROR) * decay)
        self.set(_TOTAL, total)
        self.set(_ERROR, error)

    def row_max(self, vector: Value) -> Value:
        return fold(maximum, vector).splat(vector.lanes) if self.across else vector


@Routine
def _pass(
    first: View,
    second: View,
    numbers: View,
    length: Value,
    count: Value,
    backward: Value,
    writes: Value,
    *,
    across: bool,
) -> None:
    for line in loop(0, count, 1 if across else first.lanes):
        lines = _Lines(numbers, line, length, across)
        row_max, before, total = Var(lines.get(_ROW_MAX)), lines.get(_TOTAL), Var(constant(0, first.dtype, first.lanes))
        with cases() as case:
            with case(backward & writes):
                for place, _ in lines.places():
                    first[place] *= second[place] - before
            with case(backward):
                for place, _ in lines.places():
                    total.value += first[place] * second[place]
                lines.add(total.value)
            with case(writes):
                shift, inverse = finite_max(row_max.value), 1 / before
                for place, _ in lines.places():
                    first[place] = exp_nonpositive(first[place] - shift) * inverse
            with case():
                for place, inside in lines.places():
                    row_max.value = maximum(where(inside, first[place], -math.inf), row_max.value)
                highest = lines.row_max(row_max.value)
                shift, decay = softmax_step(lines.get(_ROW_MAX), highest)
                for place, inside in lines.places():
                    total.value += where(inside, exp_nonpositive(first[place] - shift), 0)
                lines.add(total.value, decay)
                lines.set(_ROW_MAX, highest)
