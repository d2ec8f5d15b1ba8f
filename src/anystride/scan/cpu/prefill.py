"""Forward over many steps, on a transposed state: its rows lie across the lanes, so no vector is ever summed."""

from collections.abc import Sequence

from anystride.jit import (
    Lines,
    Operand,
    Routine,
    Value,
    Var,
    View,
    constant,
    gemm,
    lift,
    loop,
    minimum,
    rescale,
    vectors_of,
    where,
)
from anystride.jit.transcendental import exp
from anystride.scan.cpu import elementwise as tilewise
from anystride.scan.cpu.chunked import BAND, Pairs, Products, Rows, Steps, Terms, clear_idle_pairs, decayed, find_decays

_PANEL = 4  # vectors of the state's rows, which stay in the first-level cache for a band of steps


def in_products(
    x: Terms, result: View, scratch: Products, upcoming: Sequence[Operand], *sizes: Value, delta_rule: bool
) -> None:
    """The formulas of `chunked`, for one short band of steps after another, which keeps their triangles cheap.

    The `upcoming` queries, keys and values are fetched along the way.
    """
    (count, rows, keys), panel = sizes, _PANEL * result.lanes
    keys_by_step, factors, one = scratch.keys_by_step.part(0), scratch.steps.part(0), constant(1, result.dtype)
    decays, read, correct = map(scratch.pairs.part, (Pairs.DECAY, Pairs.READ, Pairs.CORRECT))
    written, scaled = map(scratch.by_row.part, (Rows.PREDICTED, Rows.SCALED))  # K Sᵀ turns into U.
    for top in loop(0, count, BAND):
        height, query, key = minimum(BAND, count - top), x.query.at(top), x.key.at(top)
        find_decays(decays, factors, x.decay.at(top), height)
        tilewise.transposed(keys_by_step, key, height, keys)
        for pairs, left, sign in ((read, query, one), (correct, key, -one))[: 1 + delta_rule]:
            gemm(pairs, left, keys_by_step, height, height, keys)
            decayed(pairs, decays, height, lift(1), sign)
        if delta_rule:
            clear_idle_pairs(correct, x.step.at(top), height)
        for c in loop(0, rows, panel):
            width, state, out = minimum(panel, rows - c), x.state.at(0, c), result.at(top, c)
            along_keys = minimum(where(c + panel < rows, panel, keys), keys - c)
            of_query, of_key, of_value = (
                Lines.of(operand.at(0, top, c), lift(0), lift(1), where(columns > 0, height, 0), columns)
                for operand, columns in zip(upcoming, (along_keys, along_keys, width), strict=True)
            )
            gemm(out, query, state, height, width, keys, prefetch=of_value)
            if delta_rule:
                gemm(written, key, state, height, width, keys, prefetch=of_query)
            by_row = out, written, scaled, x.step.at(top, c), x.value.at(top, c)
            _substitute(*by_row, scratch.pairs, factors, height, width, delta_rule=delta_rule)
            rescale(state, keys, width, factors.get(Steps.FROM_START, height - 1))
            gemm(state, key.T, scaled, keys, width, height, add=True, prefetch=of_key)


@Routine
def _substitute(
    result: View,
    written: View,
    scaled: View,
    step: View,
    value: View,
    pairs: View,
    factors: View,
    count: Value,
    rows: Value,
    *,
    delta_rule: bool,
) -> None:
    """Q Sᵀ becomes the result, K Sᵀ becomes U, and `scaled` becomes ρ U. No step reads a later one."""
    for c, lanes in vectors_of(rows, result.lanes):
        for t in loop(0, count):
            from_start = factors.get(Steps.FROM_START, t)
            total, error = Var(result.at(t, c).read(lanes) * from_start), Var(value.at(t, c).read(lanes))
            if delta_rule:
                error.value -= written.at(t, c).read(lanes) * from_start
            for j in loop(0, t):
                earlier = written.at(j, c).read(lanes)
                total.value += earlier * pairs.get(Pairs.READ, t, j)
                if delta_rule:
                    error.value += earlier * pairs.get(Pairs.CORRECT, t, j)
            own = error.value * step.at(t, c).read(lanes)
            written.at(t, c).write(own)
            scaled.at(t, c).write(own * factors.get(Steps.TO_END, t))
            result.at(t, c).write(total.value + own * pairs.get(Pairs.READ, t, t))


@Routine
def step_by_step(
    state: View, rates: View, query: View, key: View, step: View, value: View, result: View, *sizes: Value
) -> None:
    """Where each element has its own rate of decay, and there is no delta rule."""
    count, rows, keys = sizes
    for c, lanes in vectors_of(rows, state.lanes, 2):
        for t in loop(0, count):
            own, total = step.at(t, c).read(lanes), Var(constant(0, state.dtype, lanes))
            written = own * value.at(t, c).read(lanes)
            for k in loop(0, keys):
                decay = exp(own * rates.at(k, c).read(lanes))
                state.at(k, c).write(new := state.at(k, c).read(lanes) * decay + written * key.get(t, k))
                total.value += new * query.get(t, k)
            result.at(t, c).write(total.value)
