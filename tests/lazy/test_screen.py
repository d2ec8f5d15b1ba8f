"""Nearest neighbours of wide points, most of which a matrix product excludes."""

import pytest
import torch

import anystride
from anystride import LazyTensor


def nearest(x, y, keep, screened=True, root=False):
    """Adding a parameter of 0 changes no bit, and leaves a formula that is not screened."""
    f = LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))
    f = f.sqrt() if root else f
    with anystride.trace() as launches:
        found = (f if screened else f + LazyTensor(x.new_zeros(1))).Kmin_argKmin(keep, 1)
    assert {launch.backend for launch in launches} == {"cpu"}
    return found


def assert_unchanged(x, y, keep, **options):
    found, expected = (nearest(x, y, keep, screened, **options) for screened in (True, False))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    return found


def with_extremes(x):
    x[torch.randint(len(x), (8,)), 3] = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, 2e19, -2e19, 1e19, 1e-42])
    return x


DRAWS = {
    "normal": lambda x: x,
    "far from the origin": lambda x: x + 100,
    "two clusters": lambda x: x + 100 * x[:, :1].sign(),
    "ties": lambda x: x.sign() * (torch.arange(x.shape[1]) < 5),
    "closer than bfloat16 tells": lambda x: 1 + x / 300,
    "closer than int16 tells": lambda x: 1 + x / 20_000,
    "along one axis": lambda x: torch.cat([x[:, :1].sign() * 60, x[:, 1:]], 1),
    "mostly zeros": lambda x: x * (x > 2),
    "tiny beside large": lambda x: x * torch.where(x[:, :1] > 0, 1e-23, 1e3),
    "of many lengths": lambda x: x * (5 * x[:, :1]).exp(),
    "squares that overflow": lambda x: x * 2e18,
    "squares that underflow": lambda x: x * 1e-21,
    "extremes": with_extremes,
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize(("keep", "root"), [(1, True), (5, False), (33, False)])
def test_the_screen_changes_no_bit(name, keep, root):
    x, y = DRAWS[name](torch.randn(3001, 33)).split([70, 2931])
    assert_unchanged(x, y, keep, root=root)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_against_the_formula(dtype, target):
    y = torch.randn(301, 1200, dtype=dtype).T
    values, indices = assert_unchanged(y[-70:], y, 2)
    expected = torch.cdist(y[-70:].double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist").square()
    torch.testing.assert_close(values, expected.topk(2, largest=False)[0].to(dtype))
    assert not values[:, 0].any() and torch.equal(indices[:, 0], torch.arange(1130, 1200))
