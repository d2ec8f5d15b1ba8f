"""Every scan against its recurrence in float64, forward and backward."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

import anystride
from anystride import scan
from anystride.core.operands import FLOATING
from anystride.testing.memory import allocations
from tests.scan.cases import SCANS, along_time, draw, initial_name, joined
from tests.testing.subjects import Subject

every = pytest.mark.parametrize("name", SCANS)
backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def subject(name, backend="cpu", pick=joined, **options):
    ours, oracle, _, usual = SCANS[name]
    return Subject(*[lambda f=f, **x: pick(*f(**x, **usual | options)) for f in (ours, oracle)], backend)


def operands(name, *sizes, dtype=torch.float32):
    return SCANS[name][2](*sizes, dtype)


def run(name, given, **options):
    return SCANS[name][0](**given, **SCANS[name][3] | options)


@every
@backends
@pytest.mark.parametrize("dtype", FLOATING)
def test_every_dtype(name, backend, dtype):
    subject(name, backend).verify(operands(name, 2, 70, 4, 5, 11, dtype=dtype), measure=False)


@every
def test_every_target(name, target):
    torch.set_num_threads(3)
    subject(name).verify(operands(name, 1, 67, 2, 35, 19), measure=False)


@every
@pytest.mark.parametrize("part", [0, 1], ids=["result", "final state"])
def test_every_layout(name, part, monkeypatch):
    monkeypatch.setattr(Subject, "verify", lambda *call, verify=Subject.verify: verify(*call, measure=False))
    given = operands(name, 2, 3, 2, 3, 4)
    given = {key: x.requires_grad_(not part or key not in ("z", "C", "D", "q")) for key, x in given.items()}
    subject(name, pick=lambda *results: results[part].float()).verify_layouts(given)


@every
def test_random_sizes_threads_and_missing_operands(name):
    rng = random.Random(0)
    for _ in range(12):
        torch.set_num_threads(rng.randint(1, 5))
        given = operands(name, *[round(2 ** rng.uniform(0, most)) for most in (1.5, 7.3, 2.5, 8, 6)])
        optional = ("bias", "D", "z", "delta_bias", "dt_bias", initial_name(given))
        given = {key: x for key, x in given.items() if key not in optional or rng.random() < 0.6}
        given = {key: x.requires_grad_(n == 0 or rng.random() < 0.7) for n, (key, x) in enumerate(given.items())}
        subject(name).verify(given, measure=False, may_cancel=True)


@every
@pytest.mark.parametrize(("heads", "rows"), [(1, 300), (6, 40), (3, 140)])
def test_gradients_that_threads_share_repeat_bit_for_bit(name, heads, rows):
    torch.set_num_threads(4)
    given = operands(name, 1, 70, heads, rows, 9)
    subject(name).verify(given, measure=False)
    first, second = (torch.autograd.grad(joined(*run(name, given)).sin().sum(), [*given.values()]) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


@every
@backends
def test_a_batch_with_numbered_sequences(name, backend):
    seq_idx = torch.tensor([[0, 1, 2, 1], [7, 7, 3, 3]]).repeat_interleave(torch.tensor([3, 61, 69, 2]), 1)
    subject(name, backend, seq_idx=seq_idx.int()).verify(operands(name, 2, 135, 2, 5, 4), measure=False)


@pytest.mark.parametrize("name", ["mamba2", "delta rule", "kda"])
@backends
@pytest.mark.parametrize("initial", [False, True])
def test_offsets_with_empty_sequences(name, backend, initial):
    given, offsets = operands(name, 1, 140, 2, 5, 4), torch.tensor([0, 0, 1, 64, 64, 70, 139, 140, 140])
    state = given.pop(key := initial_name(given))
    given |= draw(torch.float32, **{key: (8, *state.shape[1:])}) if initial else {}
    subject(name, backend, cu_seqlens=offsets).verify(given, measure=False)


@every
def test_two_parts_give_what_one_run_gives(name):
    given = operands(name, 2, 100, 2, 9, 6)
    whole, (first, state) = run(name, given), run(name, along_time(name, given, slice(37)))
    second, state = run(name, along_time(name, given, slice(37, None)) | {initial_name(given): state})
    assert_close(
        (torch.cat([first, second], 2 if name in ("convolution", "mamba") else 1), state), whole, rtol=0, atol=0
    )


@every
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@backends
def test_a_later_step_never_changes_an_earlier_result(name, poison, backend):
    given = {key: x.detach() for key, x in operands(name, 1, 40, 2, 9, 6).items()}
    clean = run(name, given, backend=backend)[0]
    for key, x in along_time(name, given, slice(20, None)).items():
        if x is not given[key]:
            x.fill_(poison)
    axis = 2 if name in ("convolution", "mamba") else 1
    found = run(name, given, backend=backend)[0]
    assert torch.equal(found.narrow(axis, 0, 20), clean.narrow(axis, 0, 20))
    assert poison == poison or found.narrow(axis, 20, 20).isnan().all()


@backends
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mamba", "delta", 500),
        ("mamba2", "dt", 500),
        ("delta rule", "g", -100),
        ("kda", "g", -100),
        ("kda", "g", -torch.inf),
    ],
)
def test_strong_decay(name, key, value, backend):
    given = operands(name, 1, 70, 2, 5, 4)
    given[key] = torch.where(torch.rand(given[key].shape) < 0.5, value, given[key]).detach().requires_grad_()
    subject(name, backend).verify(given, measure=False)


@every
@backends
@pytest.mark.parametrize("empty", range(4), ids=["batch", "length", "heads", "rows"])
def test_empty_operands(name, empty, backend):
    given = operands(name, *[0 if n == empty else size for n, size in enumerate((2, 5, 2, 3, 4))])
    result, final = run(name, given, backend=backend)
    assert not result.numel() and torch.equal(final, given[initial_name(given)])
    found = torch.autograd.grad(result.sum() + final.sum(), [*given.values()], materialize_grads=True)
    for key, gradient in zip(given, found, strict=True):
        assert (gradient == (key == initial_name(given))).all()


@backends
@pytest.mark.parametrize(("width", "dilation", "length"), [(1, 3, 9), (4, 3, 150), (70, 2, 300), (5, 40, 17)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_wide_and_dilated_windows(width, dilation, length, channels_last, backend):
    x = torch.randn(2, length, 5).mT if channels_last else torch.randn(2, 5, length)
    given = draw(torch.float32, x=x, weight=(5, width), initial_states=(2, 5, (width - 1) * dilation))
    for packing in ({}, {"seq_idx": (torch.arange(length) // (length - 4)).expand(2, -1)}):
        subject("convolution", backend, activation=None, dilation=dilation, **packing).verify(given, measure=False)
    assert scan.causal_conv1d_fn(x, given["weight"], backend=backend).stride() == x.stride()


@pytest.mark.parametrize(("B", "C"), [((2, 3, 4, 9), (2, 3, 4, 9)), ((6, 4), (2, 4, 9)), ((2, 4, 9), (2, 3, 4, 9))])
def test_mamba_with_grouped_and_constant_projections(B, C):
    given = operands("mamba", 2, 9, 3, 2, 4) | draw(torch.float32, B=B, C=C, delta=torch.rand(2, 6, 9))
    subject("mamba", delta_softplus=False).verify(given, measure=False)


@backends
def test_mamba2_with_limits_and_a_skip_for_each_channel(backend):
    given = operands("mamba2", 2, 9, 4, 11, 4) | draw(torch.float32, D=(4, 11))
    subject("mamba2", backend, dt_limit=(0.3, 1.1)).verify(given, measure=False)
    subject("mamba2", backend, dt_softplus=False).verify(given, measure=False)


def test_the_delta_rule_with_its_defaults():
    q, k, v = (torch.randn(1, 9, 2, 4, dtype=torch.float64) / 2 for _ in range(3))
    expected = SCANS["kda"][1](q, k, v, torch.zeros_like(q), torch.ones_like(q[..., 0]), scale=0.3)[0]
    for function in (scan.fused_recurrent_gated_delta_rule, scan.fused_recurrent_kda):
        assert_close(function(q, k, v, scale=0.3), (expected, None))


@pytest.mark.parametrize(
    ("name", "backend"), [*itertools.product(["convolution", "mamba", "mamba2"], ["cpu", "reference"])]
)
@pytest.mark.parametrize("trains", [False, True])
def test_updates_in_place_follow_the_scan_and_are_differentiable(name, backend, trains):
    given = {key: x.requires_grad_(trains) for key, x in operands(name, 2, 5, 2, 9, 4, dtype=torch.float64).items()}
    x, state, results = given, given[initial_name(given)].clone(), []
    for t in range(5):
        if name == "convolution":
            y = scan.causal_conv1d_update(x["x"][..., t], state, x["weight"], x["bias"], "silu", backend=backend)
        elif name == "mamba":
            u, delta, B, C, z = (x[key][..., t] for key in ("u", "delta", "B", "C", "z"))
            y = scan.selective_state_update(
                state, u, delta, x["A"], B, C, x["D"], z, x["delta_bias"], True, backend=backend
            )
        else:
            u, dt, B, C, z = (x[key][:, t] for key in ("x", "dt", "B", "C", "z"))
            dt, D, bias = (y[..., None].expand(*y.shape, 9) for y in (dt, x["D"], x["dt_bias"]))
            A = x["A"][:, None, None].expand(-1, 9, 4)
            y = scan.selective_state_update(state, u, dt, A, B, C, D, z, bias, True, backend=backend)
        results.append(y)
    found = joined(torch.stack(results, 1 if name == "mamba2" else 2), state)
    expected = joined(*SCANS[name][1](**given, **SCANS[name][3]))
    assert_close(found, expected)
    if trains:
        assert_close(*[torch.autograd.grad(y.sin().sum(), [*given.values()]) for y in (found, expected)])


@every
def test_second_derivatives_and_forward_mode(name):
    given = operands(name, 1, 3, 2, 2, 2, dtype=torch.float64)

    def function(*tensors):
        return run(name, dict(zip(given, tensors, strict=True)))

    assert torch.autograd.gradcheck(function, [*given.values()], check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, [*given.values()], check_fwd_over_rev=True, fast_mode=True)


@every
def test_memory_is_the_results_and_a_state_for_each_chunk(name):
    torch.set_num_threads(1)
    given = operands(name, 1, 640, 1, 32, 16)
    state, gradients = given[initial_name(given)].nbytes, sum(x.nbytes for x in given.values())
    with torch.no_grad(), allocations() as inference:
        result, _ = run(name, given)
    with allocations() as training, anystride.trace() as launches:
        torch.autograd.grad(run(name, given)[0], [*given.values()], result)
    assert inference.total <= result.nbytes + 11 * state
    assert training.total <= result.nbytes + 1.5 * gradients + 20 * state
    assert [(x.backend, x.copied) for x in launches] == [("cpu", 0)] * 2


@every
def test_the_public_checker_finds_nothing(name):
    given = operands(name, 2, 5, 2, 3, 4)
    anystride.testing.assert_layouts(lambda *x: run(name, dict(zip(given, x, strict=True)))[0], *given.values())


@every
@pytest.mark.parametrize("rows", [1, 3])
def test_a_state_with_no_columns(name, rows):
    given = operands(name, 2, 33, 1, rows, int(name == "convolution"))
    found, expected = (joined(*run(name, given, backend=backend)) for backend in ("cpu", "reference"))
    gradients = [
        torch.autograd.grad(x.sin().sum(), [*given.values()], materialize_grads=True) for x in (found, expected)
    ]
    assert_close((found, gradients[0]), (expected, gradients[1]))


@every
def test_hessians(name):
    given = {key: x.detach() for key, x in operands(name, 1, 3, 1, 2, 2, dtype=torch.float64).items()}
    key, x = next(iter(given.items()))
    ours, exact = (lambda x, f=f: joined(*f(**given | {key: x}, **SCANS[name][3])).sin().sum() for f in SCANS[name][:2])
    expected = torch.func.hessian(exact)(x)
    assert_close(torch.func.hessian(ours)(x), expected)
    assert_close(torch.func.jacrev(torch.func.jacrev(ours))(x), expected)


def test_updates_compile_whole(fresh_compiler):
    def step(window, state, x, A):
        x = scan.causal_conv1d_update(x, window, A)
        return scan.selective_state_update(state, x, x.cos(), A, A[:2], A[2:])

    x, A, start, found = torch.randn(2, 4), torch.randn(4, 3, requires_grad=True), torch.randn(2, 2, 4, 3), []
    for function in (step, torch.compile(step, backend="aot_eager", fullgraph=True)):
        states = [state.clone() for state in start]
        result = function(*states, x, A)
        found.append((result, states, torch.autograd.grad(result.sum(), A)))
    assert_close(*found)


def test_a_graph_traced_for_inference_keeps_no_states_and_can_still_be_differentiated():
    class Layer(torch.nn.Module):
        def forward(self, given):
            return run("delta rule", given)[0]

    given = operands("delta rule", 1, 130, 2, 5, 4)
    graph = torch.export.export(Layer(), ({key: x.detach() for key, x in given.items()},)).module()
    (call,) = [node for node in graph.graph.nodes if "recurrence" in str(node.target)]
    assert call.meta["val"][2].numel() == 0
    found, expected = (torch.autograd.grad(f(given).sin().sum(), [*given.values()]) for f in (graph, Layer()))
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softplus_keeps_its_digits(dtype):
    """One step from an empty state, with nothing but ones around it."""
    delta = torch.cat([torch.linspace(-6, 40, 4000, dtype=dtype), torch.tensor([-torch.inf, 1e30])])[None, :, None]
    ones = torch.ones_like(delta)
    found = scan.selective_scan_fn(ones, delta, -ones[0], ones[:, :1], ones[:, :1], delta_softplus=True)
    exact = torch.logaddexp(delta.double(), torch.zeros(())).to(dtype)
    assert_close(found, exact, rtol=6 * torch.finfo(dtype).eps, atol=0)
