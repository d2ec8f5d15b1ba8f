import functools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jvp, vmap

import anystride
from anystride import ragged
from anystride.core.operands import FLOATING
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.attention.cases import formula
from tests.ragged.cases import check_by_component, jagged, offsets_of, randn, spans
from tests.testing.subjects import Subject

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
QUERIES, KEYS = [3, 0, 50, 7, 1], [5, 4, 61, 0, 1]


def by_sequence(q, k, v, q_offsets, k_offsets, **options):
    result = q.new_zeros(*q.shape[:2], v.shape[2]) + 0 * (q.sum() + k.sum() + v.sum())
    for rows, columns in zip(spans(q_offsets), spans(k_offsets), strict=True):
        result[rows] = formula(*(x.transpose(0, 1) for x in (q[rows], k[columns], v[columns])), **options).transpose(
            0, 1
        )
    return result


def case(queries=QUERIES, keys=KEYS, heads=(4, 4), width=10, dtype=torch.float32, spare=0):
    offsets = {"q_offsets": offsets_of(queries, spare), "k_offsets": offsets_of(keys, spare, torch.int32)}
    rows, columns = sum(queries) + 2 * spare, sum(keys) + 2 * spare
    shapes = {"q": (rows, heads[0], width), "k": (columns, heads[1], width), "v": (columns, heads[1], width + 3)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}, offsets


def subject(operands, offsets, backend="cpu", **options):
    """It may allocate two numbers for each query, and its tables of segments."""
    workspace = operands["q"].shape[:2].numel() * 16 + 80 * len(offsets["q_offsets"])
    return Subject(
        *(functools.partial(f, **offsets, **options) for f in (ragged.varlen_attention, by_sequence)),
        backend,
        workspace,
    )


def check(operands, offsets, backend="cpu", **options):
    subject(operands, offsets, backend, **options).verify(operands)


def test_every_layout():
    operands, offsets = case([3, 0, 19], [5, 4, 17], spare=1)
    subject(operands, offsets).verify_layouts(operands)


@both
@pytest.mark.parametrize("heads", [(4, 4), (6, 2), (4, 1)])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"window": (3, 2), "scale": 0.5}, {"window": (-2, None), "softcap": 2.0}]
)
def test_options(backend, heads, options):
    check(*case(heads=heads, spare=2), backend, enable_gqa=True, **options)


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("heads", [(2, 2), (6, 2), (40, 1)])
def test_long_sequences_among_short_ones(dtype, heads):
    torch.set_num_threads(3)
    check(
        *case([5] * 20 + [700, 0, 30], [9] * 20 + [600, 300, 5], heads, dtype=dtype, spare=1),
        enable_gqa=True,
        is_causal=True,
    )


def test_on_every_target(target):
    check(*case([5] * 30 + [130], [9] * 30 + [290], (4, 2), width=32), enable_gqa=True)


@both
@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": [], "keys": []},
        {"queries": [0], "keys": [2]},
        {"queries": [2], "keys": [0]},
        {"width": 0},
        {"heads": (0, 0)},
    ],
)
def test_empty(backend, sizes):
    check(*case(**sizes), backend)


@pytest.mark.parametrize("heads", [(3, 3), (4, 2)])
def test_dropout_is_the_same_on_every_back_end_and_route(heads):
    torch.set_num_threads(2)
    operands, offsets = case([4] * 12 + [900, 8, 8], [4] * 12 + [700, 8, 8], heads)
    for x in operands.values():
        x.data[-8:] = x.data[-16:-8]
    found = []
    for backend in ("cpu", "reference"):
        torch.manual_seed(5)
        result = ragged.varlen_attention(**operands, **offsets, dropout_p=0.4, enable_gqa=True, backend=backend)
        found.append([result, *torch.autograd.grad(result.sin().sum(), list(operands.values()))])
    for a, b in zip(*found, strict=True):
        assert_close(a, b, 1e-5)
    assert not torch.allclose(result[-8:], result[-16:-8])  # Equal sequences get bits of their own.


@both
@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("heads", [(), (3,)])
def test_jagged_tensors_in_scaled_dot_product_attention(backend, holes, heads):
    tensors = [jagged([torch.randn(*heads, n, 10) for n in x], len(heads), holes) for x in (QUERIES, KEYS, KEYS)]
    attend = functools.partial(anystride.scaled_dot_product_attention, is_causal=True)
    result = check_by_component(attend, functools.partial(formula, is_causal=True), tensors, backend)
    assert result.shape == tensors[0].shape


def test_100_000_sequences_in_memory_that_follows_the_total_length():
    lengths = torch.randint(0, 3, (100_000,)).tolist()
    lengths[5] = 3000
    operands, offsets = case(lengths, lengths, (1, 1), width=4)
    ragged.varlen_attention(**operands, **offsets).sum().backward()
    with allocations() as measured:
        result = ragged.varlen_attention(**operands, **offsets)
        result.sum().backward()
    assert measured.total < 4 * sum(x.nbytes for x in operands.values())
    for chosen in (slice(0, 8), slice(-8, None)):
        some = {name: x[chosen] for name, x in offsets.items()}
        rows = slice(some["q_offsets"][0], some["q_offsets"][-1])
        assert_close(result[rows], by_sequence(*(x.double() for x in operands.values()), **some)[rows], 1e-5)


@both
def test_derivatives_and_transforms(backend, fresh_compiler):
    operands, offsets = case([2, 0, 3], [1, 2, 3], (2, 1), 2, torch.float64, spare=1)
    tensors = tuple(operands.values())
    ours, plain = (
        lambda *x, f=f: f(*x, **offsets, is_causal=True).sin().sum()
        for f in (functools.partial(ragged.varlen_attention, backend=backend), by_sequence)
    )
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(*tensors), tensors) for f in (compiled, plain)))
    tensors = tuple(x.detach() for x in tensors)
    torch.testing.assert_close(*(jvp(grad(f), tensors, tensors) for f in (ours, plain)))
    batched = torch.stack([tensors[0], -tensors[0]])
    found = vmap(grad(ours), (0, None, None))(batched, *tensors[1:])
    torch.testing.assert_close(found, torch.stack([grad(plain)(x, *tensors[1:]) for x in batched]))


@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_of_every_magnitude(threads):
    torch.set_num_threads(threads)
    lengths = [0, 1, 400, 2, 0, 30, 90, 1, 200, 9]
    check(*case(lengths, lengths[::-1], (2, 2), spare=1))


@pytest.mark.parametrize("offsets", [[-1, 2, 5], [0, 3, 2], [0, 2, 6], [0, 2**63 - 1, -(2**63)]])
def test_bad_offsets_are_named(offsets):
    q = torch.ones(5, 2, 4)
    with pytest.raises(ValueError, match=r"component \d of the queries runs"):
        ragged.varlen_attention(q, q, q, torch.tensor(offsets), torch.tensor([0, 2, 5]))
