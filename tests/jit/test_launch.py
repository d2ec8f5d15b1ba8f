"""Grids, slices, threads and the debug mode."""

import ctypes
import dataclasses
import itertools

import pytest
import torch

from anystride.core import allocation
from anystride.jit import (
    Coordinate,
    Direct,
    Grid,
    Input,
    Int,
    Kernel,
    MaybeOutput,
    Output,
    Tile,
    carry,
    constant,
    kernel,
    loop,
    slices,
    threads,
    when,
)
from anystride.jit.scratch import Scratch
from anystride.jit.target import select, selected
from anystride.runtime import Program
from tests.jit.running import run


@Kernel
def append_digit(numbers: Direct, digit: Coordinate, kept: Tile):
    """The number so far passes from step to step in scratch."""
    number = dataclasses.replace(kept, dtype=torch.int64)
    with when(digit == 1):
        number.set(0, numbers.as_view(torch.int64).get())
    number.set(0, number.get() * 10 + digit)
    numbers.as_view(torch.int64).set(0, number.get())


def append_digits(count, even=False):
    numbers = torch.zeros(7, 1, 11, dtype=torch.int64)

    def plan_launch(plan, tensors, _):
        (x,), grid = tensors, Grid(even)
        digit = 1 + 3 * grid.axis(2, serial=True)
        offset = sum(grid.axis(size) * stride for size, stride in zip(x.shape, x.strides, strict=True))
        digit += grid.axis(3, serial=True)
        arguments = {"numbers": x.strided((), offset), "digit": digit, "kept": Scratch(1, 1, 2)}
        append_digit.launch(plan, grid, torch.float32, 100, count, **arguments)

    Program(plan_launch)([numbers])
    return numbers


@pytest.mark.parametrize("pool", ["openmp", "plain"])
@pytest.mark.parametrize("programs_per_look", [0, 2, 13, 1e9])
@pytest.mark.parametrize(("count", "even"), [(1, False), (4, False), (4, True)])
def test_every_task_runs_once_and_its_steps_in_order(monkeypatch, pool, programs_per_look, count, even):
    monkeypatch.setattr(kernel, "slice_work", lambda _: int(programs_per_look * 100))
    monkeypatch.setattr(kernel, "_LOOKS", 1)
    monkeypatch.setattr(slices, "NANOSECONDS", 0)
    if pool == "plain":
        monkeypatch.setattr(threads, "openmp", lambda: None)
    assert (append_digits(count, even) == 123456).all()


@pytest.mark.parametrize(("nanoseconds", "expected"), [(0, 7 * 11 * 6 + 1), (10**15, 1)])
def test_the_clock_decides_where_slices_end(monkeypatch, nanoseconds, expected):
    launches, launch = [], threads.run
    monkeypatch.setattr(kernel, "slice_work", lambda _: 1)
    monkeypatch.setattr(slices, "NANOSECONDS", nanoseconds)
    monkeypatch.setattr(threads, "run", lambda *arguments: launches.append(launch(*arguments)))
    assert (append_digits(1) == 123456).all() and len(launches) == expected


def test_slices_survive_a_changing_pool_and_a_handler_that_uses_scratch(monkeypatch):
    launch, counts = threads.run, itertools.cycle([4, 1, 2])

    def launch_and_interfere(entry, argument, _):
        launch(entry, argument, next(counts))
        ctypes.memset(allocation.tiles.reserve(4096), 0xFF, 4096)

    monkeypatch.setattr(kernel, "slice_work", lambda _: 1)
    monkeypatch.setattr(slices, "NANOSECONDS", 0)
    monkeypatch.setattr(threads, "run", launch_and_interfere)
    assert (append_digits(4) == 123456).all()


def test_pytorchs_pool_is_found():
    assert threads.openmp() is not None


