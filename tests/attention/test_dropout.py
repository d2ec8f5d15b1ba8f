import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from anystride import scaled_dot_product_attention as attention
from anystride.attention import dropout
from tests.attention.cases import qkv


def weights(p, *shape):
    """What the kernel makes of uniform weights, scaled so that without dropout each is 1."""
    *rows, keys = shape
    return attention(torch.zeros(*rows, 1), torch.zeros(keys, 1), torch.eye(keys), dropout_p=p) * keys


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate_and_gain(p):
    found = weights(p, 4, 1000, 256)
    assert abs((found == 0).double().mean() - p) < 4 * math.sqrt(p * (1 - p) / found.numel())
    torch.testing.assert_close(found[found != 0].aminmax(), (torch.tensor(1 / (1 - p)),) * 2)


def test_neighbours_are_independent():
    signs = torch.stack([weights(0.5, 2, 4, 256, 512) - 1 for _ in range(2)]).double()
    for axis, size in enumerate(signs.shape):  # calls, batch, heads, queries, keys
        for lag in (lag for lag in (1, 2, 3, 8, 16, 64, 128) if lag < size):
            products = signs.narrow(axis, lag, size - lag) * signs.narrow(axis, 0, size - lag)
            assert products.mean().abs() < 4.5 / math.sqrt(products.numel()), (axis, lag)
    for axis in (-1, -2):  # Sums along rows and columns spread as a binomial's do.
        assert abs(signs.sum(axis).var() / signs.shape[axis] - 1) < 0.08


def test_row_keys_are_splitmix64():
    low, high = dropout.row_keys(torch.tensor(1234567), torch.tensor(1))
    assert (high.item() % 2**32) << 32 | low.item() % 2**32 == 6457827717110365317


def test_bits_follow_the_seed_and_not_the_threads(target):
    def draw(seed, threads):
        torch.manual_seed(seed)
        torch.set_num_threads(threads)
        return weights(0.5, 3, 200, 300) != 0

    assert torch.equal(draw(1, 1), draw(1, 3)) and not torch.equal(draw(1, 1), draw(2, 1))


def test_no_dropout_draws_nothing():
    operands, state = qkv(), torch.get_rng_state()
    attention(**operands)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_bits(reentrant):
    def gradients(wrap):
        torch.manual_seed(3)
        operands = list(qkv().values())
        wrap(lambda *x: attention(*x, dropout_p=0.5), *operands).square().sum().backward()
        return [x.grad for x in operands]

    plain = gradients(lambda f, *x: f(*x))
    assert all(map(torch.equal, plain, gradients(lambda f, *x: checkpoint(f, *x, use_reentrant=reentrant))))
