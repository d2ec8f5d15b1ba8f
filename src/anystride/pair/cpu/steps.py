"""Each operator as a sequence of projections and contractions."""

from torch import Tensor

from anystride.contraction import problem as contraction
from anystride.contraction.autograd import accumulate
from anystride.core.allocation import allocate
from anystride.core.layouts import Shape, layout_of
from anystride.core.operators import Results, Tensors
from anystride.pair.cpu.launches import project, project_backward
from anystride.pair.problem import BRANCH, PROJECTION, Settings, triangle_labels, update_steps

_UNGATED = (None,) * (len(PROJECTION) - len(BRANCH))


def pair_bias(operands: Tensors, results: Results, settings: Settings) -> None:
    project((*operands, *_UNGATED), results[0].movedim(-3, -1), settings)


def pair_bias_backward(operands: Tensors, _: Results, incoming: Tensor, gradients: Tensors, settings: Settings) -> None:
    _clear(gradients[1:])
    project_backward((*operands, *_UNGATED), None, incoming.movedim(-3, -1), (*gradients, *_UNGATED), settings)


def update(operands: Tensors, results: Results, settings: Settings) -> None:
    result, ab, t = results
    steps, (a, b) = update_steps(operands, t), ab.tensor_split(2, -1)
    project(steps.entering, ab, settings)
    _contract((a, b, t), triangle_labels(t.ndim, settings.incoming))
    project(steps.leaving, result, settings)


def update_backward(
    operands: Tensors, saved: Results, incoming: Tensor, gradients: Tensors, settings: Settings
) -> None:
    """x feeds both projections. The second to be differentiated adds to its gradient, so that only one exists."""
    ab, t = saved
    _clear(gradients[2:])
    steps, d_t = update_steps(operands, t), allocate(layout_of(t))
    wanted = update_steps(gradients, d_t)
    project_backward(steps.leaving, None, incoming, wanted.leaving, settings)
    if all(gradient is None for gradient in wanted.entering):
        return
    d_ab = allocate(layout_of(ab))
    (a, b), (d_a, d_b) = ab.tensor_split(2, -1), d_ab.tensor_split(2, -1)
    of_a, of_b, of_t = triangle_labels(t.ndim, settings.incoming)
    _contract((d_t, b, d_a), (of_t, of_b, of_a))
    _contract((d_t, a, d_b), (of_t, of_a, of_b))
    project_backward(steps.entering, ab, d_ab, wanted.entering, settings, adds=True)


def _contract(tensors: tuple[Tensor, Tensor, Tensor], labels: tuple[Shape, Shape, Shape]) -> None:
    out = tensors[2]
    settings = contraction.Settings(*labels, tuple(out.shape), tuple(range(out.ndim)), 1, out.dtype, "cpu")
    accumulate(tensors[:2], settings, out, 0)


def _clear(gradients: Tensors) -> None:
    for gradient in gradients:
        if gradient is not None:
            gradient.zero_()
