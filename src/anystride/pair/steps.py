"""Each operator as a sequence of projections and contractions."""

from types import ModuleType

from torch import Tensor

from anystride.contraction import problem as contraction
from anystride.contraction.autograd import accumulate
from anystride.core import backends
from anystride.core.allocation import allocate
from anystride.core.layouts import Shape, layout_of
from anystride.core.operators import Results, Tensors
from anystride.pair.problem import BRANCH, MOVING, PROJECTION, Settings, triangle_labels, update_steps

_UNGATED = (None,) * (len(PROJECTION) - len(BRANCH))


def pair_bias(operands: Tensors, results: Results, settings: Settings) -> None:
    _kernels(settings).project((*operands, *_UNGATED), results[0].movedim(-3, -1), settings)


def pair_bias_backward(operands: Tensors, _: Results, incoming: Tensor, gradients: Tensors, settings: Settings) -> None:
    _clear(gradients[1:])
    _kernels(settings).project_backward(
        (*operands, *_UNGATED), None, incoming.movedim(-3, -1), (*gradients, *_UNGATED), settings
    )


def projection(operands: Tensors, results: Results, settings: Settings) -> None:
    _kernels(settings).project(operands, results[0], settings)


def projection_backward(
    operands: Tensors, _: Results, incoming: Tensor, gradients: Tensors, settings: Settings
) -> None:
    _clear([x for name, x in zip(PROJECTION, gradients, strict=True) if name not in MOVING])
    _kernels(settings).project_backward(operands, None, incoming, gradients, settings)


def update(operands: Tensors, results: Results, settings: Settings) -> None:
    result, ab, t = results
    steps, (a, b) = update_steps(operands, t), ab.tensor_split(2, -1)
    _kernels(settings).project(steps.entering, ab, settings)
    _contract((a, b, t), triangle_labels(t.ndim, settings.incoming), settings)
    _kernels(settings).project(steps.leaving, result, settings)


def update_backward(
    operands: Tensors, saved: Results, incoming: Tensor, gradients: Tensors, settings: Settings
) -> None:
    """x feeds both projections. The second to be differentiated adds to its gradient, so that only one exists."""
    ab, t = saved
    _clear(gradients[2:])
    steps, d_t = update_steps(operands, t), allocate(layout_of(t), t.device)
    wanted = update_steps(gradients, d_t)
    _kernels(settings).project_backward(steps.leaving, None, incoming, wanted.leaving, settings)
    if all(gradient is None for gradient in wanted.entering):
        return
    d_ab = allocate(layout_of(ab), ab.device)
    (a, b), (d_a, d_b) = ab.tensor_split(2, -1), d_ab.tensor_split(2, -1)
    of_a, of_b, of_t = triangle_labels(t.ndim, settings.incoming)
    _contract((d_t, b, d_a), (of_t, of_b, of_a), settings)
    _contract((d_t, a, d_b), (of_t, of_a, of_b), settings)
    _kernels(settings).project_backward(steps.entering, ab, d_ab, wanted.entering, settings, adds=True)


def _kernels(settings: Settings) -> ModuleType:
    return backends.kernels("pair", settings.backend)


def _contract(tensors: tuple[Tensor, Tensor, Tensor], labels: tuple[Shape, Shape, Shape], settings: Settings) -> None:
    out, options = tensors[2], {"precision": settings.precision} if settings.precision else {}
    step = contraction.Settings(*labels, tuple(out.shape), tuple(range(out.ndim)), 1, out.dtype, settings.backend)
    accumulate(tensors[:2], step, out, 0, **options)


def _clear(gradients: Tensors) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()
