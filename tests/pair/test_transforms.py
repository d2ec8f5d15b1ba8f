"""The operators under PyTorch's toolchain."""

from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacrev, jvp, vmap

import anystride
from anystride.pair.problem import PAIR_BIAS, UPDATE
from anystride.testing.verify import assert_close
from tests.pair import cases
from tests.testing.subjects import assert_opcheck

pytestmark = pytest.mark.usefixtures("fresh_compiler")
SMALL = {
    "bias": (
        lambda **x: sum(y.sin().sum() for y in cases.pair_bias(**x, inf=2.0, eps=0.1)),
        lambda **x: sum(y.sin().sum() for y in cases.pair_bias_formula(**x, inf=2.0, eps=0.1)),
        lambda n=3: (
            cases.pair_bias_operands(1, 2, 2, n, 2, 2, 2, 3, 2, torch.float64)
            | {"mask": torch.rand(1, n).double().requires_grad_()}
        ),
    ),
    "attention": (
        lambda **x: anystride.triangle_attention(**x).sin().sum(),
        lambda **x: cases.attention_formula(**x).sin().sum(),
        lambda n=3: cases.attention_operands(1, 2, 2, 2, n, 2, torch.float64),
    ),
    "update": (
        lambda **x: anystride.triangle_multiplicative_update(**x, eps=0.1).sin().sum(),
        lambda **x: cases.update_formula(**x, eps=0.1).sin().sum(),
        lambda n=3: cases.update_operands((), n, 3, 2, torch.float64),
    ),
}
each = pytest.mark.parametrize("name", SMALL)


def split(name):
    """Ours and the formula as functions of a dictionary of the differentiable operands, and that dictionary."""
    *functions, operands = SMALL[name]
    operands = operands()
    return *(lambda x, f=f: f(**operands | x) for f in functions), {
        n: x for n, x in operands.items() if x.requires_grad
    }


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@each
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_first_and_second_derivatives_in_both_modes(name, backend):
    ours, _, leaves = split(name)

    def function(*tensors):
        with anystride.use_backend(backend):
            return ours(dict(zip(leaves, tensors, strict=True)))

    assert gradcheck(function, tuple(leaves.values()), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, tuple(leaves.values()), check_fwd_over_rev=True, fast_mode=True)


@each
def test_torch_func(name):
    ours, formula, leaves = split(name)
    leaves = {n: x.detach() for n, x in leaves.items()}
    tangents = {n: torch.randn_like(x) for n, x in leaves.items()}
    batched = {n: torch.stack([x, x * 0.5, -x], 1) for n, x in leaves.items()}
    with anystride.trace() as launches:
        same(grad(ours)(leaves), grad(formula)(leaves))
        same(vmap(grad(ours), 1)(batched), vmap(grad(formula), 1)(batched))
    assert {launch.backend for launch in launches} == {"cpu"}
    same(jvp(ours, (leaves,), (tangents,)), jvp(formula, (leaves,), (tangents,)))

    def bent(f):
        return grad(lambda x: sum((grad(f)(x)[n] * tangents[n]).sum() for n in x))(leaves)

    same(jvp(grad(ours), (leaves,), (tangents,))[1], bent(ours))
    same(bent(ours), jvp(grad(formula), (leaves,), (tangents,))[1])
    same(jacrev(jacrev(ours))(leaves), jacrev(jacrev(formula))(leaves))