@Kernel
def stray(x: Output, tiles: Tile, offset: Int, place: Int):
    with when(place == 0):
        x.as_view(tiles.dtype).set((0, 0, offset), constant(5, tiles.dtype))
    with when(place == 1):
        x.at(0, 0, offset).store(tiles, 1, 1, 1)
    with when(place == 2):
        tiles.set((0, 0, offset), constant(5, tiles.dtype))


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("offset", [-1, 16, 1 << 40])
def test_the_debug_mode_stops_stray_accesses(place, offset):
    memory = torch.zeros(48)
    arguments = {"tiles": Scratch(1, 1, 16), "place": place}
    with select(dataclasses.replace(selected(), checked=True)):
        with pytest.raises(IndexError, match="stray made 1 accesses outside"):
            run(stray, torch.float32, {}, {"x": memory[16:32]}, offset=offset, **arguments)
        assert not memory.any()
        run(stray, torch.float32, {}, {"x": memory[16:32]}, offset=15, **arguments)


def test_the_debug_mode_stops_a_store_to_an_absent_operand():
    @Kernel
    def careless(x: MaybeOutput, tiles: Tile):
        x.store(tiles, 1, 1, 1)

    with select(dataclasses.replace(selected(), checked=True)), pytest.raises(IndexError, match="made 1 accesses"):
        run(careless, torch.float32, {}, {}, x=None, tiles=Scratch(1, 1, 1))


def summed_without_a_var(tiles: Tile, n: Int):
    total = tiles[0, 0, 0]
    for r in loop(0, n):
        total = total + tiles[0, r, 0]
    tiles[0, 0, 0] = total


def carried_in_three_axes(tiles: Tile, n: Int):
    carry(tiles, tiles, 1, 1, n, False)


@pytest.mark.parametrize(
    ("source", "message"), [(summed_without_a_var, "keep it in a `Var`"), (carried_in_three_axes, "given 2 indices")]
)
def test_a_kernel_s_slips_raise(source, message):
    with select(dataclasses.replace(selected(), checked=True)), pytest.raises((TypeError, IndexError), match=message):
        run(Kernel(source), torch.float32, {}, {}, tiles=Scratch(1, 1, 1), n=1)


def test_a_run_time_value_cannot_steer_python():
    @Kernel
    def wrong(n: Int):
        if n > 0:
            pass

    with pytest.raises(TypeError, match="use `when`"):
        run(wrong, torch.float32, {}, {}, n=1)


@Kernel
def typed(x: Input, count: Int, tiles: Tile):
    x.load(tiles, 1, 1, count)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 2.0}, r"typed.count is 2.0, but an integer"),
        ({"count": Grid().axis(2)}, r"typed.count is .*, but an integer that is the same in all programs"),
        ({"tiles": (1, 1, 2)}, r"typed.tiles is \(1, 1, 2\), but a Scratch"),
        ({"x": None}, r"typed.x is None, but a Buffer"),
        ({"counts": 2}, r"\['counts'\] are unknown"),
    ],
)
def test_arguments_are_checked_when_they_are_bound(change, message):
    def plan_launch(plan, tensors, _):
        arguments = {"x": tensors[0], "count": 2, "tiles": Scratch(1, 1, 2)}
        typed.launch(plan, Grid(), torch.float32, 1, **arguments | change)

    with pytest.raises(TypeError, match=message):
        Program(plan_launch)([torch.ones(2)])


def test_a_parameter_needs_a_type():
    with pytest.raises(TypeError, match="the parameter n is annotated with None"):
        run(Kernel(lambda n: None), torch.float32, {}, {}, n=1)


def test_a_plan_s_slips_raise():
    start, length = Grid().split(100, 32)
    with pytest.raises(TypeError, match="cannot be computed with"):
        start + length
    with pytest.raises(IndexError, match="2 indices, but the buffer has 1 axes"):
        Program(lambda plan, tensors, _: tensors[0].at(0, 1))([torch.zeros(3)])
    with pytest.raises(TypeError, match="with when"):
        bool(when(None))
