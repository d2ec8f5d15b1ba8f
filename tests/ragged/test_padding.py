import math

import pytest
import torch

import anystride
from anystride import ragged
from anystride.core.operands import FLOATING
from tests.ragged.cases import check_by_component, jagged, randn, strided_nested
from tests.testing.subjects import Subject

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
both = pytest.mark.parametrize("backend", ["cpu", "reference"])
KINDS = {
    "jagged": lambda x: jagged(x),
    "holes": lambda x: jagged(x, holes=True),
    "jagged, transposed": lambda x: jagged(x, holes=True).transpose(1, -1),
    "strided": strided_nested,
    "strided, transposed": lambda x: strided_nested(x).transpose(1, -1),
}


def padded_to(x, shape, padding):
    amounts = [n for size, wanted in zip(x.shape[::-1], shape[::-1], strict=True) for n in (0, wanted - size)]
    return torch.nn.functional.pad(x, amounts, value=padding)


@both
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inner", [(9,), (3, 17), (1,)])
@pytest.mark.parametrize("extra", [None, 2])
def test_to_padded_tensor(backend, kind, inner, extra):
    x = KINDS[kind]([torch.randn(n, *inner) for n in (2, 0, 19, 1)])
    shape = [max(sizes) + (extra or 0) for sizes in zip(*(y.shape for y in x.unbind()), strict=True)]

    def operator(x, backend):
        return ragged.to_padded_tensor(x, -3.5, extra and (4, *shape), backend=backend)

    assert check_by_component(operator, lambda y: padded_to(y, shape, -3.5), [x], backend).is_contiguous()


@both
@pytest.mark.parametrize("lengths", [[3], [1], [1, 0], [0, 0]])
@pytest.mark.parametrize("size", [None, (3, 2), (2, 1), (4, 0)])
def test_a_larger_batch_and_a_shorter_length(backend, lengths, size):
    parts = [randn(n) for n in lengths]
    found = ragged.to_padded_tensor(jagged(parts), -math.inf, size, backend=backend)
    expected = torch.full(size or (len(lengths), max(lengths)), -math.inf)
    for row, part in zip(range(len(parts)), parts, strict=True):
        expected[row, : len(part)] = part[: expected.shape[1]]
    grad_output = torch.randn_like(expected)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, parts, grad_output)) for x in (found, expected)))


@both
@pytest.mark.parametrize("dtype", FLOATING)
def test_from_padded(backend, dtype):
    lengths = torch.tensor([2, 0, 5, 1], dtype=torch.int32)
    subject = Subject(
        lambda padded: ragged.from_padded(padded, lengths).values(),
        lambda padded: padded[torch.arange(5) < lengths[:, None]],
        backend,
        400,
    )
    operands = {"padded": randn(4, 5, 3, 9, dtype=dtype)}
    subject.verify_layouts(operands) if dtype == torch.float32 else subject.verify(operands)
    assert ragged.from_padded(operands["padded"], [2, 0, 5, 1]).offsets().tolist() == [0, 2, 2, 7, 8]


def test_integers_keep_every_bit():
    padded = torch.tensor([[2**62 + 1, 5, 6], [-7, 8, 9]])
    with anystride.trace() as launches:
        again = ragged.to_padded_tensor(ragged.from_padded(padded, [1, 3]), -100)
    assert again.tolist() == [[2**62 + 1, -100, -100], [-7, 8, 9]] and {x.backend for x in launches} == {"reference"}


def test_padding_at_the_ends_of_a_type():
    for dtype, padding, expected in ((torch.int64, 2**63 - 1, 2**63 - 1), (torch.float16, -1e9, -math.inf)):
        assert (
            ragged.to_padded_tensor(ragged.from_padded(torch.ones(2, 1, dtype=dtype), [0, 1]), padding)[0].item()
            == expected
        )


def test_results_know_their_longest_length(fresh_compiler):
    def function(x):
        return ragged.matmul(x, torch.ones(4, 4))

    x = ragged.from_padded(torch.randn(3, 7, 2, 4), [7, 5, 7]).transpose(1, 2)
    for y in (x, function(x), torch.compile(function, backend="aot_eager", fullgraph=True)(x)):
        assert torch.nested.to_padded_tensor(y, 0.0).shape == (3, 2, 7, 4)


def test_compiled_padding_for_any_number_of_components(fresh_compiler):
    padded = torch.compile(lambda x: ragged.to_padded_tensor(x, 0.0, (x.size(0), 3)), backend="aot_eager")
    for count in (3, 4):
        assert padded(jagged([torch.ones(2)] * count)).tolist() == [[1, 1, 0]] * count
