"""The recurrence itself, step by step, for as many rows of a state as a vector has lanes.

Those rows stay in the first-level cache for a whole chunk, with their keys across the lanes. A step costs three or four
multiply-adds for each element, which is about what a chunked form's matrix products would. In return no sum of decays
is ever formed, and no step can touch an earlier one.

The rows are *interleaved*: the first vector of each, then the second of each, and so on. One pointer then reaches all.
"""

from collections.abc import Sequence

from anystride.jit import Routine, Value, Var, View, constant, local, loop
from anystride.jit.lanes import sum_each
from anystride.jit.transcendental import exp
from anystride.jit.values import join


@Routine
def interleave(together: View, rows: View, keys: Value, *, back: bool = False) -> None:
    for c in loop(0, keys, rows.lanes):
        for r in range(rows.lanes):
            if back:
                rows[r, c] = together[(c + r) * rows.lanes]
            else:
                together[(c + r) * rows.lanes] = rows[r, c]


def _zeros(like: View, count: int) -> list[Var]:
    return [Var(constant(0, like.dtype, like.lanes)) for _ in range(count)]


def _by_row(sums: Sequence[Var]) -> Value:
    return join(sum_each([total.value for total in sums]))


@Routine
def advance(
    states: View,
    rates: View,
    by_key: View,
    by_row: View,
    count: Value,
    keys: Value,
    *,
    delta_rule: bool,
    elementwise: bool,
) -> None:
    """Step t takes states[t] to states[t + 1], which may be the same memory.

    `by_key` has planes of queries, keys and decays, and `by_row` of steps, values, results and errors, each with a row
    for each t. An error is the value, less what the state predicts. `rates` stand for the decays if `elementwise`.
    """
    lanes, written = states.lanes, local(states.dtype, states.lanes)
    for t in loop(0, count):
        query, key, decay = (by_key.part(n).part(t) for n in range(3))
        step, value, result, error = (by_row.part(n).part(t) for n in range(4))
        before, after, unexplained = states.part(t), states.part(t + 1), value[0]
        if delta_rule:
            sums = _zeros(states, lanes)
            for c in loop(0, keys, lanes):
                decayed, rows = key[c] * decay[c], before.at(c * lanes).pinned()
                for r, total in enumerate(sums):
                    total.value += rows[r * lanes] * decayed
            unexplained -= _by_row(sums)
        error[0], written[0], sums = unexplained, unexplained * step[0], _zeros(states, lanes)
        for c in loop(0, keys, lanes):
            old, new, rate = (x.at(c * lanes).pinned() for x in (before, after, rates))
            q, k, a = query[c], key[c], decay[c]
            for r, total in enumerate(sums):
                a = exp(step.broadcast(r) * rate[r * lanes]) if elementwise else a
                new[r * lanes] = state = old[r * lanes] * a + k * written.pinned().broadcast(r)
                total.value += state * q
        result[0] = _by_row(sums)


@Routine
def retreat(
    states: View,
    d_state: View,
    rates: View,
    d_rates: View,
    by_key: View,
    by_row: View,
    d_by_key: View,
    d_by_row: View,
    count: Value,
    keys: Value,
    *,
    delta_rule: bool,
    elementwise: bool,
) -> None:
    """`advance` backwards, from the last state's gradient to the first's, given all the states.

    The gradients of queries, keys, the decays' logarithms and rates are added to. Those of steps and values are
    written, and that of results is read.
    """
    lanes, numbers = states.lanes, local(states.dtype, 2, states.lanes)
    for done in loop(0, count):
        t = count - 1 - done
        (query, key, decay), (d_query, d_key, d_gate) = (
            [x.part(n).part(t) for n in range(3)] for x in (by_key, d_by_key)
        )
        (step, error), (d_step, d_value, d_result) = (
            [by_row.part(n).part(t) for n in (0, 3)],
            [d_by_row.part(n).part(t) for n in range(3)],
        )
        sums = _zeros(states, lanes)
        for c in loop(0, keys, lanes):
            after, gradient = (x.at(c * lanes).pinned() for x in (states.part(t + 1), d_state))
            q, k, halves = query[c], key[c], [d_query[c], constant(0, states.dtype, lanes)]
            for r, total in enumerate(sums):
                incoming = d_result.broadcast(r)
                gradient[r * lanes] = d = gradient[r * lanes] + incoming * q
                total.value += d * k
                halves[r % 2] += incoming * after[r * lanes]
            d_query[c] = halves[0] + halves[1]
        d_written = _by_row(sums)
        d_step[0], d_value[0] = d_written * error[0], d_written * step[0]
        numbers[0, 0], numbers[1, 0] = error[0] * step[0], -d_value[0]

        sums = _zeros(states, lanes if elementwise else 0)
        for c in loop(0, keys, lanes):
            before, gradient, rate, d_rate = (
                x.at(c * lanes).pinned() for x in (states.part(t), d_state, rates, d_rates)
            )
            k, a, of_key, own = key[c], decay[c], d_key[c], numbers.pinned()
            of_prediction = of_decay = constant(0, states.dtype, lanes)
            for r in range(lanes):
                d, state = gradient[r * lanes], before[r * lanes]
                of_key += own.broadcast(0, r) * d
                if delta_rule:
                    of_prediction += own.broadcast(1, r) * state
                    d += own.broadcast(1, r) * k
                a = exp(step.broadcast(r) * rate[r * lanes]) if elementwise else a
                gradient[r * lanes] = d = d * a
                if elementwise:
                    sums[r].value += d * state * rate[r * lanes]
                    d_rate[r * lanes] += d * state * step.broadcast(r)
                else:
                    of_decay += d * state
            d_key[c] = of_key + of_prediction * a if delta_rule else of_key
            if not elementwise:
                d_gate[c] += of_decay
        if elementwise:
            d_step[0] += _by_row(sums)
