"""The table that `contract_path` prints."""

from collections.abc import Sequence

import torch

from anystride.contraction.evaluation import Context, schedule
from anystride.contraction.network import Path, steps_of
from anystride.contraction.notation import Network
from anystride.contraction.problem import Labels
from anystride.core import backends
from anystride.core.layouts import Layout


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
    scheduled = schedule(
        network, path, tuple((x.shape, x.dtype) for x in layouts), Context(torch.device("meta"), None, None, ())
    )
    rows, tensors = [("step", "equation", "multiply-adds", "result", "route")], list(layouts)
    for number, (step, (_, settings)) in enumerate(zip(steps, scheduled, strict=True), 1):
        integers = not (settings.dtype.is_floating_point or settings.dtype.is_complex)
        route = (
            "reference"
            if integers
            else backends.kernels("contraction", "cpu").route([tensors[n] for n in step.tensors], settings)
        )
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
