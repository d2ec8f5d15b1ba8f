"""One run of a call, forward and backward, with a record of all that it did."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anystride.testing.calls import Call, Slot, gradient_slot
from anystride.testing.conditions import same_draws, synchronize
from anystride.testing.findings import Phase
from anystride.testing.storage import Snapshot
from anystride.testing.tensors import has_strides, memory_of, random_like, values_of

Prepare = Callable[[Slot, Tensor], Tensor]
"""Makes the tensor to pass, in new memory, from the values for a slot."""

Around = Callable[[], AbstractContextManager[object]]
"""Encloses the function's own work in a phase, and none of ours."""

Enter = Callable[[Phase], AbstractContextManager[object]]
"""The same, but told the phase."""


class Write(NamedTuple):
    """A change to the memory of a tensor that the function was given."""

    slot: Slot
    phase: Phase
    in_gaps: bool


@dataclass
class Run:
    """Values are kept by what the report calls them, such as "result[0]" or "gradient of x"."""

    values: dict[Phase, dict[str, Tensor]] = field(default_factory=dict)
    """Of each phase that ended without an error."""
    error: tuple[Phase, Exception] | None = None
    given: dict[Slot, Tensor] = field(default_factory=dict)
    """The arguments as the run left them, and the incoming gradients."""
    writes: dict[Write, int] = field(default_factory=dict)
    """With the number of elements changed."""
    declared: set[Slot] = field(default_factory=set)
    """The arguments that PyTorch knows to have been written in forward, or whose memory was returned."""
    returned: list[str] = field(default_factory=list)
    """The paths of the results."""
    random: bool = False


class _Intermediate(torch.autograd.Function):
    """The same memory, but not a leaf, so that a function may write to it in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Loss(torch.autograd.Function):
    """A scalar whose derivatives are the given tensors, just as they lie.

    Passing them as `grad_outputs` would import SymPy, which takes longer than a whole check.
    """

    @staticmethod
    def forward(ctx: Any, incoming: list[Tensor], *results: Tensor) -> Tensor:
        ctx.incoming = incoming
        return torch.zeros((), device=results[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.incoming


def run(
    call: Call, prepare: Prepare, enter: Enter, seed: int, outputs: Collection[Slot] = (), backward: bool = True
) -> Run:
    """Arguments in `outputs` are results too. An exception from the function is recorded, not raised."""
    record = Run()
    leaves = {slot: prepare(slot, x).requires_grad_(x.requires_grad) for slot, x in call.tensors.items()}
    for slot, leaf in leaves.items():
        wrap = leaf.requires_grad and not leaf.is_nested and torch.is_grad_enabled()
        record.given[slot] = _Intermediate.apply(leaf) if wrap else leaf  # type: ignore[no-untyped-call]

    with same_draws(call.accelerators, seed, call.generators) as drew:
        versions = {slot: _version(x) for slot, x in record.given.items()}
        results = _attempt(record, call, "forward", enter, lambda: call(record.given))
        if results is None:
            return record
        record.random, record.returned = drew(), list(results)
        addresses = {_address(x) for x in results.values() if has_strides(x)}
        record.declared = {slot for slot, x in record.given.items() if _version(x) != versions[slot]}
        record.declared |= {write.slot for write in record.writes if _address(record.given[write.slot]) in addresses}
        written = {f"{slot.name} afterwards": x for slot, x in record.given.items() if slot in outputs}
        record.values["forward"] = {name: values_of(x) for name, x in (results | written).items()}

        roots = results or {f"result of {slot.name}": x for slot, x in record.given.items() if slot in outputs}
        roots = {path: x for path, x in roots.items() if x.requires_grad and has_strides(x)}
        wanted = {f"gradient of {slot.name}": x for slot, x in leaves.items() if x.requires_grad}
        if roots and wanted and backward:
            slots = [gradient_slot(path) for path in roots]
            for n, slot in enumerate(slots):
                record.given[slot] = prepare(slot, random_like(roots[slot.path], seed + 1_000_003 + n))
            incoming = [record.given[slot] for slot in slots]
            gradients = _attempt(record, call, "backward", enter, lambda: _differentiate(roots, wanted, incoming))
            if gradients is not None:
                record.values["backward"] = {name: values_of(x) for name, x in gradients.items()}
    return record


def _differentiate(
    roots: Mapping[str, Tensor], wanted: Mapping[str, Tensor], incoming: list[Tensor]
) -> dict[str, Tensor]:
    results, inputs = list(roots.values()), list(wanted.values())
    if any(x.is_nested for x in results):  # A custom function cannot take every kind.
        gradients = torch.autograd.grad(results, inputs, incoming, allow_unused=True)
    else:
        loss = _Loss.apply(incoming, *results)  # type: ignore[no-untyped-call]
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
    return {name: x for name, x in zip(wanted, gradients, strict=True) if x is not None}


def _attempt(
    record: Run, call: Call, phase: Phase, enter: Enter, work: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor] | None:
    before = {slot: (Snapshot(memory_of(x)), memory_of(x).numel()) for slot, x in record.given.items()}
    found = None
    with enter(phase):
        try:
            found = work()
        except Exception as error:
            record.error = phase, error
        synchronize(call.accelerators)  # If this raises, the device is lost to this process, and so is the check.
    for slot, (snapshot, size) in before.items():
        values, gaps = snapshot.writes()
        if values:
            record.writes[Write(slot, phase, in_gaps=False)] = values
        if gaps and memory_of(record.given[slot]).numel() == size:  # An empty `out=` grows into the memory after it.
            record.writes[Write(slot, phase, in_gaps=True)] = gaps
    return found


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _address(x: Tensor) -> int:
    return memory_of(x).untyped_storage().data_ptr()
