"""Each fault is found and laid at the right door, and its reproducer reproduces it."""

import pytest
import torch
import torch.nn.functional as F

from anystride.testing import Checker, assert_layouts, check_layouts
from tests.testing import faults
from tests.testing.faults import load, on_gradient, operands, product

WRONG, DAMAGED, UNWRITTEN = "wrong value", "damaged input", "unwritten result"

# A maker of the operator; all (operand, phase, problem) to be found; a layout that must fail; and one that must not.
PLANTED = {
    "forward assumes dense memory": (
        lambda: product(faults.assume_dense),
        {(1, "forward", WRONG)},
        "transposed",
        "unaligned",
    ),
    "backward assumes a dense gradient": (
        lambda: on_gradient(faults.assume_dense),
        {("grad", "backward", WRONG)},
        "expanded scalar",
        "unaligned",
    ),
    "backward assumes a dense input": (
        lambda: product(saved=faults.assume_dense),
        {(1, "backward", WRONG)},
        "stepped",
        "unaligned",
    ),
    "forward checks only the last stride": (
        lambda: product(faults.check_last_stride),
        {(1, "forward", WRONG)},
        "outer axes exchanged",
        "transposed",
    ),
    "backward checks only the last stride": (
        lambda: on_gradient(faults.check_last_stride),
        {("grad", "backward", WRONG)},
        "padded rows",
        "stepped",
    ),
    "backward views its gradient": (
        lambda: on_gradient(faults.view_flat),
        {("grad", "backward", "error")},
        "transposed",
        "stepped",
    ),
    "the storage offset is ignored": (
        lambda: product(faults.ignore_offset),
        {(1, "forward", WRONG)},
        "unaligned",
        "transposed",
    ),
    "the gradient is read with the input's strides": (
        lambda: product(backward=lambda grad, y: load(grad, y.stride())),
        {(1, "backward", WRONG), ("grad", "backward", WRONG)},
        "transposed",
        "unaligned",
    ),
    "strides are missing from a cache key": (
        lambda: product(faults.cache_by_shape()),
        {(1, "forward", WRONG)},
        "transposed",
        "unaligned",
    ),
    "offsets have 32 bits": (
        lambda: product(faults.use_32_bits),
        {(1, "forward", WRONG)},
        "offsets past 2**31",
        "stepped",
    ),
    "a strided input is written": (
        lambda: product(faults.write_if_strided),
        {(1, "forward", DAMAGED)},
        "transposed",
        "unaligned",
    ),
    "an input is always written": (
        lambda: product(faults.write_always),
        {(1, "forward", DAMAGED)},
        "contiguous",
        "transposed",
    ),
    "the gradient is written": (
        lambda: on_gradient(faults.write_always),
        {("grad", "backward", DAMAGED)},
        "contiguous",
        "transposed",
    ),
    "a gap is written": (lambda: product(faults.write_after_row), {(1, "forward", DAMAGED)}, "padded rows", "stepped"),
    "a load runs past the end": (
        lambda: product(faults.read_past_end),
        {(1, "forward", WRONG)},
        "contiguous",
        "stepped",
    ),
    "a result is always partly unwritten": (
        lambda: product(faults.skip_tail),
        {("all", "forward", UNWRITTEN)},
        "contiguous",
        "transposed",
    ),
    "a strided result is partly unwritten": (
        lambda: product(faults.skip_tail_if_strided),
        {(1, "forward", UNWRITTEN)},
        "stepped",
        "padded rows",
    ),
    "a gradient is partly unwritten": (
        lambda: on_gradient(faults.skip_tail_if_strided),
        {("grad", "backward", UNWRITTEN)},
        "stepped",
        "padded rows",
    ),
}


def blame(report):
    return {(x.operand, x.phase, x.problem) for x in report.failures}


def reproduce(failure, fn, *args, **kwargs):
    exec(failure.reproducer, {"fn": fn, "args": args, "kwargs": kwargs})


def test_the_kernels_are_sound_without_a_fault():
    assert_layouts(product(), *operands())


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault(name):
    make, expected, failing, passing = PLANTED[name]
    args = operands()
    report = check_layouts(make(), *args)
    assert blame(report) == expected, str(report)
    layouts = {x.layout for x in report.failures}
    assert failing in layouts and passing not in layouts

    for failure in (x for x in report.failures if x.layout == failing):
        with pytest.raises(RuntimeError if failure.problem == "error" else AssertionError):
            reproduce(failure, make(), *args)
        reproduce(failure, product(), *args)  # and it passes once the fault is mended


def test_a_fault_that_needs_two_operands():
    def add(x, y):
        both = not x.is_contiguous() and x.stride() == y.stride()
        return faults.assume_dense(x) + faults.assume_dense(y) if both else x + y

    report = check_layouts(add, *torch.randn(2, 3, 5))
    assert blame(report) == {("all", "forward", WRONG)}
    with pytest.raises(AssertionError, match="all, transposed: wrong value in forward"):
        reproduce(report.failures[0], add, *torch.randn(2, 3, 5))


def test_a_fault_with_aliased_operands():
    def product_with_shortcut(x, y):
        return x @ x if x.data_ptr() == y.data_ptr() else x @ y.mT

    (failure,) = check_layouts(product_with_shortcut, *torch.randn(2, 3, 3)).failures
    assert (failure.operand, failure.layout, failure.view) == (1, "aliased", "the memory of x")


