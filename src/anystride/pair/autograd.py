"""The fused operators."""

from anystride.pair import reference, steps
from anystride.pair.problem import (
    PAIR_BIAS,
    PROJECTION,
    UPDATE,
    Settings,
    pair_bias_layouts,
    projection_layouts,
    update_layouts,
)
from anystride.runtime.fused import Definition, register

_SCHEMA = "float eps, ScalarType dtype, str backend, bool incoming, bool centred, str precision"

pair_bias = register(
    Definition(
        name="pair_bias",
        operands=PAIR_BIAS,
        saved=(),
        settings=Settings,
        schema=_SCHEMA,
        layouts=pair_bias_layouts,
        formula=reference.pair_bias,
        gradient_formula=reference.pair_bias_gradients,
        plan=steps.pair_bias,
        plan_backward=steps.pair_bias_backward,
    )
)
triangle_update = register(
    Definition(
        name="triangle_update",
        operands=UPDATE,
        saved=("ab", "t"),
        settings=Settings,
        schema=_SCHEMA,
        layouts=update_layouts,
        formula=reference.update,
        gradient_formula=reference.update_gradients,
        plan=steps.update,
        plan_backward=steps.update_backward,
    )
)
projection = register(
    Definition(
        name="gated_projection",
        operands=PROJECTION,
        saved=(),
        settings=Settings,
        schema=_SCHEMA,
        layouts=projection_layouts,
        formula=reference.projection,
        gradient_formula=reference.projection_gradients,
        plan=steps.projection,
        plan_backward=steps.projection_backward,
    )
)
