"""What is done to a chunk's tiles before and after the recurrence, and its derivatives."""

from anystride.jit import (
    Routine,
    Value,
    Var,
    View,
    constant,
    exp_nonpositive,
    first_lanes,
    loop,
    maximum,
    minimum,
    sigmoid,
    sqrt,
    sum_lanes,
    vectors_of,
    when,
    where,
)
from anystride.jit.lanes import transpose
from anystride.jit.transcendental import exp, log1p_of_fraction
from anystride.scan.problem import NORM_EPS


def silu_slope(x: Value, opening: Value) -> Value:
    """`opening` is sigmoid(x)."""
    return opening * (1 + x * (1 - opening))


def dot(a: View, b: View, columns: Value) -> Value:
    total = Var(constant(0, a.dtype, a.lanes))
    for c in loop(0, columns, a.lanes):
        total.value += a[c] * b[c]
    return sum_lanes(total.value)


@Routine
def normalise(tile: View, factors: View, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        factor = 1 / sqrt(dot(tile.part(r), tile.part(r), columns) + NORM_EPS)
        factors.set(r, factor)
        for c in loop(0, columns, tile.lanes):
            tile[r, c] *= factor


@Routine
def through_norm(gradient: View, normalised: View, factors: View, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        along, factor = dot(gradient.part(r), normalised.part(r), columns), factors.get(r)
        for c in loop(0, columns, gradient.lanes):
            gradient[r, c] = (gradient[r, c] - normalised[r, c] * along) * factor


@Routine
def activate(
    steps: View, slopes: View, bias: View, rows: Value, columns: Value, same: Value, softplus: Value, *limits: Value
) -> None:
    """steps = clamp(softplus(steps + bias)), and its derivative. If a row's columns are the `same`, once for all."""
    low, high = limits
    for r in loop(0, rows):
        for c, lanes in vectors_of(where(same, 1, columns), steps.lanes):
            x, slope = Var(steps.at(r, c).read(lanes) + bias.at(c).read(lanes)), Var(constant(1, steps.dtype, lanes))
            with when(softplus):
                small = exp_nonpositive(minimum(-x.value, x.value))
                slope.value = where(x.value < 0, small, 1) / (small + 1)
                x.value = maximum(0, x.value) + log1p_of_fraction(small)
            steps.at(r, c).write(minimum(high, maximum(low, x.value)))
            slopes.at(r, c).write(where((x.value >= low) & (x.value <= high), slope.value, 0))
        for c in loop(steps.lanes, where(same, columns, 0), steps.lanes):
            steps[r, c], slopes[r, c] = steps[r, 0], slopes[r, 0]


@Routine
def exponentiate(tile: View, rows: Value, columns: Value, same: Value) -> None:
    """If a row's columns are the `same`, only the first need be given."""
    for r in loop(0, rows):
        first = exp(tile.broadcast(r, 0))
        for c in loop(0, where(same, columns, 0), tile.lanes):
            tile[r, c] = first
        for c in loop(0, where(same, 0, columns), tile.lanes):
            tile[r, c] = exp(tile[r, c])


@Routine
def finish(
    results: View, values: View, skip: View, z: View, rows: Value, columns: Value, scale: Value, *present: Value
) -> None:
    skips, gated = present
    for r in loop(0, rows):
        for c, lanes in vectors_of(columns, results.lanes):
            skipped = where(skips, skip.at(c).read(lanes) * values.at(r, c).read(lanes), 0)
            result = Var(results.at(r, c).read(lanes) * scale + skipped)
            with when(gated):
                result.value *= z.at(r, c).read(lanes) * sigmoid(z.at(r, c).read(lanes))
            results.at(r, c).write(result.value)


@Routine
def through_gate(gradient: View, z: View, rows: Value, columns: Value) -> None:
    """Leave the gradient before the gate; and in z, what the ungated result is multiplied by to give z's gradient."""
    for r in loop(0, rows):
        for c in loop(0, columns, z.lanes):
            grad_output, x = gradient[r, c], z[r, c]
            opening = sigmoid(x)
            gradient[r, c], z[r, c] = grad_output * x * opening, grad_output * silu_slope(x, opening)


@Routine
def transposed(out: View, tile: View, rows: Value, columns: Value) -> None:
    lanes = tile.lanes
    for r in loop(0, rows, lanes):
        for c in loop(0, columns, lanes):
            for n, vector in enumerate(transpose([tile[r + n, c] for n in range(lanes)])):
                out[c + n, r] = vector


@Routine
def through_skip(d_values: View, d_skip: View, gradient: View, values: View, skip: View, *sizes: Value) -> None:
    rows, columns = sizes
    for c in loop(0, columns, skip.lanes):
        total = Var(constant(0, skip.dtype, skip.lanes))
        for r in loop(0, rows):
            d_values[r, c] += gradient[r, c] * skip[c]
            total.value += gradient[r, c] * values[r, c]
        d_skip[c] = total.value


@Routine
def sum_rows(total: View, tile: View, rows: Value, columns: Value) -> None:
    for c in loop(0, columns, tile.lanes):
        partial = Var(constant(0, tile.dtype, tile.lanes))
        for r in loop(0, rows):
            partial.value += tile[r, c]
        total[c] = partial.value


@Routine
def sum_columns(tile: View, rows: Value, columns: Value) -> None:
    """Into the first."""
    for r in loop(0, rows):
        partial = Var(constant(0, tile.dtype, tile.lanes))
        for c in loop(0, columns, tile.lanes):
            partial.value += where(first_lanes(columns - c, tile.lanes), tile[r, c], 0)
        tile.set((r, 0), sum_lanes(partial.value))
