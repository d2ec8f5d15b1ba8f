"""The fused operators."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from anystride.core.operands import without_autocast
from anystride.core.operators import Operator, Results, Tensors, within_two_derivatives
from anystride.runtime.fused import Definition, register
from anystride.scan import problem, reference
from anystride.scan.backend import backend_named

_recurrence = register(
    Definition(
        name="recurrence",
        operands=list(problem.RECURRENCE),
        saved=("final", "states"),
        settings=problem.Recurrence,
        schema="ScalarType dtype, str backend, bool delta_rule, float? scale, bool normalises, bool softplus, "
        "float low, float high, bool time_last, bool saves",
        layouts=problem.recurrence_layouts,
        formula=reference.recurrence,
        gradient_formula=partial(reference.gradients, reference.recurrence),
        plan=lambda *arguments: backend_named("cpu").recur(*arguments),
        plan_backward=lambda *arguments: backend_named("cpu").recur_backward(*arguments),
        run_time=("scale", "low", "high"),
        saves_on_demand=True,
        saved_gradient=True,
        unread_results=(1,),
    )
)
_convolution = register(
    Definition(
        name="causal_convolution",
        operands=list(problem.CONVOLUTION),
        saved=("final",),
        settings=problem.Convolution,
        schema="ScalarType dtype, str backend, bool silu, int dilation, SymInt kept, bool channels_last",
        layouts=problem.convolution_layouts,
        formula=reference.convolution,
        gradient_formula=partial(reference.gradients, reference.convolution),
        plan=lambda *arguments: backend_named("cpu").convolve(*arguments),
        plan_backward=lambda *arguments: backend_named("cpu").convolve_backward(*arguments),
        saved_gradient=True,
        unread_results=(1,),
    )
)


def _run(operator: Operator, formula: Callable[[Tensors, Any], Tensors], operands: Tensors, settings: Any) -> Results:
    """Second derivatives come from the formula in any case. Its gradient is PyTorch's, which `torch.func` must see."""
    if not within_two_derivatives():
        return operator(operands, settings)
    with without_autocast(cast(Tensor, operands[0]).device.type):
        result, final = cast(Results, formula(operands, settings)[:2])
    return result.to(settings.dtype).contiguous(), final


def recurrence(operands: Tensors, settings: problem.Recurrence) -> Results:
    """A compiled graph allocates all of an operator's results, so it is told when backward's are not wanted."""
    if torch.compiler.is_compiling():
        trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)
        settings = settings._replace(saves=trains)
    return _run(_recurrence, reference.recurrence, operands, settings)


convolution = partial(_run, _convolution, reference.convolution)
