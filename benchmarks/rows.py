"""What a family declares about each of its benchmarks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

Operands = dict[str, torch.Tensor]
Operator = Callable[..., torch.Tensor]

GOOD_EFFICIENCY = 0.7
"""An efficiency that meets any target of speed against a peer: there is little left to win."""


@dataclass(frozen=True)
class Cost:
    """The least work: each product done once, and each operand moved once."""

    operations: float
    bytes: float


@dataclass(frozen=True)
class Row:
    name: str
    operands: Callable[[], Operands]
    ours: Operator
    peers: Mapping[str, Operator]
    """Every honest way to the same values. The fastest is the one compared."""
    costs: Sequence[Cost]
    """Of forward, and then of forward with backward if that is timed too."""
    speedup: float | None = None
    """The target, against the fastest peer."""
    efficiency: float | None = None
    """And the least efficiency. Rows that have one are also reported as a group, by their means."""
    overhead: float | None = None
    """Or the most seconds by which a call may exceed that peer's."""
    limit: "Limit | None" = None
    oracle: Operator | None = None
    """What to check against, if the peers' values differ from ours by design."""
    peer_speedups: Mapping[str, float] = field(default_factory=dict)
    """Further targets, against named peers."""
    taxed: bool = True
    """Whether the layout tax is measured."""
    tolerance: float | None = None
    """Of the check against the peers, if the dtype's is too tight."""
    backward_speedup: float | None = None
    """The target with backward, if that is another."""


@dataclass(frozen=True)
class Limit:
    """A row may take at most `ratio` times as long as another of ours."""

    row: Row
    ratio: float


@dataclass(frozen=True)
class Family:
    rows: Sequence[Row]
    first_call: str | None = None
    """A statement that sets `result`, from a float32 tensor `x` of shape (2, 64, 64) that needs a gradient."""
    tenfold: tuple[Row, Callable[[], Row]] | None = None
    """One of the rows, and the same with about ten times the work."""
    summarised: bool = False
    """Whether the rows are a random sample, of which only a summary is shown."""
