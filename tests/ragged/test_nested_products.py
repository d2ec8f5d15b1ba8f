import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import anystride
from anystride import ragged
from anystride.core.nested import Jagged, open_jagged
from anystride.core.operands import FLOATING
from anystride.testing.memory import allocations
from anystride.testing.verify import assert_close
from tests.ragged.cases import check_by_component, jagged, kind_of, offsets_of, randn, strided_nested

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
both = pytest.mark.parametrize("backend", ["cpu", "reference"])
FIRST, SECOND = [2, 0, 19, 5], [3, 1, 7, 0]
MAKERS = {
    "jagged": jagged,
    "holes": lambda x, axis: jagged(x, axis, holes=True),
    "strided": lambda x, axis: strided_nested(x),
    "transposed": lambda x, axis: strided_nested(x, transposed=True),
    "dense": lambda x, axis: torch.stack(x),
}


def batch(kind, *sizes, dtype=torch.float32):
    """Each size is a number, or a list with one for each component."""
    shapes = [[size[n] if isinstance(size, list) else size for size in sizes] for n in range(len(FIRST))]
    axis = next((n for n, size in enumerate(sizes) if isinstance(size, list)), 0)
    return MAKERS[kind]([torch.randn(shape).to(dtype) for shape in shapes], axis)


@both
def test_the_founding_case(backend):
    a, b = [randn(2, 3), randn(4, 5)], [randn(3, 2), randn(5, 1)]
    with anystride.use_backend(backend), anystride.trace() as launches:
        padded = ragged.to_padded_tensor(ragged.bmm(strided_nested(a), strided_nested(b)), 0.0)
    grad_output = torch.randn(2, 4, 2)
    with anystride.trace() as later:
        found = torch.autograd.grad(padded, a + b, grad_output)
    assert [(x.backend, x.copied) for x in launches + later] == [(backend, 0)] * 5
    pad = torch.nn.functional.pad
    expected = torch.stack([pad(a[0] @ b[0], (0, 0, 0, 2)), pad(a[1] @ b[1], (0, 1))])
    torch.testing.assert_close((padded, found), (expected, torch.autograd.grad(expected, a + b, grad_output)))


@both
@pytest.mark.parametrize(
    ("left", "right", "m", "k", "n", "kind"),
    [
        *((x, "dense", FIRST, 6, 9, "jagged") for x in ("jagged", "holes")),
        *(("dense", x, 9, 6, FIRST, "jagged") for x in ("jagged", "holes")),
        *((x, y, 6, FIRST, 9, "dense") for x in ("jagged", "holes") for y in ("jagged", "holes", "transposed")),
        *((x, y, FIRST, 6, SECOND, "strided") for x in ("jagged", "holes", "strided") for y in ("jagged", "holes")),
        *(
            (x, y, FIRST, SECOND, [4, 2, 1, 8], "strided")
            for x in ("strided", "transposed")
            for y in ("strided", "transposed")
        ),
        ("strided", "strided", 6, FIRST, 9, "strided"),
        ("transposed", "dense", FIRST, 6, 9, "strided"),
        ("holes", "strided", FIRST, 6, 9, "jagged"),
        ("strided", "jagged", SECOND, FIRST, 9, "strided"),
    ],
)
def test_every_pair_of_kinds(backend, left, right, m, k, n, kind):
    result = check_by_component(ragged.bmm, torch.mm, [batch(left, m, k), batch(right, k, n)], backend)
    assert kind_of(result) == kind


@pytest.mark.parametrize("dtype", FLOATING)
def test_types(dtype):
    check_by_component(ragged.bmm, torch.mm, [batch("holes", FIRST, 6, dtype=dtype), batch("dense", 6, 9, dtype=dtype)])
    check_by_component(
        ragged.bmm, torch.mm, [batch("strided", FIRST, 6, dtype=dtype), batch("jagged", 6, SECOND, dtype=dtype)]
    )


@both
@pytest.mark.parametrize("kind", ["jagged", "holes", "strided"])
@pytest.mark.parametrize("weight", [(6, 9), (3, 6, 9), (1, 6, 9), (4, 1, 6, 9), (1, 3, 6, 9), (4, 3, 6, 9)])
def test_heads_and_shared_weights(backend, kind, weight):
    operands = [batch(kind, 3, FIRST, 6), torch.randn(weight)]
    check_by_component(ragged.matmul, torch.matmul, operands, backend, shared=[1] * (len(weight) < 4))


@both
@pytest.mark.parametrize("kind", ["jagged", "holes", "strided"])
def test_ragged_and_broadcast_head_axes(backend, kind):
    check_by_component(ragged.matmul, torch.matmul, [batch(kind, FIRST, 2, 6), batch(kind, FIRST, 6, 3)], backend)
    check_by_component(ragged.matmul, torch.matmul, [batch(kind, FIRST, 2, 6), torch.randn(6, 3)], backend, [1])
    check_by_component(ragged.matmul, torch.matmul, [batch(kind, 1, FIRST, 6), batch(kind, 3, 6, SECOND)], backend)


def test_a_result_can_be_added_to_its_input():
    x = batch("jagged", FIRST, 6)
    result = ragged.bmm(x, torch.eye(6).expand(4, 6, 6))
    assert result.offsets() is x.offsets() and result.is_contiguous()
    assert torch.equal((result + x).values(), 2 * x.values())


def test_nan_in_the_holes_of_a_narrowed_buffer():
    lengths, buffer = torch.tensor([2, 3, 1]), torch.randn(3, 4, 8)
    buffer[torch.arange(4) >= lengths[:, None]] = math.nan
    x = torch.nested.narrow(buffer, 1, 0, lengths, layout=torch.jagged)
    check_by_component(ragged.bmm, torch.mm, [x, torch.randn(3, 8, 5)])
    check_by_component(ragged.bmm, torch.mm, [x.mT, x])


