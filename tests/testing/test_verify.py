"""The test helper must itself catch the faults that it exists for."""

import pytest
import torch

from anystride.core import tracing
from tests.testing.layouts import LAYOUTS, layouts
from tests.testing.subjects import Subject


def as_if_dense(x):
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def doubling(forward=lambda x: x + x, backward=lambda g: g + g, backend="cpu"):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            tracing.record("double", backend, ["x"], [x], 0)
            return forward(x._neg_view()).neg_() if x.is_neg() else forward(x)

        @staticmethod
        def backward(ctx, g):
            return backward(g._neg_view()).neg_() if g.is_neg() else backward(g)

    return Subject(lambda x: Double.apply(x), lambda x: 2 * x)


def half_written(x):
    out = torch.empty_like(x)
    torch.add(x[1:], x[1:], out=out[1:])
    return out


def scribbles(x):
    x.data.as_strided((1,), (1,), x.storage_offset() and x.storage_offset() - 1).zero_()
    return x + x


def test_a_sound_operator_passes():
    doubling().verify_layouts({"x": torch.randn(2, 1, 3, 5, requires_grad=True)})


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ({"forward": lambda x: as_if_dense(x) + as_if_dense(x)}, "x outer axes exchanged: result"),
        ({"backward": lambda g: as_if_dense(g) + as_if_dense(g)}, "grad outer axes exchanged: gradient of x"),
        ({"forward": lambda x: x.contiguous() + x}, "x outer axes exchanged: 120 bytes were allocated"),
        ({"forward": half_written}, "x contiguous: result"),
        ({"forward": scribbles}, "the memory of x was written to"),
        ({"backend": "reference"}, "launches were"),
    ],
)
def test_a_planted_fault_is_found(fault, finding):
    with pytest.raises(AssertionError, match=finding):
        doubling(**fault).verify_layouts({"x": torch.randn(2, 3, 5, requires_grad=True)})


def test_layouts_differ_and_keep_their_values():
    x = torch.randn(2, 1, 3, 4, 5)
    found = dict(layouts(x))
    assert found.keys() == LAYOUTS.keys() - {"conjugate bit"}
    assert len({(y.stride(), y.storage_offset()) for y in found.values()}) == len(found)
    assert all(torch.equal(x, y) != name.startswith(("expanded", "overlapping")) for name, y in found.items())
    assert dict(layouts(x * 1j))["conjugate bit"].is_conj()
