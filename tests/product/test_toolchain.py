"""Every operator under every part of PyTorch's toolchain gives what it gives eagerly."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import anystride
from anystride.dense.api import NORM
from anystride.pair.autograd import projection
from anystride.pair.problem import Settings
from tests.product.operators import JAGGED, OPERATORS, differentiated

every = pytest.mark.parametrize("name", OPERATORS)
# PyTorch cannot make a jagged tensor under `torch.func`, nor export one.
unnested = pytest.mark.parametrize("name", [name for name in OPERATORS if name not in JAGGED])


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def of_floats(name):
    """The function with its offsets fixed, and its other operands."""
    operands = OPERATORS[name].operands()

    def function(*floats):
        given = iter(floats)
        return OPERATORS[name].function(*[next(given) if x.requires_grad else x for x in operands])

    return function, tuple(x for x in operands if x.requires_grad)


@every
def test_one_whole_graph_serves_all_sizes(name, fresh_compiler):
    case = OPERATORS[name]
    compiled = torch.compile(lambda *x: case.function(*x), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, n in (("default", 7), ("fail_on_recompile", 10)):
        operands = case.operands(n)
        with torch.compiler.set_stance(stance), anystride.trace() as launches:
            found = differentiated(compiled, operands)
        assert_close(found, differentiated(case.function, operands))
        assert {launch.backend for launch in launches} == {"cpu"}


def test_inductor_compiles_the_lazy_reductions_whole(fresh_compiler):
    def function(x, y, b):
        return OPERATORS["lazy_sum"].function(x, y, b) + OPERATORS["lazy_least"].function(x, y)[:, 1:]

    operands = OPERATORS["lazy_sum"].operands()
    assert_close(differentiated(torch.compile(function, fullgraph=True), operands), differentiated(function, operands))


def test_a_compiled_formula_takes_tensors_on_either_side(fresh_compiler):
    def function(x, y, p):
        a, b = anystride.Vi(x), anystride.Vj(y).abs()
        mixed = (a - p) * (p - b) + a / p + p / b + b**p + p**a + (a < p) + (p < b) + (a | p) + (p | b)
        return (torch.sin(mixed).matvecmult(b[:2]) * 1j).exp().t().sum(1)

    operands = torch.randn(5, 4), torch.randn(6, 4), torch.rand(4) + 1
    assert_close(torch.compile(function, fullgraph=True, backend="eager")(*operands), function(*operands))


def test_solve_runs_between_graphs(fresh_compiler):
    def function(x):
        return (-anystride.Vi(x).sqdist(anystride.Vj(x))).exp().solve(x * 2, alpha=1.0) + 1

    x = torch.randn(6, 2)
    assert_close(torch.compile(function, backend="eager")(x), function(x))


def test_a_formula_may_come_from_outside_a_compiled_function(fresh_compiler):
    x, y, b = OPERATORS["lazy_sum"].operands()
    distances = anystride.Vi(x).sqdist(anystride.Vj(y))

    def function(b, width):
        return (-distances / width).exp() @ b

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for width in (2.5, 0.7, 1.9):
        assert_close(compiled(b, width), function(b, width))


@unnested
def test_export(name):
    case = OPERATORS[name]
    exported = torch.export.export(Module(case.function), tuple(case.operands()))
    assert "torch.ops.anystride" in exported.graph_module.code
    operands = case.operands()
    assert_close(exported.module()(*operands), case.function(*operands))


@every
def test_autocast(name):
    case = OPERATORS[name]
    operands = case.operands(dtype=torch.float32)
    leaves, result = [x for x in operands if x.requires_grad], case.function(*operands)
    grad_output = torch.randn(result.shape).bfloat16()  # the same for both, whatever rounding does to the result
    expected = result, *torch.autograd.grad(result, leaves, grad_output.to(result.dtype))
    with torch.autocast("cpu", torch.bfloat16), anystride.trace() as launches:
        result = case.function(*operands)
        found = result, *torch.autograd.grad(result, leaves, grad_output.to(result.dtype))
    unchanged = name.startswith(("lazy", "scan")) or name in ("softmax", "to_padded_tensor")
    assert found[0].dtype == (torch.float32 if unchanged else torch.bfloat16) and not any(x.copied for x in launches)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < 0.05 * exact.norm()


@every
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    case = OPERATORS[name]
    operands = case.operands()
    checkpoint(case.function, *operands, use_reentrant=reentrant).sin().sum().backward()
    assert_close([x.grad for x in operands if x.requires_grad], differentiated(case.function, operands)[1:])


@every
def test_inference_mode_and_meta_tensors(name):
    case = OPERATORS[name]
    operands = case.operands()
    expected = differentiated(case.function, operands)
    with torch.inference_mode():
        assert_close(case.function(*[x.clone() for x in operands]), expected[0])
    found = differentiated(case.function, [x.detach().to("meta").requires_grad_(x.requires_grad) for x in operands])
    assert [(x.shape, x.stride(), x.is_meta) for x in found] == [(x.shape, x.stride(), True) for x in expected]


@unnested
def test_vmap_of_grad(name):
    function, floats = of_floats(name)
    samples = torch.randn(3, *floats[0].shape, dtype=torch.float64)
    gradient = torch.func.grad(lambda *x: function(*x).sin().sum(), tuple(range(len(floats))))
    found = torch.vmap(gradient, (0, *[None] * (len(floats) - 1)))(samples, *floats[1:])
    each = [differentiated(function, [x.requires_grad_(), *floats[1:]])[1:] for x in samples]
    assert_close(found, [torch.stack(x) for x in zip(*each, strict=True)])


@unnested
def test_vmap_of_backward_alone(name):
    """As in `jacrev`. All that forward saved is then shared by the samples."""
    function, (first, *others) = of_floats(name)
    result, backward = torch.func.vjp(lambda x: function(x, *others), first)
    incoming = torch.randn(3, *result.shape, dtype=result.dtype)
    assert_close(torch.vmap(backward)(incoming)[0], torch.stack([backward(x)[0] for x in incoming]))


@unnested
def test_jvp(name):
    function, floats = of_floats(name)
    tangents = tuple(map(torch.randn_like, floats))
    ahead, behind = (function(*[x + h * t for x, t in zip(floats, tangents, strict=True)]) for h in (1e-6, -1e-6))
    assert_close(torch.func.jvp(function, floats, tangents)[1], (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6)


def test_every_registered_operator_passes_opcheck():
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "anystride":
                calls.setdefault(operator, arguments)
            return operator(*arguments, **(keywords or {}))

    for case in OPERATORS.values():
        with Record():
            differentiated(case.function, case.operands())
    with Record():  # which the triangle update takes by itself on DTensors
        x, weight = torch.randn(5, 4, requires_grad=True), torch.randn(3, 4)
        operands = x, None, None, weight, None, None, None, None, -weight, None, None
        projection(operands, Settings(1e-5, x.dtype, "cpu"))[0].sum().backward()
        NORM.run([x, weight[0], None], None, "rms", 1e-5).sum().backward()  # which only a patched model calls
    composites = {"assert_exact", "contraction_of_any_shape"}  # which a mode sees only as the operators that they call
    assert {operator.name().removeprefix("anystride::") for operator in calls} | composites == {
        name.removeprefix("anystride::") for name in torch._C._dispatch_get_all_op_names() if "anystride::" in name
    }
    for operator, arguments in calls.items():
        forward = "backward" not in operator.name()
        arguments = [
            x.detach().requires_grad_(forward and x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments
        ]
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@every
def test_an_operand_changed_in_place_before_backward_raises(name):
    case = OPERATORS[name]
    first, *others = case.operands()
    first = first * 1
    result = case.function(first, *others)
    first.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        result.sum().backward()


@pytest.mark.parametrize("name", ["attention", "einsum", "triangle_multiplicative_update", "grouped_mm", "lazy_sum"])
def test_compiled_autograd_after_an_eager_forward(name, fresh_compiler):
    case = OPERATORS[name]
    operands = case.operands()
    expected, loss = differentiated(case.function, operands)[1:], case.function(*operands).sin().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    torch.testing.assert_close(tuple(x.grad for x in operands if x.requires_grad), expected)
