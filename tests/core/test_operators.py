"""What the operators' rules for derivatives share."""

import pytest
import torch
from torch.autograd import forward_ad

from anystride.core.operators import push_forward
from anystride.testing.memory import allocations

LAYOUTS = {
    "contiguous": lambda: torch.randn(200, 300, dtype=torch.float64),
    "transposed": lambda: torch.randn(300, 200, dtype=torch.float64).T,
    "stepped": lambda: torch.randn(200, 600, dtype=torch.float64)[:, 1::2],
    "expanded": lambda: torch.randn(300, dtype=torch.float64).expand(200, 300),
    "overlapping": lambda: torch.randn(499, dtype=torch.float64).unfold(0, 300, 1),
}


@pytest.mark.parametrize("of_tangent", LAYOUTS)
@pytest.mark.parametrize("of_operand", LAYOUTS)
def test_pushing_forward_copies_nothing_that_can_be_a_dual_tensor(of_operand, of_tangent):
    x, tangent = LAYOUTS[of_operand](), LAYOUTS[of_tangent]()
    with forward_ad.dual_level(), allocations() as measured:
        (found,) = push_forward(lambda given: [given[0].sum(0) ** 2], [x], [tangent])
    torch.testing.assert_close(found, 2 * x.sum(0) * tangent.sum(0))
    if of_operand == of_tangent and of_operand not in ("expanded", "overlapping"):
        assert measured.peak < x.nbytes / 10
