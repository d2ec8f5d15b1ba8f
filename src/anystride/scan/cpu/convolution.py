"""The kernels of causal convolution. A program takes a block of channels over a span of steps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anystride.core.division import ceil_div, piece_size, threads_for
from anystride.core.layouts import dense, moving_strides
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.core.symbolic import sym_max, sym_min
from anystride.jit import (
    Added,
    Coordinate,
    Flag,
    Grid,
    Index,
    Input,
    Int,
    Kernel,
    MaybeInput,
    MaybeOutput,
    Operand,
    Output,
    Scratch,
    Tile,
    Value,
    Var,
    View,
    at_most,
    clamp,
    constant,
    fill,
    lift,
    loop,
    maximum,
    minimum,
    sigmoid,
    vectors_of,
    when,
    where,
)
from anystride.scan.cpu.elementwise import silu_slope
from anystride.scan.cpu.sequences import Chunk, table_for
from anystride.scan.problem import CONVOLUTION, Convolution, sizes_of

_TILES = {True: (64, 256), False: (256, 64)}  # steps and channels, by whether channels are innermost
_ALONG_STEPS = 1024, 16
_MOST_ELEMENTS, _VECTOR = 1 << 18, 16  # of a tile, and of a vector on any target


@dataclass(frozen=True, eq=False)
class Window:
    """The arguments of both kernels. Row `kept` of a tile of inputs is the program's first step."""

    x: Input
    weight: Input
    bias: MaybeInput
    initial: MaybeInput
    chunk: Chunk
    channels: Coordinate
    width: Int
    dilation: Int
    kept: Int
    silu: Flag
    inputs: Tile
    weights: Tile
    """A row for each tap, and then one for the bias."""

    def load(self, count: Value) -> None:
        """For so many steps."""
        first, before = self.chunk.first, maximum(self.kept - self.chunk.first, 0)
        self.fetch(self.weight, self.weights, 0, self.width)
        for operand, tile, row, rows in (
            (self.bias, self.weights, self.width, lift(1)),
            (self.initial.at(0, first), self.inputs, 0, before),
        ):
            with when(operand.present):
                self.fetch(operand, tile, row, rows)
            self.clear(tile, row, where(operand.present, 0, rows))
        self.fetch(self.x.at(0, first - self.kept + before), self.inputs, before, self.kept + count - before)

    def fetch(self, operand: Operand, tile: View, row: Index, rows: Value) -> None:
        operand.load(tile.at(0, row), 1, rows, self.channels)

    def clear(self, tile: View, row: Index, rows: Value) -> None:
        fill(tile.part(0).at(row), rows, self.channels, constant(0, tile.dtype))

    def first_tap(self, t: Value) -> Value:
        """Those before it would reach into another sequence."""
        origin, tap = self.chunk.word(self.chunk.first + t), Var(0)
        with when(origin > 0):
            tap.value = maximum(self.width - 1 - (self.chunk.first + t - origin) // self.dilation, 0)
        return tap.value

    def row(self, t: Value, tap: Value) -> Value:
        return self.kept + t - (self.width - 1 - tap) * self.dilation

    def convolved(self, t: Value, first_tap: Value, c: Value, lanes: int) -> Value:
        total = Var(self.weights.at(0, self.width, c).read(lanes))
        for tap in loop(first_tap, self.width):
            total.value += self.weights.at(0, tap, c).read(lanes) * self.inputs.at(0, self.row(t, tap), c).read(lanes)
        return total.value

    def activated(self, total: Var) -> Value:
        with when(self.silu):
            total.value *= sigmoid(total.value)
        return total.value

    @property
    def stale(self) -> Value:
        """How many steps of the final state belong to an earlier sequence than the last."""
        origin = self.chunk.word(self.chunk.length - 1)
        return where(origin > 0, maximum(origin - (self.chunk.length - self.kept), 0), 0)


@Kernel
def convolve(x: Window, result: Output, final: Output, results: Tile) -> None:
    count = x.chunk.count
    x.load(count)
    for t in loop(0, count):
        first_tap = x.first_tap(t)
        for c, lanes in vectors_of(x.channels, results.lanes, 2):
            results.at(0, t, c).write(x.activated(Var(x.convolved(t, first_tap, c, lanes))))
    result.at(0, x.chunk.first).store(results, 1, count, x.channels)
    with when(x.chunk.first + count == x.chunk.length):
        x.clear(x.inputs, count, x.stale)
        final.store(x.inputs.at(0, count), 1, x.kept, x.channels)


@dataclass(frozen=True, eq=False)
class TransposedWindow(Window):
    """Its tiles have a row for each channel."""

    def fetch(self, operand: Operand, tile: View, row: Index, rows: Value) -> None:
        operand.T.load(tile.at(0, 0, row), 1, self.channels, rows)

    def clear(self, tile: View, row: Index, rows: Value) -> None:
        fill(tile.part(0).at(0, row), self.channels, rows, constant(0, tile.dtype))


@Kernel
def convolve_along_steps(x: TransposedWindow, result: Output, final: Output, results: Tile) -> None:
    """With the steps across the lanes, for one sequence that lies so in memory."""
    count = x.chunk.count
    x.load(count)
    for c in loop(0, x.channels):
        for t, lanes in vectors_of(count, results.lanes, 2):
            total = Var(x.weights.get(0, c, x.width).splat(lanes))
            for tap in loop(0, x.width):
                total.value += x.weights.get(0, c, tap) * x.inputs.at(0, c, x.row(t, tap)).read(lanes)
            results.at(0, c, t).write(x.activated(total))
    result.at(0, x.chunk.first).T.store(results, 1, x.channels, count)
    with when(x.chunk.first + count == x.chunk.length):
        final.T.store(x.inputs.at(0, 0, count), 1, x.channels, x.kept)


@Kernel
def convolve_backward(
    x: Window,
    grad_result: Input,
    grad_final: MaybeInput,
    grad_x: MaybeOutput,
    grad_initial: MaybeOutput,
    grad_weights: MaybeOutput,
    grad_output: Tile,
    d_inputs: Tile,
    d_weights: Tile,
) -> None:
    """A program owns its inputs' gradients, so it also works through the later steps that see them."""
    first, count, length = x.chunk.first, x.chunk.count, x.chunk.length
    steps = minimum(count + (x.width - 1) * x.dilation, length - first)
    x.load(steps)
    x.clear(d_inputs, 0, x.kept + steps)
    x.clear(d_weights, 0, x.width + 1)
    with when(grad_final.present):
        top = clamp(length - first + x.stale, 0, x.kept + count)
        grad_final.at(0, top - (length - first)).load(d_inputs.at(0, top), 1, x.kept + count - top, x.channels)
    grad_result.at(0, first).load(grad_output, 1, steps, x.channels)
    for t in loop(0, steps):
        first_tap = x.first_tap(t)
        for c, lanes in vectors_of(x.channels, grad_output.lanes, 2):
            d = Var(grad_output.at(0, t, c).read(lanes))
            with when(x.silu):
                total = x.convolved(t, first_tap, c, lanes)
                d.value *= silu_slope(total, sigmoid(total))
            for tap in loop(first_tap, x.width):
                _add(d_inputs.at(0, x.row(t, tap), c), x.weights.at(0, tap, c).read(lanes) * d.value)
            with when(grad_weights.present & (t < count)):
                _add(d_weights.at(0, x.width, c), d.value)
                for tap in loop(first_tap, x.width):
                    _add(d_weights.at(0, tap, c), x.inputs.at(0, x.row(t, tap), c).read(lanes) * d.value)
    for gradient, tile, rows in (
        (grad_x.at(0, first), d_inputs.at(0, x.kept), count),
        (grad_initial, d_inputs, where(first == 0, x.kept, 0)),
        (grad_weights, d_weights, x.width + 1),
    ):
        with when(gradient.present):
            gradient.store(tile, 1, rows, x.channels)


def _add(place: View, term: Value) -> None:
    place.write(place.read(term.lanes) + term)


class _Sweep:
    def __init__(self, plan: Plan, operands: Buffers, settings: Convolution, backward: bool) -> None:
        tensors = by_name(list(CONVOLUTION), operands)
        sizes = sizes_of(CONVOLUTION, tensors)
        (batch, channels, length), width, kept = tensors["x"].shape, sizes["w"], settings.kept
        by_channels = settings.channels_last or length < _VECTOR
        self.along_steps = not (by_channels or backward or "seq_idx" in tensors)
        steps, most = _ALONG_STEPS if self.along_steps else _TILES[by_channels]
        steps = sym_max(sym_min(sym_max(steps, kept), length), 1)
        work = (steps + kept) * (width + 32) * (3 if backward else 1)
        self._plan, self._grid, self._dtype = plan, Grid(even=True), compute_type(settings.dtype)
        self._threads = threads_for(batch * channels * ceil_div(length, steps) * work, plan.threads)
        most = sym_max(_VECTOR, sym_min(most, _MOST_ELEMENTS // (steps + 2 * kept)))
        blocks = ceil_div(ceil_div(sym_max(channels, 1), most), self._threads) * self._threads
        self.channels = sym_max(piece_size(channels, blocks, _VECTOR), 1)
        self._work = work * self.channels

        # The weights' gradients are summed over the batch and the steps. Otherwise the innermost axis goes fastest.
        self._entry, corner = self._grid.axis(batch, backward), {}
        for axis in "tc" if settings.channels_last else "ct":
            size, block = (channels, self.channels) if axis == "c" else (sym_max(length, 1), steps)
            corner[axis] = self._grid.split(size, block, backward and axis == "t")[0]
        self._channel, table = corner["c"], table_for(plan, tensors, batch, length)
        chunk = {
            "table": table.strided(table.strides[1:], self._entry * table.strides[0]) if table and length else None,
            "own_states": False,
            "first": corner["t"],
            "count": at_most(length - corner["t"], steps),
            "length": length,
        }
        self._window = {name: self.block(tensors.get(name)) for name in ("x", "weight", "bias", "initial")} | {
            "chunk": chunk,
            "channels": at_most(channels - self._channel, self.channels),
            "width": width,
            **{name: getattr(settings, name) for name in ("dilation", "kept", "silu")},
            "inputs": self._tile(steps + kept * (1 + backward)),
            "weights": self._tile(width + 1),
        }

    def _tile(self, rows: int) -> Scratch:
        """Along the steps, a vector may start anywhere."""
        return Scratch(1, self.channels, rows + _VECTOR) if self.along_steps else Scratch(1, rows, self.channels)

    def block(self, x: Buffer | None) -> Any:
        """Steps or taps × a program's channels."""
        if x is None:
            return None
        entry, channel, step = {1: (0, *x.strides, 0), 2: (0, *x.strides), 3: moving_strides(x)}[len(x.shape)]
        return x.strided((step, channel), self._entry * entry + self._channel * channel)

    def launch(self, kernel: Kernel, like: dict[str, str], **arguments: Any) -> None:
        """`like` says which of the window's tiles each further one has the shape of."""
        tiles = {name: self._window[other] for name, other in like.items()}
        kernel.launch(
            self._plan, self._grid, self._dtype, self._work, self._threads, x=self._window, **tiles, **arguments
        )


def forward(plan: Plan, operands: Buffers, results: Buffers, settings: Convolution) -> None:
    sweep = _Sweep(plan, operands, settings, backward=False)
    kernel = convolve_along_steps if sweep.along_steps else convolve
    sweep.launch(kernel, {"results": "inputs"}, result=sweep.block(results[0]), final=sweep.block(results[1]))


def backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_result: Buffer, wanted: Buffers, settings: Convolution
) -> None:
    sweep, weight = _Sweep(plan, operands, settings, backward=True), operands[1]
    grad_x, grad_weight, grad_bias, grad_initial, _ = wanted
    assert weight is not None
    (channels, width), sums = weight.shape, None
    if grad_weight or grad_bias:
        sums = plan.zero(plan.empty(dense((channels, width + 1), torch.float64, (1, 0))))
    sweep.launch(
        convolve_backward,
        {"grad_output": "inputs", "d_inputs": "inputs", "d_weights": "weights"},
        grad_result=sweep.block(grad_result),
        grad_final=sweep.block(saved[0]),
        grad_x=sweep.block(grad_x),
        grad_initial=sweep.block(grad_initial),
        grad_weights=sums and Added(sweep.block(sums)),
    )
    if sums and grad_weight:
        plan.then(Tensor.copy_, grad_weight, sums.narrow(1, 0, width))
    if sums and grad_bias:
        plan.then(Tensor.copy_, grad_bias, sums.strided((1,), width * channels, (channels,)))
