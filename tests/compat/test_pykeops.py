import ast
import importlib
import importlib.metadata
import inspect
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


def keops_source(module):
    """The syntax tree of a module of the real KeOps, which is not imported."""
    if (installed := next(iter(importlib.metadata.distributions(name="pykeops")), None)) is None:
        pytest.skip("pykeops is not installed")
    path = Path(installed.locate_file(module.replace(".", "/")))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8"))


def parameters(function):
    return [x.arg for x in function.args.args if x.arg != "self"]


MODULES = "lazytensor.LazyTensor generic.generic_red generic.generic_ops operations test_install cluster.grid_cluster cluster.matrix cluster.utils"  # noqa: E501
INTERNAL = {"Genred_parameters", "check_AD_supported", "set_device", "GenredAutograd_base", "KernelSolveAutograd"}


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize("path", MODULES.split())
def test_each_module_has_the_names_and_parameters_of_keops(keops, library, path):
    module = importlib.import_module(f"pykeops.{library}.{path}")
    for node in keops_source(module.__name__).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in INTERNAL:
            ours = getattr(module, node.name)
            if isinstance(node, ast.FunctionDef):
                assert list(inspect.signature(ours).parameters)[: len(parameters(node))] == parameters(node)
            elif node.name in ("Genred", "KernelSolve"):
                (theirs,) = (x for x in node.body if getattr(x, "name", "") == "__init__")
                assert [*list(inspect.signature(ours).parameters)[:-2], *ours._later] == parameters(theirs)
    assert callable(importlib.import_module(f"pykeops.{library}.cluster").grid_cluster)


def test_each_method_has_the_parameters_of_keops(keops):
    internal = "lt_constructor get_tools new_variable_index fixvariables separate_kwargs promote init join unary binary"
    absent = f"{internal} ternary addop subop mulop divop __call__ __str__ difference_matrix softdtw_sqdist".split()
    classes = [x for x in keops_source("pykeops.common.lazy_tensor").body if isinstance(x, ast.ClassDef)]
    for node in [x for y in classes for x in y.body if isinstance(x, ast.FunctionDef) and x.name not in absent]:
        ours = getattr(keops.LazyTensor, node.name)
        if not isinstance(ours, property) and node.name != "concat":
            assert [x for x in inspect.signature(ours).parameters if x != "self"][
                : len(parameters(node))
            ] == parameters(node), node.name


class Index:
    def __init__(self, number):
        self.number = number

    def __index__(self):
        return self.number


INTEGER_ARGUMENTS = {
    "K": lambda k, x, n: k.Vi(x).sqdist(k.Vj(x)).argKmin(n(3), dim=n(1)),
    "K with out": lambda k, x, n: k.Vj(x).Kmin(n(3), n(1), out=torch.empty(1, 3, 4)),
    "reduction": lambda k, x, n: k.Vj(x).reduction("KMin", opt_arg=n(2), axis=n(1)),
    "axis": lambda k, x, n: k.LazyTensor(x, axis=n(1)).sum(n(-1)).sum(n(1)),
    "placeholders": lambda k, x, n: (k.LazyTensor((n(0), n(4), n(0))) * k.Vj(n(1), n(4))).sum(1)(x, x),
    "indices": lambda k, x, n: (k.Vi(x)[n(1) : n(4) : n(2)] * k.Vi(x)[n(-1)] + k.Vi(x).extract(n(1), n(2))).dense(),
    "structure": lambda k, x, n: k.LazyTensor.cat((k.Vi(x).elem(n(1)).one_hot(n(3)), k.Vi(x)), n(-1)).dense(),
    "round and norm": lambda k, x, n: k.Vi(x).round(n(1)).norm(n(2)).dense(),
    "tensordot": lambda k, x, n: (
        k.Vi(x).keops_tensordot(k.Vj(x), [n(2)] * 2, [n(2)] * 2, n(1), [n(0)], [n(1), n(0)]).sum(1)
    ),
    "kron": lambda k, x, n: k.Vi(x).keops_kron(k.Vj(x), [n(2), n(2)], [n(4), n(1)]).sum(1),
    "bspline": lambda k, x, n: k.Pm([-3, 0, 1, 3]).bspline(k.Vi(x)[0], n(1)).dense(),
    "Genred": lambda k, x, n: k.Genred("x", ["x = Vj(4)"], "KMin", n(1), opt_arg=n(2))(x),
    "KernelSolve": lambda k, x, n: k.KernelSolve("b", ["b = Vj(4)"], "b", n(1))(x, alpha=1.0, max_iterations=n(9)),
}


