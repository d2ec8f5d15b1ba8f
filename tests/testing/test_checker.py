"""What the checker takes, what it leaves alone, and what it says."""

import collections
import dataclasses
import json
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import anystride
from anystride.testing import Checker, assert_layouts, check_layouts, with_layout
from anystride.testing.layouts import RECIPES
from tests.testing import faults

QUICK = Checker(layouts=["transposed", "stepped", "expanded scalar"])


def flatten(x):
    return x.view(-1)


def blamed(report):
    return {(x.operand, x.name) for x in report.failures}


def test_importing_is_lazy_and_a_check_imports_no_compiler(python):
    script = """
        import sys, torch, anystride
        assert "anystride.testing" not in sys.modules and "rich" not in sys.modules
        assert anystride.testing.check_layouts(torch.sin, torch.randn(3, 5, requires_grad=True)).ok
        print([name for name in ("torch._dynamo", "torch._inductor", "sympy", "rich") if name in sys.modules])
    """
    assert python(script) == "[]"
    assert not hasattr(anystride, "testnig")


def test_every_keyword_goes_to_the_function():
    keywords = {name: torch.randn(2, 3) for name in ("fn", "self", "layouts", "seed", "tolerance", "grad", "all")}
    report = QUICK.check_layouts(lambda **given: (flatten(given["grad"]), sum(given.values())), **keywords)
    assert blamed(report) == {("grad", "kwargs['grad']")}
    assert_layouts(lambda fn, self: fn + self, fn=torch.ones(2), self=torch.ones(2))


def test_tensors_in_containers():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        pairs: list
        label: str

    Pair = collections.namedtuple("Pair", "left right")

    def fn(scale, batch):
        pair = batch.pairs[0]["pair"]
        return {"both": [pair.left * scale, faults.on_gradient(faults.view_flat)(pair.left, pair.left)]}, flatten(
            pair.right
        )

    batch = Batch([{"pair": Pair(torch.randn(3, 5, requires_grad=True), torch.randn(3, 5))}], "label")
    assert blamed(QUICK.check_layouts(fn, 2.0, batch)) == {
        (1, "batch.pairs[0]['pair'].right"),
        ("grad", "grad[0]['both'][1]"),
    }


def test_a_module_is_varied_and_left_as_it_was():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.weight = torch.nn.BatchNorm1d(6), torch.nn.Parameter(torch.randn(2, 3))

        def forward(self, x):
            return self.norm(x) * flatten(self.weight)

    model = Model()
    report = check_layouts(model, torch.randn(4, 6))
    assert blamed(report) == {("self.weight", "self.weight")}
    assert model.weight.grad is None and not model.norm.running_mean.any() and not model.norm.num_batches_tracked


def test_the_callers_state_is_left_alone():
    x, generator = torch.randn(3, 5), torch.Generator()

    def state():
        generators = torch.get_rng_state().tolist(), generator.get_state().tolist(), np.random.get_state()[1].tolist()
        return x.tolist(), generators, random.getstate(), torch.are_deterministic_algorithms_enabled()

    def fn(x, generator):
        return x.add_(torch.rand(3, 5) + torch.rand(3, 5, generator=generator) + random.random() + np.random.rand())

    before = state()
    report = check_layouts(fn, x, generator)
    assert report.ok and not report.to_dict()["skipped"] and not any("differ" in note for note in report.notes)
    assert state() == before


@pytest.mark.parametrize("out", [torch.zeros(3, 5), torch.empty(0)], ids=["sized", "empty"])
def test_out(out):
    report = check_layouts(torch.mul, *torch.randn(2, 3, 5), out=out)
    assert report.ok and "Written in place, and compared as results: out." in report.notes
    assert not out.any()


def test_a_kernel_that_returns_nothing_is_judged_by_what_it_writes():
    def fill(x, into):
        for place, value in enumerate(x.flatten().tolist()):
            faults.store(into, place, value)

    report = QUICK.check_layouts(fill, torch.randn(3, 5), torch.zeros(3, 5))
    found = {(x.operand, x.layout, x.problem) for x in report.failures}
    assert found == {(1, "transposed", "wrong value"), (1, "stepped", "damaged input")}


