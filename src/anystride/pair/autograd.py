"""The fused operators."""

from anystride.core.fused import Definition, register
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
        kernel=steps.pair_bias,
        backward_kernel=steps.pair_bias_backward,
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
        kernel=steps.update,
        backward_kernel=steps.update_backward,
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
        kernel=steps.projection,
        backward_kernel=steps.projection_backward,
    )
)
