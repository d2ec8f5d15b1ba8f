"""The checker's public interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anystride.testing.calls import Call
from anystride.testing.examination import Examination
from anystride.testing.options import Options
from anystride.testing.report import Report


@dataclass(frozen=True, kw_only=True)
class Checker(Options):
    """`check_layouts` and `assert_layouts` with options, which are given here so that every keyword is left to `fn`.

    >>> import torch
    >>> Checker(layouts=["transposed", "stepped"], operands=[0]).check_layouts(torch.mm, *torch.randn(2, 3, 3))
    <Report: mm: 2 cases passed>

    Args:
        operands: Vary only these: positions, keywords, names from the report, "grad", or "all" for all together.
        layouts: Try only the layouts of these names.
        skip: Leave out the layouts of these names, such as those that `fn` refuses on purpose.
        in_place: Arguments that `fn` means to write, where the checker cannot tell.
        tolerance: The relative error to allow, in place of each floating dtype's own.
        seed: For the incoming gradients, and for `fn`'s own random draws.
        measure: Also measure each layout's time and memory against contiguous.
    """

    def check_layouts(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
        """See `anystride.testing.check_layouts`."""
        call = Call(fn, args, kwargs)
        examination = Examination(call, self)
        verdicts = [*examination.opening, *examination.verdicts()]
        return Report(call.name, examination.names, verdicts, examination.notes)

    def assert_layouts(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """See `anystride.testing.assert_layouts`."""
        __tracebackhide__ = True
        report = self.check_layouts(fn, *args, **kwargs)
        if not report.ok:
            raise AssertionError(str(report))


def check_layouts(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compare `fn` on every memory layout with `fn` on contiguous tensors of the same values.

    >>> import torch
    >>> report = check_layouts(lambda x: x.view(-1), torch.randn(3, 5))
    >>> failure = report.failures[0]
    >>> report.ok, failure.operand, failure.layout, failure.phase, failure.problem
    (False, 0, 'transposed', 'forward', 'error')

    Each tensor or NumPy array in the arguments, each parameter and buffer of a module, and each incoming gradient is
    varied alone, and then all are together. Gradients are taken with respect to the tensors that require one. `fn` is
    given copies, and the same random draws at each call. `Checker` has the options.

    Raises ValueError if forward fails on contiguous tensors, since there is then nothing to compare with. If backward
    does, that is one failure, and forward is still checked on every layout.
    """
    return Checker().check_layouts(fn, *args, **kwargs)


def assert_layouts(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """As `check_layouts`, but raise AssertionError with the report if anything is found.

    >>> import torch
    >>> assert_layouts(torch.softmax, torch.randn(3, 5, requires_grad=True), dim=-1)
    """
    __tracebackhide__ = True
    Checker().assert_layouts(fn, *args, **kwargs)
