"""A chunk as matrix products, where a step has one decay for the whole state. Backward is here, and forms no state.

With a row for each step, S for the first state, D[i, j] for the decay from just after step j to just after step i,
γ for that from the start and ρ for that to the end::

    E = V - γ K Sᵀ + N U        U = step · E        N = -D · K Kᵀ, below its diagonal (only in the delta rule)
    result = γ Q Sᵀ + M U       M = D · Q Kᵀ, on and below it
    last state = γ[-1] S + (ρ U)ᵀ K

Decays are products of the steps' own. The difference of two sums of logarithms would lose digits under strong decay.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from anystride.jit import (
    Routine,
    Tile,
    Value,
    Var,
    View,
    any_lane,
    constant,
    first_lanes,
    gemm,
    lift,
    loop,
    minimum,
    multiply,
    rescale,
    sum_lanes,
    where,
)
from anystride.scan.cpu import elementwise as tilewise

Pairs = enum.IntEnum("Pairs", "DECAY READ CORRECT D_READ D_CORRECT", start=0)
"""The planes of steps × steps: D, M, N, and the gradients of the two."""
Steps = enum.IntEnum("Steps", "FROM_START TO_END LATER EARLIER", start=0)
"""The rows of one number for each step: γ, ρ, and what it adds to the gradients of the decays up to it and after it."""
Rows = enum.IntEnum("Rows", "PREDICTED SCALED", start=0)
BAND = 16  # rows of a triangular matrix that are taken as one dense block


@dataclass(frozen=True, eq=False)
class Products:
    """The scratch. Each side is padded to whole vectors."""

    keys_by_step: Tile
    rows_by_step: Tile
    pairs: Tile
    steps: Tile
    by_row: Tile


@dataclass(frozen=True)
class Terms:
    """A chunk's matrices, or their gradients."""

    state: View
    query: View
    key: View
    decay: View
    """The gradient is that of its logarithm, and lies in the first column."""
    step: View
    value: View


