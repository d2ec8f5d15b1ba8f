"""How large the terms of a sum are, which is what its rounding follows even if they cancel to nothing."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from anystride.testing.tensors import is_whole, normal
from anystride.testing.verify import magnitude

_STEP = 2.0**-30
"""Far above float64's rounding, and so small that the response to it is linear."""
_RUNS = 4


def sensitivities(
    evaluate: Callable[[Mapping[str, Tensor], Tensor], Mapping[str, Tensor]],
    operands: Mapping[str, Tensor],
    gradient: Tensor,
) -> dict[str, float]:
    """How far each result and gradient of a float64 formula moves, for each unit of relative error in its terms.

    This is Monte Carlo arithmetic. Disturbing the operands is not enough: with one key, the key's gradient is zero
    whatever they are. So all that backward reads is disturbed too. There that is the softmax's weight `p = 1`, which
    shows the size of the two terms of `p * (dp - p * dp)`. A gradient that no term reaches stays at zero.
    """
    exact = evaluate(operands, gradient)
    found = dict.fromkeys(exact, 0.0)
    disturb = partial(_disturbed, generator=torch.Generator().manual_seed(0))
    for _ in range(_RUNS):
        moved = {name: x if is_whole(x) else disturb(x).requires_grad_(x.requires_grad) for name, x in operands.items()}
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, disturb):
            again = evaluate(moved, disturb(gradient))
        for name, x in exact.items():
            found[name] = max(found[name], magnitude(again[name] - x) / _STEP)
    return found


def _disturbed(x: Tensor, generator: torch.Generator) -> Tensor:
    if x.dtype not in (torch.float64, torch.complex128):
        return x
    # Errors that all elements share, as that of a softmax's divisor, add up where independent ones average out.
    errors = (normal(x, generator) + normal(x.new_empty(()), generator)) / 2**0.5
    return x.detach() * (1 + _STEP * errors.to(x.device))
