"""Layer norm and RMS norm: the kernel, and its launch."""

from collections.abc import Callable

from anystride.core.axes import Axis, merged
from anystride.core.layouts import moving_strides
from anystride.core.operands import compute_type
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.core.symbolic import sym_max, sym_min
from anystride.dense.problem import Settings
from anystride.jit import (
    Coordinate,
    Flag,
    Float,
    Grid,
    Input,
    Int,
    Kernel,
    MaybeInput,
    MaybeOutput,
    Scratch,
    Tile,
    Value,
    Var,
    cases,
    constant,
    fill,
    first_lanes,
    loop,
    minimum,
    sqrt,
    sum_lanes,
    when,
    where,
)

_TILE, _ELEMENT_WORK = 8192, 16
_BLOCK = 1024  # of a row's sum


@Kernel
def normalise(
    x: Input,
    weight: MaybeInput,
    bias: MaybeInput,
    grad_output: MaybeInput,
    result: MaybeOutput,
    terms: MaybeOutput,
    rows: Coordinate,
    width: Int,
    centres: Flag,
    eps: Float,
    tiles: Tile,
    parameters: Tile,
) -> None:
    """result = the norm of x. With `grad_output`, it is x's gradient instead, and `terms` sum to the weight's.

    A program owns some whole rows.
    """
    lanes, dtype, affine = tiles.lanes, tiles.dtype, parameters.part(0)
    for n, parameter in enumerate((weight, bias)):
        fill(affine.at(n), 1, width, constant(1 - n, dtype))
        with when(parameter.present):
            parameter.load(parameters.at(0, n), 1, 1, width)
    x.load(tiles, 1, rows, width)
    with when(grad_output.present):
        grad_output.load(tiles.at(1), 1, rows, width)

    def mean(term: Callable[[Value], Value]) -> Value:
        total = Var(constant(0, dtype, lanes))
        for front in loop(0, width, _BLOCK):
            part = Var(constant(0, dtype, lanes))
            for c in loop(front, minimum(front + _BLOCK, width), lanes):
                part.value += where(first_lanes(width - c, lanes), term(c), 0)
            total.value += part.value
        return sum_lanes(total.value) / width.to(dtype)

    for r in loop(0, rows):
        row, g, centre = tiles.part(0).part(r), tiles.part(1).part(r), Var(constant(0, dtype))
        with when(centres):
            for _ in loop(0, 2):  # The second round makes it exact for a row of equal numbers.
                centre.value += mean(lambda c: row[c] - centre.value)  # noqa: B023
        shift = centre.value
        factor = 1 / sqrt(mean(lambda c: (row[c] - shift) * (row[c] - shift)) + eps)  # noqa: B023
        with cases() as case:
            with case(grad_output.present):
                along = mean(lambda c: g[c] * affine[0, c] * ((row[c] - shift) * factor))  # noqa: B023
                level = where(centres, mean(lambda c: g[c] * affine[0, c]), 0)  # noqa: B023
                for c in loop(0, width, lanes):
                    unit = (row[c] - shift) * factor
                    row[c], g[c] = (g[c] * affine[0, c] - level - unit * along) * factor, g[c] * unit
            with case():
                for c in loop(0, width, lanes):
                    row[c] = (row[c] - shift) * factor * affine[0, c] + affine[1, c]
    for n, output in enumerate((result, terms)):
        with when(output.present):
            output.store(tiles.at(n), 1, rows, width)


def plan_norm(
    plan: Plan,
    operands: Buffers,
    result: Buffer | None,
    settings: Settings,
    grad_output: Buffer | None = None,
    terms: Buffer | None = None,
) -> None:
    x, weight, bias = operands
    assert x is not None
    if 0 in x.shape:
        return
    moving, width, grid = (x, grad_output, result, terms), x.shape[-1], Grid()
    strides = [moving_strides(y) if y else (0,) * len(x.shape) for y in moving]
    axes = merged(Axis(size, tuple([own[n] for own in strides])) for n, size in enumerate(x.shape[:-1]))
    down, *outer = axes or [Axis(1, (0,) * len(moving))]
    corner = [(axis, grid.axis(axis.size)) for axis in reversed(outer)]
    height = sym_min(down.size, sym_max(_TILE // width, 1))
    top, rows = grid.split(down.size, height)

    def block(n: int, y: Buffer | None) -> Buffer | None:
        offset = sum(index * axis.strides[n] for axis, index in (*corner, (down, top)))
        return y and y.strided((down.strides[n], y.strides[-1]), offset)

    normalise.launch(
        plan,
        grid,
        compute_type(settings.dtype),
        height * width * _ELEMENT_WORK,
        **dict(zip(("x", "grad_output", "result", "terms"), map(block, range(len(moving)), moving), strict=True)),
        weight=weight,
        bias=bias,
        rows=rows,
        width=width,
        centres=settings.norm == "layer",
        eps=settings.eps,
        tiles=Scratch(2, height, width),
        parameters=Scratch(1, 2, width),
    )
