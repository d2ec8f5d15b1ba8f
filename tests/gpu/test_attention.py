import math

import pytest
import torch

import anystride
from anystride import ragged
from anystride.gpu import launch
from anystride.testing.verify import assert_close
from tests.attention.cases import formula, qkv, randn, subject
from tests.ragged.cases import offsets_of, spans
from tests.testing.layouts import LAYOUTS
from tests.testing.subjects import Subject


def check(operands, **options):
    subject(operands, "triton", **options).verify(operands, measure=False)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", ["stepped", "transposed", "channels last", "expanded last axis"])
def test_the_founding_case(layout, compiled):
    operands = qkv((1, 2)) | {"attn_mask": LAYOUTS[layout](torch.randn(1, 2, 21, 43)).requires_grad_()}
    checked = subject(operands, "triton")
    if compiled:
        operator = torch.compile(checked.operator, fullgraph=True, backend="aot_eager", dynamic=False)
        checked = Subject(operator, checked.oracle, "triton")
    checked.verify(operands, measure=not compiled)


def test_every_layout(verify_layouts):
    operands = qkv((1,), 5, 7, 3, 4) | {"attn_mask": randn(1, 5, 7)}
    verify_layouts(subject(operands, "triton"), operands)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_option(dtype):
    operands = qkv((2, 2), 37, 40, key_batch=(1, 1), dtype=dtype)
    operands |= {"attn_mask": torch.rand(2, 1, 37, 40) > 0.3, "bias": randn(2, 37, 40, dtype=dtype)}
    check(operands, dropout_p=0.25, window=(9, 25), softcap=3.0, enable_gqa=True, scale=-0.3)


@pytest.mark.parametrize("shape", [(), (70,), (45, 1), (2, 1, 1), (45, 70), (2, 45, 70), (2, 1, 70)])
def test_a_term_is_summed_over_all_that_shares_it(shape):
    check(qkv((2,), 45, 70) | {"bias": randn(*shape)}, is_causal=len(shape) != 1)


@pytest.mark.parametrize("window", [(0, 0), (3, None), (-40, None), (None, -35), (-70, 90), (2**61, 5)])
def test_windows(window):
    check(qkv((), 67, 99) | {"bias": randn(67, 99)}, window=window)


def test_each_operand_shared_in_its_own_way():
    shapes = {"query": (1, 2, 5, 4), "key": (3, 1, 7, 4), "value": (3, 2, 7, 6), "attn_mask": (3, 1, 5, 7)}
    check({name: randn(*shape) for name, shape in shapes.items()} | {"bias": randn(2, 1, 7)}, dropout_p=0.5)


@pytest.mark.parametrize("wanted", ["query", "key", "value", "bias"])
def test_one_gradient_alone(wanted):
    operands = qkv((2,)) | {"bias": randn(2, 21, 43)}
    check({name: x.detach().requires_grad_(name == wanted) for name, x in operands.items()})


@pytest.mark.parametrize(("width", "value_width"), [(1, 1), (576, 20), (20, 300), (0, 3)])
def test_widths(width, value_width):
    check(qkv((), 18, 35, width, value_width) | {"bias": randn(18, 35)})


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3}, {"window": (-300, 500)}])
def test_one_query_has_its_keys_cut_into_parts(options):
    check(qkv((1, 4), 1, 600, key_batch=(1, 2)) | {"attn_mask": torch.arange(600) > 290}, enable_gqa=True, **options)


def test_padding_at_both_ends_and_rows_that_see_nothing():
    positions = torch.arange(130)
    mask = torch.stack([positions < 40, (positions > 70) & (positions < 100), positions < 0])[:, None]
    operands = qkv((3,), 20, 130) | {"attn_mask": mask, "bias": randn(3, 20, 130)}
    check(operands)
    result = anystride.scaled_dot_product_attention(**operands, backend="triton")
    gradients = torch.autograd.grad(result, [x for x in operands.values() if x.requires_grad], result / result)
    assert not any(x[2].any() for x in (result, *gradients))


def test_special_values():
    operands = qkv((), 4, 40) | {"attn_mask": torch.zeros(4, 40)}
    operands["attn_mask"][0], operands["attn_mask"][1, :35] = -math.inf, -math.inf
    check(operands)
    operands["attn_mask"][2], operands["attn_mask"][3, 37] = torch.finfo(torch.float32).min, math.nan
    result = anystride.scaled_dot_product_attention(**operands, backend="triton")
    assert_close(result[2], operands["value"].mean(0), 1e-5)
    assert result.isnan().all(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize("sizes", [((0,), 3, 4), ((2,), 0, 4), ((2,), 3, 0)])
def test_empty(sizes):
    check(qkv(*sizes))


def test_more_programs_than_one_grid_takes(monkeypatch):
    monkeypatch.setattr(launch, "MOST_PROGRAMS", 2)
    check(qkv((5,), 3, 4))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow to interpret")
def test_more_than_65535_batches_on_a_stream_of_its_own():
    with torch.cuda.stream(torch.cuda.Stream()):
        check(qkv((70_000,), 3, 4))


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "softcap": 2.0}, {"window": (3, 5)}])
def test_variable_lengths(options):
    queries, keys = offsets_of([3, 0, 40, 2], 1), offsets_of([5, 4, 37, 0], 2)

    def loop(q, k, v):
        result = q.new_zeros(48, 4, 5)
        for rows, columns in zip(spans(queries), spans(keys), strict=True):
            parts = (x.transpose(0, 1) for x in (q[rows], k[columns], v[columns]))
            result[rows] = formula(*parts, enable_gqa=True, **options).transpose(0, 1)
        return result

    def packed(q, k, v):
        return ragged.varlen_attention(q, k, v, queries, keys, enable_gqa=True, **options)

    operands = {"q": randn(48, 4, 6), "k": randn(49, 2, 6), "v": randn(49, 2, 5)}
    Subject(packed, loop, "triton").verify(operands, measure=False)


def test_variable_lengths_draw_the_references_bits():
    (q, k, v), offsets, found = randn(3, 50, 2, 8), offsets_of([7, 43]), []
    for backend in ("triton", "reference"):
        torch.manual_seed(1)
        result = ragged.varlen_attention(q, k, v, offsets, offsets, dropout_p=0.4, backend=backend)
        found.append((result, *torch.autograd.grad(result, (q, k, v), q.detach())))
    torch.testing.assert_close(*found)


def test_vmap_gives_each_sample_its_own_bits():
    query, key, value = (x.detach() for x in qkv((3,), 1, 9).values())

    def each(backend):
        torch.manual_seed(1)
        attend = lambda q: anystride.scaled_dot_product_attention(q, key[0], value[0], None, 0.5, backend=backend)  # noqa: E731
        return torch.vmap(torch.func.grad(lambda q: attend(q).square().sum()), randomness="different")(query)

    torch.testing.assert_close(each("triton"), each("reference"))
