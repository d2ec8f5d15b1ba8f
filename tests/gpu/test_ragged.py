import functools

import pytest
import torch

import anystride
from anystride import ragged
from anystride.gpu.segments import check_on_device
from anystride.runtime import program
from tests.ragged.cases import check_by_component, jagged, offsets_of, randn, spans, strided_nested
from tests.testing.subjects import Subject

LENGTHS, OTHERS = [3, 0, 70, 1], [5, 2, 17, 4]
FORMS = {
    "jagged": jagged,
    "holes": functools.partial(jagged, holes=True),
    "strided": lambda parts, _: strided_nested(parts),
    "transposed": lambda parts, _: strided_nested(parts, transposed=True),
    "dense": lambda parts, _: torch.stack(parts),
}


def batch(form, *sizes, dtype=torch.float32):
    parts = [torch.randn([x if isinstance(x, int) else x[n] for x in sizes]).to(dtype) for n in range(len(LENGTHS))]
    return FORMS[form](parts, next((n for n, x in enumerate(sizes) if not isinstance(x, int)), 0))


def test_the_founding_case():
    a, b = [randn(2, 3), randn(4, 5)], [randn(3, 2), randn(5, 1)]
    grad_output, pad = torch.randn(2, 4, 2), torch.nn.functional.pad
    with anystride.trace() as launches:
        with anystride.use_backend("triton"):
            padded = ragged.to_padded_tensor(ragged.bmm(strided_nested(a), strided_nested(b)), 0.0)
        found = torch.autograd.grad(padded, a + b, grad_output)
    assert [(x.backend, x.copied) for x in launches] == [("triton", 0)] * 5
    expected = torch.stack([pad(a[0] @ b[0], (0, 0, 0, 2)), pad(a[1] @ b[1], (0, 1))])
    torch.testing.assert_close((padded, found), (expected, torch.autograd.grad(expected, a + b, grad_output)))


def test_every_layout(verify_layouts):
    offsets = offsets_of([0, 9], 1)

    def loop(values, weights):
        parts = [values[rows] @ weights[n] for n, rows in enumerate(spans(offsets))]
        return torch.nn.functional.pad(torch.cat(parts), (0, 0, 1, 2))

    subject = Subject(lambda **x: ragged.segment_matmul(offsets=offsets, **x), loop, "triton", workspace=8000)
    verify_layouts(subject, {"values": randn(12, 10), "weights": randn(2, 10, 11)})


def test_a_bias_and_an_empty_group():
    def grouped(**x):
        return ragged.grouped_mm(**x, offs=torch.tensor([3, 3, 12]))

    def loop(a, b, bias):
        return torch.cat([a[:3] @ b[0] + bias[0], a[3:] @ b[2] + bias[2]])

    operands = {"a": randn(12, 20), "b": randn(3, 20, 17), "bias": randn(3, 17)}
    Subject(grouped, loop, "triton").verify(operands, measure=False)


@pytest.mark.parametrize(
    ("left", "right", "m", "k", "n", "dtype"),
    [
        ("holes", "dense", LENGTHS, 20, 9, torch.float16),
        ("dense", "jagged", 9, 32, LENGTHS, torch.bfloat16),
        ("jagged", "holes", 6, LENGTHS, 9, torch.float64),
        ("jagged", "jagged", LENGTHS, 6, OTHERS, torch.float32),
        ("transposed", "strided", LENGTHS, OTHERS, [4, 2, 1, 8], torch.float32),
        ("jagged", "dense", LENGTHS, 40, 1, torch.float32),
    ],
)
def test_products(left, right, m, k, n, dtype):
    operands = [batch(left, m, k, dtype=dtype), batch(right, k, n, dtype=dtype)]
    check_by_component(ragged.bmm, torch.mm, operands, "triton")


