"""A large part of a tensor must not excuse a fault in a small part, and a small part's rounding is no fault."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from anystride.testing import Checker, assert_layouts, check_layouts
from tests.testing.faults import assume_dense, product
from tests.testing.test_faults import DAMAGED, WRONG, blame, reproduce

SHAPE = (3, 6, 7)
LARGE = {torch.float64: 1e15, torch.float32: 1e7, torch.float16: 4e3, torch.bfloat16: 1e7, torch.complex64: 1e7}
PLACES = {"channel": (..., 4), "row": (slice(None), 2), "batch": (1,), "element": (1, 2, 4)}
FAULTS = {
    "negated": lambda x: -x,
    "zero": torch.zeros_like,
    "half as much again": lambda x: 1.5 * x,
}
transposed = Checker(layouts=["transposed"])


def spoiling(place, fault):
    """Copies a tensor, with a fault in one place unless it is contiguous."""

    def read(x):
        copy = x.clone(memory_format=torch.contiguous_format)
        if not x.is_contiguous():
            copy[place] = fault(copy[place])
        return copy

    return read


def small_only_at(place, dtype):
    scales = torch.full(SHAPE, LARGE[dtype], dtype=dtype)
    scales[place] = 1
    return scales


@pytest.mark.parametrize(
    ("shape", "make", "others"),
    [
        ((3, 5), torch.randn, [1e7, 1, 1, 1]),
        ((5,), torch.randn, [1e7] * 4),
        ((5,), torch.ones, [1e30, 1e20, 1e10, 1e5]),
    ],
)
def test_a_large_channel_does_not_excuse_a_small_one(shape, make, others):
    report = check_layouts(lambda x: x * torch.tensor([*others, 1 if x.is_contiguous() else -1]), make(shape))
    assert blame(report) == {(0, "forward", WRONG)} and "stepped" in {x.layout for x in report.failures}


# Every place in every dtype. The faults take turns, so that each meets every place and every dtype.
@pytest.mark.parametrize(
    ("place", "dtype", "fault"),
    [(*case, fault) for case, fault in zip(itertools.product(PLACES, LARGE), itertools.cycle(FAULTS))],
    ids=str,
)
def test_a_fault_in_the_only_small_part(place, fault, dtype):
    read, scales = spoiling(PLACES[place], FAULTS[fault]), small_only_at(PLACES[place], dtype)
    x = torch.randn(SHAPE, dtype=dtype)
    assert blame(transposed.check_layouts(lambda x: read(x) * scales, x)) == {(0, "forward", WRONG)}
    assert blame(transposed.check_layouts(read, x * scales)) == {(0, "forward", WRONG)}

    def in_backward(x):
        result = x * scales
        result.register_hook(read)
        return result

    assert blame(transposed.check_layouts(in_backward, x.requires_grad_())) == {("grad", "backward", WRONG)}


@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1.001), (torch.float64, 1 + 1e-9)])
def test_a_slight_fault_in_a_small_element(dtype, factor):
    read, scales = spoiling(PLACES["element"], lambda x: factor * x), small_only_at(PLACES["element"], dtype)
    (failure,) = transposed.check_layouts(lambda x: read(x) * scales, torch.randn(SHAPE, dtype=dtype)).failures
    assert failure.detail.startswith("result[1, 2, 4] is") and "1 of 126 elements" in failure.detail


def test_a_small_channel_that_is_misread_after_a_sum():
    weight = torch.randn(7, 4) * torch.tensor([1e8, 1e8, 1e8, 1])

    def project(x, read=assume_dense):
        return torch.cat([x @ weight[:, :3], read(x) @ weight[:, 3:]], -1)

    report = transposed.check_layouts(project, x := torch.randn(SHAPE))
    assert blame(report) == {(0, "forward", WRONG)}
    (failure,) = report.failures
    with pytest.raises(AssertionError, match="transposed: wrong value"):
        reproduce(failure, project, x)
    reproduce(failure, lambda x: project(x, torch.clone), x)  # and it passes once the fault is mended


def test_a_small_gradient_of_an_expanded_operand():
    scales = small_only_at(PLACES["batch"], torch.float32)
    faulty = product(saved=spoiling(PLACES["batch"], FAULTS["negated"]))
    x, y = torch.randn(SHAPE, requires_grad=True), scales * torch.randn(SHAPE)
    report = Checker(layouts=["expanded rows"]).check_layouts(faulty, x, y)
    assert blame(report) == {(1, "backward", WRONG)}


def test_a_wrong_fill_beside_large_values():
    report = transposed.check_layouts(
        lambda x: F.pad(1e7 * x, (0, 1), value=0 if x.is_contiguous() else 1), torch.randn(SHAPE)
    )
    assert blame(report) == {(0, "forward", WRONG)}


def test_a_write_to_a_small_channel_does_not_pass_for_state():
    def scribble(x):
        result = x * small_only_at(PLACES["channel"], x.dtype)
        x.data[PLACES["channel"]] *= 2
        return result

    assert blame(transposed.check_layouts(scribble, torch.randn(SHAPE))) == {(0, "forward", DAMAGED)}


def by_layout(contiguous, strided):
    """Two sound routes to one value, as in a kernel with a fast path."""
    return lambda x: contiguous(x) if x.is_contiguous() else strided(x)


def beside_large(fn):
    return lambda x: torch.cat([x.flatten(), fn(x).flatten()])


def gelu_by_erfc(x):
    return x / 2 * (-x / 2**0.5).erfc()


def gelu_by_erf(x):
    return x / 2 * (1 + (x / 2**0.5).erf())


SCALES = torch.logspace(-6, 6, 33)
WEIGHT = torch.randn(33, 33, generator=torch.Generator().manual_seed(0))
ROUNDING = {
    "channels of every size": lambda x: x @ (WEIGHT * SCALES).to(x.dtype),
    "sums that cancel": beside_large(lambda x: (x - x.mean(0)).sum(0)),
    "two routes subtracted": beside_large(lambda x: x @ x.mT - (x[:, None] * x).sum(-1)),
    "zero by one route only": beside_large(by_layout(lambda x: x - x, lambda x: x / 3 * 3 - x)),
    "a tail that one route absorbs": by_layout(lambda x: gelu_by_erfc(3 * x), lambda x: gelu_by_erf(3 * x)),
    "saturation": lambda x: F.gelu(4 * x, approximate="tanh"),
    "tiny probabilities": lambda x: (15 * x).softmax(0),
    "ties": by_layout(lambda x: x.argmax(0), lambda x: len(x) - 1 - x.float().flip(0).argmax(0)),
}


@pytest.mark.parametrize("name", ROUNDING)
def test_rounding_in_a_small_part_is_no_fault(name):
    assert_layouts(ROUNDING[name], torch.randn(17, 33, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_whole_numbers_that_cancel(dtype):
    residue = beside_large(by_layout(lambda x: x / 7 - x / 7, lambda x: x / 7 - x * (1 / 7)))
    assert_layouts(lambda x: residue(x)[: x.numel() + 20], torch.arange(1, 100).view(9, 11).to(dtype))


def test_a_function_that_rejects_other_values():
    def strict(p):
        assert (p.sum(-1) - 1).abs().max() < 1e-4
        return torch.cat([p.flatten(), by_layout(lambda p: p - p, lambda p: p / 3 * 3 - p)(p)[0]])

    assert_layouts(strict, torch.randn(5, 33).softmax(-1))
