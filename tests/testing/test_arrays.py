"""The checker on NumPy functions, and on functions whose backward always raises."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import anystride
from anystride.testing import Checker, with_layout

pytestmark = pytest.mark.filterwarnings("error")

X = np.random.default_rng(0).standard_normal((3, 4, 5))
BACKWARDS = {"last axis backwards", "first axis backwards", "all axes backwards"}
QUICK = Checker(skip=["offsets past 2**31"])


def passed(report):
    return {x["layout"] for x in report.to_dict()["passed"]}


@pytest.mark.parametrize("dtype", ["float64", "float16", "complex64", "int32", "uint16", "bool"])
def test_a_sound_function(dtype):
    given = abs(9 * X).astype(dtype)[:, ::-1]
    before, seen = given.copy(), set()

    def last_sums(x):
        seen.add((type(x), x.dtype))
        return x.cumsum(-1)[::-1], x.max()

    report = QUICK.check_layouts(last_sums, given)
    assert report.ok and seen == {(np.ndarray, given.dtype)} and np.array_equal(given, before)
    assert passed(report) >= {*BACKWARDS, "read-only", "transposed"} and "negative bit" not in passed(report)


def test_our_own_contraction():
    with anystride.trace() as launches:
        report = Checker(operands=["all"]).check_layouts(anystride.tensordot, X, X[0].T, 1)
    assert report.ok and {(x.backend, x.copied) for x in launches} == {("cpu", 0)}


def drops_signs(x):
    lowest = x[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)]
    return as_strided(lowest, x.shape, [abs(stride) for stride in x.strides]) + 1


def needs_writing(x):
    if not x.flags.writeable:
        raise ValueError("buffer source array is read-only")
    return x + 1


@pytest.mark.parametrize(
    ("fn", "layouts", "problem"), [(drops_signs, BACKWARDS, "wrong value"), (needs_writing, {"read-only"}, "error")]
)
def test_a_fault_that_only_arrays_can_show(fn, layouts, problem):
    report = QUICK.check_layouts(fn, X)
    assert {(x.layout, x.problem) for x in report.failures} == {(layout, problem) for layout in layouts}
    with pytest.raises(AssertionError, match=r"strides \(20, 5, (-1\)|1\), read-only)"):
        exec(report.failures[0].reproducer, {"fn": fn, "args": (X,), "kwargs": {}})


def test_assuming_dense_memory():
    report = QUICK.check_layouts(lambda x: x.ravel("K") * 2, X)
    assert "transposed" in {x.layout for x in report.failures}


@pytest.mark.parametrize(
    "call",
    [
        lambda: QUICK.check_layouts(np.negative, X, out=np.empty_like(X)),
        lambda: QUICK.check_layouts(lambda x: x.__imul__(2), X),
        lambda: QUICK.check_layouts(lambda x: x.sort(), X),
    ],
)
def test_an_array_that_is_meant_to_be_written(call):
    report = call()
    assert report.ok and passed(report) >= BACKWARDS and "Written in place" in report.notes[0]


def test_a_stray_write():
    def doubles(x):
        x *= 2
        return x.sum()

    assert QUICK.check_layouts(doubles, X).failures[0].problem == "damaged input"


def test_arrays_beside_tensors():
    def scaled(x, scale, names):
        return x * torch.from_numpy(scale)

    x = torch.randn(4, 5, requires_grad=True)
    report = QUICK.check_layouts(scaled, x, X[0], np.array(["a"]))
    assert {(x.name, x.layout) for x in report.failures} >= {("scale", layout) for layout in BACKWARDS}
    assert {x.name for x in report.failures} == {"scale"} and "names" in report.notes[0]


def test_a_hidden_copy_is_measured():
    x = np.ones((100, 200))
    checker = Checker(layouts=["last axis backwards", "read-only"], measure=True)
    backwards, read_only = checker.check_layouts(lambda x: np.ascontiguousarray(x)[0, 0], x).costs
    assert backwards.extra_bytes == pytest.approx(x.nbytes, rel=0.05) and read_only.extra_bytes == 0


def test_with_layout():
    for layout, strides in ("transposed", (160, 8, 32)), ("all axes backwards", (-160, -40, -8)):
        view = with_layout(X, layout)
        assert view.strides == strides and np.array_equal(view, X) and not np.shares_memory(view, X)
    assert not with_layout(np.array(1.0), "read-only").flags.writeable
    for x, layout in (X, "negative bit"), (torch.ones(3), "read-only"):
        with pytest.raises(ValueError, match="must be one of"):
            with_layout(x, layout)


class Flatten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(-1).clone()


def test_forward_is_checked_although_backward_raises():
    x = torch.randn(3, 5, requires_grad=True)
    report = QUICK.check_layouts(Flatten.apply, x)
    opening, *others = report.failures
    assert (opening.operand, opening.layout, opening.phase, opening.problem) == (
        "all",
        "contiguous",
        "backward",
        "error",
    )
    assert "NotImplementedError" in opening.detail and "Only forward was checked" in str(report)
    assert others == QUICK.check_layouts(Flatten.apply, x.detach()).failures != []
    with pytest.raises(AssertionError, match="error in backward"):
        exec(opening.reproducer, {"fn": Flatten.apply, "args": (x,), "kwargs": {}})
    assert len(Checker(operands=["grad"]).check_layouts(Flatten.apply, x).failures) == 1


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_a_generator_argument_draws_alike_each_time(make):
    generator = make(0)
    assert QUICK.check_layouts(lambda x, g: x.ravel() + g.normal(size=x.size), X, generator).ok
    assert not QUICK.check_layouts(lambda x, g: x.ravel("K") + g.normal(size=x.size), X, generator).ok
    assert generator.normal() == make(0).normal()