@both
def test_first_and_second_derivatives_of_jagged_products(backend):
    offsets = offsets_of([2, 0, 3])

    def function(values, weights):
        x = Jagged(offsets, None, 0).wrap(values)
        y = ragged.bmm(x, weights, backend=backend)
        return ragged.bmm(y.mT, x, backend=backend), ragged.to_padded_tensor(y, 0.0, backend=backend)

    operands = randn(5, 3, dtype=torch.float64), randn(3, 3, 2, dtype=torch.float64)
    with anystride.trace() as launches:
        assert gradcheck(function, operands) and gradgradcheck(function, operands)
    assert {launch.backend for launch in launches} == {backend}


def test_second_derivatives_of_strided_nested_tensors_are_refused():
    a = batch("strided", FIRST, 6).requires_grad_()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(ragged.to_padded_tensor(ragged.bmm(a, a.mT), 0.0).sum(), a, create_graph=True)


def test_a_strided_gradient_that_is_part_of_a_larger_buffer():
    a, b = [randn(2, 3), randn(4, 5)], [randn(3, 2), randn(5, 2)]
    grad_output = strided_nested([torch.randn(2, 4), torch.randn(4, 4)]).chunk(2, -1)[1]
    with pytest.raises(RuntimeError, match="part of a buffer of 24 elements"):
        ragged.bmm(strided_nested(a), strided_nested(b)).backward(grad_output)


def test_all_components_empty():
    x = torch.nested.nested_tensor_from_jagged(torch.zeros(0, 6), torch.zeros(4, dtype=torch.int64))
    check_by_component(ragged.bmm, torch.mm, [x, torch.randn(3, 6, 2)])
    assert torch.equal(ragged.bmm(x.mT, x), torch.zeros(3, 6, 6))


def test_100_000_components_in_memory_that_follows_the_total_length():
    lengths = torch.randint(0, 4, (100_000,))
    lengths[777] = 50_000
    values, weights = randn(int(lengths.sum()), 4), randn(100_000, 4, 3)
    x = torch.nested.nested_tensor_from_jagged(values, offsets_of(lengths.tolist()))
    ragged.bmm(x, weights).values().sum().backward()
    values.grad = weights.grad = None
    with allocations() as measured, anystride.trace() as launches:
        result = ragged.bmm(x, weights).values()
        result.sum().backward()
    assert len(launches) == 3 and measured.total < 2 * (2 * values.nbytes + weights.nbytes)
    owners, exact = torch.repeat_interleave(lengths), [y.detach().double().requires_grad_() for y in (values, weights)]
    expected = torch.einsum("tk,tkn->tn", exact[0], exact[1][owners])
    expected.sum().backward()
    for a, b in ((result, expected), (values.grad, exact[0].grad), (weights.grad, exact[1].grad)):
        assert_close(a, b, 1e-5)


def test_compiling_a_jagged_product(fresh_compiler):
    def function(x, weights):
        return ragged.softmax(ragged.bmm(x, weights), 1).values()

    x, weights = batch("jagged", FIRST, 6), randn(4, 6, 5)
    grad_output = torch.randn(sum(FIRST), 5)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x, weights), weights, grad_output) for f in (compiled, function))
    )


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: ragged.softmax(y, -1)])
def test_a_transposed_gradient_when_saved_tensors_are_replaced(finish):
    x, z = batch("jagged", FIRST, 6).requires_grad_(), batch("jagged", SECOND, 6)
    grad_output = strided_nested([torch.randn(shape) for shape in zip(FIRST, SECOND, strict=True)], transposed=True)
    (expected,) = torch.autograd.grad(finish(ragged.bmm(x, z.mT)), x, grad_output)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        result = finish(ragged.bmm(x, z.mT))
    assert torch.equal(torch.autograd.grad(result, x, grad_output)[0].values(), expected.values())


@pytest.mark.parametrize("use", [lambda h, w: ragged.matmul(h, w), lambda h, w: h])
def test_a_jagged_tensor_changed_in_place_before_backward_is_noticed(use):
    weights = randn(6, 6)
    hidden = ragged.softmax(ragged.matmul(batch("jagged", FIRST, 6), weights), 1)
    loss = open_jagged(use(hidden, weights))[0].sum()
    with torch.no_grad():
        hidden.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_second_derivatives_through_padding_alone_are_refused():
    a = batch("strided", FIRST, 6).requires_grad_()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(ragged.to_padded_tensor(a, 0.0).sin().sum(), a, create_graph=True)


def test_each_backward_pass_reads_its_own_gradients_layout():
    a, b = [randn(2, 3), randn(4, 5)], [randn(3, 2), randn(5, 3)]
    result, parts = ragged.bmm(strided_nested(a), strided_nested(b)), [torch.randn(2, 2), torch.randn(4, 3)]
    loss = (result.values() * torch.cat([x.flatten() for x in parts])).sum()
    expected = tuple(x @ y.T for x, y in zip(parts, b, strict=True))
    for output, gradient in ((loss, None), (result, strided_nested(parts, transposed=True)), (loss, None)):
        torch.testing.assert_close(torch.autograd.grad(output, a, gradient, retain_graph=True), expected)


def test_compiling_around_a_product_with_two_ragged_axes(fresh_compiler):
    def function(x):
        return ragged.to_padded_tensor(ragged.bmm(x, x.mT), 0.0)

    x = batch("jagged", FIRST, 6)
    expected = function(x)
    torch.testing.assert_close(torch.compile(function, backend="eager")(x), expected)
