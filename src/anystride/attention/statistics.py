"""What follows from each row's statistics, which are its greatest score and its sum of exponentials.

Only the sum is differentiable. The greatest score is a constant shift, as it is in softmax.
"""

import math

import torch
from torch import Tensor


def log_sum_exp(statistics: Tensor) -> Tensor:
    """An empty row gives -inf, and takes no gradient."""
    row_max, row_sum = statistics.unbind(-1)
    empty = row_sum == 0
    return (row_max.detach() + row_sum.masked_fill(empty, 1).log()).masked_fill(empty, -math.inf)


def greatest_scores(statistics: Tensor) -> Tensor:
    row_max, row_sum = statistics.detach().unbind(-1)
    return row_max.masked_fill(row_sum == 0, -math.inf)


def fill_from_sinks(statistics: Tensor, sinks: Tensor) -> None:
    """For rows that see no key."""
    statistics[..., :1], statistics[..., 1:] = sinks, sinks != -math.inf


def fill_sink_gradient(
    gradient: Tensor, sinks: Tensor, statistics: Tensor, grad_statistics: Tensor | None, delta: Tensor
) -> None:
    """`delta` is each row's Σ grad_result · result / row_sum. A sink is a score whose value is zero."""
    row_max, row_sum = statistics[..., :1], statistics[..., 1:]
    terms = (sinks - row_max).exp_().mul_(-delta if grad_statistics is None else grad_statistics[..., 1:] - delta)
    gradient.copy_(torch.where(row_sum == 0, 0, terms).sum_to_size(gradient.shape))
