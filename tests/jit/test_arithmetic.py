"""The GEMM microkernel and the elementary functions."""

import itertools
import math

import pytest
import torch

from anystride.jit import (
    Direct,
    Flag,
    Input,
    Int,
    Kernel,
    Output,
    Tile,
    computed_in,
    exp_nonpositive,
    gemm,
    loop,
    tanh,
    when,
)
from anystride.jit.scratch import Scratch
from tests.jit.running import run

precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@Kernel
def product(
    left: Direct,
    right: Input,
    old: Input,
    out: Output,
    out_tile: Tile,
    right_tile: Tile,
    rows: Int,
    columns: Int,
    depth: Int,
    add: Flag,
):
    old.load(out_tile, 1, rows, columns)
    right.load(right_tile, 1, depth, columns)
    gemm(out_tile.part(0), left.as_view(out_tile.dtype).part(0), right_tile.part(0), rows, columns, depth, add=add)
    out.store(out_tile, 1, rows, columns)


@precisions
def test_every_shape_of_register_tile(target, dtype):
    lanes = target.lanes(dtype)
    for rows, vectors in itertools.product(range(1, 14), range(1, 16)):
        columns, depth, add = vectors * lanes - rows % lanes, (rows + vectors) % 6, (rows + vectors // 2) % 2
        left, right, old = (
            torch.randint(-9, 9, x).to(dtype) for x in ((depth, rows), (depth, columns), (rows, columns))
        )
        tiles = {"out_tile": Scratch(1, rows, columns), "right_tile": Scratch(1, depth, columns)}
        sizes, out = {"rows": rows, "columns": columns, "depth": depth, "add": bool(add)}, torch.empty_like(old)
        run(product, dtype, {"left": left.T, "right": right, "old": old}, {"out": out}, **tiles, **sizes)
        assert torch.equal(out, left.T @ right + add * old), sizes


@Kernel
def elementwise(x: Direct, count: Int, function: Int):
    x = x.as_view(computed_in()).part(0).part(0).dense()
    for i in loop(0, count, x.lanes):
        for number, apply in enumerate((exp_nonpositive, tanh)):
            with when(function == number):
                x[i] = apply(x[i])


def apply(function, x):
    x = x.clone()
    run(elementwise, x.dtype, {}, {"x": x}, count=len(x), function=["exp", "tanh"].index(function))
    return x


@precisions
def test_exp(target, dtype):
    info = torch.finfo(dtype)
    x = -torch.logspace(-10, math.log10(-math.log(info.tiny) - 0.5), 2**16, dtype=dtype)
    assert ((apply("exp", x) / x.double().exp() - 1).abs() <= info.eps * (2.5 - x)).all()
    special = torch.tensor([0, -math.inf, info.min, math.log(info.tiny) - 1, math.nan] * 16, dtype=dtype)
    torch.testing.assert_close(
        apply("exp", special), special.new_tensor([1, 0, 0, 0, math.nan] * 16), rtol=0, atol=0, equal_nan=True
    )


@precisions
def test_tanh(target, dtype):
    x = torch.logspace(-30, 3, 2**16, dtype=dtype)
    x = torch.cat([x, -x, x.new_tensor([0, math.inf, -math.inf, math.nan] * 4)])
    found, rounding = apply("tanh", x).double(), 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(found, x.double().tanh(), rtol=rounding, atol=0, equal_nan=True)