def test_running_statistics_are_not_damage():
    assert_layouts(F.batch_norm, torch.randn(4, 3, requires_grad=True), torch.zeros(3), torch.ones(3), training=True)


def test_a_write_that_only_its_author_knows_to_be_meant():
    def accumulate(x, total):
        total.data.add_(x)
        return 2 * total

    (failure,) = QUICK.check_layouts(accumulate, *torch.randn(2, 3, 5)).failures
    assert failure.problem == "damaged input" and "in_place=[1]" in failure.detail
    Checker(in_place=[1]).assert_layouts(accumulate, *torch.randn(2, 3, 5))


def test_values_that_the_function_rejects_are_skipped():
    report = check_layouts(lambda x: torch.linalg.cholesky(x.triu().mT), torch.eye(3))
    skipped = {x["layout"]: x["reason"] for x in report.to_dict()["skipped"]}
    assert report.ok and "not positive-definite" in skipped["expanded scalar"]


def test_vast_strides_are_not_tried_if_the_function_would_allocate_them():
    def copy(x):
        return torch.empty_strided(x.shape, x.stride()).copy_(x)

    checker = Checker(layouts=["offsets past 2**31"])
    (skipped,) = checker.check_layouts(copy, torch.randn(3, 5)).to_dict()["skipped"]
    assert "allocates the gaps" in skipped["reason"]
    assert checker.check_layouts(torch.clone, torch.randn(3, 5)).to_dict()["passed"]


def test_jagged_tensors():
    values, offsets = torch.randn(7, 5, requires_grad=True), torch.tensor([0, 2, 3, 7])
    x = torch.nested.nested_tensor_from_jagged(values, offsets)
    QUICK.assert_layouts(torch.sin, x)
    assert blamed(QUICK.check_layouts(lambda x: flatten(x.values()), x)) == {(0, "x")}

    def with_holes(x):  # that are never written
        out = torch.nested.nested_tensor_from_jagged(torch.empty(7, 5), offsets, x.lengths())
        for place, part in zip(out.unbind(), x.unbind(), strict=True):
            place.copy_(part)
        return out

    QUICK.assert_layouts(
        with_holes, torch.nested.nested_tensor_from_jagged(values.detach(), offsets, offsets.diff() - 1)
    )


def test_strided_nested_tensors():
    def nested(*shapes):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.nested.nested_tensor([torch.randn(shape) for shape in shapes], requires_grad=True)

    report = check_layouts(anystride.ragged.bmm, nested((2, 3), (4, 5)), nested((3, 2), (5, 6)), backend="reference")
    assert report.ok and {"name": "grad", "layout": "transposed"} in report.to_dict()["passed"]
    x = nested((2, 3, 4), (5, 3, 2)).detach()
    assert blamed(check_layouts(lambda x: x.values(), x)) == {(0, "x")}
    for layout in ("first axis innermost", "axes reversed"):
        for found, part in zip(with_layout(x, layout).unbind(), x.unbind(), strict=True):
            assert torch.equal(found, part) and found.stride() == with_layout(part, layout).stride()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float8_e4m3fn], ids=str)
def test_rare_types(dtype):
    assert_layouts(lambda x: x.float(), torch.randint(9, (3, 5)).to(dtype))


def test_notes_say_what_was_not_checked():
    sparse = check_layouts(torch.sparse.mm, torch.eye(3).to_sparse(), torch.randn(3, 5))
    assert sparse.notes == [
        "Passed as they are, having no ordinary strides: args[0].",
        "Backward was not checked: no argument requires a gradient.",
    ]
    private = np.random.default_rng(0)
    assert "Two equal calls differ" in str(QUICK.check_layouts(lambda x: x + private.random(), torch.ones(3, 5)))
    assert "even zeros would pass" in str(QUICK.check_layouts(lambda x: (1e9 * x).sin(), torch.randn(3, 5)))


