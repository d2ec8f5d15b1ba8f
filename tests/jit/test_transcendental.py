import math

import pytest
import torch

from anystride import Vi

INF, NAN = math.inf, math.nan
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 2, -3, INF, -INF, NAN, 1e-42, 1e-310, 88.7, 88.8, 709.7, 709.8, 1e22, -3e38]
UNARY = ["exp", "log", "sin", "cos", "asin", "acos", "atan", "tanh", "sigmoid", "erf", "sqrt", "floor", "round", "abs"]
types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def samples(dtype):
    """Every magnitude, the range where most functions bend, and the neighbours of multiples of π/2."""
    reach = math.log(torch.finfo(dtype).max)
    uniform = torch.rand(4, 20_000, dtype=torch.float64) * 2 - 1
    parts = (uniform[0] * reach).exp() * uniform[1].sign(), uniform[1] * reach, uniform[2] * 7, uniform[3]
    turns = torch.arange(-700_000, 700_000, 97, dtype=torch.float64) * (math.pi / 2)
    return torch.cat([*parts, turns, torch.tensor(SPECIAL, dtype=torch.float64)]).to(dtype)


def assert_within_ulps(found, exact, ulps):
    limits = torch.finfo(found.dtype)
    torch.testing.assert_close(
        found, exact.to(found.dtype), rtol=ulps * limits.eps, atol=4 * limits.tiny, equal_nan=True
    )


@types
@pytest.mark.parametrize("name", UNARY)
def test_the_whole_range(name, dtype):
    x = samples(dtype)
    assert_within_ulps(getattr(Vi(x[:, None]), name)().dense()[:, 0], getattr(torch, name)(x.double()), 4)


@types
@pytest.mark.parametrize("name", ["atan2", "pow"])
def test_functions_of_two(name, dtype):
    special = torch.tensor(SPECIAL, dtype=torch.float64).to(dtype)
    x, y = torch.cat(
        [torch.cartesian_prod(special, special), torch.stack([samples(dtype), samples(dtype).roll(20_000)], 1)]
    ).T
    assert_within_ulps(
        getattr(torch, name)(Vi(x[:, None]), Vi(y[:, None])).dense()[:, 0],
        getattr(torch, name)(x.double(), y.double()),
        4,
    )


@types
def test_every_target(target, dtype):
    x = samples(dtype)[::7]
    functions = [getattr(torch, name) for name in ("exp", "log", "sin", "atan", "erf", "floor")]
    found = torch.cat([f(Vi(x[:, None])) for f in functions], -1).dense()[:, 0]
    assert_within_ulps(found, torch.stack([f(x.double()) for f in functions], 1), 4)
