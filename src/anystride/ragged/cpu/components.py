"""The table of components: the kernel that checks the offsets and writes it, and how other kernels read it.

It has a row for each component, and one more for the total cost::

    BEFORE  ONE  INDEX  FREE  SUMMED  │ a size for each axis │ the words of each tensor's own table

The axes are M, N and K, and then the head axes: first the free ones, along which the result varies, and then the summed
ones. FREE and SUMMED count those heads. Any size, start or stride is a field: a word of the row, times a factor.

BEFORE is the cost of all earlier components, so the components lie end to end on a line of cost. Each task takes an
equal stretch of that line, and with it the tiles that begin there.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from anystride.attention.segments import Form, entry, next_segment
from anystride.core.division import ceil_div
from anystride.jit import (
    Direct,
    Flag,
    Index,
    Int,
    Kernel,
    MaybeDirect,
    Operand,
    Table,
    Value,
    Var,
    View,
    cases,
    clamp,
    lift,
    loop,
    maximum,
    minimum,
    repeat,
    unravel,
    when,
    where,
)

Word = enum.IntEnum("Word", "BEFORE ONE INDEX FREE SUMMED SIZES", start=0)
M, N, K, HEADS = range(4)
FLAT = len(Form)
"""One more form of table."""
Status = enum.IntEnum("Status", "INVALID COVERED COUNTERS", start=0)
"""What `measure` reports. COVERED counts the result's elements that belong to a component."""
TILE_COST = 2000
"""What starting a tile costs, in multiply-adds."""


def cost_per_term(rows: Value, columns: Value) -> Value:
    """Of one step along K. The margins stand for loading the factors."""
    return (rows + 6) * (columns + 4)


@dataclass(frozen=True, eq=False)
class Components:
    table: Direct
    report_offset: Int
    """In bytes from the table."""
    count: Int
    free_axes: Int
    head_axes: Int
    places: Table
    """For each tensor, the fields of its start and of its stride along each axis, in bytes."""

    def report(self) -> View:
        return self.table.moved(self.report_offset).as_view(torch.int64).part(0).part(0).dense()

    def row(self, component: Value) -> View:
        return self.table.as_view(torch.int64).part(0).part(component).dense()

    def before(self, component: Value) -> Value:
        return self.row(component).get(Word.BEFORE)

    def size(self, component: Value, axis: Index) -> Value:
        return self.row(component).get(Word.SIZES + axis)

    def matrix(
        self, operand: Operand, tensor: int, component: Value, axes: tuple[int, int], head: Value | None = None
    ) -> Operand:
        """One head of a component, or its first. Heads are numbered with the free axes fastest."""
        row, fields = self.row(component), self.places.part(tensor)

        def field(number: Index) -> Value:
            return row.get(fields.get(2 * number)) * fields.get(2 * number + 1)

        start = Var(field(0))
        if head is not None:
            for axis, index in unravel(head, self.head_axes, lambda n: maximum(row.get(Word.SIZES + HEADS + n), 1)):
                start.value += index * field(1 + HEADS + axis)
        return replace(operand.moved(start.value), strides=(lift(0), field(1 + axes[0]), field(1 + axes[1])))


