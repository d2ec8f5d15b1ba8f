"""What only a real device shows: full tiles, many programs, graphs and the compiler.

The default device is the CPU here, as it is in most programs, and no function mode is on.
"""

import dataclasses
import functools
import inspect

import pytest
import torch
from torch.nn import functional

import anystride
from anystride import LazyTensor, Vi, Vj, ragged
from anystride.testing.verify import assert_close
from tests.attention import cases as attention
from tests.contraction import cases as contraction
from tests.pair import cases as pair
from tests.ragged.cases import spans
from tests.testing.subjects import Subject

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def device():
    return torch.device("cuda")


def moved(operands):
    return {name: x.detach().cuda().requires_grad_(x.requires_grad) for name, x in operands.items()}


def verify(subject, operands, **options):
    def oracle(**exact):
        with torch.device("cuda"):
            return subject.oracle(**exact)

    dataclasses.replace(subject, oracle=oracle, backend="triton").verify(moved(operands), measure=False, **options)


@pytest.mark.parametrize(
    ("width", "dtype", "options"),
    [
        (64, HALF, {}),
        (128, HALF, {"is_causal": True}),
        (72, torch.float16, {"window": (300, 100)}),
        (24, HALF, {"dropout_p": 0.2}),
        (256, HALF, {"is_causal": True}),
        (64, torch.float32, {"is_causal": True}),
    ],
)
def test_attention(width, dtype, options):
    operands = attention.qkv((3, 8), 1000, 1100, width, width, dtype, (3, 4))
    verify(attention.subject(operands, enable_gqa=True, **options), operands)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 2, 0), (2, 1, 0)])
def test_a_learned_mask(order):
    mask = torch.empty_permuted((16, 1008, 1104), order, dtype=HALF).normal_().requires_grad_()
    operands = attention.qkv((2, 16), 1008, 1104, 64, 64, HALF) | {"attn_mask": mask}
    verify(attention.subject(operands), operands)


def test_the_pair_operators():
    for operands, subject in (
        (pair.update_operands((1,), 200, 128, 128, HALF), pair.update_subject),
        (pair.attention_operands(1, 100, 4, 200, 200, 32, HALF), pair.attention_subject),
        (pair.pair_bias_operands(1, 2, 300, 300, 384, 16, 24, 128, 384, HALF), pair.pair_bias_subject),
    ):
        verify(subject(operands), operands, slack=3)


@pytest.mark.parametrize("equation", ["adb,cd->cba", "dac,bcd->ba"])
def test_contractions(equation):
    sizes = {"a": 200, "b": 144, "c": 96, "d": 208}
    verify(contraction.subject(equation), contraction.operands_for(equation, sizes, HALF))


def test_a_ragged_product():
    offsets = torch.tensor([0, 700, 700, 713, 3000], device="cuda")

    def loop(values, weights):
        return torch.cat([values[rows] @ weights[n] for n, rows in enumerate(spans(offsets))])

    operands = {"values": attention.randn(3000, 512, dtype=HALF), "weights": attention.randn(4, 512, 384, dtype=HALF)}
    verify(Subject(lambda **x: ragged.segment_matmul(offsets=offsets, **x), loop), operands)


def test_a_kernel_product():
    def lazy(x, y, b):
        return (-LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp() @ b

    operands = {"x": attention.randn(5000, 3), "y": attention.randn(7000, 3), "b": attention.randn(7000, 1)}
    verify(Subject(lazy, lambda x, y, b: (-(x[:, None] - y).square().sum(-1)).exp() @ b), operands)


def layer(query, key, value, attn_mask):
    return anystride.einsum("bhid,bhjd->jbi", anystride.scaled_dot_product_attention(query, key, value, attn_mask), key)


def step(function, operands):
    result = function(**operands)
    return [result.detach(), *torch.autograd.grad(result, list(operands.values()), result.detach())]


def drawn():
    return moved(attention.qkv((2, 4), 200, 200, 32, 32) | {"attn_mask": attention.randn(4, 200, 200)})


def recorded(function, operands):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(function, operands)
    with torch.cuda.graph(graph, stream=stream):
        return graph, step(function, operands)


def smoothed(query, key):
    return (-LazyTensor(query[..., None, :]).sqdist(LazyTensor(key[..., None, :, :])) / 70.5).exp().sum(-2)


@pytest.mark.parametrize("function", [layer, smoothed])
def test_a_graph_replays_forward_and_backward_on_new_values(function):
    operands = {name: x for name, x in drawn().items() if name in inspect.signature(function).parameters}
    graph, captured = recorded(function, operands)
    with torch.no_grad():
        for x in operands.values():
            x.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(function, operands), rtol=0, atol=0)


def experts(x, weights, offsets):
    attended = ragged.varlen_attention(x, x, x, offsets, offsets, is_causal=True)
    return ragged.segment_matmul(attended.flatten(1), offsets, weights)


def test_a_graph_replays_on_new_offsets():
    operands = moved({"x": attention.randn(900, 2, 32, dtype=HALF), "weights": attention.randn(3, 64, 48, dtype=HALF)})
    offsets = torch.tensor([0, 300, 300, 900], device="cuda")
    function = functools.partial(experts, offsets=offsets)
    graph, captured = recorded(function, operands)
    offsets.copy_(torch.tensor([5, 7, 650, 888]))
    graph.replay()
    for found, expected in zip(captured, step(function, operands), strict=True):
        assert_close(found, expected, 2e-2)


def test_the_compiler_keeps_a_call_that_waits_out_of_its_graphs():
    def softmin(x):
        return 2 * (Vi(x.sin()) | Vj(x)).logsumexp(1)

    compiled = torch.compile(softmin, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(300, 3, device="cuda")
        torch.testing.assert_close(compiled(x), softmin(x))


def test_the_compiler_with_graphs():
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        operands = drawn()
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close([x.clone() for x in step(compiled, operands)], step(layer, operands))


def test_accelerate_takes_only_what_pytorch_has_no_kernel_for():
    (q, k, v), mask = torch.randn(3, 1, 4, 64, 32, device="cuda", dtype=HALF), torch.randn(64, 64, 4, device="cuda")
    x, weights = torch.randn(2, 32, 32, device="cuda", dtype=HALF), torch.randn(2, 32, 32, device="cuda")
    ends = torch.tensor([16, 32], device="cuda", dtype=torch.int32)
    with anystride.trace(skipped=True) as launches, anystride.accelerate():
        functional.scaled_dot_product_attention(q, k, v)
        functional.scaled_dot_product_attention(q, k, v, mask.to(HALF).movedim(-1, 0)[None])
        functional.grouped_mm(x[0], x, offs=ends)
        functional.grouped_mm(weights[0], weights, offs=ends)
    grouped = "torch" if torch.cuda.get_device_capability()[0] in (9, 10) else "triton"
    assert [launch.backend for launch in launches] == ["torch", "triton", grouped, "triton"]
