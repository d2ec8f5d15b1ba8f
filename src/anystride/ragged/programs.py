"""Planning a ragged product on either back end."""

from collections.abc import Sequence

import torch

from anystride.core.layouts import Shape, dense
from anystride.core.plan import Buffer, Buffers, Plan
from anystride.ragged.backend import backend_named
from anystride.ragged.geometry import Term
from anystride.ragged.problem import OPERANDS, Settings, present
from anystride.runtime import Program


def plan_product(
    plan: Plan,
    terms: Sequence[Term],
    shape: Shape,
    dtype: torch.dtype,
    backend: str,
    order: Shape | None = None,
    padding: float | None = None,
) -> Buffer:
    """The terms are the three operands, and the result, which is allocated here."""
    result = plan.empty(dense(shape, dtype, order))
    backend_named(backend).product(plan, present(terms, result), padding)
    plan.record("ragged_product", backend, OPERANDS, tuple([term.tensor for term in terms[: len(OPERANDS)]]))
    return result


def _plan(plan: Plan, tensors: Buffers, settings: Settings) -> Buffer:
    terms = settings.terms(tensors)
    return plan_product(plan, terms, settings.shape, settings.dtype, settings.backend, settings.order, settings.padding)


RUN_TIME = ("shape", "padding")
forward = Program(_plan, RUN_TIME, OPERANDS)