@dataclass(frozen=True, eq=False)
class Stretch:
    """A range of the line of cost."""

    start: Value
    stop: Value

    @property
    def cost(self) -> Value:
        return self.stop - self.start

    def part(self, number: Value, parts: Value) -> "Stretch":
        cost = ceil_div(self.cost, parts)
        return Stretch(self.start + number * cost, minimum(self.start + (number + 1) * cost, self.stop))

    def aligned(self, components: Components, multiple: Value, reach: Value) -> "Stretch":
        """Each end moves back to a component whose number is such a multiple, if that is within reach."""

        start, stop = Var(self.start), Var(self.stop)
        for _ in loop(0, where(reach > 0, 2, 0)):  # Each round moves the start, and then exchanges the ends.
            position = start.value
            component = _component_at(components, position, 0, components.count + 1)
            earlier = components.before(component - component % multiple)
            is_near = (component < components.count) & (position - earlier < reach)
            start.value, stop.value = stop.value, where(is_near, earlier, position)
        return Stretch(start.value, stop.value)

    def components(self, components: Components, first: Index, stop: Value) -> Iterator[Value]:
        """Those from `first` to `stop` that overlap this stretch."""
        component = Var(_component_at(components, self.start, first, stop))
        with repeat(lambda: (component.value < stop) & (components.before(component.value) < self.stop)):
            yield component.value
            component.value += 1

    def items(self, count: Value, spread: "Stretch") -> Iterator[Value]:
        """Of so many items that are evenly spread over another stretch, those that begin in this one."""
        first, stop = Var(0), Var(count)
        with when((self.start > spread.start) | (self.stop < spread.stop)):
            spacing = maximum(spread.cost // maximum(count, 1), 1)
            first.value = clamp(ceil_div(self.start - spread.start, spacing), 0, count)
            stop.value = clamp(ceil_div(self.stop - spread.start, spacing), 0, count)
        return loop(first.value, stop.value)


def _component_at(components: Components, position: Value, first: Index, stop: Value) -> Value:
    """By bisection, the first from `first` to `stop` that ends after this position, or else the last."""
    low, high = Var(first), Var(stop - 1)
    with repeat(lambda: low.value < high.value):
        middle = (low.value + high.value) >> 1
        passed = components.before(middle + 1) <= position
        low.value, high.value = where(passed, middle + 1, low.value), where(passed, high.value, middle)
    return low.value


@Kernel
def measure(
    components: Components,
    first: MaybeDirect,
    second: MaybeDirect,
    third: MaybeDirect,
    fourth: MaybeDirect,
    forms: Table,
    form_count: Int,
    sizes: Table,
    size_count: Int,
    pads: Flag,
    counters: Int,
) -> None:
    """Fill the table from up to four tensors' own tables, and clear split-K's counters. One thread does it all.

    `forms` has, for each of those, its form, itemsize and place in a row, its tensor's rank, and the length of the
    packed axis or buffer. `sizes` lists each axis with the field of its size in each tensor that has it.
    """
    status, valid = components.report(), Var(True)
    tables = [x.as_view(torch.int32).part(0) for x in (first, second, third, fourth)]
    for tensor in loop(0, form_count):
        table = tables[0]
        for number in range(1, len(tables)):
            table = table.unless(tensor == number, tables[number])
        _copy_table(components, table, forms.part(tensor), valid)

    cost, covered = Var(0), Var(0)
    for component in loop(0, components.count):
        row = components.row(component)
        row.set(Word.BEFORE, cost.value)
        row.set(Word.ONE, 1)
        row.set(Word.INDEX, component)
        _find_sizes(components, row, sizes, size_count, pads, valid)
        m, n, k = (components.size(component, axis) for axis in (M, N, K))
        free, summed = row.get(Word.FREE), row.get(Word.SUMMED)
        cost.value += where((m > 0) & (n > 0), free * (cost_per_term(m, n) * (summed * k + 8) + TILE_COST), 0)
        covered.value += free * m * n
    components.row(components.count).set(Word.BEFORE, cost.value)
    status.set(Status.INVALID, (~valid.value).to(torch.int64))
    status.set(Status.COVERED, covered.value)
    for counter in loop(0, counters):
        status.set(Status.COUNTERS + counter, 0)


def _copy_table(components: Components, table: View, description: View, valid: Var) -> None:
    """Segments must lie in order and apart, and every component within its tensor."""
    form, itemsize, place, rank, limit = map(description.get, range(5))
    reached = Var(0)
    for component in loop(0, components.count):
        words = components.row(component).at(place)
        with cases() as case:
            with case(form == FLAT):
                for word in loop(0, 1 + 2 * rank):
                    words.set(word, entry(table, itemsize, component, word))
                    valid.value &= words.get(word) >= 0
                last, empty = Var(words.get(0).to(torch.float64)), Var(False)  # A float cannot wrap round.
                for axis in loop(1, 1 + rank):
                    size, stride = words.get(axis), words.get(rank + axis)
                    last.value += (size - 1).to(torch.float64) * stride.to(torch.float64)
                    empty.value |= size == 0
                valid.value &= empty.value | (last.value < limit.to(torch.float64))
            with case():
                start, length = next_segment(table, form, itemsize, limit, component, reached, valid)
                words.set(0, start)
                words.set(1, length)


def _find_sizes(components: Components, row: View, sizes: View, count: Value, pads: Value, valid: Var) -> None:
    """The tensors must agree along each axis, unless this `pads`: the component is then what they all have."""
    previous, least = Var(-1), Var(0)
    for n in loop(0, count):
        axis, size = sizes.get(n, 0), row.get(sizes.get(n, 1)) * sizes.get(n, 2)
        known = where(axis == previous.value, least.value, size)
        valid.value &= pads | (size == known)
        previous.value, least.value = axis, minimum(size, known)
        row.set(Word.SIZES + axis, least.value)
    free, summed = Var(1), Var(1)
    for axis in loop(0, components.head_axes):
        size, is_free = row.get(Word.SIZES + HEADS + axis), axis < components.free_axes
        free.value *= where(is_free, size, 1)
        summed.value *= where(is_free, 1, size)
    row.set(Word.FREE, free.value)
    row.set(Word.SUMMED, summed.value)
