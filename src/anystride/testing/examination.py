"""The check of one call: learn what it does on contiguous tensors, and then judge each case against that."""

import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial

import torch

from anystride.testing import reproducers
from anystride.testing.calls import ALL, Call, Slot
from anystride.testing.cases import BASELINE, Case, Member, on_varied_values, plan
from anystride.testing.comparison import Mismatch, Retry, Values, compare
from anystride.testing.conditions import fresh_memory_is_nan, looks_fresh, wash_free_memory
from anystride.testing.costs import allocates_the_gaps, cost_of
from anystride.testing.findings import PHASES, Failure, Phase, Problem, Verdict
from anystride.testing.layouts import CONTIGUOUS, FAR_APART
from anystride.testing.memory import is_profiling
from anystride.testing.options import Options, chosen_layouts
from anystride.testing.running import Around, Prepare, Run, Write, run
from anystride.testing.tensors import describe, keeps_axis_order, plain, pooled, widened

Watch = Callable[[Verdict], None]
"""Told, before the function is entered, what the verdict is if it never returns."""

_NOISE_RUNS = 4
_UNFILLED_RUNS = 4


class Examination:
    """Making one runs the contiguous call. It raises ValueError if that fails, or if the options don't fit the call."""

    def __init__(self, call: Call, options: Options, watch: Watch | None = None) -> None:
        self._call, self._options, self._watch = call, options, watch
        self._device = next(iter(call.accelerators), torch.device("cpu"))
        self._outputs: set[Slot] = set()
        self._simple = False
        """Whether the function returns one tensor and writes to none."""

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

    def judge(self, case: Case, earlier: Sequence[Verdict]) -> Verdict:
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
            expected = self._run(case, case.contiguous_preparation(), False)
            noise = cache(partial(self._noisy_runs, case))
            if expected.error:
                reason = f"a contiguous copy of these values is rejected too: {_summary(expected.error[1])}"
                return Verdict(case.name, case.layout, skipped=reason)
        verdict = self._compare(case, self._run(case, case.preparation()), expected, noise)
        if self._options.measure and case.members and not verdict.failure and not verdict.skipped:
            return Verdict(case.name, case.layout, cost=cost_of(case, partial(self._measured_run, case), self._device))
        return verdict

    def _danger_far_apart(self, case: Case, earlier: Sequence[Verdict]) -> str | None:
        """Why strides of gigabytes would bring the process down, if they would."""
        names = {x.slot.name for x in case.members}
        for x in earlier:
            if x.failure and x.name in names and x.layout == "stepped" and x.failure.problem != "error":
                return "a step of 2 already fails, so a vast one could only crash"
        if is_profiling():
            return "a profiler is running, so what vast strides would allocate cannot be measured"
        if allocates_the_gaps(case, partial(self._measured_run, case)):
            return "the function allocates the gaps between elements, which vast strides would make gigabytes"
        return None

    # Running

    def _run(self, case: Case, prepare: Prepare, on_trial: bool = True, fill: bool = True, seed: int = 0) -> Run:
        @contextmanager
        def around(phase: Phase) -> Iterator[None]:
            self._announce(case, phase, on_trial)
            # A buffer with the strides of a far-apart operand is harmless only while nothing fills it.
            with fresh_memory_is_nan(fill and not (on_trial and case.layout == FAR_APART)):
                yield

        return run(self._call, prepare, around, self._options.seed + seed, self._outputs)

    def _measured_run(self, case: Case, prepare: Prepare, around: Around) -> None:
        @contextmanager
        def announced(phase: Phase) -> Iterator[None]:
            self._announce(case, phase, on_trial=True)
            with around(phase):
                yield

        run(self._call, prepare, announced, self._options.seed, self._outputs)

    def _announce(self, case: Case, phase: Phase, on_trial: bool) -> None:
        if self._watch and on_trial:
            self._watch(self._failed(case, phase, "crash", ""))
        elif self._watch:
            self._watch(
                Verdict(case.name, case.layout, skipped="a contiguous copy of these values never returns either")
            )

    def _contiguous_run(self) -> Run:
        record = self._run(BASELINE, BASELINE.preparation())
        if record.error:
            phase, error = record.error
            raise ValueError(
                f"{self._call.name} must work on contiguous tensors, but {phase} raised {_summary(error)}"
            ) from error
        return record

    def _noisy_runs(self, case: Case) -> list[Run]:
        """Contiguous runs on values that are off by rounding, which show how much rounding can change the results."""
        seeds = range(1, _NOISE_RUNS + 1)
        return [self._run(case, case.contiguous_preparation(nudge=n), on_trial=case is BASELINE) for n in seeds]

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

        again = after(first, BASELINE.preparation()).values.get("forward")
        return again is not None and not compare(again, first.values["forward"], retry=_retry_in("forward", retry))

    def _select(self, option: str, wanted: Collection[int | str], slots: Collection[Slot], *more: str) -> set[Slot]:
        for key in wanted:
            if key not in more and not any(key in (slot.operand, slot.name) for slot in slots):
                known = [x.name if x.name == x.operand else f"{x.operand} ({x.name})" for x in slots]
                raise ValueError(f"{option} has {key!r}, but the operands are {', '.join([*known, *more])}")
        return {slot for slot in slots if slot.operand in wanted or slot.name in wanted}

    def _plan(self) -> list[Case]:
        gradients = {slot: x for slot, x in self._baseline.given.items() if slot.role == "gradient"}
        tensors = self._call.tensors | gradients
        operands = self._options.operands
        layouts = chosen_layouts(self._options)
        written = self._outputs | {x.slot for x in self._baseline.writes if not x.in_gaps}
        cases = plan(tensors, written, self._baseline.declared, layouts)
        if operands is not None:
            names = {slot.name for slot in self._select("operands", operands, tensors, ALL)}
            cases = [case for case in cases if case.name in names or (case.name == ALL and ALL in operands)]
        if not cases:
            raise ValueError(f"the layouts chosen are {layouts}, but none applies to {list(operands or self.names)}")
        return cases

    def _judge_baseline(self) -> Iterator[Verdict]:
        record = self._baseline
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
        if not any(slot.role == "gradient" for slot in first.given):
            asked = any(x.requires_grad for x in self._call.tensors.values())
            yield f"Backward was not checked: no {'result' if asked else 'argument'} requires a gradient."
        for phase, values in first.values.items():
            again = {name: x for name, x in self._baseline.values.get(phase, {}).items() if name in values}
            if mismatch := compare(again, {name: values[name] for name in again}):
                yield f"Two equal calls differ, so faults of that size go unseen: {mismatch.text}."
                break
        for phase, values in self._baseline.values.items():
            noise = partial(_values_in, phase, lambda: self._noise)
            for name, x in values.items():
                if widened(x).any() and not compare({name: torch.zeros_like(x)}, {name: x}, noise):
                    yield f"Rounding changes the {name} so much that even zeros would pass for it."

    # Judging a case

    def _compare(self, case: Case, found: Run, expected: Run, noise: Callable[[], Sequence[Run]]) -> Verdict:
        damage = [x for x in self._damage(found) if x not in self._baseline.writes and x not in expected.writes]
        only_gradients = bool(case.members) and all(x.slot.role == "gradient" for x in case.members)
        retry = lru_cache(maxsize=1)(partial(self._varied_runs, case))
        for phase in PHASES:
            for write in damage:
                if write.phase == phase:
                    return self._failed(case, phase, "damaged input", _describe_write(write, found))
            if found.error and found.error[0] == phase:
                return self._failed(case, phase, "error", _summary(found.error[1]))
            mismatch = self._mismatch(case, found, expected, phase, noise, _retry_in(phase, retry))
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
        self,
        case: Case,
        found: Run,
        expected: Run,
        phase: Phase,
        noise: Callable[[], Sequence[Run]],
        retry: Retry | None = None,
    ) -> Mismatch | None:
        # Changed values may be outside the function's domain, and far-apart runs don't fill fresh memory.
        only_finite = case.changes_values or case.layout == FAR_APART
        values = found.values.get(phase, {}), expected.values.get(phase, {})
        judge = partial(compare, tolerance=self._options.tolerance, only_finite=only_finite)
        mismatch = judge(*values, partial(_values_in, phase, noise), retry=retry)
        if mismatch and phase == "backward" and case.changes_values:
            # Only the sum of the gradients of elements that share memory flows on, and `as_strided` evens them out.
            views = {f"gradient of {slot.name}": x for slot, x in found.given.items()}

            def pool(gradients: Values) -> Values:
                return {name: pooled(x, views[name]) for name, x in gradients.items()}

            def pool_both(pair: tuple[Values, Values]) -> tuple[Values, Values]:
                return pool(pair[0]), pool(pair[1])

            def pooled_noise() -> list[Values]:
                return [pool(x) for x in _values_in(phase, noise)]

            if not judge(*pool_both(values), pooled_noise, retry=retry and (lambda seed: pool_both(retry(seed)))):
                return None
        return mismatch

    def _drew_in_another_order(self, case: Case, found: Run, expected: Run) -> bool:
        """PyTorch's dropout, for one, hands out its draws in memory order. Such a result is like another seed's."""
        slots = [x.slot for x in case.members if x.slot.role != "gradient"]
        if not expected.random or all(keeps_axis_order(found.given[x]) and x not in self._outputs for x in slots):
            return False
        seeds = range(1, _NOISE_RUNS + 1)
        others = [self._run(case, case.contiguous_preparation(), on_trial=False, seed=n) for n in seeds]
        return not self._mismatch(case, found, expected, "forward", lambda: others)

    def _damage(self, record: Run) -> list[Write]:
        return [x for x in record.writes if x.in_gaps or x.slot not in self._outputs]

    def _find_unwritten(self, case: Case, record: Run, phase: Phase) -> str | None:
        """A NaN comes from fresh memory if it goes away when fresh memory is not filled."""
        values = record.values[phase]
        suspects = {name: fresh for name, x in values.items() if (fresh := looks_fresh(x)).any()}
        kept = []  # so that no run is given the memory of an earlier one
        for _ in range(_UNFILLED_RUNS if suspects else 0):
            kept.append(again := self._unfilled_run(case, [values[name] for name in suspects]))
            for name, fresh in suspects.items():
                x = again.values.get(phase, {}).get(name)
                if x is not None and x.shape == fresh.shape and (fresh & ~looks_fresh(x)).any():
                    return f"{int(fresh.sum())} of {fresh.numel()} elements of {name} come from unwritten memory"
        return None

    def _unfilled_run(self, case: Case, like: Sequence[torch.Tensor]) -> Run:
        @contextmanager
        def around(phase: Phase) -> Iterator[None]:
            self._announce(case, phase, on_trial=True)
            with fresh_memory_is_nan(fill=False):
                wash_free_memory(like, self._device)
                yield

        return run(self._call, case.preparation(), around, self._options.seed, self._outputs)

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


def _values_in(phase: Phase, runs: Callable[[], Sequence[Run]]) -> list[Values]:
    return [x.values.get(phase, {}) for x in runs()]


def _retry_in(phase: Phase, runs: Callable[[int], tuple[Run, Run]]) -> Retry:
    def retry(seed: int) -> tuple[Values, Values]:
        found, expected = (x.values.get(phase) for x in runs(seed))
        return ({}, {}) if found is None or expected is None else (found, expected)

    return retry


def _describe_write(write: Write, record: Run) -> str:
    place = f"the memory around {write.slot.name}" if write.in_gaps else write.slot.name
    count = record.writes[write]
    return f"{count} element{'s' * (count != 1)} of {place} changed"


def _summary(error: Exception) -> str:
    lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
    return " ".join(line.strip() for line in lines[:3])[:400]