@each
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling(name, dynamic):
    ours, _, make = SMALL[name]
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for size in (4, 5)[: 1 + dynamic]:
        operands = make(size)
        leaves = [x for x in operands.values() if x.requires_grad]
        same(*(torch.autograd.grad(f(**operands), leaves) for f in (compiled, ours)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["pair_bias", "triangle_update"])
def test_opcheck(name, backend):
    given, names = (cases.pair_bias_operands(), PAIR_BIAS) if name == "pair_bias" else (cases.update_operands(), UPDATE)
    tensors, settings = [given[n] for n in names], (0.1, torch.float32, backend, True, True, "")
    forward, backward = (getattr(torch.ops.anystride, name + suffix).default for suffix in ("", "_backward"))
    assert_opcheck(forward, (*tensors, *settings), backend)
    results = forward(*tensors, *settings)
    result, *saved = (x.detach() for x in (results if isinstance(results, tuple) else [results]))
    arguments = *tensors, *saved, torch.randn_like(result), *settings, [x.requires_grad for x in tensors]
    assert_opcheck(backward, arguments, backend)


@each
def test_meta_tensors_and_inference_mode(name):
    ours, formula, make = SMALL[name]
    assert ours(**{n: x.to("meta") for n, x in make().items()}).is_meta
    with torch.inference_mode():
        operands = make()
        assert_close(ours(**operands), formula(**operands), 1e-10)


def test_samples_that_share_their_weights_take_one_call():
    xs, (w_in, w_out), keep = torch.randn(5, 3, 5, 4), torch.randn(2, 4, 4), torch.rand(5, 5)
    weights = {"p_in_weight": w_in, "g_in_weight": -w_in, "p_out_weight": w_out[:, :2], "g_out_weight": w_out}

    def loss(x):
        return anystride.triangle_multiplicative_update(x, "incoming", keep, **weights).sin().sum()

    with anystride.trace() as launches:
        found = vmap(grad(loss), 1)(xs)
    assert [x.op for x in launches if x.op != "contraction"] == ["triangle_update", "triangle_update_backward"]
    torch.testing.assert_close(found, torch.stack([grad(loss)(x) for x in xs.unbind(1)]))


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("own", [("x",), ("p_in_weight", "norm_out_bias"), ("x", "mask", "g_out_weight")])
def test_samples_with_weights_or_weight_gradients_of_their_own_take_one_call(own, backend):
    samples = [cases.update_operands((), 4, dtype=torch.float64) for _ in range(3)]
    operands = {
        n: (torch.stack([y[n] for y in samples], -1) if n in own else x).detach() for n, x in samples[0].items()
    }
    mask, axes = operands.pop("mask"), {name: -1 if name in own else None for name in samples[0]}

    def gradients(update):
        of_one = grad(lambda x, mask: update(**x, mask=mask).sin().sum())
        return vmap(of_one, ({name: axes[name] for name in operands}, axes["mask"]))(operands, mask)

    with anystride.use_backend(backend), anystride.trace() as launches:
        found = gradients(anystride.triangle_multiplicative_update)
    calls = [(x.op, x.backend) for x in launches if x.op != "contraction"]
    assert calls == [("triangle_update", backend), ("triangle_update_backward", backend)]
    torch.testing.assert_close(found, gradients(cases.update_formula))


@pytest.mark.parametrize("sizes", [(2, 3), (0, 2), (1, 1)])
@pytest.mark.parametrize("weights_outside", [True, False])
def test_an_ensemble_over_a_batch_and_its_second_derivatives(weights_outside, sizes):
    operands = {name: x.detach() for name, x in cases.pair_bias_operands(B=1, dtype=torch.float64).items()}
    weights, zs = (
        torch.randn(n, *operands[name].shape).double() for n, name in zip(sizes, ("w_proj_z", "z"), strict=True)
    )

    def derivatives(function):
        def loss(weight, z):
            return function(**operands | {"w_proj_z": weight, "z": z, "inf": 30.0})[1].sin().sum()

        inner, outer = ((None, 0), (0, None)) if weights_outside else ((0, None), (None, 0))
        varied = [x.clone().requires_grad_() for x in (weights, zs)]
        first = vmap(vmap(grad(loss, (0, 1)), inner), outer)(*varied)
        return *first, *torch.autograd.grad(sum(x.square().sum() for x in first), varied)

    torch.testing.assert_close(derivatives(cases.pair_bias), derivatives(cases.pair_bias_formula))


def test_many_samples_of_wide_weights_on_two_threads():
    torch.set_num_threads(2)
    operands = {name: x.detach() for name, x in cases.update_operands((5,), 6, 600, 300).items() if name != "mask"}
    xs = operands.pop("x")

    def gradients(update):
        return vmap(grad(lambda w, x: update(x, **w).sin().sum()), (None, 0))(operands, xs)

    found, expected = gradients(anystride.triangle_multiplicative_update), gradients(cases.update_formula)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_jacobian_by_x_alone():
    operands = {name: x.detach() for name, x in cases.update_operands((), 3, dtype=torch.float64).items()}
    x = operands.pop("x")
    updates = anystride.triangle_multiplicative_update, cases.update_formula
    torch.testing.assert_close(*[jacrev(partial(update, **operands))(x) for update in updates])
