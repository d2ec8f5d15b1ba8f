import pytest
import torch
from torch import ones, tensor
from torch.utils.checkpoint import CheckpointError, checkpoint

import anystride
from anystride import ragged
from tests.ragged.cases import jagged, strided_nested

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def rows(*lengths, width=3):
    return jagged([ones(n, width) for n in lengths])


def segments(*offsets):
    return ragged.segment_matmul(ones(5, 3), tensor(offsets), ones(len(offsets) - 1, 3, 2))


def attend(q=(5, 2, 4), k=(6, 2, 4), v=(6, 2, 4), q_offsets=(0, 2, 5), k_offsets=(0, 1, 6), **options):
    return ragged.varlen_attention(ones(q), ones(k), ones(v), tensor(q_offsets), tensor(k_offsets), **options)


def raw(offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(ones(5, 3), tensor(offsets), lengths and tensor(lengths))


CASES = [
    (
        lambda: segments(0, 3, 2, 5),
        ValueError,
        "component 1 of values runs from 3 to 2, but offsets that do not decrease",
    ),
    (lambda: segments(-1, 3), ValueError, "component 0 of values runs from -1 to 3, but offsets that are not negative"),
    (lambda: segments(0, 2, 6), ValueError, "component 1 of values runs from 2 to 6, but an end no later than .* 5"),
    (lambda: segments(0, 2**63 - 1, -(2**63), 1), ValueError, "component 0"),
    (lambda: segments(0.0, 5.0), TypeError, "offsets has dtype torch.float32"),
    (
        lambda: ragged.segment_matmul(ones(5, 3), tensor([0, 5]), ones(2, 3, 2)),
        ValueError,
        r"offsets has shape \(2,\), but \(3,\)",
    ),
    (lambda: ragged.segment_matmul(ones(5, 3), [0, 5], ones(1, 3, 2)), TypeError, "offsets is of type list"),
    (lambda: ragged.segment_matmul(ones(5, 3), tensor([0, 5]), ones(1, 4, 2)), ValueError, "weights has shape"),
    (lambda: ragged.segment_matmul(ones(5, 3), tensor([0, 5]), ones(1, 3, 2), ones(2)), ValueError, "bias has shape"),
    (lambda: ragged.segment_matmul(ones(5, 3), tensor([0, 5]), ones(1, 3, 2).half()), TypeError, "weights has dtype"),
    (lambda: ragged.grouped_mm(ones(5, 3), ones(2, 3, 2)), ValueError, "offs is None"),
    (lambda: ragged.grouped_mm(ones(2, 5, 3), ones(2, 3, 2), offs=tensor([1, 2])), ValueError, "offs is given"),
    (lambda: ragged.grouped_mm(ones(5, 3), ones(2, 3, 2), offs=tensor([3, 2])), ValueError, "component 1 of a runs"),
    (
        lambda: ragged.grouped_mm(ones(5, 3), ones(2, 3, 2), offs=tensor([-1, 2], dtype=torch.int32)),
        ValueError,
        "component 0 of a runs from 0 to -1",
    ),
    (lambda: ragged.grouped_mm(ones(2, 4, 3), ones(3, 5), offs=tensor([1, 6])), ValueError, "component 1 of b runs"),
    (lambda: ragged.grouped_mm(ones(5, 3), ones(4, 2), offs=tensor([3])), ValueError, "equal inner sizes"),
    (
        lambda: ragged.grouped_mm(ones(5, 3), ones(2, 3, 2), offs=tensor([1, 2]), bias=ones(5, 2)),
        ValueError,
        "bias has",
    ),
    (lambda: ragged.bmm(rows(2, 1).mT, rows(2, 4)), ValueError, "component 1 of a has a size of 1, .* that of b, 4"),
    (lambda: ragged.bmm(rows(2, 4).mT, rows(2, 3)), ValueError, "component 1 of a has a size of 4, .* that of b, 3"),
    (lambda: ragged.bmm(rows(2, 1).mT, ones(2, 2, 5)), ValueError, "component 1 of a has an inner size of 1"),
    (lambda: ragged.bmm(rows(2, 1), ones(2, 4, 5)), ValueError, "component 0 of a has an inner size of 3"),
    (
        lambda: ragged.bmm(strided_nested([ones(2, 3), ones(2, 1)]), rows(3, 3)),
        ValueError,
        "component 1 of a has an inner",
    ),
    (lambda: ragged.bmm(rows(2, 1), ones(1, 3, 5)), ValueError, "b has 1 components"),
    (lambda: ragged.bmm(rows(2, 1), ones(3, 5)), ValueError, "b has 2 axes"),
    (lambda: ragged.bmm(raw([0, 2, 5], [3, 1]), ones(2, 3, 5)), ValueError, "next component's start"),
    (lambda: ragged.matmul(ones(2, 3), ones(3, 5)), TypeError, "at least one nested"),
    (lambda: ragged.matmul(rows(2, 1), ones(3, 3, 5)), ValueError, "2 and 3 components"),
    (lambda: ragged.matmul(rows(2, 1), ones(3)), ValueError, "b has 1 axes"),
    (lambda: ragged.matmul(jagged([ones(2, 4, 3)], 1), ones(3, 3, 5)), ValueError, "a head axis of 2"),
    (lambda: ragged.to_padded_tensor(ones(2, 3), 0), TypeError, "nested is an ordinary tensor"),
    (lambda: ragged.to_padded_tensor(rows(2, 1), "0"), TypeError, "padding is '0'"),
    (lambda: ragged.to_padded_tensor(rows(2, 1), 0, (2, 2, 2)), ValueError, "output_size is"),
    (lambda: ragged.to_padded_tensor(raw([0, 2, 2**40]), 0), ValueError, "component 1 of nested runs"),
    (lambda: ragged.from_padded(ones(2, 3), [1, 4]), ValueError, "component 1 has length 4, but one from 0 to 3"),
    (lambda: ragged.from_padded(ones(2, 3), tensor([1])), ValueError, "lengths has shape"),
    (lambda: ragged.softmax(rows(2, 1), 0), ValueError, "dim is 0"),
    (lambda: ragged.softmax(rows(2, 1), -3), ValueError, "dim is -3"),
    (lambda: ragged.softmax(raw([0, 3, 2]), 1), ValueError, "component 1 of source runs"),
    (lambda: attend(k_offsets=(0, 1, 7)), ValueError, "component 1 of the keys runs from 1 to 7"),
    (lambda: attend(k_offsets=(0, 6)), ValueError, "k_offsets has shape"),
    (lambda: attend(q=(5, 4, 4)), ValueError, "enable_gqa=True"),
    (lambda: attend(v=(5, 2, 4)), ValueError, "v has tokens and heads"),
    (lambda: attend(q=(5, 8)), ValueError, "q has shape"),
    (lambda: attend(dropout_p=2), ValueError, "dropout_p is 2"),
    (
        lambda: anystride.scaled_dot_product_attention(rows(2, 1), ones(2, 2, 3), ones(2, 2, 3)),
        TypeError,
        "key is not jagged",
    ),
    (
        lambda: anystride.scaled_dot_product_attention(rows(2, 1), rows(2, 1), rows(1, 2)),
        ValueError,
        "component 1 of value",
    ),
    (lambda: anystride.scaled_dot_product_attention(*[rows(2, 1)] * 3, ones(2, 2)), ValueError, "attn_mask or bias"),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES)
def test_bad_input_raises_before_any_kernel(call, error, message):
    with anystride.trace() as launches, pytest.raises(error, match=message):
        call()
    assert not launches


def test_offsets_made_inside_a_checkpoint_are_an_error_and_those_made_outside_are_not():
    values, weights, offsets = torch.randn(5, 4, requires_grad=True), torch.randn(2, 4, 3), torch.tensor([0, 2, 5])

    def loss(x, make_offsets):
        return ragged.bmm(torch.nested.nested_tensor_from_jagged(x, make_offsets()), weights).values().sin().sum()

    def gradient(make_offsets):
        return torch.autograd.grad(checkpoint(loss, values, make_offsets, use_reentrant=False), values)

    torch.testing.assert_close(gradient(lambda: offsets), torch.autograd.grad(loss(values, offsets.clone), values))
    with pytest.raises(CheckpointError):
        gradient(offsets.clone)
