import copy
import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jvp, vmap

import anystride
from anystride import ragged
from anystride.core.operands import FLOATING
from anystride.jit import Kernel, Var
from anystride.ragged.cpu import product_kernel
from anystride.runtime import program
from tests.ragged.cases import offsets_of, randn, spans
from tests.testing.layouts import LAYOUTS, permuted
from tests.testing.subjects import Subject

both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def segment_formula(values, offsets, weights, bias=None):
    result = values.new_zeros(len(values), weights.shape[2]) + 0 * (values.sum() + weights.sum())
    for n, rows in enumerate(spans(offsets)):
        result[rows] = values[rows] @ weights[n] + (0 if bias is None else bias[n])
    return result


def segment_subject(offsets, backend="cpu"):
    """It may allocate its table of segments."""
    functions = (functools.partial(f, offsets=offsets) for f in (ragged.segment_matmul, segment_formula))
    return Subject(*functions, backend, 40 * len(offsets) + 8)


def segment_operands(rows, count, depth, width, dtype=torch.float32):
    shapes = {"values": (rows, depth), "weights": (count, depth, width), "bias": (count, width)}
    return {name: randn(*shape, dtype=dtype) for name, shape in shapes.items()}


def grouped_formula(a, b, offs=None, bias=None):
    if offs is None:
        result = a @ b
    else:
        groups = list(enumerate(spans(torch.nn.functional.pad(offs, (1, 0)))))
        if b.ndim == 3:
            return segment_formula(
                a,
                offsets_of([x.stop - x.start for _, x in groups]),
                b,
                None if bias is None else bias.expand(len(b), -1),
            )
        if a.ndim == 3:
            return grouped_formula(b.T, a.mT, offs, None if bias is None else bias[..., 0]).T
        result = torch.stack([a[:, x] @ b[x] for _, x in groups])
    return result if bias is None else result + bias


@pytest.mark.parametrize("sizes", [(5, 7), (8, 16)])
def test_every_layout(sizes):
    segment_subject(offsets_of([3, 0, 14], 1)).verify_layouts(segment_operands(20, 3, *sizes))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", ["stepped", "unaligned"])
def test_offsets_of_any_layout(dtype, layout):
    segment_subject(LAYOUTS[layout](offsets_of([3, 0, 14], 1, dtype))).verify(segment_operands(20, 3, 5, 7))


@both
@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize(
    ("rows", "lengths"), [(5, [0, 3, 0, 2, 0]), (12, [5, 3]), (0, [0, 0]), (4, [0, 0]), (4, []), (1, [1])]
)
def test_empty_components_and_rows_of_none(backend, dtype, rows, lengths):
    operands = segment_operands(rows, len(lengths), 5, 5, dtype)
    segment_subject(offsets_of(lengths), backend).verify(operands, measure=dtype == torch.float32)


