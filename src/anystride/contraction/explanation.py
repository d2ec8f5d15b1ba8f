"""The table that `contract_path` prints."""

from collections.abc import Sequence

import torch

from anystride.contraction.axes import Problem, Update, axes_of
from anystride.contraction.evaluation import Context, schedule
from anystride.contraction.network import Path, steps_of
from anystride.contraction.notation import Network
from anystride.contraction.problem import Labels, Settings
from anystride.core.allocation import CPU
from anystride.core.layouts import Layout
from anystride.core.plan import Plan


class ExplainedPath(list[tuple[int, ...]]):
    """A path, whose `str` is a table of its steps."""

    table = ""

    def __str__(self) -> str:
        return self.table


def explain(network: Network, path: Path, layouts: Sequence[Layout]) -> ExplainedPath:
    names = [name.replace("'", "") for name in network.names]
    gap = "" if all(len(name) == 1 for name in names) else " "

    def spelled(labels: Labels) -> str:
        return gap.join(names[label] for label in labels)

    steps = steps_of(network, [x.shape for x in layouts], path)
    # On "meta", since a path too large for this machine's memory can still be explained.
    context = Context(tuple([x.dtype for x in layouts]), torch.device("meta"), None, None, ())
    scheduled = schedule(network, path, [x.shape for x in layouts], context)
    rows, tensors = [("step", "equation", "multiply-adds", "result", "route")], list(layouts)
    for number, (step, (_, settings)) in enumerate(zip(steps, scheduled, strict=True), 1):
        route = _route([tensors[n] for n in step.tensors], settings)
        equation = f"{f',{gap}'.join(map(spelled, step.operands))}{gap}->{gap}{spelled(step.result)}"
        rows.append((str(number), equation, f"{step.work:,}", str(step.shape), route))
        tensors.append(settings.layout)
    rows.append(("all", "", f"{sum(step.work for step in steps):,}", "", ""))

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    explained = ExplainedPath(path)
    explained.table = "\n".join(
        "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, "<<><<", widths, strict=True)).rstrip()
        for row in rows
    )
    return explained


def _route(operands: Sequence[Layout], settings: Settings) -> str:
    from anystride.contraction.cpu.launches import route  # slow to import

    if not (settings.dtype.is_floating_point or settings.dtype.is_complex):
        return "reference"
    tensors, update = tuple(map(Plan(CPU, 1).given, (*[*operands, None][:2], settings.layout))), Update.of(settings)
    axes = axes_of(tensors, update.labels)
    return "zeros" if axes is None else route(Problem(tensors, axes, update))
