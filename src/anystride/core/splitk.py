"""Split-K: a sum that is cut into parts, each with a copy of the result. The copies are added in order."""

from torch import Tensor


def add_partials(result: Tensor, partials: Tensor, accumulate: bool = False) -> None:
    """result = Σ partials, over their first axis; or += if `accumulate`. The first partial result is overwritten."""
    total, *others = partials
    for other in others:
        total += other
    if accumulate:
        result += total
    else:
        result.copy_(total)
