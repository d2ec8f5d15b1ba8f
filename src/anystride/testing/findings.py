"""What the checker can find out about one case."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["forward", "backward"]
Problem = Literal["wrong value", "error", "damaged input", "unwritten result", "crash", "hang"]

PHASES: tuple[Phase, ...] = ("forward", "backward")


@dataclass(frozen=True, kw_only=True)
class Failure:
    """One operand in one layout, on which the function did not do what it does on contiguous tensors."""

    operand: int | str
    """The argument's position or keyword, "grad" for an incoming gradient, "self.weight" for a module's own tensor,
    or "all" where no one operand is to blame."""
    name: str
    """The tensor's name in the report. It tells apart the tensors within one argument, and the incoming gradients."""
    layout: str
    phase: Phase
    problem: Problem
    detail: str
    """The wrong value, the exception or the signal."""
    view: str
    """The dtype, shape and strides that were passed."""
    origin: str
    """Ordinary PyTorch code that produces the layout."""
    reproducer: str
    """Python source that fails in the same way, given the check's `fn`, `args` and `kwargs`."""

    def __str__(self) -> str:
        lines = [self.detail, f"Passed: {self.view}", f"Comes from: {self.origin}", "", self.reproducer]
        body = "\n".join(f"    {line}".rstrip() for line in "\n".join(lines).splitlines())
        return f"{self.name}, {self.layout}: {self.problem} in {self.phase}\n{body}"


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one operand's layout costs, forward and backward together."""

    operand: int | str
    name: str
    layout: str
    seconds: float
    slowdown: float
    """The time over that for contiguous tensors of the same values."""
    extra_bytes: int | None
    """Allocated beyond what is for contiguous tensors. None on a device where that cannot be measured."""


@dataclass(frozen=True)
class Verdict:
    """One cell of the table. With neither a failure nor a reason to skip, the case passed."""

    name: str
    layout: str
    failure: Failure | None = None
    skipped: str | None = None
    cost: Cost | None = None
