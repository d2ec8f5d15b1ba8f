"""Kinds of argument that every family treats alike: integers, flags, `out`, and PyTorch's default device and type."""

import numpy
import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import anystride
from anystride import einsum, ncon, ragged, tensordot
from anystride import scaled_dot_product_attention as attention
from tests.product.operators import JAGGED, OPERATORS, differentiated
from tests.testing.layouts import layouts

BACKENDS = ["cpu", "reference", "triton"]


def skip_unless_it_runs(backend):
    if reason := anystride.core.backends.obstacle(backend, "cpu", None):
        pytest.skip(reason)


class Index:
    def __init__(self, number):
        self._number = number

    def __index__(self):
        return self._number


def jagged(x):
    return nested_tensor_from_jagged(x[0], torch.tensor([0, 1, 2]))


def pair_bias(x, heads, multiplicity):
    s, q, z, w = x, x[:, :, :, None], x[:1, :, :, None], x[0]
    return anystride.attention_pair_bias(s, q, q, q, z, None, heads, w[:, :1], w, w, multiplicity=multiplicity)[0]


# Of a tensor of (2, 2, 2), and of what makes an integer.
TAKING_INTEGERS = {
    "window": lambda x, n: attention(x, x, x, window=(n(0), n(1))),
    "tensordot's count": lambda x, n: tensordot(x, x, n(1)),
    "tensordot's axes": lambda x, n: tensordot(x, x, ([n(0), n(2)], [n(1), n(0)])),
    "transpose": lambda x, n: anystride.transpose(x, [n(1), n(2), n(0)]),
    "sublists": lambda x, n: einsum(x, [n(0), n(1), n(1)], [n(0)]),
    "path": lambda x, n: einsum("ij,jk,kl", x[0], x[1], x[0], optimize=[(n(1), n(2)), (n(0), n(1))]),
    "ncon": lambda x, n: ncon([x, x], [[n(1), n(2), n(-1)], [n(2), n(1), n(-2)]], order=[n(2), n(1)]),
    "shapes": lambda x, n: torch.tensor(anystride.contract_path("ij,jk,k", (n(2), n(9)), (n(9), n(9)), (n(9),))),
    "heads and multiplicity": lambda x, n: pair_bias(x, n(2), n(2)),
    "softmax": lambda x, n: ragged.softmax(jagged(x), n(2)).values(),
    "output_size": lambda x, n: ragged.to_padded_tensor(jagged(x), 0, (n(2), n(3), n(2))),
    "lengths": lambda x, n: ragged.from_padded(x, [n(1), n(2)]).values(),
}


@pytest.mark.parametrize("kind", [torch.tensor, numpy.int32, numpy.array, Index])
@pytest.mark.parametrize("name", TAKING_INTEGERS)
def test_an_integer_is_anything_with_an_index(name, kind):
    x = torch.randn(2, 2, 2)
    assert_close(TAKING_INTEGERS[name](x, kind), TAKING_INTEGERS[name](x, int), rtol=0, atol=0)


TAKING_FLAGS = {
    "is_causal": lambda x, flag: attention(x, x, x, is_causal=flag),
    "enable_gqa": lambda x, flag: attention(x, x, x, enable_gqa=flag),
    "conj": lambda x, flag: ncon([x[0] * 1j, x[1] + 1j], [[1, 2], [2, 1]], [flag, 0]),
    "return_aux": lambda x, flag: anystride.triangle_attention(*[x[None]] * 4, return_aux=flag),
}


@pytest.mark.parametrize("name", TAKING_FLAGS)
def test_only_booleans_zero_and_one_are_flags(name):
    call, x = TAKING_FLAGS[name], torch.randn(2, 2, 2)
    for truth in (False, True):
        for kind in (int, numpy.bool_, numpy.int64):
            assert_close(call(x, kind(truth)), call(x, truth), rtol=0, atol=0)
    for other in (2, -1, numpy.int64(3), 0.5, "yes"):
        with pytest.raises((TypeError, ValueError), match=name):
            call(x, other)


