"""The two products of attention with very few queries, as in decoding. Keys and values are read once, where they lie.

Packing them would cost more than the arithmetic, and memory's speed is the limit. So each routine also fetches the rows
that lie `lead` bytes further on, which a later call will read. It does so between multiplications, since a burst of
prefetches stalls the core until the first of them return.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from anystride.attention.space import QUERIES, Space, with_heads_as_queries
from anystride.core.layouts import Layout
from anystride.jit import Routine, Value, Var, View, compiler, constant, fill, lift, loop, minimum
from anystride.jit.conversion import decode, raw_type
from anystride.jit.gemm import DEPTH
from anystride.jit.gemv import dot_products
from anystride.jit.routine import ArgumentType, view_type
from anystride.jit.target import Target
from anystride.jit.values import join

MOST_ROWS = 8
_HEIGHTS, _SUMS = (4, 2, 1), 8  # rows that are taken together, and the sums that they keep in registers
_CHUNK = 8  # keys


def can_read(tensors: Mapping[str, Layout]) -> bool:
    """Whether the keys and the values lie as these routines need them."""
    return all(x.strides[-1] == 1 and not x.negated for x in (tensors["key"], tensors["value"]))


def can_read_transposed(tensors: Mapping[str, Layout]) -> bool:
    """Whether the keys are dense along the sequence, and the values one way or the other.

    Backward packs such keys. Its scores are still forward's, since `gemm` sums so few terms in the same order.
    """
    key, value = tensors["key"], tensors["value"]
    if "grad_result" in tensors or "pages" in tensors or key.negated or value.negated:
        return False
    return is_transposed(key) and key.shape[-1] <= DEPTH and (value.strides[-1] == 1 or is_transposed(value))


def is_transposed(x: Layout) -> bool:
    return x.strides[-1] != 1 and x.strides[-2] == 1


def suits(tensors: Mapping[str, Layout], space: Space) -> bool:
    """It looks only at forward's operands, so that backward's scores are rounded as forward's were."""
    forward = replace(space, operands={name: x for name, x in space.operands.items() if not name.startswith("grad_")})
    return (
        space.sizes[QUERIES] <= MOST_ROWS
        and with_heads_as_queries(forward).sizes[QUERIES] <= MOST_ROWS
        and (can_read(tensors) or can_read_transposed(tensors))
    )


def _runs(length: Value, steps: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """The start of each piece, with the longest of these steps that still fits."""
    done = length - length
    for step in steps:
        stop = length - (length - done) % step
        yield from ((start, step) for start in loop(done, stop, step))
        done = stop


@Routine
def times_transposed(
    out: View, left: View, keys: View, rows: Value, count: Value, width: Value, lead: Value, *, stored: torch.dtype
) -> None:
    """out[:rows, :count] = left[:rows, :width] @ keys[:count, :width]ᵀ. It writes on to the end of the last chunk."""
    for start in loop(0, count, _CHUNK):
        for top, height in _runs(rows, _HEIGHTS):
            together = _SUMS // height
            for c in loop(start, start + _CHUNK, together):
                sources = [keys.dense().part(minimum(c + n, count - 1)).pinned() for n in range(together)]
                sums = dot_products(left.at(top), sources, height, width, lead, None, out.dtype, stored, False)
                for r in range(height):
                    out.at(top + r, c).write(join(sums[r * together : (r + 1) * together]))


@Routine
def add_times(
    out: View, left: View, values: View, rows: Value, count: Value, width: Value, lead: Value, *, stored: torch.dtype
) -> None:
    """out[:rows, :width] += left[:rows, :count] @ values[:count, :width]."""
    lanes, values = out.lanes, values.dense()

    def add(start: Value, top: Value, height: int, places: list[Value], inside: Value | None) -> None:
        sums = [[Var(out[top + r, d]) for d in places] for r in range(height)]
        for key in loop(start, minimum(start + _CHUNK, count)):
            for d in places:
                values.at(key, d).moved(lead).prefetch()
            vectors = [decode(values.at(key, d).read(lanes, inside), stored, out.dtype) for d in places]
            for r, totals in enumerate(sums):
                weight = left.broadcast(top + r, key)
                for total, vector in zip(totals, vectors, strict=True):
                    total.value += weight * vector
        for r, totals in enumerate(sums):
            for d, total in zip(places, totals, strict=True):
                out[top + r, d] = total.value

    whole = width & -lanes
    for start in loop(0, count, _CHUNK):
        for top, height in _runs(rows, _HEIGHTS):
            for first, vectors in _runs(width // lanes, (min(_SUMS // height, 4), 1)):
                add(start, top, height, [(first + n) * lanes for n in range(vectors)], None)
            for d in loop(whole, width, lanes):
                add(start, top, height, [d], width - d)


@Routine
def _times_columns(
    out: View, left: View, keys: View, rows: Value, count: Value, width: Value, _: Value, *, stored: torch.dtype
) -> None:
    """`times_transposed` for keys that are dense along the sequence."""
    fill(out, rows, count, constant(0, out.dtype))
    add_times(out, left, keys.T, rows, width, count, lift(_CHUNK * keys.strides[1]), stored=stored)


@Routine
def _dot_columns(
    out: View, left: View, values: View, rows: Value, count: Value, width: Value, _: Value, *, stored: torch.dtype
) -> None:
    """`add_times` for such values, and an `out` of zeros."""
    times_transposed(out, left, values.T, rows, width, count, lift(_CHUNK * values.strides[1]), stored=stored)


@functools.cache
def address(adds: bool, transposed: bool, stored: torch.dtype, dtype: torch.dtype, target: Target) -> int:
    """Of `add_times` or `times_transposed`, or of its like for an operand that is stored `transposed`."""
    tile, operand = view_type(dtype, 2, target), view_type(raw_type(stored), 2, target, dense=False)
    types: tuple[ArgumentType, ...] = tile, tile, operand, *[torch.int64] * 4
    routines = (_times_columns, _dot_columns) if transposed else (times_transposed, add_times)
    return compiler.link(routines[adds].compile(types, target, stored=stored))
