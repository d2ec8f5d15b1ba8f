"""`flex_attention`, against the plain formula."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as stock
from torch.testing import assert_close

import anystride
from anystride import flex_attention
from anystride.jit import compiler
from anystride.testing.memory import allocations
from tests.attention.cases import qkv, randn
from tests.attention.mods import CASES, B, H, L, S, flex_case, flex_formula
from tests.attention.test_plan import small_budgets

MASKED = [name for name, case in CASES.items() if case[2]]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_every_case(name, backend):
    subject, operands = flex_case(name, backend)
    subject.verify(operands)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["t5", "rows and columns", "undefined where hidden"])
def test_every_dtype(name, dtype):
    subject, operands = flex_case(name, dtype=dtype)
    subject.verify(operands)


@pytest.mark.parametrize("name", ["t5", "documents"])
def test_every_target(name, target):
    subject, operands = flex_case(name)
    subject.verify(operands)


@pytest.mark.parametrize("name", ["relative table", "whole bias", "table by ids", "documents", "dense mask"])
def test_every_layout(name):
    subject, operands = flex_case(name, width=3, value_width=2, queries=9, keys=19)
    subject.verify_layouts(operands)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("name", ["alibi", "whole bias", "rows and columns", "learned cap", "undefined where hidden"])
def test_the_routes_of_a_large_problem(name, threads):
    torch.set_num_threads(threads)
    subject, operands = flex_case(name)
    with small_budgets(20_000):
        subject.verify(operands, measure=False)


@pytest.mark.parametrize("key_batch", [(B, 1), (1, H), (B, H)])
@pytest.mark.parametrize("name", ["alibi", "t5", "rows and columns", "window and globals", "prefix"])
def test_one_query(name, key_batch):
    subject, operands = flex_case(name, queries=1, key_batch=key_batch)
    subject.verify(operands, may_cancel=True)


@pytest.mark.parametrize("wanted", ["query", "value", "t", "u"])
def test_one_gradient_alone(wanted):
    subject, operands = flex_case("rows and columns")
    subject.verify({name: x.detach().requires_grad_(name == wanted) for name, x in operands.items()})


@pytest.mark.parametrize(("queries", "keys", "value_width"), [(0, S, 3), (L, 0, 3), (L, S, 0)])
def test_empty_tensors(queries, keys, value_width):
    subject, operands = flex_case("alibi", queries=queries, keys=keys, value_width=value_width)
    subject.verify(operands, measure=False)


@pytest.mark.parametrize("size", [128, (16, 7)])
@pytest.mark.parametrize("name", MASKED)
def test_a_block_mask(name, size):
    def through(mask_mod):
        return {"block_mask": stock.create_block_mask(mask_mod, B, H, L, S, "cpu", BLOCK_SIZE=size)}

    subject, operands = flex_case(name, through=through)
    subject.verify(operands, measure=False)


def test_listed_blocks_decide_whatever_the_function_says():
    q, k, v = qkv((1, 1), 64, 96).values()
    lists = [
        torch.tensor(x, dtype=torch.int32)[None, None]
        for x in ([1, 0], [[2, 9, 9], [-1, 0, 0]], [1, 1], [[0, 0, 0], [1, 0, 0]])
    ]
    mask = stock.BlockMask.from_kv_blocks(*lists, 32, lambda b, h, i, j: j % 2 == 0, (64, 96), compute_q_blocks=False)
    expected = flex_formula(
        q, k, v, None, lambda b, h, i, j: (i // 32 == j // 32) | ((i < 32) & (j >= 64) & (j % 2 == 0))
    )
    assert_close(flex_attention(q, k, v, block_mask=mask), expected[0])


def test_hidden_keys_are_never_read_and_memory_is_linear():
    q, k, v = torch.randn(3, 1, 1, 8192, 8)
    k[..., 1024:, :] = v[..., 1024:, :] = math.nan
    with allocations(q.device) as allocated:
        found = flex_attention(q, k, v, mask_mod=lambda b, h, i, j: (j < 1024) & (j // 64 == i // 512))
    assert found.isfinite().all() and allocated.total < 2 * found.nbytes


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_pytorchs_own_answer_and_aux():
    q, k, v = torch.randn(3, 2, 2, 40, 16)
    call = (
        q,
        k,
        v,
        lambda s, b, h, i, j: s * 2 - h,
        stock.create_block_mask(lambda b, h, i, j: j < i, None, None, 40, 40, "cpu"),
    )
    result, aux = flex_attention(*call, return_aux=stock.AuxRequest(lse=True, max_scores=True))
    assert_close(result, stock.flex_attention(*call))
    scores = (q @ k.mT / 2 - torch.arange(2)[:, None, None]) + torch.full((40, 40), -math.inf).triu()
    assert_close(aux, stock.AuxOutput(scores.logsumexp(-1), scores.amax(-1)))


def test_new_numbers_values_and_sizes_compile_nothing_and_are_never_stale():
    q, k, v = qkv((1, 2), 20, 20).values()

    def check(factor, reach, table):
        mods = (lambda s, b, h, i, j: s * factor + table[(i - j) % len(table)], lambda b, h, i, j: i - j < reach)
        found, expected = flex_attention(q, k, v, mods[0], mask_mod=mods[1]), flex_formula(q, k, v, *mods)[0]
        assert_close(
            [found, torch.autograd.grad(found.sum(), table)], [expected, torch.autograd.grad(expected.sum(), table)]
        )

    check(0.5, 3, randn(5))
    compiled = len(compiler._compiled)
    for factor, reach, size in ((1.0, 1, 1), (0.0, 0, 17), (-2.5, -4, 300)):
        check(factor, reach, randn(size))
    assert len(compiler._compiled) == compiled


def test_indices_are_exact():
    q, k, v = qkv((1, 1), 9, 33).values()
    for mask_mod in (
        lambda b, h, i, j: (i * 2**31 + j + 2**53) % 3 == 0,
        lambda b, h, i, j: (i - j) // 4 % -3 == -1,
        lambda b, h, i, j: (j * j * j * j * j * j * j * j >> 33 & 1 == i & 1) | (~j ^ i << 2 == -9),
        lambda b, h, i, j: torch.div(i - j, 5, rounding_mode="trunc") == torch.fmod(i - j, 2) - 2 ** i.clamp(max=1),
    ):
        assert_close(flex_attention(q, k, v, mask_mod=mask_mod), flex_formula(q, k, v, None, mask_mod)[0])


FUNCTIONS = """abs atan ceil cos cosh erf exp exp2 expm1 floor frac neg relu round sigmoid sign sin sinh square tanh
    trunc gelu silu softplus logsigmoid leaky_relu"""
OF_POSITIVE = "log log10 log1p log2 reciprocal rsqrt sqrt"


@pytest.mark.parametrize("names", [FUNCTIONS.split()[:13], FUNCTIONS.split()[13:], OF_POSITIVE.split()])
def test_the_usual_functions(names):
    functions = [getattr(torch.nn.functional, name, None) or getattr(torch, name) for name in names]
    q, k, v = qkv((1, len(names)), 5, 9, dtype=torch.float64).values()

    def score_mod(s, b, h, i, j):
        x = s * s + 0.5 if "log" in names else s
        return sum(torch.where(h == n, f(x) + f(j / 4 + 1), 0) for n, f in enumerate(functions))

    found, expected = flex_attention(q, k, v, score_mod), flex_formula(q, k, v, score_mod)[0]
    assert_close(
        *[[y, *torch.autograd.grad(y.square().sum(), (q, k))] for y in (found, expected)], rtol=1e-5, atol=1e-5
    )


def test_higher_derivatives_and_forward_mode():
    def call(q, k, table):
        mods = {"score_mod": lambda s, b, h, i, j: (s * table[i - j]).tanh(), "mask_mod": lambda b, h, i, j: j <= i}
        return flex_attention(q, k, k, return_lse=True, **mods)

    operands = [randn(*shape, dtype=torch.float64) for shape in ((1, 2, 3, 2), (1, 2, 4, 2), (4,))]
    assert torch.autograd.gradcheck(call, operands, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(call, operands)


@pytest.mark.parametrize("compiled", [False, True])
def test_accelerate_routes_pytorchs_function(compiled, fresh_compiler):
    (q, k, v), table, code = qkv((1, 2)).values(), randn(64), stock.flex_attention.__code__
    function = torch.compile(stock.flex_attention, backend="eager") if compiled else stock.flex_attention

    def score_mod(s, b, h, i, j):
        return s + table[i - j]

    with anystride.trace() as launches:
        with anystride.accelerate():
            found = function(q, k, v, score_mod=score_mod)
        found.sum().backward()
    assert [(x.op, x.backend) for x in launches] == [("attention", "cpu"), ("attention_backward", "cpu")]
    assert_close(found, flex_formula(q, k, v, score_mod)[0])
    assert table.grad.any() and stock.flex_attention.__code__ is code


SHORT = torch.randn(10)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"score_mod": lambda s, b, h, i, j: s + SHORT[j]}, IndexError, "out of its range"),
        ({"score_mod": lambda s, b, h, i, j: s + SHORT[-11 - i * 2**40]}, IndexError, "out of its range"),
        ({"score_mod": lambda s, b, h, i, j: s + SHORT[:0][h]}, IndexError, "out of its range"),
        ({"score_mod": lambda s, b, h, i, j: s + i // j}, IndexError, "by zero"),
        ({"mask_mod": lambda b, h, i, j: (SHORT[j] > 99) & (i > 3)}, IndexError, "out of its range"),
        ({"score_mod": lambda s, b, h, i, j: s + SHORT[s]}, IndexError, "integers are expected"),
        ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, TypeError, "`if`"),
        ({"score_mod": lambda s, *_: s.cumsum(0)}, TypeError, "`cumsum`"),
        ({"score_mod": lambda s, *_: torch.lgamma(s)}, TypeError, "`lgamma`"),
        ({"score_mod": lambda s, *_: math.exp(s)}, TypeError, "`math`"),
        ({"score_mod": lambda s, *_: s + SHORT}, TypeError, r"shape \(10,\)"),
        ({"score_mod": lambda s, b, *_: s + SHORT.view(2, 5)[b].sum()}, TypeError, "`sum`"),
        ({"score_mod": lambda s, *_: sum((x * s for x in torch.ones(17)), s)}, ValueError, "17 tensors"),
        ({"score_mod": lambda s, b, *_: s + SHORT.to("meta")[b]}, ValueError, "captured tensor is on meta"),
        ({"score_mod": 3}, TypeError, "score_mod"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "bool is expected"),
        ({"block_mask": torch.ones(21, 43)}, TypeError, "BlockMask"),
        (
            {"block_mask": stock.create_block_mask(stock.noop_mask, 1, 1, 21, 44, "cpu")},
            ValueError,
            "block_mask has shape",
        ),
        ({"return_lse": True, "return_aux": stock.AuxRequest()}, ValueError, "return_aux"),
    ],
)
def test_what_goes_wrong_is_named(keywords, error, words, backend):
    with pytest.raises(error, match=words):
        flex_attention(**qkv(), **keywords, backend=backend)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_index_out_of_range_at_a_hidden_score_is_harmless(backend):
    q, k, v = qkv().values()
    expected = flex_formula(q, k, v, lambda s, b, h, i, j: s + SHORT[j], lambda b, h, i, j: j < 10)[0]
    for mods in (
        {"score_mod": lambda s, b, h, i, j: s + SHORT[j], "mask_mod": lambda b, h, i, j: (j < 10) & (SHORT[j] < 99)},
        {"score_mod": lambda s, b, h, i, j: torch.where(j < 10, s + SHORT[j], -math.inf)},
    ):
        assert_close(flex_attention(q, k, v, **mods, backend=backend), expected)
