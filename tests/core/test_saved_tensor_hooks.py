"""Second derivatives of the fused operators, under hooks on saved tensors."""

import pytest
import torch

from tests.product.operators import OPERATORS


@pytest.mark.parametrize("name", ["attention", "triangle_multiplicative_update"])
def test_second_derivatives_under_save_on_cpu(name):
    operands = OPERATORS[name].operands()
    varied = [x for x in operands if x.requires_grad]

    def second():
        first = torch.autograd.grad(OPERATORS[name].function(*operands).sin().sum(), varied, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), varied)

    with torch.autograd.graph.save_on_cpu():
        found = second()
    torch.testing.assert_close(found, second())
