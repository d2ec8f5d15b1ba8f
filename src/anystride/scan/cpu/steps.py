"""The recurrence itself, step by step, for as many rows of a state as a vector has lanes.

Those rows stay in the first-level cache for a whole chunk, with their keys across the lanes. A step costs three or four
multiply-adds for each element, which is about what a chunked form's matrix products would. In return no sum of decays
is ever formed, and no step can touch an earlier one.

The rows are *interleaved*: the first vector of each, then the second of each, and so on. One pointer then reaches all.
"""

from collections.abc import Sequence

from anystride.jit import Routine, Value, Var, View, accumulators, constant, local, loop, sum_lanes
from anystride.jit.lanes import sum_each
from anystride.jit.transcendental import exp
from anystride.jit.values import join

_SIDE_BY_SIDE = 4


@Routine
def interleave(together: View, rows: View, keys: Value, *, back: bool = False) -> None:
    for c in loop(0, keys, rows.lanes):
        for r in range(rows.lanes):
            if back:
                rows[r, c] = together[(c + r) * rows.lanes]
            else:
                together[(c + r) * rows.lanes] = rows[r, c]


def _by_row(sums: Sequence[Var]) -> Value:
    return join(sum_each([total.value for total in sums]))


class _Decays:
    """exp(step · rate), for one vector of each row. Each is a long chain, so several go side by side."""

    def __init__(self, like: View) -> None:
        self._lanes = like.lanes
        self._steps, self._decays = (local(like.dtype, self._lanes**2) for _ in range(2))

    def begin(self, step: View) -> None:
        for r in range(self._lanes):
            self._steps[r * self._lanes] = step.broadcast(r)

    def of(self, rates: View) -> View:
        wide = min(_SIDE_BY_SIDE, self._lanes) * self._lanes
        for start in loop(0, self._lanes**2, wide):
            self._decays.at(start).write(exp(self._steps.at(start).read(wide) * rates.at(start).read(wide)))
        return self._decays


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
    decays = _Decays(states)
    for t in loop(0, count):
        query, key, decay = (by_key.part(n).part(t) for n in range(3))
        step, value, result, error = (by_row.part(n).part(t) for n in range(4))
        before, after, unexplained = states.part(t), states.part(t + 1), value[0]
        if delta_rule:
            sums = accumulators(states, lanes)
            for c in loop(0, keys, lanes):
                decayed, rows = key[c] * decay[c], before.at(c * lanes).pinned()
                for r, total in enumerate(sums):
                    total.value += rows[r * lanes] * decayed
            unexplained -= _by_row(sums)
        error[0], written[0], sums = unexplained, unexplained * step[0], accumulators(states, lanes)
        if elementwise:
            decays.begin(step)
        for c in loop(0, keys, lanes):
            each = decays.of(rates.at(c * lanes)) if elementwise else None
            old, new = (x.at(c * lanes).pinned() for x in (before, after))
            q, k, a, own = query[c], key[c], decay[c], written.pinned()
            for r, total in enumerate(sums):
                a = each[r * lanes] if each else a
                new[r * lanes] = state = old[r * lanes] * a + k * own.broadcast(r)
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
    lanes, numbers = states.lanes, local(states.dtype, 3, states.lanes)
    decays = _Decays(states)
    for done in loop(0, count):
        t = count - 1 - done
        query, key, decay = (by_key.part(n).part(t) for n in range(3))
        d_query, d_key, d_gate = (d_by_key.part(n).part(t) for n in range(3))
        step, error = (by_row.part(n).part(t) for n in (0, 3))
        d_step, d_value, d_result = (d_by_row.part(n).part(t) for n in range(3))

        # The state's gradient gains d_result ⊗ query. Here that is added to its product with the key instead.
        *sums, overlap = accumulators(states, lanes + 1)
        for c in loop(0, keys, lanes):
            gradient, k = d_state.at(c * lanes).pinned(), key[c]
            overlap.value += query[c] * k
            for r, total in enumerate(sums):
                total.value += gradient[r * lanes] * k
        d_written, written = _by_row(sums) + d_result[0] * sum_lanes(overlap.value), error[0] * step[0]
        d_step[0], d_value[0] = d_written * error[0], d_written * step[0]
        numbers[0, 0], numbers[1, 0], numbers[2, 0] = d_result[0], written, -d_value[0]
        read_back = sum_lanes(d_result[0] * written).splat(lanes)

        sums = accumulators(states, lanes if elementwise else 0)
        if elementwise:
            decays.begin(step)
        for c in loop(0, keys, lanes):
            each = decays.of(rates.at(c * lanes)) if elementwise else None
            before, gradient = (x.at(c * lanes).pinned() for x in (states.part(t), d_state))
            rate, d_rate = (x.at(c * lanes) for x in (rates, d_rates))
            q, k, a, of_key, own = query[c], key[c], decay[c], d_key[c], numbers.pinned()
            of_query = of_prediction = of_decay = constant(0, states.dtype, lanes)
            for r in range(lanes):
                state, grad_output = before[r * lanes], own.broadcast(0, r)
                d = gradient[r * lanes] + grad_output * q
                of_key += own.broadcast(1, r) * d
                if delta_rule:
                    of_prediction += own.broadcast(2, r) * state
                    d += own.broadcast(2, r) * k
                if each:
                    a = each[r * lanes]
                    state *= a
                    sums[r].value += d * state * rate[r * lanes]
                    d_rate[r * lanes] += d * state * step.broadcast(r)
                else:
                    of_decay += d * state
                of_query += grad_output * state
                gradient[r * lanes] = d * a
            d_query[c] += k * read_back + (of_query if elementwise else of_query * a)
            d_key[c] = of_key + of_prediction * a if delta_rule else of_key
            if not elementwise:
                d_gate[c] += of_decay * a
        if elementwise:
            d_step[0] += _by_row(sums)