@pytest.mark.parametrize("name", INTEGER_ARGUMENTS)
def test_an_integer_is_anything_with_an_index(keops, name):
    call, x = INTEGER_ARGUMENTS[name], torch.randn(5, 4)
    with anystride.use_backend("reference"):
        for kind in (torch.tensor, numpy.int32, numpy.array, Index):
            assert torch.equal(call(keops, x, kind), call(keops, x, int))
        with pytest.raises(TypeError):
            call(keops, x, float)


def test_other_spellings_that_keops_takes(keops):
    from pykeops.common.lazy_tensor import GenericLazyTensor
    from pykeops.torch.lazytensor.LazyTensor import Var

    x, b = torch.randn(2, 5, 3, dtype=torch.float64), torch.rand(2, 5, 1, dtype=torch.float64)
    dense, x_i, x_j = x @ x.mT, Var(x[:, :, None]), keops.Vj(x)
    kernel, weighted = (x_i * x_j).sum(-1, keepdim=True), (dense.exp() @ b).log()
    aliases = ["x = Vi(3)", "y = Vj(3)", "b = Vj(1)", "unused = Pm(1)"]
    solve = keops.KernelSolve("(x | y) * b", aliases, "Var(2, 1, 1)", 1, "auto", False, "auto")
    one, other = x_i * 1, x_j * 1
    one.ranges, other.ranges = ([torch.tensor(z) for z in ([[0, 5]], [1], [[0, 2]]) * 2] for _ in range(2))
    with anystride.use_backend("reference"):
        for found, expected in (
            (kernel.logsumexp(axis=2, other=keops.Vj(b)), weighted),
            (keops.Genred("x | y", aliases[:3], "LogSumExpWeight", 1, formula2="b")(x, x, b), weighted),
            (kernel.reduction("Sum", None, None, 2, None, False, False)(), dense.sum(2, keepdim=True)),
            (kernel.factorize(x_i).auto_factorize().__max__(axis=-1, dim=2), dense.amax(2, keepdim=True)),
            (solve(x, x, b, 0.0, alpha=1.0, eps=1e-10), torch.linalg.solve(dense + torch.eye(5), b)),
            ((one | other).sum(2), dense[..., :2].sum(2, keepdim=True)),
            ((kernel * [1j, 2]).sum(2), dense.sum(2, keepdim=True) * torch.tensor([1j, 2])),
            (keops.ComplexLazyTensor(b[:, None] * 1j).sum(2), b.sum(1, keepdim=True) * 1j),
        ):
            torch.testing.assert_close(found, expected)
    assert kernel._shape == (2, 5, 5, 1) and isinstance(kernel, GenericLazyTensor)
    assert [isinstance(z, keops.ComplexLazyTensor) for z in (kernel, kernel.exp1j())] == [False, True]


@pytest.mark.parametrize("order", [0, 1, 3])
def test_bsplines(keops, order):
    def spline(i, k):
        if k == 0:
            return ((t[i] <= x) & (x < t[i + 1])).double()
        left = (x - t[i]) / (t[i + k] - t[i]) * spline(i, k - 1) if t[i + k] > t[i] else 0
        right = (t[i + k + 1] - x) / (t[i + k + 1] - t[i + 1]) * spline(i + 1, k - 1) if t[i + k + 1] > t[i + 1] else 0
        return left + right

    t, x = torch.tensor([-1, -1, 0, 0.5, 0.5, 2, 3]).double(), torch.arange(-2, 4, 0.25).double()[:, None]
    found = keops.Genred(f"BSpline(t, x, {order})", ["t = Pm(7)", "x = Vi(1)"], axis=1)(t, x)
    torch.testing.assert_close(found, torch.cat([spline(i, order) for i in range(6 - order)], 1))


def test_housekeeping(keops):
    import pykeops

    assert pykeops.test_torch_bindings() and pykeops.test_numpy_bindings()
    assert isinstance(pykeops.get_build_folder(), str) and importlib.import_module("keopscore.config").torch_found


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
