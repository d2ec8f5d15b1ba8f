"""The tile loader and storer, and the conversions inside them."""

import itertools
import math

import pytest
import torch

import anystride
from anystride.core.operands import FLOATING, compute_type
from anystride.jit import Input, Int, Kernel, Output, Tile, parameters
from anystride.jit.scratch import Scratch
from anystride.testing.layouts import strided
from tests.jit.running import run
from tests.testing.layouts import layouts, permuted

SHAPES = [(1, 1, 1), (3, 5, 7), (1, 16, 32), (17, 2, 33), (2, 35, 1), (19, 18, 21), (4, 8, 37), (11, 6, 16)]


@Kernel
def copy(source: Input, target: Output, tiles: Tile, planes: Int, rows: Int, loaded: Int, stored: Int):
    source.load(tiles, planes, rows, loaded)
    target.store(tiles, planes, rows, stored)


def move(source, target, dtype=torch.float32, adds=False, stored=None):
    planes, rows, columns = source.shape
    sizes = {"planes": planes, "rows": rows, "loaded": columns, "stored": stored or columns}
    run(copy, dtype, {"source": source}, {"target": target}, adds, tiles=Scratch(*source.shape), **sizes)
    return target


@pytest.mark.parametrize("stored", [*FLOATING, torch.bool])
def test_loading_pads_with_zeros(target, stored):
    dtype = compute_type(stored)
    for shape in SHAPES:
        padding = -shape[-1] % target.lanes(dtype)
        for name, source in layouts(torch.randn(shape).relu().to(stored)):
            expected = torch.nn.functional.pad(source.to(dtype), (0, padding))
            found = move(source, torch.full(expected.shape, math.nan, dtype=dtype), dtype, stored=expected.shape[-1])
            assert torch.equal(found, expected), (shape, name)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("stored", FLOATING)
def test_storing_leaves_the_gaps_alone(target, stored, adds):
    dtype = compute_type(stored)
    for shape in SHAPES:
        source, old = torch.randn(shape, dtype=dtype), torch.randn(shape).to(stored)
        for name, place in layouts(old):
            if not name.startswith(("expanded", "overlapping", "negative")):
                assert torch.equal(move(source, place, dtype, adds), (source + adds * old.to(dtype)).to(stored)), name
                if not name.startswith("offsets"):
                    memory = torch.empty(0, dtype=stored).set_(place.untyped_storage())
                    assert (~memory.isnan()).sum() == place.numel(), (shape, name)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
def test_adding_along_a_stride_of_zero_sums(target, axes):
    source = torch.randint(-9, 9, (5, 19, 21)).float()
    expected = source.sum(axes, keepdim=True)
    assert torch.equal(
        move(source, torch.zeros_like(expected).expand_as(source), adds=True), expected.expand_as(source)
    )


def same_bits(a, b):
    return torch.equal(a.isnan(), b.isnan()) and torch.equal(*(x.nan_to_num(7, 8, 9).view(torch.uint8) for x in (a, b)))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_precision_number_and_every_tie(target, half):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(half).view(1, 1, -1)
    exact = numbers.float()
    assert same_bits(move(numbers, torch.empty_like(exact)), exact)
    ties = (exact / 2 + exact.roll(1) / 2).nan_to_num(65520.0)
    anything = torch.randint(-(2**31), 2**31, exact.shape).to(torch.int32).view(torch.float32)
    for wide in (exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), anything):
        assert same_bits(move(wide, torch.empty_like(numbers)), wide.to(half))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_streamed_result_is_the_same_on_whole_lines_and_off_them(target, dtype, monkeypatch, fresh_plans):
    monkeypatch.setattr(parameters, "STREAMED_BYTES", 0)
    for shape, order in itertools.product([(3, 64, 96), (3, 40, 37)], [(0, 1, 2), (0, 2, 1), (2, 0, 1)]):
        x, y = torch.randn(shape).to(dtype), torch.eye(shape[2]).to(dtype)
        for out in (permuted(x * 0, order), strided(x * 0, x.stride(), offset=1)):
            assert torch.equal(anystride.einsum("abc,cd->abd", x, y, out=out), x)