def test_a_plan_that_outlives_its_call():
    seen = []

    def double(x):
        seen.extend([x.stride()] * (x.stride() == (1, 3)))
        return 2 * load(x, seen[0] if seen and x.is_contiguous() else None)

    report = Checker(layouts=["transposed", "contiguous again"]).check_layouts(double, x := torch.randn(3, 5))
    assert [(x.operand, x.layout) for x in report.failures] == [("all", "contiguous again")]
    seen.clear()
    with pytest.raises(AssertionError, match="contiguous again: wrong value"):
        reproduce(report.failures[0], double, x)


def test_a_fault_in_the_given_layout_only():
    report = check_layouts(lambda x: x + (x.stride(0) == 50), torch.randn(3, 50)[:, 7:12])
    assert [(x.layout, x.view) for x in report.failures] == [
        ("as given", "float32 (3, 5) with strides (50, 1), offset 7")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_one_wrong_element_of_any_type(dtype):
    def copy(x):
        out = x.contiguous().clone()
        out[-1, -1] = out[-1, -1] if x.stride(-1) == 1 else 0
        return out

    report = Checker(layouts=["transposed"]).check_layouts(copy, (1 + torch.rand(30, 50)).to(dtype))
    assert blame(report) == {(0, "forward", WRONG)} and "1 of 1500 elements" in report.failures[0].detail


@pytest.mark.parametrize(
    "then",
    [
        lambda x: 1e-9 * x,
        lambda x: x.masked_fill(torch.ones(3, 5).bool().triu(1), -1e9),
        F.dropout,
        lambda x: x.argsort(),
    ],
    ids=["tiny", "large fills", "random", "indices"],
)
def test_nothing_after_a_fault_hides_it(then):
    report = Checker(layouts=["transposed", "padded rows"]).check_layouts(
        lambda x: then(faults.assume_dense(x)), torch.randn(3, 5)
    )
    assert blame(report) == {(0, "forward", WRONG)} and report.failures[-1].layout == "padded rows"


def test_a_floating_mask_does_not_pass_for_noise():
    def softmax(x, mask):
        return (faults.assume_dense(x) + (1 - mask) * -1e9).softmax(-1)

    report = Checker(layouts=["transposed"]).check_layouts(softmax, torch.randn(3, 5), torch.ones(3, 5).tril(1))
    assert blame(report) == {(0, "forward", WRONG)}


def test_misread_indices_stay_in_range():
    def take(table, index):
        return table[index.as_strided(index.shape, faults.dense(index))]

    report = Checker(layouts=["stepped"]).check_layouts(take, torch.randn(9), index=torch.tensor([3, 0, 8, 1]))
    assert blame(report) == {("index", "forward", WRONG)}


def test_a_reproducer_for_a_keyword():
    x, y = operands()
    (failure,) = Checker(layouts=["stepped"]).check_layouts(fn := product(saved=faults.assume_dense), x, y=y).failures
    assert failure.operand == "y" and "with_layout(kwargs['y']" in failure.reproducer
    with pytest.raises(AssertionError, match="not close"):
        reproduce(failure, fn, x, y=y)


# PyTorch 2.11 and 2.13 have the faults below. Each test first sees for itself whether this version does.


def raises(work):
    try:
        work()
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("layout", ["overlapping", "as given"])
def test_attention_with_an_overlapping_query(layout):
    query, (key, value) = torch.randn(1, 2, 12).unfold(-1, 8, 1), torch.randn(2, 1, 2, 7, 8)
    exact = (query @ key.mT / 8**0.5).softmax(-1) @ value
    faulty = not torch.allclose(F.scaled_dot_product_attention(query, key, value), exact, atol=1e-4)
    report = Checker(layouts=[layout]).check_layouts(F.scaled_dot_product_attention, query, key, value)
    assert {(x.operand, x.phase) for x in report.failures} == ({(0, "forward")} if faulty else set())
    for failure in report.failures:
        assert failure.problem in (WRONG, UNWRITTEN)
        with pytest.raises(AssertionError):
            reproduce(failure, F.scaled_dot_product_attention, query, key, value)


def test_grouped_mm_with_an_expanded_gradient():
    a, b = torch.randn(24, 16, requires_grad=True), torch.randn(3, 16, 8, requires_grad=True)
    offs = torch.tensor([8, 16, 24], dtype=torch.int32)
    faulty = raises(lambda: F.grouped_mm(a, b, offs=offs).sum().backward())
    report = check_layouts(F.grouped_mm, a, b, offs=offs)
    found = [x for x in report.failures if (x.operand, x.layout) == ("grad", "expanded scalar")]
    assert [(x.phase, x.problem) for x in found] == [("backward", "error")] * faulty
    assert all(raises(lambda x=x: reproduce(x, F.grouped_mm, a, b, offs=offs)) for x in found)


def test_median_along_an_expanded_axis():
    column = torch.arange(8.0)[:3, None]
    faulty = not torch.equal(column.expand(3, 5).median(-1).values, column[:, 0])
    report = check_layouts(torch.median, torch.randn(3, 5), -1)
    assert blame(report) == ({(0, "forward", WRONG)} if faulty else set())


def test_gelu_with_an_overlapping_gradient():
    x = torch.randn(3, 37, requires_grad=True)
    faulty = raises(lambda: F.gelu(x).backward(torch.randn(39).unfold(0, 37, 1)))
    assert blame(check_layouts(F.gelu, x)) == ({("grad", "backward", "error")} if faulty else set())