class Backward:
    """`errors` and `written` are scratch for E and U. The last state's gradient becomes the first's."""

    def __init__(self, x: Terms, d: Terms, errors: View, written: View, scratch: Products, *sizes: Value) -> None:
        self._x, self._d, self._errors, self._written = x, d, errors, written
        (self._count, self._rows, self._keys), self._band = sizes, Var(BAND)
        self._keys_by_step, self._rows_by_step = scratch.keys_by_step.part(0), scratch.rows_by_step.part(0)
        self._all_pairs, self._all_steps = scratch.pairs, scratch.steps.part(0)
        self._pairs, self._steps = list(map(self._all_pairs.part, Pairs)), list(map(self._all_steps.part, Steps))
        self._predicted, self._scaled = (scratch.by_row.part(n) for n in Rows)

    def run(self, d_result: View, delta_rule: bool) -> None:
        x, count = self._x, self._count
        # A band multiplies the zeros beside its diagonal too, which would carry a NaN to steps that it cannot reach.
        for tile, columns in ((x.query, self._keys), (x.key, self._keys), (d_result, self._rows)):
            self._band.value = where(_is_finite(tile, count, columns), self._band.value, 1)
        find_decays(self._pairs[Pairs.DECAY], self._all_steps, x.decay, count)
        for sums in self._steps[Steps.LATER :]:
            for t in loop(0, count, sums.lanes):
                sums[t] = 0
        tilewise.transposed(self._keys_by_step, x.key, count, self._keys)
        self._weighted_pairs(Pairs.READ, x.query, 1)
        self._write(delta_rule)
        self._through_writes(d_result, delta_rule)
        tilewise.transposed(self._rows_by_step, self._written, count, self._rows)
        self._lower_pairs(Pairs.D_READ, d_result, self._rows_by_step, self._rows)
        if delta_rule:
            self._lower_pairs(Pairs.D_CORRECT, self._d.value, self._rows_by_step, self._rows)
        whole = self._through_state(d_result, delta_rule)
        _through_decays(self._d.decay, self._all_pairs, self._all_steps, whole, count, delta_rule=delta_rule)
        self._through_pairs(delta_rule)

    def _bands(self) -> Iterator[tuple[Value, Value]]:
        for top in loop(0, self._count, self._band.value):
            yield top, minimum(self._count - top, self._band.value)

    def _lower_pairs(self, plane: Pairs, left: View, right: View, depth: Value) -> None:
        for top, height in self._bands():
            gemm(self._pairs[plane].at(top), left.at(top), right, height, top + height, depth)

    def _weighted_pairs(self, plane: Pairs, left: View, diagonal: int) -> None:
        self._lower_pairs(plane, left, self._keys_by_step, self._keys)
        sign = constant(1 if diagonal else -1, left.dtype)
        decayed(self._pairs[plane], self._pairs[Pairs.DECAY], self._count, lift(diagonal), sign)

    def _add_lower(self, out: View, plane: Pairs, right: View, columns: Value) -> None:
        for top, height in self._bands():
            gemm(out.at(top), self._pairs[plane].at(top), right, height, columns, top + height, add=True)

    def _add_upper(self, out: View, plane: Pairs, right: View, columns: Value) -> None:
        """With the plane's transpose."""
        for top, height in self._bands():
            left = self._pairs[plane].at(top, top).T
            gemm(out.at(top), left, right.at(top), height, columns, self._count - top, add=True)

    def _read_by_keys(self, out: View, state: View, factors: Steps) -> None:
        """out = factors · K stateᵀ."""
        gemm(self._rows_by_step, state, self._keys_by_step, self._rows, self._count, self._keys)
        tilewise.transposed(out, self._rows_by_step, self._rows, self._count)
        _scale_rows(out, out, self._steps[factors], constant(1, out.dtype), self._count, self._rows)

    def _write(self, delta_rule: bool) -> None:
        """Find E and U, by forward substitution."""
        x, errors, written, rows = self._x, self._errors, self._written, self._rows
        if not delta_rule:
            return multiply(written, x.value, x.step, self._count, rows)
        self._weighted_pairs(Pairs.CORRECT, x.key, 0)
        clear_idle_pairs(self._pairs[Pairs.CORRECT], x.step, self._count)
        self._read_by_keys(self._predicted, x.state, Steps.FROM_START)
        for t in loop(0, self._count):
            for c in loop(0, rows, errors.lanes):
                errors[t, c] = x.value[t, c] - self._predicted[t, c]
        correct = self._pairs[Pairs.CORRECT]
        for top, height in self._bands():
            gemm(errors.at(top), correct.at(top), written, height, rows, top, add=True)
            for t in loop(top, top + height):
                gemm(errors.at(t), correct.at(t, top), written.at(top), 1, rows, t - top, add=True)
                multiply(written.at(t), errors.at(t), x.step.at(t), lift(1), rows)

    def _through_writes(self, d_result: View, delta_rule: bool) -> None:
        """The gradients of the steps and of the values, by backward substitution. U's lies in the steps' at first."""
        x, d, count, rows = self._x, self._d, self._count, self._rows
        self._read_by_keys(d.step, d.state, Steps.TO_END)
        _add_dots(self._steps[Steps.EARLIER], self._written, d.step, constant(1, d.step.dtype), count, rows)
        self._add_upper(d.step, Pairs.READ, d_result, rows)
        if not delta_rule:
            multiply(d.value, d.step, x.step, count, rows)
        else:
            correct = self._pairs[Pairs.CORRECT]
            for done, height in self._bands():
                top, end = count - done - height, count - done
                gemm(d.step.at(top), correct.at(end, top).T, d.value.at(end), height, rows, done, add=True)
                for later in loop(0, height):
                    t = end - 1 - later
                    gemm(d.step.at(t), correct.at(t + 1, t).T, d.value.at(t + 1), 1, rows, later, add=True)
                    multiply(d.value.at(t), d.step.at(t), x.step.at(t), lift(1), rows)
        multiply(d.step, d.step, self._errors if delta_rule else x.value, count, rows)

    def _through_state(self, d_result: View, delta_rule: bool) -> Value:
        """Through the first and the last state. Gives what every decay's gradient gets from the one to the other."""
        x, d, scaled, count, rows, keys = self._x, self._d, self._scaled, self._count, self._rows, self._keys
        from_start, to_end, later, _ = self._steps
        one, whole, overlap = constant(1, scaled.dtype), from_start.get(count - 1), Var(constant(0, scaled.dtype))
        _scale_rows(scaled, self._written, to_end, one, count, rows)
        gemm(d.key, scaled, d.state, count, keys, rows)
        for r in loop(0, rows):
            overlap.value += tilewise.dot(x.state.part(r), d.state.part(r), keys)
        rescale(d.state, rows, keys, whole)

        _scale_rows(scaled, d_result, from_start, one, count, rows)
        gemm(d.query, scaled, x.state, count, keys, rows)
        _add_dots(later, d.query, x.query, one, count, keys)
        gemm(d.state, scaled.T, x.query, rows, keys, count, add=True)
        if delta_rule:
            _scale_rows(scaled, d.value, from_start, -one, count, rows)
            gemm(d.key, scaled, x.state, count, keys, rows, add=True)
            _add_dots(later, d.value, self._predicted, -one, count, rows)
            gemm(d.state, scaled.T, x.key, rows, keys, count, add=True)
        return overlap.value * whole

    def _through_pairs(self, delta_rule: bool) -> None:
        x, d, decays, one = self._x, self._d, self._pairs[Pairs.DECAY], constant(1, self._scaled.dtype)
        decayed(self._pairs[Pairs.D_READ], decays, self._count, lift(1), one)
        self._add_lower(d.query, Pairs.D_READ, x.key, self._keys)
        self._add_upper(d.key, Pairs.D_READ, x.query, self._keys)
        if delta_rule:
            decayed(self._pairs[Pairs.D_CORRECT], decays, self._count, lift(0), -one)
            self._add_lower(d.key, Pairs.D_CORRECT, x.key, self._keys)
            self._add_upper(d.key, Pairs.D_CORRECT, x.key, self._keys)


