"""`patch` and `unpatch`."""

import collections
import importlib
from dataclasses import dataclass, field

from torch.nn import Module

from anystride.compat import PROGRAMS
from anystride.compat._rows import OWN_FORWARD, Left, Row, library_of, restore

_TABLES = {"transformers": "_transformers.rows", "timm": "_timm", "diffusers": "_diffusers", "torch": "_torch"}
_TABLES |= PROGRAMS
"""The module with each library's `ROWS`."""


@dataclass(repr=False)
class Report:
    """What `patch` did, by the names of the modules. It prints as a table."""

    replaced: dict[str, str] = field(default_factory=dict)
    """With what each now runs."""
    left: dict[str, str] = field(default_factory=dict)
    """With the reason, for those that are of a kind that `patch` knows."""
    _classes: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        outcomes = [*self.replaced.items(), *[(name, f"left: {reason}") for name, reason in self.left.items()]]
        counts = collections.Counter((self._classes[name], outcome) for name, outcome in outcomes)
        if not counts:
            return "anystride knows none of this model's modules"
        rows = [("count", "module", "now runs"), *[(str(n), *kind) for kind, n in counts.items()]]
        width = max(len(row[1]) for row in rows)
        return "\n".join(f"{count:>5}  {name:{width}}  {outcome}" for count, name, outcome in rows)


def patch(model: Module) -> Report:
    """Make a model's linear layers, MLPs, attention, experts and scans run on anystride, in place.

    >>> import anystride, torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    >>> anystride.patch(model)
    count  module  now runs
        2  Linear  linear

    Its parameters, hooks and classes are unchanged. Each call that anystride does not support, or would be slower at,
    still goes to PyTorch: `trace(skipped=True)` lists those. Patching twice changes nothing.
    """
    report = Report()
    for name, module, row in _known(model):
        report._classes[name] = type(module).__name__
        try:
            report.replaced[name] = ", ".join(filter(None, (report.replaced.get(name), row.apply(module))))
        except Left as reason:
            report.left[name] = str(reason)
    for name in report.replaced.keys() & report.left.keys():  # One row may serve a subclass that another refuses.
        if report.left[name] == OWN_FORWARD:
            del report.left[name]
    return report


def unpatch(model: Module) -> None:
    """Undo `patch`."""
    for _, module, row in _known(model):
        if row.undo:
            row.undo(module)
    for module in model.modules():  # A module may have changed since, so that no row knows it.
        restore(module)


def _known(model: Module) -> list[tuple[str, Module, Row]]:
    """Each module with each row that knows it. A library's table is imported only if the model has its modules."""
    if not isinstance(model, Module):
        raise TypeError(f"model is of type {type(model).__name__}, but a torch.nn.Module is expected")
    found = []
    for name, module in model.named_modules():
        libraries = set(map(library_of, type(module).__mro__))
        tables = [
            importlib.import_module(f"{__package__}.{x}") for library, x in _TABLES.items() if library in libraries
        ]
        found += [(name, module, row) for table in tables for row in table.ROWS if row.knows(module)]
    return found