@both
@pytest.mark.parametrize(("depth", "width"), [(0, 3), (3, 0), (1, 1)])
def test_empty_and_single_axes(backend, depth, width):
    segment_subject(offsets_of([2, 1, 0]), backend).verify(segment_operands(3, 3, depth, width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("lengths", "depth", "width"), [([1, 900, 7], 270, 300), ([3, 9000, 0, 2], 16, 24)])
def test_long_components_are_cut_on_every_target(target, dtype, lengths, depth, width):
    torch.set_num_threads(4)
    segment_subject(offsets_of(lengths)).verify(segment_operands(sum(lengths), len(lengths), depth, width, dtype))


@pytest.mark.parametrize("order", [(1, 2, 0), (2, 1, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("count", "depth", "width"), [(37, 9, 11), (17, 270, 70), (4, 1, 8), (33, 8, 1)])
def test_weights_with_the_component_axis_innermost(order, dtype, count, depth, width):
    torch.set_num_threads(3)
    lengths = [0, 110, *torch.randint(0, 40, (count - 2,)).tolist()]
    operands = segment_operands(sum(lengths), count, depth, width, dtype)
    operands["weights"] = permuted(operands["weights"], order).requires_grad_()
    for values in (operands["values"], permuted(operands["values"], (1, 0)).requires_grad_()):
        segment_subject(offsets_of(lengths)).verify(operands | {"values": values})
    stacked = {"a": operands["weights"], "b": permuted(randn(count, width, 5, dtype=dtype), order).requires_grad_()}
    Subject(ragged.grouped_mm, grouped_formula).verify(stacked)


@given(
    st.lists(st.integers(0, 120), max_size=6),
    st.sampled_from([1, 7, 16, 65, 257]),
    st.sampled_from([1, 8, 13, 64, 264]),
    st.data(),
)
def test_properties(lengths, depth, width, data):
    torch.set_num_threads(data.draw(st.integers(1, 5)))
    offsets = offsets_of(lengths, data.draw(st.integers(0, 2)))
    operands = segment_operands(int(offsets[-1]) + data.draw(st.integers(0, 2)), len(lengths), depth, width)
    for name, x in operands.items():
        arranged = LAYOUTS[
            data.draw(st.sampled_from(["contiguous", "transposed", "stepped", "padded rows", "expanded rows"]))
        ](x)
        operands[name] = arranged.requires_grad_() if x.numel() else x
    segment_subject(offsets).verify(operands, measure=False)


@pytest.mark.parametrize("cuts_rows", [True, False])
def test_one_long_component_among_many_short_ones_is_shared_out(monkeypatch, request, cuts_rows):
    """In place of its GEMMs, each task writes the number of their multiply-adds into the result."""

    def counting(components, tensors, task, split, result_bundle, **_):
        added = Var(0)
        line = product_kernel.Stretch(components.before(0), components.before(components.count))
        own, chunk = line.part(task.stretch, task.stretches), line.cost // split.num_splits
        for part in product_kernel._parts(components, tensors, task, own, chunk, result_bundle != 0):
            added.value += part.rows * part.columns * components.size(part.component, product_kernel.K) // part.parts
        counts = tensors.result.as_view(torch.int64).part(0).part(0).dense()
        counts.set(0, task.stretches)
        counts.set(1 + task.stretch, added.value)

    probe = Kernel(counting)
    probe._parameters = copy.copy(product_kernel.KERNELS[False]._parameters)
    probe._parameters._make = counting
    monkeypatch.setattr(product_kernel.KERNELS[False], "launch", probe.launch)
    program.forget()
    request.addfinalizer(program.forget)
    torch.set_num_threads(16)
    ends = torch.tensor([2] * 500 + [200_000] + [2] * 500).cumsum(0)
    rows = torch.ones(()).expand(int(ends[-1]), 64)
    operands = (rows, torch.ones(()).expand(1001, 64, 64)) if cuts_rows else (rows.T, rows)
    written = ragged.grouped_mm(*operands, offs=ends).flatten().view(torch.int64)
    work = written[1 : 1 + written[0]]
    assert 0.999 < work.sum() / (len(rows) * 64 * 64) <= 1 and work.max() < work.sum() / 32


@both
@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        *(((12, 5), (3, 5, 7), bias) for bias in (None, (7,), (3, 7))),
        *(((3, 7, 5), (5, 12), bias) for bias in (None, (7, 1), (3, 7, 1))),
        *(((5, 12), (12, 7), bias) for bias in (None, (7,), (5, 7), (3, 1, 7), ())),
        *(((3, 4, 5), (3, 5, 7), bias) for bias in (None, (3, 4, 7))),
    ],
)
def test_the_four_forms_of_grouped_mm(backend, a, b, bias):
    offs = None if len(a) == len(b) == 3 else torch.tensor([3, 3, 8], dtype=torch.int32)
    operands = {"a": randn(*a), "b": randn(*b)} | ({} if bias is None else {"bias": randn(*bias)})
    subject = Subject(*(functools.partial(f, offs=offs) for f in (ragged.grouped_mm, grouped_formula)), backend, 200)
    subject.verify(operands)
    subject.verify(operands, torch.ones(()).expand(ragged.grouped_mm(**operands, offs=offs).shape))


def test_new_offsets_need_no_new_plan(fresh_plans):
    values, weights = randn(40, 8), randn(4, 8, 8)

    def step():
        offs = torch.randint(0, 41, (4,)).sort().values
        found, expected = (f(values, weights, offs=offs) for f in (ragged.grouped_mm, grouped_formula))
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), (values, weights))) for y in (found, expected)))

    step()
    before = program.traces
    for _ in range(50):
        step()
    assert program.traces == before


def test_offsets_may_be_overwritten_before_backward():
    values, weights, offsets = randn(6, 2), randn(2, 2, 3), torch.tensor([0, 2, 6])
    results = ragged.segment_matmul(values, offsets, weights), ragged.grouped_mm(values, weights, offs=offsets[1:])
    expected = torch.autograd.grad(segment_formula(values, offsets, weights).sum(), weights)
    offsets.fill_(99)
    for result in results:
        torch.testing.assert_close(torch.autograd.grad(result.sum(), weights), expected)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_a_split_sum_among_bundled_components_has_the_same_bits_each_time(order):
    torch.set_num_threads(4)
    offsets = offsets_of([3] * 20 + [30_000] + [0, 5] * 10)
    operands = segment_operands(int(offsets[-1]), 41, 100, 70)
    operands["weights"] = permuted(operands["weights"], order).requires_grad_()
    segment_subject(offsets).verify(operands, measure=False)
    result = ragged.segment_matmul(offsets=offsets, **operands)
    first, *others = (torch.autograd.grad(result, operands["weights"], result, retain_graph=True)[0] for _ in range(9))
    assert all(torch.equal(first, other) for other in others)


