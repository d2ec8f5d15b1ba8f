"""The layers of structure models need no Triton kernel of their own: they are composed of the families'."""

import pytest
import torch

import anystride
from anystride.folding import blocks
from anystride.folding.layers import Linear, Norm


def transition(z, mask, norm, weights):
    return blocks.transition(z, norm, *weights[:3])


def triangle_attention(z, mask, norm, weights):
    heads = blocks.Heads(2, *map(Linear, weights[:5]))
    return blocks.triangle_attention(z, mask, norm, Linear(weights[5, :2]), heads, 1e9)


def weighted_average(z, mask, norm, weights):
    return blocks.weighted_average(z, z[..., :2].movedim(-1, -3), norm, *map(Linear, weights[:3]))


@pytest.mark.parametrize("layer", [transition, triangle_attention, weighted_average])
def test_a_layer_agrees_with_its_formulas_in_float64(layer):
    drawn = [torch.randn(shape) for shape in ((1, 5, 5, 6), (6,), (6,), (6, 6, 6), (1, 5, 5, 6))]
    mask, found = torch.ones(1, 5, 5).tril(2), []
    for backend, dtype in (("triton", torch.float32), ("reference", torch.float64)):
        z, scale, shift, weights, grad_output = (x.to(dtype).requires_grad_() for x in drawn)
        with anystride.use_backend(backend), anystride.trace() as launches:
            result = layer(z.transpose(1, 2), mask.to(dtype), Norm(scale, shift, 1e-5), weights / 2)
            found.append((result, *torch.autograd.grad(result, (z, scale, shift, weights), grad_output)))
        assert {launch.backend for launch in launches} == {backend}
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, check_dtype=False)
