"""Long sums are carried. The interpreter cannot take millions of terms, so these start with a 1, beside which each
later tile's share would be rounded away."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged

import anystride
from anystride import Vi, Vj, einsum, ragged
from anystride import scaled_dot_product_attention as attention
from anystride.gpu import machine

SMALL = 2.0**-25  # a quarter of the last place of 1


@pytest.fixture(autouse=True)
def _one_program_takes_each_sum(monkeypatch, device, fresh_plans):
    shared_bytes, _, *others = machine._properties(device)
    monkeypatch.setattr(machine, "_properties", lambda _: (shared_bytes, 0, *others))
    monkeypatch.setattr(machine, "_CHAIN", 16)


def terms(step, columns=1, steps=48):
    """A 1, and then one small term in each later tile."""
    x = torch.zeros(steps * step, columns)
    x[::step] = SMALL
    x[0] = 1
    return x


def gradient(function, x, grad_output):
    result = function(x.requires_grad_())
    return torch.autograd.grad(result, x, grad_output.view(result.shape))[0]


def pair_bias_gradient(grad_output):
    x = torch.zeros(len(grad_output), 1, 1, 1)
    weights = {"p_in_weight": torch.zeros(2, 1), "g_in_weight": torch.zeros(2, 1), "g_out_weight": torch.zeros(1, 1)}

    def update(bias):
        return anystride.triangle_multiplicative_update(x, p_out_weight=torch.zeros(1, 1), p_out_bias=bias, **weights)

    return 2 * gradient(update, torch.zeros(1), grad_output)


def softmax_of(x):
    return ragged.softmax(nested_tensor_from_jagged(x, torch.tensor([0, len(x)])), 1).values()


def signs(count):
    return torch.tensor([1.0, -1.0]).repeat(count // 2)[:, None]


def two_keys(x, key, bias=None):
    return 2 * attention(torch.ones_like(x), key, signs(2), bias)


# The length of a tile, and a function that sums `terms`.
SUMS = {
    "streamed": (512, lambda x: einsum("ij->j", x)),
    "product": (16, lambda x: einsum("ki,kj->ij", x.repeat(1, 8), torch.ones(8, 2 * len(x))[:, ::2].T)),
    "complex": (512, lambda x: einsum("ij->j", x * 1j).imag),
    "attention": (32, lambda x: len(x) * attention(torch.zeros(1, 1), torch.zeros_like(x), x)),
    "attention's row sum": (32, lambda x: 1 / attention(torch.ones(1, 1), x.log(), torch.eye(len(x), 1))),
    "query's gradient": (
        32,
        lambda x: len(x) * gradient(lambda q: attention(q, x, signs(len(x))), torch.zeros(1, 1), torch.ones(1)),
    ),
    "key's gradient": (32, lambda x: gradient(lambda k: two_keys(x, k), torch.zeros(2, 1), x)[0]),
    "value's gradient": (32, lambda x: gradient(lambda v: attention(x, v.detach(), v), torch.ones(1, 1), x)),
    "bias's gradient": (32, lambda x: gradient(lambda b: two_keys(x, torch.zeros(2, 1), b), torch.zeros(2), x)[0]),
    "pair parameter": (32, pair_bias_gradient),
    "ragged depth": (
        16,
        lambda x: ragged.grouped_mm(x.repeat(1, 8).T, torch.ones(len(x), 8), offs=torch.tensor([len(x)])),
    ),
    "weight shared by components": (
        1,
        lambda x: gradient(
            lambda w: ragged.matmul(nested_tensor_from_jagged(x, torch.arange(len(x) + 1)), w).values(),
            torch.ones(1, 1),
            torch.ones(len(x)),
        ),
    ),
    "ragged softmax": (1024, lambda x: 1 / softmax_of(x.log().repeat(1, 2))[0]),
    "lazy sum": (128, lambda x: (Vi(torch.ones(16, 1)) * Vj(x)).sum(1)),
    "lazy product": (32, lambda x: (Vi(torch.zeros(16, 1)) * Vj(x)).exp() @ x.repeat(1, 8)),
    "lazy logsumexp": (128, lambda x: (Vi(torch.zeros(16, 1)) + Vj(x.log())).logsumexp(1).exp()),
}


@pytest.mark.parametrize("name", SUMS)
def test_small_terms_after_a_large_one(name):
    step, total = SUMS[name]
    with anystride.use_backend("triton"), anystride.trace() as launches:
        found = total(terms(step))
    assert {launch.backend for launch in launches} == {"triton"}
    torch.testing.assert_close(found.double() - 1, torch.full_like(found.double(), 47 * SMALL), rtol=0.3, atol=0)
