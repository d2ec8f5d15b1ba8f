"""Split-K: a sum that is cut into parts, each with a copy of the result. The copies are added in order."""

from torch import Tensor


def add_partials(result: Tensor, partials: Tensor, accumulate: bool = False) -> None:
    """result = Σ partials, over their first axis; or += if `accumulate`. The first partial result is overwritten."""
    # On a GPU each addition would be a launch. PyTorch's sum has a fixed order too, but allocates its result.
    total, *others = [partials.sum(0)] if partials.is_cuda else partials
    for other in others:
        total += other
    if accumulate:
        result += total
    else:
        result.copy_(total)
