import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from anystride import ragged
from anystride.core.nested import Jagged, open_jagged
from anystride.core.operands import FLOATING
from tests.ragged.cases import check_by_component, jagged, offsets_of, randn, spans, strided_nested
from tests.testing.subjects import Subject

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
both = pytest.mark.parametrize("backend", ["cpu", "reference"])


def check(x, dim, backend="cpu"):
    check_by_component(
        lambda x, backend: ragged.softmax(x, dim, backend=backend), lambda y: y.softmax(dim - (dim > 0)), [x], backend
    )


def on_values(offsets, dim, **options):
    return lambda values: open_jagged(ragged.softmax(Jagged(offsets, None, 0).wrap(values), dim, **options))[0]


@both
@pytest.mark.parametrize("dim", [1, 2, -1])
@pytest.mark.parametrize(
    "make", [jagged, lambda x: jagged(x, holes=True).transpose(1, 3), strided_nested, lambda x: strided_nested(x, True)]
)
def test_every_kind_and_axis(backend, dim, make):
    check(make([torch.randn(n, 3, 18) for n in (2, 0, 21, 1)]), dim, backend)


@pytest.mark.parametrize(
    ("shapes", "dim"), [([(9000,), (3,)], 1), ([(700, 70), (1, 70)], 1), ([(3, 9000), (40, 9000)], 2)]
)
def test_long_axes_on_every_target(target, shapes, dim):
    check(jagged([torch.randn(shape) * 4 for shape in shapes]), dim)


@pytest.mark.parametrize("dtype", FLOATING)
def test_types_and_two_ragged_axes(dtype):
    check(strided_nested([torch.randn(shape).to(dtype) for shape in ((2, 5), (19, 1), (3, 33))]), -1)


@pytest.mark.parametrize("dim", [1, 2])
def test_every_layout(dim):
    offsets = offsets_of([2, 0, 19])
    subject = Subject(
        on_values(offsets, dim),
        lambda values: torch.cat([values[x].softmax(dim - 1) for x in spans(offsets)]),
        workspace=200,
    )
    subject.verify_layouts({"values": randn(21, 17)})


@both
def test_a_sum_has_no_gradient(backend):
    values = torch.tensor([[0.0, 1], [1, 3], [2, 0]], requires_grad=True)
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 3]))
    ragged.softmax(x, 1, backend=backend).values().sum().backward()
    assert values.grad.abs().max() < 1e-7


@pytest.mark.parametrize("inner", [(), (9,)])
def test_special_values_as_in_pytorch(inner):
    rows = [[-math.inf] * 9000 + [0, 1], [-math.inf] * 2, [1, math.nan], [math.inf, 0], [-3e38, 3e38]]
    parts = [torch.tensor(row).view(-1, *[1] * len(inner)).expand(-1, *inner) for row in rows]
    expected = torch.cat([x.softmax(0) for x in parts])
    torch.testing.assert_close(ragged.softmax(jagged(parts), 1).values(), expected, equal_nan=True)


@both
def test_second_derivatives(backend):
    function, values = on_values(offsets_of([2, 0, 3], 1), 1, backend=backend), randn(7, 2, dtype=torch.float64)
    assert gradcheck(function, values) and gradgradcheck(function, values)