def test_out_dtype_and_autocast():
    a, b, offs = torch.randn(12, 64).bfloat16(), torch.randn(3, 64, 7).bfloat16(), torch.tensor([3, 3, 12])
    wide = ragged.grouped_mm(a, b, offs=offs, out_dtype=torch.float32)
    torch.testing.assert_close(wide, grouped_formula(a.float(), b.float(), offs), atol=1e-4, rtol=0)
    with torch.autocast("cpu"):
        assert torch.equal(ragged.grouped_mm(a.float(), b, offs=offs), wide.bfloat16())


@both
def test_derivatives_of_any_order_stay_on_the_back_end(backend):
    def function(values, weights, bias):
        return ragged.segment_matmul(values, offsets_of([2, 0, 3]), weights, bias, backend=backend)

    operands = tuple(segment_operands(6, 3, 2, 3, torch.float64).values())
    with anystride.trace() as launches:
        assert gradcheck(function, operands, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, operands, check_fwd_over_rev=True)
    assert {launch.backend for launch in launches} == {backend}


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, None), (None, None, 2), (0, 3, 1)])
def test_torch_func(axes):
    offsets, operands = (
        offsets_of([2, 0, 3]),
        [x.detach() for x in segment_operands(6, 3, 2, 3, torch.float64).values()],
    )
    batched = [x if axis is None else torch.stack([x, x.sin()], axis) for x, axis in zip(operands, axes, strict=True)]

    def loss(function):
        return lambda values, weights, bias: function(values, offsets, weights, bias).sin().sum()

    ours, formula = grad(loss(ragged.segment_matmul), (0, 1, 2)), grad(loss(segment_formula), (0, 1, 2))
    samples = [
        formula(*(x if axis is None else x.select(axis, n) for x, axis in zip(batched, axes, strict=True)))
        for n in range(2)
    ]
    torch.testing.assert_close(vmap(ours, axes)(*batched), tuple(map(torch.stack, zip(*samples, strict=True))))
    tangents = tuple(map(torch.randn_like, operands))
    torch.testing.assert_close(*(jvp(f, tuple(operands), tangents) for f in (ours, formula)))


def test_vmap_over_offsets():
    values, weights, offsets = torch.randn(6, 2), torch.randn(2, 2, 3), torch.tensor([[0, 2, 6], [1, 5, 5]])
    found = vmap(ragged.segment_matmul, (None, 0, None))(values, offsets, weights)
    torch.testing.assert_close(found, torch.stack([segment_formula(values, x, weights) for x in offsets]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling(fresh_compiler, dynamic):
    def function(values, weights, bias, offsets):
        hidden = ragged.segment_matmul(values, offsets, weights, bias).relu()
        return ragged.grouped_mm(hidden, weights.mT, offs=offsets[1:]).sin().sum()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for lengths in ([2, 0, 3], [4, 4, 1]):
        operands = list(segment_operands(sum(lengths), 3, 2, 4).values())
        torch.testing.assert_close(
            *(torch.autograd.grad(f(*operands, offsets_of(lengths)), operands) for f in (compiled, function))
        )


@both
def test_opcheck(backend):
    values, weights, bias = segment_operands(6, 3, 2, 4).values()
    table = torch.tensor([[0, 2], [2, 0], [2, 3]])
    settings = (
        [1, 2],
        [0, 2, 3],
        [0, 3],
        [1, 3],
        [0, -1, -1, 0],
        [6, 4],
        [0, 1],
        None,
        torch.float32,
        backend,
        "a,b,c,d",
    )
    arguments = values, weights, bias, table, None, None, table, None, *settings
    assert set(torch.library.opcheck(torch.ops.anystride.ragged_product.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [[1, 0, 3, 9, 4], [7, 20, 2], [130, 101]])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts_with_few_or_many_rows_against_large_weights(dtype, lengths, transposed):
    torch.set_num_threads(3)
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    weights = torch.randn(len(lengths), 150, 601).mT if transposed else torch.randn(len(lengths), 601, 150)
    operands = {"x": torch.randn(sum(lengths), 601), "weights": weights / 25, "bias": torch.randn(len(lengths), 150)}
    subject = Subject(
        lambda x, weights, bias: ragged.segment_matmul(x, offsets, weights, bias),
        lambda x, weights, bias: torch.cat(
            [y @ w + b for y, w, b in zip(x.split(lengths), weights, bias, strict=True)]
        ),
    )
    subject.verify({name: x.to(dtype).requires_grad_() for name, x in operands.items()}, measure=False)
