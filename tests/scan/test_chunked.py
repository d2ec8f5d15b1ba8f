"""The routes of long chunks: matrix products where a head has one decay, and Mamba's transposed forward."""

import math

import pytest
import torch

from anystride import scan
from anystride.core.operands import FLOATING
from anystride.scan.cpu import launches
from tests.scan.cases import along_time, draw, initial_name
from tests.scan.test_values import operands, run, subject

every = pytest.mark.parametrize("name", ["mamba", "mamba2", "delta rule"])


@pytest.fixture(autouse=True)
def _long(monkeypatch, fresh_plans):
    chosen, kernel = [], launches.kernel
    monkeypatch.setattr(launches, "kernel", lambda *options: chosen.append(options) or kernel(*options))
    yield
    assert {long for backward, _, elementwise, long in chosen if not (backward and elementwise)} == {True}


@every
@pytest.mark.parametrize("dtype", FLOATING)
def test_every_dtype(name, dtype):
    subject(name).verify(operands(name, 2, 101, 2, 21, 17, dtype=dtype), measure=False)


@every
def test_pieces_of_every_length(name):
    seq_idx = torch.tensor([1, 2, 15, 16, 17, 13, 64, 33, 49]).cumsum(0)
    seq_idx = (torch.arange(210)[:, None] >= seq_idx).sum(1)[None]
    subject(name, seq_idx=seq_idx.int()).verify(operands(name, 1, 210, 2, 16, 18), measure=False)


@every
def test_two_parts_give_what_one_run_gives(name):
    given = operands(name, 1, 100, 2, 40, 20)
    whole, (first, state) = run(name, given), run(name, along_time(name, given, slice(37)))
    second, state = run(name, along_time(name, given, slice(37, None)) | {initial_name(given): state})
    torch.testing.assert_close((torch.cat([first, second], 1 + (name == "mamba")), state), whole, rtol=1e-4, atol=1e-4)


@every
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_a_later_step_never_changes_an_earlier_result(name, poison):
    given = {key: x.detach() for key, x in operands(name, 1, 40, 2, 19, 17).items()}
    clean, axis = run(name, given)[0], 1 + (name == "mamba")
    for key, x in along_time(name, given, slice(21, None)).items():
        if x is not given[key]:
            x.fill_(poison)
    assert torch.equal(run(name, given)[0].narrow(axis, 0, 21), clean.narrow(axis, 0, 21))


@pytest.mark.parametrize(("name", "step"), [("mamba", "delta"), ("mamba2", "dt")])
def test_large_steps(name, step):
    given = operands(name, 1, 70, 2, 16, 16)
    given[step] = torch.where(torch.rand(given[step].shape) < 0.5, 500, given[step]).detach().requires_grad_()
    subject(name).verify(given, measure=False)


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


def test_padding_whose_keys_overflow_each_other():
    (q, k, v), beta = torch.rand(3, 1, 40, 1, 16) / 8, torch.ones(1, 40, 1)
    k[0, 3:6], beta[0, 3:6] = 1e19, 0
    kept = beta[0, :, 0].bool()

    def outcome(*tensors):
        q, k, v, beta = (x.clone().requires_grad_() for x in tensors)
        state = scan.chunk_gated_delta_rule(q, k, v, None, beta, output_final_state=True)[1]
        return state, *[x[:, beta[0, :, 0].bool()] for x in torch.autograd.grad(state.sin().sum(), (k, v, beta))]

    torch.testing.assert_close(outcome(q, k, v, beta), outcome(*[x[:, kept] for x in (q, k, v, beta)]))
