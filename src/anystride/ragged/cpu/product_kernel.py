"""The ragged product's kernel."""

from dataclasses import replace

from anystride.jit import (
    Int,
    Kernel,
    Lines,
    MaybeInput,
    MaybeOutput,
    Operand,
    Output,
    Tile,
    Value,
    Var,
    View,
    carry,
    cases,
    lift,
    loop,
    maximum,
    minimum,
    multiply,
    when,
    where,
)
from anystride.jit.multiply import DEPTH
from anystride.ragged.cpu.pieces import Listed, entries, located
from anystride.ragged.cpu.plan import STRIP, Word

_NEAR = 256  # bytes between rows, up to which a panel of a matrix stays in the first-level cache where it lies
_FIRST_ROWS = 64  # of the next right factor, which are prefetched
_FEW_ROWS = 12  # that do not repay packing the right factor


@Kernel
def multiply_pieces(
    listed: Listed,
    first: MaybeInput,
    second: MaybeInput,
    added: MaybeInput,
    target: Output,
    partials: MaybeOutput,
    right_bundle: Int,
    result_bundle: Int,
    left_tile: Tile,
    left_transposed: Tile,
    right_tile: Tile,
    sums: Tile,
    total: Tile,
) -> None:
    """result = addend + Σ left @ right, for each piece in a table.

    A cell owns the blocks of the result that its pieces add to. A block of the right factor stays in the second-level
    cache while strips of the left one pass it. Whatever already lies as the register-tile multiply needs it is used
    in place, so a component of a few rows costs little more than reading its weights.
    """
    operands = {Word.LEFT: first, Word.RIGHT: second, Word.ADDEND: added, Word.RESULT: target}
    factors, bundle = _Factors(left_tile, left_transposed, right_tile, right_bundle), result_bundle
    total, blocks = total.part(0), Var(0)  # of the depth, that have been added to the sums
    for entry, following in entries(listed):
        rows, columns, depth = (entry.get(word) for word in (Word.ROWS, Word.COLUMNS, Word.DEPTH))
        opens, closes, adds, partial = (entry.get(word) != 0 for word in range(Word.OPENS, Word.MEMBER))
        left, right, addend, result = (located(operand, entry, word) for word, operand in operands.items())
        in_place = partial | result.needs_no_loading(sums.dtype, columns)
        direct = result.as_view(sums.dtype).unless(partial, located(partials, entry, Word.RESULT).as_view(sums.dtype))
        member, members = _membership(entry, bundle)
        passing = opens & closes & (depth <= DEPTH) & (bundle == 0)  # Each strip is stored at once, so one serves.

        for front in loop(0, maximum(depth, 1), DEPTH):
            deep = minimum(DEPTH, depth - front)
            panel, last = factors.right(right, entry, front), closes & (front + DEPTH >= depth)
            blocks.value = where(opens & (front == 0), 1, blocks.value + 1)
            for top in loop(0, rows, STRIP):
                height = minimum(STRIP, rows - top)
                out = sums.at(member, where(passing, 0, top)).unless(in_place, direct.at(0, top))
                with when(adds & (front == 0)):
                    _take_addend(addend.at(0, top), out, left_tile, height, columns, opens)
                with when((deep > 0) | ~adds):
                    strip = factors.left(left.at(0, top, front), height, deep)
                    upcoming = _upcoming(left.at(0, top + STRIP, front), rows - top - STRIP, deep, operands, following)
                    started = ~opens | adds | (front > 0)
                    multiply(out.part(0), strip, panel, height, columns, deep, add=started, prefetch=upcoming)
                carry(out.part(0), total.at(top), height, columns, blocks.value, last)
                with when(last & ~in_place & (member + 1 == members)):
                    _whole_bundle(result.at(0, top), member, bundle).store(out.at(-member), members, height, columns)


