"""Top-k: the K least values of each lane, in registers.

A value becomes an integer key that sorts as it does, which leaves room at both ends: for NaN, for a slot that is
vacant (the greatest key), and for one that is closed (the least). Slots are in no order. A newcomer evicts the worst.
"""

from typing import Any

import triton.language as tl

from anystride.gpu.language import INFINITY, on_gpu
from anystride.lazy.gpu.leaves import Inner

_LAST = tl.constexpr(2**31 - 1)


@on_gpu
def _top(C: tl.constexpr) -> tl.tensor:
    return (
        tl.full((1, 1), 2**63 - 1, tl.int64) if C.types.accumulator == tl.float64 else tl.full((1, 1), _LAST, tl.int32)
    )


@on_gpu
def _flipped(bits: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Between a number's bits and its key, both ways."""
    return tl.where(bits < 0, bits ^ top, bits)


@on_gpu
def start(C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A key and an index before all others."""
    zeros = tl.zeros((C.tile.rows, 1), tl.int32)
    return zeros - _top(C) - 1, zeros


@on_gpu
def vacant(wanted: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    zeros, top = tl.zeros((C.tile.rows, C.entries), tl.int32), _top(C)
    return tl.where(tl.arange(0, C.entries)[None, :] < wanted, top, -top - 1) + zeros, zeros


@on_gpu
def offer(state: "tuple[tl.tensor, ...]", values: "tuple[tl.tensor]", at: Inner, C: tl.constexpr) -> "Any":
    """Take in those of a tile's values that are among the least so far, and come after the last pass's."""
    keys, places, last_key, last_index = state
    x, top, j = tl.broadcast_to(values[0], (C.tile.rows, C.tile.columns)), _top(C), at.j.to(tl.int32)
    offered = _flipped(tl.where(x == 0, 0, x).to(top.dtype, bitcast=True), top)
    offered = tl.where(x != x, -top if C.kind == "min" else top - 1, offered)
    offered = tl.where(at.seen & ((offered > last_key) | ((offered == last_key) & (j > last_index))), offered, top)
    best, worst = tl.min(offered, 1)[:, None], tl.max(keys, 1)[:, None]
    while tl.max((best < worst).to(tl.int32)) > 0:
        index = tl.min(tl.where(offered == best, j, _LAST), 1)[:, None]
        latest = tl.max(tl.where(keys == worst, places, -1), 1)[:, None]
        evicted = _one_of((keys == worst) & (places == latest), C) & (best < worst)
        keys, places = tl.where(evicted, best, keys), tl.where(evicted, index, places)
        offered = tl.where(j == index, top, offered)
        best, worst = tl.min(offered, 1)[:, None], tl.max(keys, 1)[:, None]
    return keys, places, last_key, last_index


@on_gpu
def opened(keys: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.where(keys == -_top(C) - 1, _top(C), keys)


@on_gpu
def take(keys: tl.tensor, places: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys without their least; that key; and its index."""
    key = tl.min(keys, 1)[:, None]
    index = tl.min(tl.where(keys == key, places, _LAST), 1)[:, None]
    return tl.where(_one_of((keys == key) & (places == index), C), _top(C), keys), key, index


@on_gpu
def decoded(key: tl.tensor, index: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    value = _flipped(key, _top(C)).to(C.types.accumulator, bitcast=True)
    return tl.where(key == _top(C), INFINITY, value), tl.where(key == _top(C), -1, index)


@on_gpu
def _one_of(chosen: tl.tensor, C: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, C.entries)[None, :]
    return slots == tl.max(tl.where(chosen, slots, -1), 1)[:, None]
