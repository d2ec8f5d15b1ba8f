"""An expression inside a kernel that knows nothing of lazy reductions."""

import pytest
import torch
from torch.testing import assert_close

from anystride.expr import algebra, cpu, derivatives, reference
from anystride.expr.functions import select
from anystride.expr.graph import apply, iota, leaf, total
from anystride.jit import Grid, Input, Int, Kernel, Output, Scratch, Tile, loop
from anystride.runtime.program import run_once

ROWS, COLUMNS = 4, 32
SCORE, BIAS = leaf(0, 1), leaf(1, 1)
SOFTCAP = 5 * apply("tanh", SCORE / 5) + BIAS
EXPRESSIONS = {
    "softcap": SOFTCAP,
    "its derivative": derivatives.gradient(SOFTCAP, 0, BIAS),
    "mask": select(apply("less", SCORE, BIAS), -torch.inf, SCORE),
    "wide inside": total(algebra.extract(apply("sin", SCORE * iota(20)), 3, 12)) * BIAS,
}


def on_cpu(root, scores, bias):
    def modify(scores: Input, bias: Input, result: Output, tiles: Tile, rows: Int):
        for plane, operand in enumerate((scores, bias)):
            operand.load(tiles.at(plane), 1, rows, COLUMNS)
        for r in loop(0, rows):
            for c in loop(0, COLUMNS, tiles.lanes):
                tiles[0, r, c] = cpu.evaluate(root, [tiles[0, r, c], tiles[1, r, c]])
        result.store(tiles, 1, rows, COLUMNS)

    def plan_launch(plan, buffers):
        operands = dict(zip(("scores", "bias", "result"), buffers, strict=True))
        Kernel(modify).launch(plan, Grid(), torch.float32, 1, **operands, tiles=Scratch(2, ROWS, COLUMNS), rows=ROWS)

    result = torch.empty_like(scores)
    run_once(plan_launch, (scores, bias, result))
    return result


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_kernel_evaluates_an_expression(name):
    operands = torch.randn(2, ROWS, COLUMNS)
    (expected,) = reference.evaluate([EXPRESSIONS[name]], operands[..., None], torch.float64, operands.device)
    assert_close(on_cpu(EXPRESSIONS[name], *operands), expected[..., 0].float(), rtol=1e-5, atol=2e-5)


def test_a_vector_is_refused():
    with pytest.raises(ValueError, match="scalars are expected"):
        on_cpu(total(leaf(0, 3)), *torch.randn(2, ROWS, COLUMNS))
