"""The operator under PyTorch's toolchain."""

import functools
import itertools

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.bias import causal_lower_right

import anystride
from anystride import scaled_dot_product_attention as attention
from anystride.testing.verify import assert_close
from tests.attention.cases import formula, qkv, randn
from tests.testing.layouts import LAYOUTS
from tests.testing.subjects import assert_opcheck

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
OPTIONS = {"softcap": 1.5, "window": (2, 1), "enable_gqa": True}
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def small(dtype=torch.float64):
    tensors = qkv((4,), 3, 4, 2, 3, dtype, key_batch=(2,)).values()
    return *tensors, randn(3, 4, dtype=dtype), randn(4, 1, 4, dtype=dtype)


def positional(function, **options):
    return lambda query, key, value, mask, bias: function(query, key, value, mask, bias=bias, **options)


def with_gradients(function, *tensors):
    result = function(*tensors)
    weights = torch.arange(result.numel(), dtype=result.dtype).view(result.shape).sin()
    return result, *torch.autograd.grad(result, [x for x in tensors if x.requires_grad], weights)


@both
@pytest.mark.parametrize("layout", ["contiguous", "outer axes exchanged", "axes reversed", "stepped"])
def test_opcheck(backend, layout):
    tensors = [x if (y := LAYOUTS[layout](x)) is None else y.requires_grad_() for x in small(torch.float32)]
    tensors.append(torch.tensor(7))
    settings = None, 2.0, 2, None, 0.25, torch.float32, backend, None, True, "", "", [], False
    forward, backward = torch.ops.anystride.attention.default, torch.ops.anystride.attention_backward.default
    assert_opcheck(forward, (*tensors, *settings), backend)
    result, statistics = (x.detach() for x in forward(*tensors, *settings))
    arguments = *tensors, result, statistics, randn(*result.shape), *settings, [True, True, False, True, True, False]
    assert_opcheck(backward, arguments, backend)


@both
@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
def test_first_and_second_derivatives_in_both_modes(backend, dropout_p):
    def function(*tensors):
        torch.manual_seed(1)
        return positional(attention, backend=backend, dropout_p=dropout_p, **OPTIONS)(*tensors)

    batched = not dropout_p  # PyTorch's check of batched derivatives refuses any random function
    assert gradcheck(function, small(), check_forward_ad=True, check_batched_grad=batched)
    assert gradgradcheck(function, small(), check_fwd_over_rev=True, check_batched_grad=batched)


@pytest.mark.parametrize(
    "modes", [*itertools.product((jacfwd, jacrev), repeat=2), (jacrev, jacfwd, jacrev), (jacrev,) * 3]
)
def test_nested_jacobians(modes):
    def derivative(attend):
        def loss(x):
            return (
                attend(x, x.cos(), x * x, torch.tensor([[True], [False], [True]]), bias=x[:, 0], softcap=2.0)
                .sin()
                .sum()
            )

        return functools.reduce(lambda f, mode: mode(f), modes, loss)(x)

    x = torch.randn(3, 2, dtype=torch.float64)
    torch.testing.assert_close(derivative(attention), derivative(formula))


def test_the_trace_shows_the_slow_routes():
    query, key, value = qkv().values()
    with anystride.trace() as launches:
        (gradient,) = torch.autograd.grad(attention(query, key, value).square().sum(), query, create_graph=True)
        gradient.sum().backward()
        with forward_ad.dual_level():
            attention(forward_ad.make_dual(query, query), key, value)
    assert [(launch.op, launch.backend) for launch in launches] == [
        ("attention", "cpu"),
        ("attention_backward", "cpu"),
        ("attention_double_backward", "reference"),
        ("attention_backward", "cpu"),
        ("attention", "cpu"),
        ("attention_tangent", "reference"),
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_jvp(dtype):
    primals, tangents = small(dtype), small(dtype)
    found = jvp(positional(attention, **OPTIONS), primals, tangents)
    expected = jvp(positional(formula, **OPTIONS), *(tuple(x.double() for x in xs) for xs in (primals, tangents)))
    for ours, exact in zip(found, expected, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, exact, 10 * torch.finfo(dtype).eps)


@both
@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0, 0), (None, 1, None, None, None), (None, None, None, 2, None), (3, None, 0, None, 1)]
)
def test_vmap_of_values_and_gradients(backend, axes):
    tensors = [
        x if axis is None else torch.stack([torch.randn_like(x) for _ in range(5)], axis)
        for x, axis in zip(small(), axes, strict=True)
    ]

    def run(function):
        per_sample = grad(lambda *x: function(*x).sin().sum(), argnums=(0, 1, 2, 3, 4))
        return vmap(function, axes)(*tensors), vmap(per_sample, axes)(*tensors)

    with anystride.trace() as launches:
        found = run(positional(attention, backend=backend, **OPTIONS))
    torch.testing.assert_close(found, run(positional(formula, **OPTIONS)))
    assert [launch.backend for launch in launches] == [backend] * 3