@Routine
def clear_idle_pairs(correct: View, step: View, count: Value) -> None:
    """N has no effect between two steps of size 0. Their keys may be padding, whose product can overflow."""
    for t in loop(0, count):
        for j in loop(0, where(step.get(t, 0) == 0, t, 0)):
            correct.set((t, j), where(step.get(j, 0) == 0, 0, correct.get(t, j)))


def _is_finite(tile: View, rows: Value, columns: Value) -> Value:
    """Its rows are padded with zeros."""
    spoilt = Var(first_lanes(0 * rows, tile.lanes))
    for r in loop(0, rows):
        for c in loop(0, columns, tile.lanes):
            spoilt.value |= ~(tile[r, c] * 0 == 0)
    return ~any_lane(spoilt.value)


@Routine
def find_decays(pairs: View, steps: View, decays: View, count: Value) -> None:
    """What falls below the normal numbers becomes 0, since some processors are very slow with the others."""
    lanes, tiny, running = pairs.lanes, torch.finfo(pairs.dtype).tiny, Var(constant(1, pairs.dtype))
    from_start, to_end, _, _ = map(steps.part, Steps)
    for c in loop(0, count, lanes):
        to_end[c] = 1
    for t in loop(0, count):
        decay = decays.get(t, 0)
        running.value = where(running.value * decay < tiny, 0, running.value * decay)
        from_start.set(t, running.value)
        for c in loop(0, t + 1, lanes):
            product = to_end[c] * decay
            pairs[t, c] = to_end[c] = where(first_lanes(t - c, lanes), where(product < tiny, 0, product), 1)


@Routine
def decayed(pairs: View, decays: View, count: Value, diagonal: Value, sign: Value) -> None:
    """Times sign · D below the diagonal, or on it too. The rest of each band becomes 0."""
    lanes = pairs.lanes
    for t in loop(0, count):
        for c in loop(0, minimum((t | BAND - 1) + 1, count), lanes):
            pairs[t, c] = where(first_lanes(t + diagonal - c, lanes), pairs[t, c] * decays[t, c] * sign, 0)


@Routine
def _through_decays(out: View, pairs: View, steps: View, whole: Value, count: Value, *, delta_rule: bool) -> None:
    """A step's decay lies within each pair whose j is before it and whose i is not."""
    lanes, outer = out.lanes, Var(whole)
    (_, read, correct, d_read, d_correct), (_, _, later, earlier) = map(pairs.part, Pairs), map(steps.part, Steps)
    for done in loop(0, count):
        t, total = count - 1 - done, Var(constant(0, out.dtype, lanes))
        outer.value += later.get(t)
        for c in loop(0, t, lanes):
            earlier[c] += read[t, c] * d_read[t, c]
            if delta_rule:
                earlier[c] += correct[t, c] * d_correct[t, c]
            total.value += where(first_lanes(t - c, lanes), earlier[c], 0)
        out.set((t, 0), outer.value + sum_lanes(total.value))


@Routine
def _scale_rows(out: View, tile: View, factors: View, sign: Value, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        factor = factors.broadcast(r) * sign
        for c in loop(0, columns, tile.lanes):
            out[r, c] = tile[r, c] * factor


@Routine
def _add_dots(sums: View, a: View, b: View, sign: Value, rows: Value, columns: Value) -> None:
    for r in loop(0, rows):
        total = Var(constant(0, a.dtype, a.lanes))
        for c in loop(0, columns, a.lanes):
            total.value += where(first_lanes(columns - c, a.lanes), a[r, c] * b[r, c], 0)
        sums.set(r, sums.get(r) + sum_lanes(total.value) * sign)