def _membership(entry: View, bundle: Value) -> tuple[Value, Value]:
    """A piece's place in its bundle, and the size of that: one, for a tensor that has no bundles."""
    return where(bundle == 0, 0, entry.get(Word.MEMBER)), where(bundle == 0, 1, entry.get(Word.MEMBERS))


def _whole_bundle(block: Operand, member: Value, bundle: Value) -> Operand:
    return replace(block.moved(-member * bundle), strides=(bundle, *block.strides[1:]))


class _Factors:
    """Gives a block of each factor, from where it lies or from scratch."""

    def __init__(self, left: View, transposed: View, right: View, bundle: Value) -> None:
        self._dtype, self._left, self._transposed, self._right, self._bundle = (
            left.dtype,
            left,
            transposed,
            right,
            bundle,
        )
        self._packed = [Var(-1) for _ in range(5)]

    def right(self, piece: Operand, entry: View, front: Value) -> View:
        """A bundle is packed to its whole depth. Like a shared weight, it is packed once for the pieces that use it."""
        rows, columns, whole = (entry.get(word) for word in (Word.ROWS, Word.COLUMNS, Word.DEPTH))
        (member, members), alone = _membership(entry, self._bundle), self._bundle == 0
        first, depth = where(alone, front, 0), where(alone, minimum(DEPTH, whole - front), whole)
        block = _whole_bundle(piece.at(0, first), member, self._bundle)
        row_stride, column_stride = map(lift, block.strides[1:])
        in_place = block.needs_no_loading(self._dtype, columns) & ((row_stride <= _NEAR) | (rows <= _FEW_ROWS))
        identity = block.address, depth, columns, row_stride, column_stride
        stale = lift(False)
        for noted, number in zip(self._packed, identity, strict=True):
            stale |= noted.value != number
        with when(~in_place & (depth > 0) & stale):
            block.load(self._right, members, depth, columns)
            for noted, number in zip(self._packed, identity, strict=True):
                noted.value = number
        return self._right.at(member, front - first).unless(in_place, block.as_view(self._dtype)).part(0)

    def left(self, block: Operand, rows: Value, depth: Value) -> View:
        row_stride, depth_stride = map(lift, block.strides[1:])
        in_place, by_rows = block.native & (depth_stride <= _NEAR), (depth_stride < row_stride) | (row_stride == 0)
        with cases() as case:
            with case(in_place | (depth == 0)):
                pass
            with case(by_rows):
                block.load(self._left, 1, rows, depth)
            with case():
                block.T.load(self._transposed, 1, depth, rows)
        return (
            block.as_view(self._dtype).unless(~in_place, _free(self._left).unless(~by_rows, self._transposed.T)).part(0)
        )


def _free(view: View) -> View:
    """The same view, with no stride known when compiling."""
    return View(view.pointer, tuple(map(lift, view.strides)), view.bounds, view.dtype)


def _take_addend(addend: Operand, out: View, spare: View, rows: Value, columns: Value, opens: Value) -> None:
    addend.load(spare.unless(opens, out), 1, rows, columns)
    for r in loop(0, where(opens, 0, rows)):
        for c in loop(0, columns, out.lanes):
            out[0, r, c] += spare[0, r, c]


def _upcoming(strip: Operand, rows: Value, depth: Value, operands: dict[Word, Operand], following: View) -> Lines:
    """The next strip of the left factor; or after the last, the start of the next piece's right one."""
    ahead = Lines.of(strip, lift(0), lift(1), minimum(rows, STRIP), depth)
    right = located(operands[Word.RIGHT], following, Word.RIGHT)
    beyond = Lines.of(
        right, lift(0), lift(1), minimum(following.get(Word.DEPTH), _FIRST_ROWS), following.get(Word.COLUMNS)
    )
    last = rows <= 0
    return Lines(
        ahead.memory.unless(last, beyond.memory),
        where(last, beyond.runs, ahead.runs),
        where(last, beyond.length, ahead.length),
    )
