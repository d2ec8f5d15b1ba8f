"""Operators and functions of PyTorch's, with a tensor on either side, in eager code and compiled."""

import operator

import pytest
import torch

import anystride
from anystride import LazyTensor, Vi, Vj

ARITHMETIC = ["add", "sub", "mul", "truediv", "pow", "lt", "le", "gt", "ge", "eq", "ne"]
BINARY = [
    *(getattr(operator, name) for name in ARITHMETIC),
    *(getattr(torch, name) for name in ("add", "sub", "mul", "div", "true_divide", "pow", "rsub", "atan2")),
    *(getattr(torch, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")),
    lambda a, b: a.__rsub__(b),
    lambda a, b: a.__rtruediv__(b),
    lambda a, b: a.__rpow__(b),
    lambda a, b: torch.clamp(a, min=b),
]
AUGMENTED = {getattr(operator, f"i{name}"): getattr(operator, name) for name in ARITHMETIC[:5]}
UNARY = "abs acos asin atan cos erf exp floor log neg relu round rsqrt sigmoid sign sin sinc sqrt square tanh"
MODES = {
    "eager": lambda f: f,
    "whole": lambda f: torch.compile(f, backend="eager", fullgraph=True),
    "with breaks": lambda f: torch.compile(f, backend="eager"),
}


def run(mode, function, *tensors):
    with anystride.trace() as launches, anystride.use_backend("reference"):
        found = MODES[mode](function)(*tensors)
    assert {launch.backend for launch in launches} == {"reference"}
    return found


@pytest.mark.parametrize("mode", ["eager", "whole"])
def test_every_operator_and_function(fresh_compiler, mode):
    a = torch.tensor([0.22, 0.6, 0.9], dtype=torch.float64).view(3, 1, 1)
    b = torch.tensor([0.6, 0.3], dtype=torch.float64).view(1, 2, 1)
    # The compiler renames operators, but presents PyTorch's functions as they are, so a few of those stand for all.
    names = UNARY.split() if mode == "eager" else ["exp", "neg"]
    pairwise = BINARY if mode == "eager" else [*BINARY[: len(ARITHMETIC)], torch.div, torch.rsub]
    unary = [getattr(torch, name) for name in names]

    def formulas(x, y, a, b):
        binary = [z for f in pairwise for z in (f(x, b), f(a, y))]
        return *binary, *[f(x, b) for f in AUGMENTED], *[f(x) for f in unary], x | b, a | y, torch.round(x, decimals=1)

    found = MODES[mode](formulas)(LazyTensor(a), LazyTensor(b), a, b)
    expected = [f(a, b) for f in pairwise for _ in range(2)] + [f(a, b) for f in AUGMENTED.values()]
    expected += [*[f(a) for f in unary], a * b, a * b, torch.round(a, decimals=1)]
    torch.testing.assert_close([x.dense(backend="reference") for x in found], [x.double()[..., 0] for x in expected])


def square():
    """A matrix that is not symmetric, with a tensor that fits on both of its sides."""
    x, y, W = torch.randn(3, 4, 4, dtype=torch.float64)
    return Vi(x) | Vj(y), x @ y.T, W


@pytest.mark.parametrize("mode", ["eager", "whole"])
def test_products_with_the_formula_on_the_left(fresh_compiler, mode):
    lazy, dense, W = square()
    found = run(mode, lambda W: (lazy @ W, torch.matmul(lazy, W), W.__rmatmul__(lazy), lazy.rmatvec(W[0])), W)
    torch.testing.assert_close(found, (*[dense @ W] * 3, dense.T @ W[0]))
    with torch.device("cpu"):  # a mode, through which the call passes
        torch.testing.assert_close(run(mode, lambda W: lazy @ W, W), dense @ W)


REFUSED = {
    "@": (lambda W, lazy: W @ lazy, "expected on the left"),
    "@ of a vector": (lambda W, lazy: W[0] @ lazy, "expected on the left"),
    "@=": (lambda W, lazy: operator.imatmul(W, lazy), "expected on the left"),
    "@ after another operator": (lambda W, lazy: W @ (lazy - W[0, :1]), "expected on the left"),
    "torch.matmul": (lambda W, lazy: torch.matmul(W, lazy), "expected on the left"),
    "Tensor.matmul": (lambda W, lazy: W.matmul(lazy), "expected on the left"),
    "//": (lambda W, lazy: lazy // W[0, :1], "unsupported operand"),
    "alpha": (lambda W, lazy: torch.add(W[0, :1], lazy, alpha=2), "torch.add"),
    "in place": (lambda W, lazy: W[0, :1].add_(lazy), "add_"),
    "out": (lambda W, lazy: torch.sin(lazy, out=W[0, :1]), "unexpected keyword argument 'out'"),
    "dtype": (lambda W, lazy: torch.sum(lazy, 1, dtype=torch.float16), "keeps its own"),
}


@pytest.mark.parametrize("mode", ["eager", "with breaks"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_code_refuses_is_refused_when_compiled(fresh_compiler, name, mode):
    (lazy, _, W), (function, message) = square(), REFUSED[name]
    with pytest.raises(TypeError, match=message):
        run(mode, lambda W: function(W, lazy), W)


def test_a_whole_graph_says_why_it_refuses(fresh_compiler):
    lazy, _, W = square()
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="expected on the left"):
        run("whole", lambda W: W @ lazy, W)


def test_keywords_that_change_nothing():
    x = torch.randn(4, 3)
    lazy, expected = LazyTensor(x[:, None]) | LazyTensor(x[None]), (x @ x.T).sum(1, keepdim=True)
    torch.testing.assert_close(torch.sum(lazy, 1, dtype=torch.float32), expected)
    torch.testing.assert_close(lazy.sum(1, call=None)(), expected)