@pytest.mark.parametrize("width", [9, 200])
def test_a_shared_weight_is_summed_over_components_and_heads(width):
    operands = [batch("jagged", 2, LENGTHS, 70), torch.randn(70, width)]
    check_by_component(ragged.matmul, torch.matmul, operands, "triton", shared=[1])


@pytest.mark.parametrize("form", ["holes", "transposed"])
@pytest.mark.parametrize("dim", [1, 2])
def test_softmax(form, dim):
    def softmax(x, backend):
        return ragged.softmax(x, dim, backend=backend)

    check_by_component(softmax, lambda x: x.softmax(dim - 1), [batch(form, [3, 2, 300, 1], 21)], "triton")


def test_padding_and_back():
    padded = randn(4, 70, 3)
    with anystride.use_backend("triton"), anystride.trace() as launches:
        found = ragged.to_padded_tensor(ragged.from_padded(padded, LENGTHS), -2.0)
        (gradient,) = torch.autograd.grad(found, padded, padded.detach())
    kept = (torch.arange(70) < torch.tensor(LENGTHS)[:, None])[..., None]
    assert torch.equal(found, padded.where(kept, -2)) and torch.equal(gradient, padded * kept)
    assert {launch.backend for launch in launches} == {"triton"}


def test_offsets_are_read_once_for_forward_and_backward(monkeypatch):
    reads, original = [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, **options: reads.append(x.shape) or original(x, **options))
    values, weights, offsets = randn(9, 4), randn(2, 4, 3), offsets_of([4, 5])
    ragged.segment_matmul(values, offsets, weights, backend="triton").sum().backward()
    assert len(reads) == 1


def test_a_program_finds_its_segment_among_many():
    lengths = torch.randint(3, (140,)) * (torch.arange(140) % 50 > 3)
    lengths[130] = 70
    offsets, owners = offsets_of(lengths.tolist(), 21), torch.arange(140).repeat_interleave(lengths)

    def gathered(values, weights):
        return torch.nn.functional.pad((values[21:-2, None] @ weights[owners])[:, 0], (0, 0, 21, 2))

    subject = Subject(functools.partial(ragged.segment_matmul, offsets=offsets), gathered, "triton")
    subject.verify({"values": randn(len(owners) + 23, 8), "weights": randn(140, 8, 8).detach()}, measure=False)


def test_new_offsets_need_no_new_plan(fresh_plans):
    x, weights, counts = torch.randn(40, 1, 16), torch.randn(2, 16, 16), []
    for cut in (17, 18, 23):
        offsets = torch.tensor([0, cut, 40])
        with anystride.use_backend("triton"):
            attended = ragged.varlen_attention(x, x, x, offsets, offsets)
            found = ragged.segment_matmul(attended[:, 0], offsets, weights)
        parts = [(y @ y.T / 4).softmax(1) @ y @ w for y, w in zip(x[:, 0].tensor_split([cut]), weights, strict=True)]
        torch.testing.assert_close(found, torch.cat(parts), rtol=1e-4, atol=1e-4)
        counts.append(program.traces)
    assert counts[0] == counts[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a failed assertion leaves a GPU unusable")
@pytest.mark.parametrize("table", [[0, 5, 4], [-1, 2, 3], [0, 3, 10], [[4], [2]], [[0, 4], [3, 1]], [[0, 1], [5, -1]]])
def test_the_check_that_a_graph_records(table):
    assert check_on_device(torch.tensor([[1, 2], [3, 6]]), 9).tolist() == [2, 6]
    with pytest.raises(RuntimeError, match="offsets that are out of range"):
        check_on_device(torch.tensor(table), 9)


def test_calls_that_wait_for_the_device_are_tagged_for_the_compiler():
    waiting = ["ragged_product", "ragged_softmax", "ragged_softmax_backward", "lazy_sum", "lazy_reduction"]
    for name in (*waiting, "attention", "varlen_attention"):
        assert (torch.Tag.cudagraph_unsafe in getattr(torch.ops.anystride, name).default.tags) == (name in waiting)
