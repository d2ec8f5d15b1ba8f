"""Each operator as a sequence of projections and contractions."""

from anystride.contraction.axes import Update
from anystride.contraction.problem import OPERANDS
from anystride.contraction.programs import plan_contraction
from anystride.core.layouts import Shape
from anystride.core.plan import Buffer, Buffers, Plan, by_name
from anystride.pair import problem
from anystride.pair.backend import backend_named
from anystride.pair.problem import BACKWARD, BRANCH, MOVING, PROJECTION, Settings, triangle_labels, update_steps

_UNGATED = (None,) * (len(PROJECTION) - len(BRANCH))


def pair_bias(plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
    _project(plan, (*operands, *_UNGATED, results[0] and results[0].movedim(-3, -1)), settings)


def pair_bias_backward(
    plan: Plan, operands: Buffers, _: Buffers, grad_output: Buffer, gradients: Buffers, settings: Settings
) -> None:
    _clear(plan, gradients[1:])
    _project(plan, (*operands, *_UNGATED, None, grad_output.movedim(-3, -1), *gradients, *_UNGATED), settings)


def projection(plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
    _project(plan, (*operands, *results), settings)


def projection_backward(
    plan: Plan, operands: Buffers, _: Buffers, grad_output: Buffer, gradients: Buffers, settings: Settings
) -> None:
    _clear(plan, [x for name, x in zip(PROJECTION, gradients, strict=True) if name not in MOVING])
    _project(plan, (*operands, None, grad_output, *gradients), settings)


def update(plan: Plan, operands: Buffers, results: Buffers, settings: Settings) -> None:
    result, ab, t = filter(None, results)
    entering, leaving = update_steps(operands, t)
    _project(plan, (*entering, ab), settings)
    _contract(plan, (*_halves(ab), t), triangle_labels(len(t.shape), settings.incoming), settings)
    _project(plan, (*leaving, result), settings)


def update_backward(
    plan: Plan, operands: Buffers, saved: Buffers, grad_output: Buffer, gradients: Buffers, settings: Settings
) -> None:
    """x feeds both projections. The second to be differentiated adds to its gradient, so that only one exists."""
    ab, t = filter(None, saved)
    _clear(plan, gradients[2:])
    _, ab_layout, t_layout = problem.update_layouts(operands, settings)  # Under `vmap`, the saved ones may be expanded.
    d_t = plan.empty(t_layout)
    (entering, leaving), (d_entering, d_leaving) = update_steps(operands, t), update_steps(gradients, d_t)
    _project(plan, (*leaving, None, grad_output, *d_leaving), settings)
    if not any(d_entering):
        return
    d_ab = plan.empty(ab_layout)
    (a, b), (d_a, d_b) = _halves(ab), _halves(d_ab)
    of_a, of_b, of_t = triangle_labels(len(t.shape), settings.incoming)
    _contract(plan, (d_t, b, d_a), (of_t, of_b, of_a), settings)
    _contract(plan, (d_t, a, d_b), (of_t, of_a, of_b), settings)
    _project(plan, (*entering, ab, d_ab, *d_entering), settings, adds=True)


def _project(plan: Plan, tensors: Buffers, settings: Settings, adds: bool = False) -> None:
    """The tensors are those named in BACKWARD, or in forward only the first of them."""
    named = by_name(BACKWARD[: len(tensors)], tensors)
    shape = problem.result_shape(named)
    problem.check_projection(named, shape)
    if 0 not in shape:
        backend_named(settings.backend).project(plan, named, settings, adds)
    else:
        _clear(plan, list(map(named.get, ("grad_mask", *["grad_value_source", "grad_gate_source"] * (not adds)))))


def _halves(x: Buffer) -> tuple[Buffer, Buffer]:
    half = x.shape[-1] // 2
    return x.narrow(-1, 0, half), x.narrow(-1, half, half)


def _contract(plan: Plan, tensors: Buffers, labels: tuple[Shape, Shape, Shape], settings: Settings) -> None:
    plan_contraction(plan, tensors, Update(labels, settings.backend, input_precision=settings.precision or None))
    plan.record("contraction", settings.backend, (*OPERANDS, "out"), tensors)


def _clear(plan: Plan, gradients: Buffers) -> None:
    for gradient in filter(None, gradients):
        plan.zero(gradient)