def test_tolerance_and_skip():
    def fn(x):
        return x * (1 if x.is_contiguous() else 1.001)

    x = torch.randn(3, 5)
    assert not QUICK.check_layouts(fn, x) and Checker(tolerance=2e-3).check_layouts(fn, x)
    assert Checker(layouts=["stepped", "unaligned"], skip=["stepped"]).check_layouts(fn, x)


def test_measuring_shows_a_hidden_copy():
    checker, x = Checker(layouts=["transposed", "unaligned"], measure=True), torch.randn(30, 50)
    report = checker.check_layouts(lambda x: x.contiguous().sin(), x)
    assert {cost.layout: cost.extra_bytes for cost in report.costs} == {"transposed": x.nbytes, "unaligned": 0}
    assert "x +6,000" in str(report) and not QUICK.check_layouts(torch.sin, x).costs


def test_the_report():
    with pytest.raises(AssertionError) as raised:
        QUICK.assert_layouts(faults.on_gradient(faults.view_flat), *faults.operands())
    assert str(raised.value).splitlines()[:6] == [
        "multiply: 1 of 12 cases failed",
        "",
        "                 x   y   grad            all",
        "transposed       ok  ok  ERROR backward  ok",
        "stepped          ok  ok  ok              ok",
        "expanded scalar  ok  ok  ok              ok",
    ]
    raised.match(r"grad, transposed: error in backward\n +RuntimeError: view size")
    raised.match(r"Passed: float32 \(2, 3, 5\) with strides \(15, 1, 3\)\n +Comes from: x.mT")


def test_a_wide_table_is_folded_and_a_report_is_json():
    report = QUICK.check_layouts(lambda tensors: torch.stack(tensors), list(torch.randn(12, 2, 3)))
    assert max(map(len, str(report).splitlines())) <= 100 and str(report).count("\ntransposed ") == 2
    assert json.loads(json.dumps(report.to_dict()))["ok"] is True


@pytest.mark.parametrize("layout", RECIPES)
def test_with_layout(layout):
    x = torch.randn(2, 1, 3, 4, 5, dtype=torch.complex64 if layout == "conjugate bit" else None, requires_grad=True)
    view = with_layout(x, layout)
    assert view.is_leaf and view.requires_grad and torch.isin(view.detach().abs(), x.detach().abs()).all()
    assert torch.equal(view, x) != layout.startswith(("expanded", "overlapping"))
    assert bool(view.storage_offset()) == (layout in ("unaligned", "negative bit"))


X = torch.ones(3, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_layouts(X, X), TypeError, "fn is a Tensor, but must be callable"),
        (lambda: check_layouts(abs, 1), ValueError, "arguments of abs hold no dense or nested tensor"),
        (lambda: check_layouts(torch.mm, X, X), ValueError, "mm must work on contiguous tensors, but forward raised"),
        (lambda: check_layouts(lambda x: None, X), ValueError, "returns no tensor or number"),
        (
            lambda: Checker(operands=[1]).check_layouts(flatten, X),
            ValueError,
            r"operands has 1, but .* are 0 \(x\), all",
        ),
        (lambda: Checker(in_place=["y"]).check_layouts(flatten, X), ValueError, "in_place has 'y'"),
        (lambda: Checker(layouts=["channels last"]).check_layouts(flatten, X), ValueError, "none applies"),
        (lambda: Checker(layouts="stepped"), TypeError, "layouts is 'stepped', but must be a list of names"),
        (lambda: Checker(layouts=[]), ValueError, "layouts is empty"),
        (lambda: Checker(skip=["step"]), ValueError, "skip has 'step', but the layouts are 'contiguous', "),
        (lambda: Checker(tolerance=float("nan")), ValueError, "tolerance is nan"),
        (lambda: Checker(tolerance="1"), TypeError, "tolerance is '1'"),
        (lambda: Checker(seed=-1), ValueError, "seed is -1"),
        (lambda: Checker(measure="no"), TypeError, "measure is 'no'"),
        (lambda: with_layout([1], "stepped"), TypeError, "x is a list"),
        (lambda: with_layout(X, "step"), ValueError, "layout is 'step', but must be one of"),
        (lambda: with_layout(X, "channels last"), ValueError, r"does not apply to x, float32 \(3, 5\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