@both
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_vmap_with_dropout(backend, batch):
    query, key, value = (x.detach() for x in qkv(batch).values())

    def attend(query):
        result, pull = torch.func.vjp(lambda v: attention(query, key, v, dropout_p=0.5, backend=backend), value)
        # The result is linear in the values, so these two agree only if backward drew forward's bits.
        return result, result.sum() - (pull(torch.ones_like(result))[0] * value).sum()

    torch.manual_seed(5)
    alone, _ = attend(query)
    torch.manual_seed(5)
    nested = vmap(vmap(attend, randomness="same"), randomness="same")
    same, gap = nested(query.expand(2, 3, *query.shape))
    torch.testing.assert_close(same, alone.expand_as(same))
    mixed, other_gap = vmap(vmap(attend, randomness="same"), randomness="different")(query.expand(2, 3, *query.shape))
    assert torch.equal(mixed[0, 0], mixed[0, 1]) and not torch.equal(mixed[0, 0], mixed[1, 0])
    assert max(gap.abs().max(), other_gap.abs().max()) < 1e-3


@pytest.mark.parametrize("layout", ["transposed", "stepped", "expanded last axis", "channels last"])
def test_the_founding_case_compiled(layout):
    """A mask whose last stride is not 1, needing a gradient, stays in the fused kernel."""
    query, key, value = (LAYOUTS["outer axes exchanged"](x).requires_grad_() for x in qkv().values())
    mask = LAYOUTS[layout](torch.randn(1, 3, 21, 43)).requires_grad_()

    def layer(attend, query, key, value, mask):
        return attend(query * 2, key, value, mask).transpose(1, 2).flatten(2).tanh()

    with anystride.trace() as launches:
        compiled = torch.compile(functools.partial(layer, attention), fullgraph=True)
        found = with_gradients(compiled, query, key, value, mask)
    expected = with_gradients(functools.partial(layer, formula), *(x.double() for x in (query, key, value, mask)))
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours, exact, 1e-5)
    assert [(launch.backend, launch.copied) for launch in launches] == [("cpu", 0)] * 2
    assert launches[0].layouts["mask"].strides[1:] == mask.stride()[1:]


def test_one_graph_serves_all_sizes():
    function = positional(attention, is_causal=True, scale=0.4, **OPTIONS)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, queries, keys in (("default", 21, 43), ("fail_on_recompile", 50, 17)):
        query, key, value = qkv((2, 6), queries, keys, key_batch=(2, 3)).values()
        query = query.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
        tensors = query, key, value, torch.rand(queries, keys) > 0.2, randn(6, 1, keys)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(with_gradients(compiled, *tensors), with_gradients(function, *tensors))


def test_compiled_calls_with_dropout_are_not_merged():
    twice = torch.compile(lambda x: [attention(x, x, x, dropout_p=0.5) for _ in range(2)], fullgraph=True)
    assert not torch.equal(*twice(randn(9, 8)))


def test_compiled_code_follows_the_default_back_end_and_autocast():
    compiled, x = torch.compile(lambda x: attention(x, x, x), fullgraph=True, backend="aot_eager"), randn(9, 8)
    with anystride.trace() as launches:
        compiled(x)
        with anystride.use_backend("reference"), torch.autocast("cpu", torch.bfloat16):
            assert compiled(x).dtype == torch.bfloat16
    assert [launch.backend for launch in launches] == ["cpu", "reference"]


def test_compiled_causal_bias():
    operands, mask = qkv(), causal_lower_right(21, 43)
    compiled = torch.compile(lambda **x: attention(**x, attn_mask=mask), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**operands), attention(**operands, attn_mask=mask))


def test_symbolic_tracing_of_a_gradient():
    gradient = grad(lambda x: attention(x, x, x, is_causal=True).sum())
    traced, x = make_fx(gradient, tracing_mode="symbolic")(torch.randn(2, 9, 8)), torch.randn(3, 11, 8)
    torch.testing.assert_close(traced(x), gradient(x))


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x, is_causal=True)

    program = torch.export.export(
        Layer(), (torch.randn(2, 9, 8),), dynamic_shapes=[{1: torch.export.Dim("length", min=2)}]
    )
    x = torch.randn(2, 30, 8)
    assert torch.equal(program.module()(x), Layer()(x))


def test_inference_mode_and_meta_tensors():
    operands = qkv()
    with torch.inference_mode():
        found = attention(**{name: x * 1 for name, x in operands.items()})
    assert torch.equal(found, attention(**operands))
    meta = attention(**{name: x.to("meta") for name, x in operands.items()}, dropout_p=0.1)
    assert (meta.device.type, meta.shape, meta.stride()) == ("meta", found.shape, found.stride())


def test_a_dispatch_mode_sees_the_operator():
    seen = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.randn(9, 8)
    with Watch():
        attention(x, x, x)
    assert seen == [torch.ops.anystride.attention.default]
