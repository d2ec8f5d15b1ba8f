import pytest

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def modify(scores, bias, result, expression: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(scores + offsets)
    tl.store(result + offsets, expression((tile, tl.load(bias + offsets)), tile))
