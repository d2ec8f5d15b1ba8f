"""The fused operators."""

from functools import partial

from anystride.pair import problem, reference, steps
from anystride.runtime.fused import Definition, register

_definition = partial(
    Definition,
    saved=(),
    settings=problem.Settings,
    schema="float eps, ScalarType dtype, str backend, bool incoming, bool centred, str precision",
)

pair_bias = register(
    _definition(
        name="pair_bias",
        operands=problem.PAIR_BIAS,
        layouts=problem.pair_bias_layouts,
        formula=reference.pair_bias,
        gradient_formula=reference.pair_bias_gradients,
        plan=steps.pair_bias,
        plan_backward=steps.pair_bias_backward,
    )
)
triangle_update = register(
    _definition(
        name="triangle_update",
        operands=problem.UPDATE,
        saved=("ab", "t"),
        layouts=problem.update_layouts,
        formula=reference.update,
        gradient_formula=reference.update_gradients,
        plan=steps.update,
        plan_backward=steps.update_backward,
    )
)
projection = register(
    _definition(
        name="gated_projection",
        operands=problem.PROJECTION,
        layouts=problem.projection_layouts,
        formula=reference.projection,
        gradient_formula=reference.projection_gradients,
        plan=steps.projection,
        plan_backward=steps.projection_backward,
    )
)
