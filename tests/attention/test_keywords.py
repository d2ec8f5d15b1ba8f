"""ALiBi, sinks, the log-sum-exp and paged keys, dense and packed."""

import functools
import math

import pytest
import torch
from torch.testing import assert_close

from anystride import scaled_dot_product_attention as attention
from anystride.attention.cpu import sequences
from anystride.ragged import varlen_attention
from tests.attention.cases import qkv, randn
from tests.attention.mods import joined, softmax_with_lse
from tests.attention.test_plan import small_budgets
from tests.testing.subjects import Subject


def formula(query, key, value, alibi_slopes=None, sinks=None, bias=None, window=(None, None), softcap=None):
    key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    (queries, keys), (left, right) = scores.shape[-2:], (math.inf if side is None else side for side in window)
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (ahead + queries - keys).abs()
    scores = (scores if bias is None else scores + bias).masked_fill((ahead < -left) | (ahead > right), -math.inf)
    return softmax_with_lse(scores, value, sinks[:, None] if sinks is not None and sinks.ndim == 1 else sinks)


def dense(backend="cpu", **options):
    return Subject(
        lambda **x: joined(*attention(**x, **options, enable_gqa=True, return_lse=True)),
        lambda **x: joined(*formula(**x, **options)),
        backend,
        10**6,
    )


def slopes(*shape, dtype=torch.float32):
    return (torch.rand(shape) / 4).to(dtype).requires_grad_()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options", [{}, {"window": (-30, None)}, {"softcap": 2.0, "window": (5, 20)}, {"window": (-99, None)}]
)
@pytest.mark.parametrize("shapes", [(None, None), ((4,), None), (None, (4,)), ((2, 4), (2, 1, 21))])
def test_dense(shapes, options, backend):
    given = {name: slopes(*shape) for name, shape in zip(("alibi_slopes", "sinks"), shapes, strict=True) if shape}
    dense(backend, **options).verify(qkv((2, 4), key_batch=(2, 2)) | given | {"bias": randn(21, 43)})


