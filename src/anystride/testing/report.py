"""The outcome of a check, as data and as text."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from anystride.testing.findings import Cost, Failure, Problem, Verdict
from anystride.testing.options import LAYOUT_NAMES

MARKS: dict[Problem, str] = {
    "wrong value": "WRONG",
    "error": "ERROR",
    "damaged input": "DAMAGE",
    "unwritten result": "UNWRITTEN",
    "crash": "CRASH",
    "hang": "HANG",
}
_WIDTH = 100


class Report:
    """What a check found. Print it for a table of layouts against operands, and the failures with their reproducers."""

    def __init__(self, title: str, names: Sequence[str], verdicts: Iterable[Verdict], notes: Iterable[str]) -> None:
        self._title, self._names, self._verdicts = title, list(names), list(verdicts)
        self.failures: list[Failure] = [x.failure for x in self._verdicts if x.failure]
        self.costs: list[Cost] = [x.cost for x in self._verdicts if x.cost]
        """One for each case that passed, if the check was asked to measure."""
        self.notes: list[str] = list(notes)
        """What the checker assumed, or could not check."""

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON has."""
        return {
            "function": self._title,
            "ok": self.ok,
            "passed": [{"name": x.name, "layout": x.layout} for x in self._verdicts if not (x.failure or x.skipped)],
            "skipped": [{"name": x.name, "layout": x.layout, "reason": x.skipped} for x in self._verdicts if x.skipped],
            "failures": [dataclasses.asdict(x) for x in self.failures],
            "costs": [dataclasses.asdict(x) for x in self.costs],
            "notes": list(self.notes),
        }

    def __bool__(self) -> bool:
        """So that `assert check_layouts(...)` means what it seems to."""
        return self.ok

    def __repr__(self) -> str:
        return f"<Report: {self._headline()}>"

    def __str__(self) -> str:
        parts = [self._headline(), *self._table(self._verdicts, _mark)]
        if self.costs:
            parts += ["Time over contiguous, and extra bytes allocated:"]
            parts += self._table([x for x in self._verdicts if x.cost], _price)
        parts += ["\n".join([*self._skips(), *self.notes]), *self._accounts()]
        return "\n\n".join(part for part in parts if part)

    def _headline(self) -> str:
        skipped = sum(bool(x.skipped) for x in self._verdicts)
        count = len(self._verdicts) - skipped
        cases = f"{count} case{'s' * (count != 1)}"
        outcome = f"{cases} passed" if self.ok else f"{len(self.failures)} of {cases} failed"
        return f"{self._title}: {outcome}" + f", {skipped} skipped" * bool(skipped)

    def _table(self, verdicts: Sequence[Verdict], text: Callable[[Verdict], str]) -> Iterator[str]:
        """In as many blocks as the width needs."""
        cells = {(x.layout, x.name): text(x) for x in sorted(verdicts, key=lambda x: bool(x.failure))}
        rows = [layout for layout in LAYOUT_NAMES if any(x.layout == layout for x in verdicts)]
        names = dict.fromkeys([*self._names, *(x.name for x in verdicts)])
        labels = block = _aligned(["", *rows])
        for name in (name for name in names if any(x.name == name for x in verdicts)):
            column = _aligned([name, *(cells.get((row, name), "-") for row in rows)])
            if block is not labels and len(block[0]) + len(column[0]) > _WIDTH:
                yield "\n".join(line.rstrip() for line in block)
                block = labels
            block = [left + right for left, right in zip(block, column, strict=True)]
        yield "\n".join(line.rstrip() for line in block)

    def _skips(self) -> Iterator[str]:
        reasons: dict[str, list[str]] = {}
        for x in self._verdicts:
            if x.skipped:
                reasons.setdefault(x.skipped, []).append(x.name)
        for reason, names in reasons.items():
            yield f"Skipped for {', '.join(dict.fromkeys(names))}: {reason.rstrip('.')}."

    def _accounts(self) -> Iterator[str]:
        """One fault usually fails many layouts, so only the first of each kind is given in full."""
        kinds: dict[tuple[str, str, str], list[Failure]] = {}
        for x in self.failures:
            kinds.setdefault((x.name, x.phase, x.problem), []).append(x)
        for first, *others in kinds.values():
            likewise = "".join(f"\n    {x.layout}, as from {x.origin}" for x in others)
            yield str(first) + f"\n\n  Likewise:{likewise}" * bool(others)


def _aligned(cells: Sequence[str]) -> list[str]:
    return [cell.ljust(max(map(len, cells)) + 2) for cell in cells]


def _mark(verdict: Verdict) -> str:
    if verdict.failure:
        return MARKS[verdict.failure.problem] + " backward" * (verdict.failure.phase == "backward")
    return "skipped" if verdict.skipped else "ok"


def _price(verdict: Verdict) -> str:
    assert verdict.cost
    time, extra = f"{verdict.cost.slowdown:.1f}x", verdict.cost.extra_bytes
    return f"{time} {extra:+,}" if extra else time
