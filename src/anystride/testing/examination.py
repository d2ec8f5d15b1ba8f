"""The check of one call: learn what it does on contiguous tensors, and then judge each case against that."""

import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any

import torch

from anystride.testing import reproducers
from anystride.testing.calls import ALL, GRADIENT, Call, Slot
from anystride.testing.cases import BASELINE, Case, Member, on_varied_values, plan
from anystride.testing.comparison import Mismatch, Values, compare
from anystride.testing.conditions import fresh_memory_is_nan, looks_fresh, washed_memory
from anystride.testing.costs import allocates_the_gaps, cost_of
from anystride.testing.findings import PHASES, Failure, Phase, Problem, Verdict
from anystride.testing.layouts import CONTIGUOUS, FAR_APART
from anystride.testing.memory import is_profiling
from anystride.testing.options import LAYOUT_NAMES, Options
from anystride.testing.running import Around, Prepare, Run, Write, run
from anystride.testing.tensors import describe, keeps_axis_order, plain, pooled, widened

Watch = Callable[[Verdict], None]
"""Told, before the function is entered, what the verdict is if it never returns."""
Noise = Callable[[], Sequence[Run]]
"""Gives other runs that are as good as the expected one."""
Retry = Callable[[int], tuple[Run, Run]]
"""The found and the expected run once more, on the nth of a series of slightly different inputs."""

_NOISE_SEEDS = range(1, 5)
_UNFILLED_RUNS = 4


