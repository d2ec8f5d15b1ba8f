"""The fused operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from anystride.core.operators import Operator, Results, Tensors
from anystride.pair import problem, reference, steps
from anystride.runtime.fused import Definition, register


def _batch(
    names: Sequence[str], operator: Operator, size: int, axes: Sequence[int | None], tensors: Tensors, settings: Any
) -> Results:
    """The samples are one more leading axis. The parameters get it too, if each sample has its own or their gradients,
    or if they have such an axis already."""
    shared = [n for n, name in enumerate(names) if name.endswith(("weight", "bias", "_z"))]
    wanted = settings[-1] if len(tensors) > len(names) else None
    if any(
        axes[n] is not None or (wanted and wanted[n]) or ((x := tensors[n]) is not None and x.ndim > 2) for n in shared
    ):
        shared = []
    stacked = [
        x if x is None or n in shared else x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for n, (x, axis) in enumerate(zip(tensors, axes, strict=True))
    ]
    results = operator.as_tuple(operator.overload(*stacked, *settings))
    return tuple([x.expand(size, 0) if wanted and not wanted[n] else x for n, x in enumerate(results)])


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
        batch=partial(_batch, problem.PAIR_BIAS),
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
        batch=partial(_batch, problem.UPDATE),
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
        batch=partial(_batch, problem.PROJECTION),
        layouts=problem.projection_layouts,
        formula=reference.projection,
        gradient_formula=reference.projection_gradients,
        plan=steps.projection,
        plan_backward=steps.projection_backward,
    )
)
