import importlib
import json
import pickle
import random
from pathlib import Path

import numpy
import pytest
import torch

import anystride
from anystride.lazy import parser
from anystride.testing.verify import assert_close
from tests.compat.keops_cases import ALIASES, STRINGS, arguments, geomloss_figures

RECORDED = json.loads(Path(__file__).with_name("keops.json").read_text("utf-8"))


@pytest.fixture
def keops():
    anystride.compat.install("pykeops")
    return importlib.import_module("pykeops.torch")


@pytest.mark.parametrize("formula", STRINGS)
def test_strings_give_what_keops_gave(keops, formula):
    found = keops.Genred(formula, ALIASES, axis=1)(*arguments(), backend="GPU")
    assert_close(found, torch.tensor(RECORDED["strings"][formula], dtype=torch.float64), 1e-7)  # KeOps's own error


@pytest.mark.parametrize("name", RECORDED["geomloss"])
def test_geomloss_gives_what_it_gave_on_keops(keops, name):
    with anystride.trace() as launches:
        found = geomloss_figures(*name.split())
    assert launches and {(x.backend, x.copied) for x in launches} == {("cpu", 0)}
    torch.testing.assert_close(found, RECORDED["geomloss"][name], rtol=1e-6, atol=1e-9)


def test_reductions_and_pickling(keops):
    x, y, b = torch.randn(9, 3, requires_grad=True), torch.randn(11, 3), torch.rand(11, 2)
    aliases, dense = ["x = Vi(3)", " y=Vj( 3 )\n", "b = Vj(2)"], torch.cdist(x, y).square()
    for name, options, expected in (
        ("LogSumExp", {"formula2": "b"}, (dense.exp() @ b).log()),
        ("SumSoftMaxWeight", {"formula2": "b"}, dense.softmax(1) @ b),
        ("Min_ArgMin", {}, tuple(dense.min(1, keepdim=True))),
        ("KMin", {"opt_arg": 3}, dense.topk(3, largest=False)[0]),
    ):
        routine = keops.Genred("SqDist(x,\r\n\ty)", aliases, name, 1, "float32", **options)
        torch.testing.assert_close(pickle.loads(pickle.dumps(routine))(x, y, b), expected, atol=1e-4, rtol=1e-4)
    nearest = keops.generic_argkmin("SqDist(x, y)", "a = Vj(2)", *aliases[:2])
    assert torch.equal(nearest(x, y), dense.T.topk(2, largest=False)[1])
    assert torch.equal(keops.generic_sum("x", "a = Vi(3)", *aliases[:2])(torch.ones(1, 3), y), torch.full((1, 3), 11.0))
    with pytest.raises(TypeError, match="3 arguments are given, but 2"):
        nearest(x, y, b)


def test_the_numpy_front_end(keops):
    from pykeops.numpy import Genred, KernelSolve, LazyTensor
    from pykeops.numpy.cluster import cluster_ranges_centroids, grid_cluster

    x, b = numpy.random.default_rng(0).random((2, 20, 3))
    x, dense = x[::-1], numpy.exp(-((x[::-1, None] - x[::-1]) ** 2).sum(-1))
    kernel = (-LazyTensor(x[:, None]).sqdist(x[None]) * numpy.float64(1)).exp()
    aliases = ["x = Vi(3)", "y = Vj(3)", "b = Vj(3)"]
    for found in (kernel @ b, Genred("Exp(-SqDist(x, y)) * b", aliases, axis=1)(x, x, b)):
        assert isinstance(found, numpy.ndarray) and numpy.allclose(found, dense @ b) and kernel.dtype == numpy.float64
    solution = KernelSolve("Exp(-SqDist(x, y)) * b", aliases, "b", axis=1)(x, x, b, alpha=0.5)
    assert numpy.allclose(dense @ solution + 0.5 * solution, b, atol=1e-5)
    ranges, centroids, _ = cluster_ranges_centroids(x, labels := grid_cluster(x, [0.5] * 3))
    assert ranges[-1, 1] == 20 and numpy.allclose(centroids[0], x[labels == 0].mean(0))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Exp(x) + Foo(y)", "position 9 .* Foo is not a known function"),
        ("x + q", "position 4 .* q has no alias"),
        ("Exp(x", "position 5 .* nothing"),
        ("x y", "position 2 .* an operator or the end"),
        ("__import__('os')", "position 0"),
        ("x.shape", "position 1"),
        ("", "position 0"),
        ("x + Extract(y, 0, 3)", "position 2 .* shapes"),
        ("Elem(x, y)", "argument 2 of Elem is expected to be an integer"),
        ("Exp(x, y)", "2 arguments, but 1"),
        ("Zero(999999999)", "width 999999999"),
        ("-[1, 2]", "position 0"),
        ("(" * 500 + "x" + ")" * 500, "nested too deeply"),
        ("x" + "+x" * 2000, "too deep"),
        ("x" + " " * 30_000, "30001 characters"),
    ],
)
def test_bad_formulas_raise_with_the_position(keops, formula, message):
    with pytest.raises(ValueError, match=message):
        keops.Genred(formula, ALIASES)


def test_fuzzed_formulas_parse_or_raise_a_value_error():
    draw = random.Random(0)
    atoms = [
        "x",
        "y",
        "p",
        "0",
        "1",
        "2",
        "-1",
        "3.5",
        "1e999",
        "99999999999999999999",
        "[2,2]",
        "[]",
        "[0]",
        "Vi(0,4)",
        "é",
    ]

    def formula(depth):
        if depth == 0 or draw.random() < 0.3:
            return draw.choice(atoms)
        if draw.random() < 0.3:
            return (
                formula(depth - 1)
                + draw.choice(["+", "-", "*", "/", "**", "|", "<", ",", ")", " "])
                + formula(depth - 1)
            )
        name = draw.choice(list(parser.FUNCTIONS))
        return f"{name}({','.join(formula(depth - 1 if kind == 'f' else 0) for kind in parser.FUNCTIONS[name][0])})"

    parsed = 0
    for _ in range(20_000):
        try:
            parsed += len(parser.parse((formula(3),), tuple(ALIASES))[0])
        except ValueError as error:
            assert "at position" in str(error)
    assert parsed > 5000