def test_an_order_in_the_place_of_conj_is_pointed_out():
    with pytest.raises(ValueError, match="use order="):
        ncon([torch.ones(2, 3), torch.ones(3, 2)], [[1, 2], [2, 1]], [2, 1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_out_in_every_layout_and_with_every_lazy_bit(dtype, watched, backend):
    skip_unless_it_runs(backend)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    a, old = torch.randn(4, 3, dtype=dtype), torch.randn(3, 5, dtype=dtype)
    for depth, beta in ((4, 0), (4, 0.3), (4, torch.tensor(0.3)), (0, 0.3)):
        b = torch.randn(depth, 5, dtype=dtype, requires_grad=watched)
        outs = [x for _, x in layouts(old) if not anystride.core.layouts.may_overlap(x.shape, x.stride())]
        for out in (*outs, old.neg()._neg_view(), old.conj_physical().neg().conj()._neg_view()):
            expected = beta * out.to(wide) + 2 * a[:depth].to(wide).T @ b.to(wide)
            assert einsum("ki,kj->ij", a[:depth], b, out=out, alpha=2, beta=beta, backend=backend) is out
            assert_close(out.to(wide), expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OPERATORS)
def test_the_default_device_and_type_play_no_part(name, backend):
    if name.startswith("scan") and backend == "triton":
        pytest.skip("the scans have no Triton kernels")
    skip_unless_it_runs(backend)
    function, operands = OPERATORS[name].function, OPERATORS[name].operands(3, torch.float32)
    with anystride.use_backend(backend):
        expected = differentiated(function, operands)
        torch.set_default_dtype(torch.float16)
        try:
            with torch.device("meta"):
                found = differentiated(function, operands)
        finally:
            torch.set_default_dtype(torch.float32)
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in JAGGED])  # which PyTorch cannot trace
def test_jit_trace_records_an_operator_or_says_that_it_cannot(name):
    function, operands = OPERATORS[name].function, OPERATORS[name].operands
    if name.startswith(("lazy", "scan")) or name in ("segment_matmul", "grouped_mm"):
        with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(function, tuple(operands()))
        return
    traced = torch.jit.trace(function, tuple(operands()))
    for others in (operands(), operands(9), operands(1)):
        assert_close(differentiated(traced, others), differentiated(function, others))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [
        lambda q, k: {"attn_mask": causal_lower_right(q.shape[0], k.shape[0])},
        lambda q, k: {"window": (None, k.shape[0] - q.shape[0])},
        lambda q, k: {"scale": k.shape[0] ** -0.5},
    ],
)
def test_jit_trace_does_not_freeze_a_setting_that_is_computed_from_sizes(options):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(lambda q, k: attention(q, k, k, **options(q, k)), (torch.ones(4, 8), torch.ones(6, 8)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("width", [24, 300])
def test_attention_that_is_saturated_sends_nothing_to_its_queries_and_keys(backend, width):
    skip_unless_it_runs(backend)
    query, key, value = (torch.randn(2, length, width, requires_grad=True) for length in (33, 70, 70))
    attention(query, key, value, scale=1e8, backend=backend).sin().sum().backward()
    assert not query.grad.any() and not key.grad.any() and value.grad.any()


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_query_heads_beside_grouped_keys(backend):
    skip_unless_it_runs(backend)
    query, key = torch.randn(1, 0, 3, 4, requires_grad=True), torch.randn(1, 2, 5, 4, requires_grad=True)
    result = attention(query, key, key, enable_gqa=True, backend=backend)
    offsets = torch.tensor([0, 3])
    packed = [x[0].transpose(0, 1) for x in (query, key, key)]
    of_packed = ragged.varlen_attention(*packed, offsets, offsets, enable_gqa=True, backend=backend)
    assert (result.shape, of_packed.shape) == ((1, 0, 3, 4), (3, 0, 4))
    gradients = torch.autograd.grad(result.sum() + of_packed.sum(), (query, key))
    assert_close(gradients, (torch.zeros_like(query), torch.zeros_like(key)))
