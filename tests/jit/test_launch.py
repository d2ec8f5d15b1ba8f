"""Grids, slices, threads and the debug mode."""

import dataclasses
import sys

import pytest
import torch

from anystride.jit import Kernel, constant, launch, threads, when
from anystride.jit.launch import Counter, Grid, Launch, Placement
from anystride.jit.scratch import Scratch
from anystride.jit.target import select, selected
from tests.jit.running import run


@Kernel
def append_digit(cell):
    number = cell.operand("numbers").as_view(torch.int64)
    number.set(0, number.get() * 10 + cell.counter("digit"))


@pytest.mark.parametrize("pool", ["openmp", "plain"])
@pytest.mark.parametrize("cells_in_a_slice", [0.5, 2, 13, 1e9])
@pytest.mark.parametrize("count", [1, 4])
def test_every_task_runs_once_and_its_steps_in_order(monkeypatch, pool, cells_in_a_slice, count):
    monkeypatch.setattr(launch, "slice_work", lambda *_: int(cells_in_a_slice * 100))
    if pool == "plain":
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    numbers = torch.zeros(7, 1, 11, dtype=torch.int64)
    place = Placement(0, numbers.dtype, numbers.numel(), Counter(0, (*numbers.stride(), 0, 0)), (0, 0, 0))
    arguments = {"numbers": place, "digit": Counter(1, (0, 0, 0, 3, 1))}
    Launch(append_digit, torch.float32, selected(), Grid((7, 1, 11), (2, 3), count, 100), arguments)(numbers)
    assert (numbers == 123456).all()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems may fall back to plain threads")
def test_pytorchs_pool_is_found():
    assert threads._openmp() is not None


@Kernel
def stray(cell):
    offset, place = cell.integer("offset"), cell.integer("place")
    tiles, operand = cell.scratch("tiles"), cell.operand("x")
    with when(place == 0):
        operand.as_view(cell.dtype).set((0, 0, offset), constant(5, cell.dtype))
    with when(place == 1):
        operand.at(0, 0, offset).store(tiles, 1, 1, 1)
    with when(place == 2):
        tiles.set((0, 0, offset), constant(5, cell.dtype))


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


def test_a_run_time_value_cannot_steer_python():
    @Kernel
    def wrong(cell):
        if cell.integer("n") > 0:
            pass

    with pytest.raises(TypeError, match="use `when`"):
        run(wrong, torch.float32, {}, {}, n=1)
