"""The fused operators."""

from functools import partial

from anystride.runtime.fused import Definition, register
from anystride.scan import problem, reference
from anystride.scan.cpu import convolution as convolving
from anystride.scan.cpu import launches

recurrence = register(
    Definition(
        name="recurrence",
        operands=list(problem.RECURRENCE),
        saved=("final", "states"),
        settings=problem.Recurrence,
        schema="ScalarType dtype, str backend, bool delta_rule, float? scale, bool normalises, bool softplus, "
        "float low, float high, bool time_last",
        layouts=problem.recurrence_layouts,
        formula=reference.recurrence,
        gradient_formula=partial(reference.gradients, reference.recurrence),
        plan=launches.forward,
        plan_backward=launches.backward,
        run_time=("scale", "low", "high"),
        saves_on_demand=True,
        saved_gradient=True,
        unread_results=(1,),
    )
)
convolution = register(
    Definition(
        name="causal_convolution",
        operands=list(problem.CONVOLUTION),
        saved=("final",),
        settings=problem.Convolution,
        schema="ScalarType dtype, str backend, bool silu, int dilation, SymInt kept, bool channels_last",
        layouts=problem.convolution_layouts,
        formula=reference.convolution,
        gradient_formula=partial(reference.gradients, reference.convolution),
        plan=convolving.forward,
        plan_backward=convolving.backward,
        saved_gradient=True,
        unread_results=(1,),
    )
)