class Examination:
    """Making one runs the contiguous call. It raises ValueError if forward fails, or if the options don't fit."""

    def __init__(self, call: Call, options: Options, watch: Watch | None = None) -> None:
        self._call, self._options, self._watch = call, options, watch
        self._device = next(iter(call.accelerators), torch.device("cpu"))
        self._outputs: set[Slot] = set()
        self._simple = False
        """Whether the function returns one tensor and writes to none."""
        self._backward_error: str | None = None
        """What backward raises on contiguous tensors. Only forward is then run."""

        first = self._contiguous_run()
        self._outputs = self._find_outputs(first)
        self._baseline = self._contiguous_run()
        if not any(self._baseline.values.values()):
            raise ValueError(
                f"{call.name} returns no tensor or number and writes to no argument, so nothing can be compared"
            )
        self._simple = first.returned == ["result"] and not self._outputs
        # Measured now, because a function that caches a plan may no longer be right on contiguous tensors later.
        self._noise = self._noisy_runs(BASELINE)

        self.names = [*(slot.name for slot in self._baseline.given), ALL]
        """The columns of the table."""
        self.cases = self._plan()
        self.opening = list(self._judge_baseline())
        """Failures that need no unusual layout."""
        self.notes = list(self._notes(first))

    def verdicts(self, done: Sequence[Verdict] = ()) -> Iterator[Verdict]:
        """Judge each case after those that are `done`."""
        earlier = [*self.opening, *done]
        for case in self.cases[len(done) :]:
            earlier.append(self._judge(case, earlier))
            yield earlier[-1]

    def _judge(self, case: Case, earlier: Sequence[Verdict]) -> Verdict:
        """Run one case. Operands that are known to fail are left out where they would only hide or harm."""
        name = case.name
        if case.layout == FAR_APART and (danger := self._danger_far_apart(case, earlier)):
            return Verdict(name, case.layout, skipped=danger)
        if len(case.members) > 1:
            blamed = {(x.name, x.failure.view) for x in earlier if x.failure}
            case = case.without([x.slot.name for x in case.members if (x.slot.name, x.view) in blamed])
            if len(case.members) < 2:
                return Verdict(name, case.layout, skipped="its operands already fail alone")

        expected, noise = self._baseline, lambda: self._noise
        if case.changes_values:
            expected = self._run(case, case.contiguous_preparation(), on_trial=False)
            noise = cache(partial(self._noisy_runs, case))
            if expected.error:
                reason = f"a contiguous copy of these values is rejected too: {_summary(expected.error[1])}"
                return Verdict(case.name, case.layout, skipped=reason)
        verdict = self._compare(case, self._run(case, case.preparation()), expected, noise)
        if self._options.measure and case.members and not verdict.failure and not verdict.skipped:
            has_arrays = any(slot.is_array for slot in self._call.tensors)
            cost = cost_of(case, partial(self._run, case), self._device, has_arrays)
            return Verdict(case.name, case.layout, cost=cost)
        return verdict

    def _danger_far_apart(self, case: Case, earlier: Sequence[Verdict]) -> str | None:
        """Why strides of gigabytes would bring the process down, if they would."""
        names = {x.slot.name for x in case.members}
        for x in earlier:
            if x.failure and x.name in names and x.layout == "stepped" and x.failure.problem != "error":
                return "a step of 2 already fails, so a vast one could only crash"
        if is_profiling():
            return "a profiler is running, so what vast strides would allocate cannot be measured"
        if allocates_the_gaps(case, partial(self._run, case)):
            return "the function allocates the gaps between elements, which vast strides would make gigabytes"
        return None

    # Running

    def _run(
        self, case: Case, prepare: Prepare, around: Around | None = None, on_trial: bool = True, seed: int = 0
    ) -> Run:
        """By default fresh memory is filled with NaN. A crash is a failure only if the run is `on_trial`."""

        def enter(phase: Phase) -> AbstractContextManager[object]:
            if self._watch and on_trial:
                self._watch(self._failed(case, phase, "crash", ""))
            elif self._watch:
                reason = "a contiguous copy of these values never returns either"
                self._watch(Verdict(case.name, case.layout, skipped=reason))
            # A buffer with the strides of a far-apart operand is harmless only while nothing fills it.
            return around() if around else fresh_memory_is_nan(fill=not (on_trial and case.layout == FAR_APART))

        return run(self._call, prepare, enter, self._options.seed + seed, self._outputs, not self._backward_error)

    def _contiguous_run(self) -> Run:
        record = self._run(BASELINE, BASELINE.preparation())
        if not record.error:
            return record
        phase, error = record.error
        if phase == "backward":
            self._backward_error = _summary(error)
            return self._contiguous_run()
        raise ValueError(
            f"{self._call.name} must work on contiguous tensors, but forward raised {_summary(error)}"
        ) from error

    def _noisy_runs(self, case: Case) -> list[Run]:
        """Contiguous runs on values that are off by rounding, which show how much rounding can change the results."""
        return [self._run(case, case.contiguous_preparation(nudge=n), on_trial=case is BASELINE) for n in _NOISE_SEEDS]

    def _varied_runs(self, case: Case, seed: int) -> tuple[Run, Run]:
        """The case and its contiguous run, on other values. The second is also nudged, which breaks ties at random."""
        contiguous = on_varied_values(case.contiguous_preparation(nudge=seed), seed)
        expected = self._run(case, contiguous, on_trial=False)
        if expected.error:  # The function rejects these values.
            return Run(), Run()
        return self._run(case, on_varied_values(case.preparation(), seed)), expected

    # Learning from the contiguous call

    def _find_outputs(self, first: Run) -> set[Slot]:
        """The arguments that the function means to write. PyTorch knows of most, but not of a raw kernel's writes."""
        named = self._select("in_place", self._options.in_place, self._call.tensors)
        outputs = first.declared | named | {slot for slot in self._call.tensors if slot.operand == "out"}
        for slot in [x.slot for x in first.writes if x.phase == "forward" and not x.in_gaps and x.slot not in outputs]:
            if not first.returned or slot.role == "buffer" or self._is_state(slot, first):
                outputs.add(slot)
        return outputs

    def _is_state(self, slot: Slot, first: Run) -> bool:
        """Whether the result is the same after the write, as with a running mean or a cache."""
        if self._call.tensors[slot].requires_grad:
            return False

        def after(before: Run, prepare: Prepare) -> Run:
            def with_written(other: Slot, x: torch.Tensor) -> torch.Tensor:
                fresh = prepare(other, x)
                return plain(before.given[slot]) if other == slot else fresh

            return self._run(BASELINE, with_written)

        def retry(seed: int) -> tuple[Run, Run]:
            before = self._run(BASELINE, on_varied_values(BASELINE.preparation(), seed))
            return after(before, on_varied_values(BASELINE.preparation(), seed)), before

        again = after(first, BASELINE.preparation())
        return "forward" in again.values and not _compare_runs("forward", again, first, retry=retry)

    def _select(self, option: str, wanted: Collection[int | str], slots: Collection[Slot], *more: str) -> set[Slot]:
        for key in wanted:
            if key not in more and not any(key in (slot.operand, slot.name) for slot in slots):
                known = [x.name if x.name == x.operand else f"{x.operand} ({x.name})" for x in slots]
                raise ValueError(f"{option} has {key!r}, but the operands are {', '.join([*known, *more])}")
        return {slot for slot in slots if slot.operand in wanted or slot.name in wanted}

    def _plan(self) -> list[Case]:
        gradients = {slot: x for slot, x in self._baseline.given.items() if slot.role == "gradient"}
        tensors = self._call.tensors | gradients
        operands, chosen = self._options.operands, self._options.layouts or LAYOUT_NAMES
        layouts = [x for x in LAYOUT_NAMES if x in chosen and x not in self._options.skip]
        written = self._outputs | {x.slot for x in self._baseline.writes if not x.in_gaps}
        cases = plan(tensors, written, self._baseline.declared, layouts)
        if operands is not None:
            unchecked = [GRADIENT] * bool(self._backward_error)
            names = {slot.name for slot in self._select("operands", operands, tensors, ALL, *unchecked)}
            cases = [case for case in cases if case.name in names or (case.name == ALL and ALL in operands)]
        if not cases and not self._backward_error:
            raise ValueError(f"the layouts chosen are {layouts}, but none applies to {list(operands or self.names)}")
        return cases

    def _judge_baseline(self) -> Iterator[Verdict]:
        record = self._baseline
        if self._backward_error:
            yield self._failed(BASELINE, "backward", "error", self._backward_error)
        for write in self._damage(record):
            case = Case(CONTIGUOUS, (Member(write.slot, describe(record.given[write.slot])),))
            detail = _describe_write(write, record)
            if write.phase == "forward" and not write.in_gaps:
                detail += f"; if that is meant, say so with in_place=[{write.slot.operand!r}]"
            yield self._failed(case, write.phase, "damaged input", detail)
        for phase in record.values:
            if unwritten := self._find_unwritten(BASELINE, record, phase):
                yield self._failed(BASELINE, phase, "unwritten result", unwritten)
                break

    def _notes(self, first: Run) -> Iterator[str]:
        if self._outputs:
            written = ", ".join(slot.name for slot in first.given if slot in self._outputs)
            yield f"Written in place, and compared as results: {written}."
        if self._call.opaque:
            yield f"Passed as they are, having no ordinary strides: {', '.join(x.name for x in self._call.opaque)}."
        if self._backward_error:
            yield "Only forward was checked on other layouts: backward raises even on contiguous tensors."
        elif not any(slot.role == "gradient" for slot in first.given):
            asked = any(x.requires_grad for x in self._call.tensors.values())
            yield f"Backward was not checked: no {'result' if asked else 'argument'} requires a gradient."
        for phase, values in first.values.items():
            again = {name: x for name, x in self._baseline.values.get(phase, {}).items() if name in values}
            if mismatch := compare(again, {name: values[name] for name in again}):
                yield f"Two equal calls differ, so faults of that size go unseen: {mismatch.text}."
                break
        for phase, values in self._baseline.values.items():
            noise: Callable[[], list[Values]] = partial(list, [x.values.get(phase, {}) for x in self._noise])
            for name, x in values.items():
                if widened(x).any() and not compare({name: torch.zeros_like(x)}, {name: x}, noise):
                    yield f"Rounding changes the {name} so much that even zeros would pass for it."

    # Judging a case

    def _compare(self, case: Case, found: Run, expected: Run, noise: Noise) -> Verdict:
        damage = [x for x in self._damage(found) if x not in self._baseline.writes and x not in expected.writes]
        only_gradients = bool(case.members) and all(x.slot.role == "gradient" for x in case.members)
        retry = lru_cache(maxsize=1)(partial(self._varied_runs, case))
        for phase in PHASES:
            for write in damage:
                if write.phase == phase:
                    return self._failed(case, phase, "damaged input", _describe_write(write, found))
            if found.error and found.error[0] == phase:
                return self._failed(case, phase, "error", _summary(found.error[1]))
            mismatch = self._mismatch(case, found, expected, phase, noise, retry)
            if not mismatch:
                continue
            if phase == "forward" and only_gradients:
                return Verdict(case.name, case.layout, skipped="earlier calls have changed the contiguous result")
            if phase == "forward" and self._drew_in_another_order(case, found, expected):
                return Verdict(case.name, case.layout, skipped="the random draws may follow the order of memory")
            if mismatch.fresh and (detail := self._find_unwritten(case, found, phase)):
                return self._failed(case, phase, "unwritten result", detail)
            return self._failed(case, phase, "wrong value", mismatch.text, mismatch.bound)
        return Verdict(case.name, case.layout)

    def _mismatch(
        self, case: Case, found: Run, expected: Run, phase: Phase, noise: Noise, retry: Retry | None = None
    ) -> Mismatch | None:
        # Changed values may be outside the function's domain, and far-apart runs don't fill fresh memory.
        options = {"only_finite": case.changes_values or case.layout == FAR_APART, "tolerance": self._options.tolerance}
        mismatch = _compare_runs(phase, found, expected, noise, retry, None, **options)
        if mismatch and phase == "backward" and case.changes_values:
            # Only the sum of the gradients of elements that share memory flows on, and `as_strided` evens them out.
            views = {f"gradient of {slot.name}": x for slot, x in found.given.items()}
            if not _compare_runs(phase, found, expected, noise, retry, views, **options):
                return None
        return mismatch

    def _drew_in_another_order(self, case: Case, found: Run, expected: Run) -> bool:
        """PyTorch's dropout, for one, hands out its draws in memory order. Such a result is like another seed's."""
        slots = [x.slot for x in case.members if x.slot.role != "gradient"]
        if not expected.random or all(keeps_axis_order(found.given[x]) and x not in self._outputs for x in slots):
            return False
        others = [self._run(case, case.contiguous_preparation(), on_trial=False, seed=n) for n in _NOISE_SEEDS]
        return not self._mismatch(case, found, expected, "forward", lambda: others)

    def _damage(self, record: Run) -> list[Write]:
        return [x for x in record.writes if x.in_gaps or x.slot not in self._outputs]

    def _find_unwritten(self, case: Case, record: Run, phase: Phase) -> str | None:
        """A NaN comes from fresh memory if it goes away when fresh memory is not filled."""
        values = record.values[phase]
        suspects = {name: fresh for name, x in values.items() if (fresh := looks_fresh(x)).any()}
        washed = partial(washed_memory, [values[name] for name in suspects], self._device)
        kept = []  # so that no run is given the memory of an earlier one
        for _ in range(_UNFILLED_RUNS if suspects else 0):
            kept.append(again := self._run(case, case.preparation(), washed))
            for name, fresh in suspects.items():
                x = again.values.get(phase, {}).get(name)
                if x is not None and x.shape == fresh.shape and (fresh & ~looks_fresh(x)).any():
                    return f"{int(fresh.sum())} of {fresh.numel()} elements of {name} come from unwritten memory"
        return None

    def _failed(self, case: Case, phase: Phase, problem: Problem, detail: str, bound: float | None = 0) -> Verdict:
        visible = problem not in ("damaged input", "unwritten result")
        if self._simple and visible and bound is not None and reproducers.can_spell_out(self._call, case, phase):
            seed = self._options.seed if self._baseline.random else None
            reproducer = reproducers.spelt_out(self._call, case, phase, bound, seed)
        else:
            reproducer = reproducers.by_checker(case, self._options)
        failure = Failure(
            operand=case.operand,
            name=case.name,
            layout=case.layout,
            phase=phase,
            problem=problem,
            detail=detail,
            view=case.view,
            origin=case.origin,
            reproducer=reproducer,
        )
        return Verdict(case.name, case.layout, failure)


def _compare_runs(
    phase: Phase,
    found: Run,
    expected: Run,
    noise: Noise = tuple,
    retry: Retry | None = None,
    views: Values | None = None,
    **options: Any,
) -> Mismatch | None:
    """`compare`, on the values of one phase. If `views` are given, each gradient is first pooled over its own."""

    def values(record: Run) -> Values:
        return {name: pooled(x, views[name]) if views else x for name, x in record.values.get(phase, {}).items()}

    def retried(seed: int) -> tuple[Values, Values]:
        assert retry
        x, y = retry(seed)
        return (values(x), values(y)) if phase in x.values and phase in y.values else ({}, {})

    return compare(values(found), values(expected), lambda: [*map(values, noise())], retry=retry and retried, **options)


def _describe_write(write: Write, record: Run) -> str:
    place = f"the memory around {write.slot.name}" if write.in_gaps else write.slot.name
    count = record.writes[write]
    return f"{count} element{'s' * (count != 1)} of {place} changed"


def _summary(error: Exception) -> str:
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    return " ".join(line.strip() for line in lines[:3])[:400]
