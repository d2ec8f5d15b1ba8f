"""Source code that shows a failure again. It takes `fn`, `args` and `kwargs` from its surroundings."""

import dataclasses
from collections.abc import Sequence

from anystride.testing.calls import Call, Slot
from anystride.testing.cases import Case
from anystride.testing.findings import Phase
from anystride.testing.layouts import RECIPES
from anystride.testing.options import AGAIN, Options


def by_checker(case: Case, options: Options) -> str:
    """The check, narrowed to one case. This serves every failure."""
    if case.layout != AGAIN:  # That one needs all the calls before it.
        operands = [case.name] if case.members else None
        options = dataclasses.replace(options, operands=operands, layouts=[case.layout], skip=())
    fields = [x for x in dataclasses.fields(Options) if x.name != "measure"]
    given = {x.name: getattr(options, x.name) for x in fields if getattr(options, x.name) != x.default}
    settings = ", ".join(f"{name}={list(x) if isinstance(x, tuple) else x!r}" for name, x in given.items())
    return f"from anystride.testing import Checker\n\nChecker({settings}).assert_layouts(fn, *args, **kwargs)\n"


def can_spell_out(call: Call, case: Case, phase: Phase) -> bool:
    """Whether the case has one dense tensor in a named layout, and `spelt_out` can reach and compare all it needs."""
    if len(case.members) != 1 or case.layout not in RECIPES or call.generators:
        return False
    if any(slot.is_array for slot in call.tensors):
        return False
    slot = case.members[0].slot
    reachable = slot.role == "gradient" or (slot.role == "argument" and slot.path == _root(slot.operand))
    ordinary = all(not x.is_nested and x.is_contiguous() and not x.storage_offset() for x in call.tensors.values())
    return reachable and ordinary and (phase == "forward" or all(x.role == "argument" for x in call.tensors))


def spelt_out(call: Call, case: Case, phase: Phase, bound: float, seed: int | None) -> str:
    """Two calls and a comparison, for a function that returns one tensor and writes to none.

    The contiguous call comes first, as it does in the check.
    """
    slot = case.members[0].slot
    of_gradient = slot.role == "gradient"
    body = [] if seed is None else [f"torch.manual_seed({seed})"]
    invocation = f"fn({_arguments(call, None if of_gradient else slot)})"
    if phase == "forward":
        body += [f"return {invocation}"]
    else:
        wanted = ", ".join("x" if s == slot else s.path for s, x in call.tensors.items() if x.requires_grad)
        body += [f"result = {invocation}"]
        if not of_gradient:
            body += ["torch.manual_seed(1)", "grad = torch.randn(result.shape).to(result)"]
        body += [f"return torch.autograd.grad(result, [{wanted}], grad, materialize_grads=True)"]
    source = f"torch.randn_like({invocation})" if of_gradient else slot.path
    closeness = f", rtol=0, atol={bound:.1e}" if bound else ""
    lines = [
        "import torch",
        "from anystride.testing import with_layout",
        "",
        f"def run({'grad' if of_gradient else 'x'}):",
        *(f"    {line}" for line in body),
        "",
        f'view = with_layout({source}, "{case.layout}")',
        "expected = run(view.clone(memory_format=torch.contiguous_format))",
        f"torch.testing.assert_close(run(view), expected{closeness}, equal_nan=True)",
    ]
    return "\n".join(lines) + "\n"


def _root(operand: int | str) -> str:
    return f"args[{operand}]" if isinstance(operand, int) else f"kwargs[{operand!r}]"


def _arguments(call: Call, slot: Slot | None) -> str:
    operand, count = slot.operand if slot else None, len(call.args)
    positional: Sequence[str] = ["*args"] * bool(count)
    if isinstance(operand, int):
        positional = [*[f"*args[:{operand}]"] * (operand > 0), "x", *[f"*args[{operand + 1}:]"] * (operand + 1 < count)]
    keywords = [f"**kwargs | {{{operand!r}: x}}"] if isinstance(operand, str) else ["**kwargs"] * bool(call.kwargs)
    return ", ".join([*positional, *keywords])