def test_every_layout():
    dense().verify_layouts(qkv((2, 2), 5, 9, 3, 2) | {"alibi_slopes": slopes(2, 2), "sinks": randn(2, 2, 5)})


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("queries", [1, 50])
@pytest.mark.parametrize("wanted", ["", "sinks", "alibi_slopes"])
def test_split_keys_take_a_sink_once(queries, wanted, threads):
    torch.set_num_threads(threads)
    operands = qkv((1, 2), queries, 700, key_batch=(1, 1)) | {"alibi_slopes": slopes(2), "sinks": randn(2) + 2}
    with small_budgets(20_000):
        dense().verify(
            {name: x.detach().requires_grad_(wanted in ("", name)) for name, x in operands.items()}, may_cancel=True
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_lse_is_wide_and_extreme_sinks_are_exact(dtype):
    operands, sinks = qkv(dtype=dtype), torch.tensor([-math.inf, 1e30, 0.0])
    result, lse = attention(**operands, sinks=sinks, return_lse=True)
    assert (
        lse.dtype == torch.promote_types(dtype, torch.float32)
        and (lse[:, 1] == sinks[1]).all()
        and not result[:, 1].any()
    )
    assert_close(result[:, 0], attention(**operands)[:, 0])


def test_partial_attentions_merge_with_their_gradients():
    q, k, v = operands = qkv(dtype=torch.float64).values()
    parts = [
        attention(q, k[..., keys, :], v[..., keys, :], window=(-shift, None), return_lse=True)
        for keys, shift in ((slice(0, 9), 0), (slice(9, None), -9))
    ]
    results, lses = map(torch.stack, zip(*parts, strict=True))
    merged, whole = (lses.softmax(0)[..., None] * results).sum(0), attention(q, k, v, window=(0, None))
    assert lses.isinf().any()
    assert_close(*[[y, *torch.autograd.grad(y.square().sum(), list(operands))] for y in (merged, whole)])


QUERIES, KEYS = [0, 3, 3, 40, 41, 45], [5, 9, 70, 0, 33]


def packed(backend="cpu", page=None, **options):
    """Two sequences share their first page, and the entries that are not used are out of range."""
    offsets, lengths = torch.tensor(QUERIES), torch.tensor(KEYS, dtype=torch.int32)
    starts, table = torch.tensor([0, 6, 20, 95, 95, 130]), None
    if page:
        count = -(-70 // page)
        table = torch.randperm(5 * count).view(5, count).masked_fill(torch.arange(count) * page >= lengths[:, None], -1)
        table[4, 0] = table[2, 0]

    def ours(**x):
        tables = {"k_offsets": None if page else starts, "key_lengths": lengths, "block_table": table}
        result, lse = varlen_attention(**x, q_offsets=offsets, **tables, **options, enable_gqa=True, return_lse=True)
        return joined(result, lse.T)

    def oracle(q, k, v, alibi_slopes=None, sinks=None):
        found = []
        for n, length in enumerate(KEYS):
            j = torch.arange(length)
            own = (
                q[QUERIES[n] : QUERIES[n + 1]],
                *[x[table[n, j // page], j % page] if page else x[starts[n] + j] for x in (k, v)],
            )
            slope = alibi_slopes if alibi_slopes is None else alibi_slopes.expand(5, -1)[n]
            found.append(joined(*formula(*[x.transpose(0, 1) for x in own], slope, sinks, **options)))
        return torch.cat(found, 1).transpose(0, 1)

    tokens = (table.numel(), page) if page else (130,)
    return Subject(ours, oracle, backend, 10**6), {
        "q": randn(45, 4, 10),
        "k": randn(*tokens, 2, 10),
        "v": randn(*tokens, 2, 6),
    }


@pytest.mark.parametrize("route", ["listed", "long", "reference"])
@pytest.mark.parametrize("page", [None, 1, 11, 128])
@pytest.mark.parametrize("extras", [{}, {"alibi_slopes": (5, 4), "sinks": (4,)}, {"alibi_slopes": (4,)}])
def test_packed_and_paged(extras, page, route, monkeypatch):
    subject, operands = packed("reference" if route == "reference" else "cpu", page, window=(30, 40), softcap=3.0)
    torch.set_num_threads(4)
    monkeypatch.setattr(sequences, "_SPLIT_WORK", 1 if route == "long" else 10**12)
    with small_budgets(20_000):
        subject.verify(operands | {name: slopes(*shape) for name, shape in extras.items()}, measure=False)


def test_every_layout_of_a_paged_cache():
    subject, operands = packed(page=16)
    subject.verify_layouts(operands)


def test_sinks_of_sequences_with_no_keys_at_all():
    sinks, none = randn(2), torch.zeros(0, 2, 4)
    result, lse = varlen_attention(
        randn(3, 2, 4), none, none, torch.tensor([0, 3]), torch.tensor([0, 0]), sinks=sinks, return_lse=True
    )
    assert not result.any()
    assert_close([lse, *torch.autograd.grad(lse.sum(), sinks)], [sinks[:, None].expand(2, 3), torch.full((2,), 3.0)])


def test_jagged_tensors():
    offsets, (q, k, v), sinks = torch.tensor([0, 2, 7]), torch.randn(3, 7, 2, 4), torch.randn(2)
    nested = [torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in (q, k, v)]
    (result, lse), expected = (
        attention(*nested, sinks=sinks, return_lse=True),
        varlen_attention(q, k, v, offsets, offsets, sinks=sinks, return_lse=True),
    )
    assert_close((result.values().transpose(0, 1), lse.values()), expected)


PAGED = functools.partial(
    varlen_attention, torch.zeros(2, 2, 4), *torch.zeros(2, 3, 8, 2, 4), torch.tensor([0, 1, 2]), None
)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("lengths", "table", "words"),
    [
        ([9, 1], [[0, 3], [0, 0]], r"block_table\[0, 1\] is 3"),
        ([1, 1], [[0, 0], [-1, 0]], r"block_table\[1, 0\] is -1"),
        ([17, 1], [[0, 0], [0, 0]], "sequence 0 has 17 keys"),
        ([1, -1], [[0, 0], [0, 0]], "sequence 1 has -1 keys"),
        ([1, 1], [[0, 0]], "2 rows"),
        ([1], [[0], [0]], "key_lengths has shape"),
    ],
)
def test_a_bad_table_is_refused(lengths, table, words, backend):
    with pytest.raises(ValueError, match=words):
        PAGED(key_lengths=torch.tensor(lengths), block_table=torch.tensor(table), backend=backend)


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"sinks": torch.zeros(2)}, ValueError),
        ({"sinks": torch.zeros(3, dtype=torch.int64)}, TypeError),
        ({"sinks": 1.0}, TypeError),
        ({"alibi_slopes": torch.zeros(3, 3)}, ValueError),
        ({"alibi_slopes": torch.zeros(3, device="meta")}, ValueError),
        ({"return_lse": "yes"}, TypeError),
    ],
)
def test_a_bad_keyword_is_refused(keywords, error):
    with pytest.raises(error, match=next(iter(keywords))):
        attention(**qkv(), **keywords)
