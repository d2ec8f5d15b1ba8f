"""Operations that move data between the lanes of vectors."""

from collections.abc import Callable, Sequence

from anystride.jit.values import Value, shuffle


def fold(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Combine all lanes into one scalar, always in the same order."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(shuffle(vector, vector, range(half)), shuffle(vector, vector, range(half, 2 * half)))
    return vector[0]


def sum_lanes(vector: Value) -> Value:
    return fold(Value.__add__, vector)


def fold_each(combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> list[Value]:
    """`fold` of several vectors, in a few instructions for each. Neighbouring lanes are combined first."""
    lanes, count = vectors[0].lanes, len(vectors)
    partial = [*vectors, *[vectors[-1]] * ((1 << (count - 1).bit_length()) - count)]
    piece = min(16 // vectors[0].dtype.itemsize, lanes)
    for done in range(lanes.bit_length() - 1):
        # Lanes are combined within 128 bits first, where a shuffle is one quick instruction, and then whole pieces are.
        unit, span = (1, piece) if 1 << done < piece else (piece, lanes)
        runs = [source + base for base in range(0, lanes, span) for source in (0, lanes)]
        even = [run + start + lane for run in runs for start in range(0, span, 2 * unit) for lane in range(unit)]
        pairs = zip(partial[::2], partial[1::2] or partial, strict=True)
        partial = [combine(shuffle(a, b, even), shuffle(a, b, [n + unit for n in even])) for a, b in pairs]
    return [partial[n // lanes][n % lanes] for n in range(count)]


def sum_each(vectors: Sequence[Value]) -> list[Value]:
    return fold_each(Value.__add__, vectors)


def interleave(vectors: Sequence[Value]) -> Value:
    """The first lane of each of two to four vectors, then the second of each, and so on."""
    lanes, (a, b, c, d, *_) = vectors[0].lanes, (*vectors, *vectors)
    picks = [n * lanes + lane for lane in range(lanes) for n in range(len(vectors))]
    return shuffle(concatenate([a, b]), concatenate([c, d]), picks)


def concatenate(vectors: Sequence[Value]) -> Value:
    """A power of two of vectors, end to end."""
    while len(vectors) > 1:
        vectors = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def transpose(vectors: Sequence[Value]) -> list[Value]:
    """Transpose a square of as many vectors as they have lanes, or with fewer vectors each square that lies in them.

    Interleaving first transposes the squares that fit in 128 bits, then whole 128-bit pieces change places. Each
    shuffle is one instruction on every target.
    """
    lanes, side = vectors[0].lanes, len(vectors)
    piece = min(16 // vectors[0].dtype.itemsize, side)
    rows, half = list(vectors), piece // 2
    low = [lane // piece * piece + lane % piece // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [pick + half for pick in low]
    for _ in range(piece.bit_length() - 1):
        rows = [
            shuffle(rows[top + row], rows[top + row + half], picks)
            for top in range(0, side, piece)
            for row in range(half)
            for picks in (low, high)
        ]
    while piece < side:
        low = [lanes + lane - piece if lane & piece else lane for lane in range(lanes)]
        high = [pick + piece for pick in low]
        rows = [shuffle(rows[row & ~piece], rows[row | piece], high if row & piece else low) for row in range(side)]
        piece *= 2
    return rows
