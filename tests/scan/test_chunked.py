"""Backward as matrix products, which needs one decay for each head and a state of some size."""

import math

import pytest
import torch

from anystride.core.operands import FLOATING
from anystride.scan.cpu import launches
from tests.scan.cases import draw
from tests.scan.test_values import operands, run, subject

both = pytest.mark.parametrize("name", ["mamba2", "delta rule"])


@pytest.fixture(autouse=True)
def _in_products(monkeypatch, fresh_plans):
    chosen, kernel = [], launches.kernel
    monkeypatch.setattr(launches, "kernel", lambda *options: chosen.append(options) or kernel(*options))
    yield
    assert {in_products for backward, *_, in_products in chosen if backward} == {True}


@both
@pytest.mark.parametrize("dtype", FLOATING)
def test_every_dtype(name, dtype):
    subject(name).verify(operands(name, 2, 101, 2, 21, 17, dtype=dtype), measure=False)


@both
def test_pieces_of_every_length(name):
    seq_idx = torch.tensor([1, 2, 15, 16, 17, 13, 64, 33, 49]).cumsum(0)
    seq_idx = (torch.arange(210)[:, None] >= seq_idx).sum(1)[None]
    subject(name, seq_idx=seq_idx.int()).verify(operands(name, 1, 210, 2, 16, 18), measure=False)


@pytest.mark.parametrize("strong", [-100.0, -1e30, -math.inf])
def test_weak_decay_between_strong_ones_keeps_its_digits(strong):
    g = (-0.01 * torch.rand(1, 70, 2)).index_fill(1, torch.tensor([0, 1, 2, 30, 31, 65]), strong)
    subject("delta rule").verify(operands("delta rule", 1, 70, 2, 16, 16) | draw(torch.float32, g=g), measure=False)


@pytest.mark.parametrize(
    ("name", "poisoned", "watched"),
    [("mamba2", "x", "x"), ("mamba2", "B", "C"), ("delta rule", "v", "v"), ("delta rule", "v", "q")],
)
def test_a_later_nan_changes_no_earlier_gradient(name, poisoned, watched):
    given, found = {key: x.detach() for key, x in operands(name, 1, 40, 2, 16, 16).items() if key != "z"}, []
    for poison in (1.0, math.nan):
        changed = given | {poisoned: given[poisoned].index_fill(1, torch.tensor([25]), poison)}
        x = changed[watched].requires_grad_()
        found.append(torch.autograd.grad(run(name, changed)[0][:, :25].sin().sum(), x)[0][:, :25])
    torch.testing.assert_close(*found)
