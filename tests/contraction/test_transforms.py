"""The operator under PyTorch's toolchain."""

import functools
import itertools

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

import anystride
from tests.contraction.cases import randn

both = pytest.mark.parametrize("backend", ["cpu", "reference"])
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_opcheck(backend, dtype):
    arguments = (
        randn(3, 4, 3, dtype=dtype),
        randn(5, 4).T,
        [0, 1, 0],
        [1, 2],
        [2, 0],
        [5, 3],
        [1, 0],
        0.5,
        dtype,
        backend,
        None,
    )
    assert set(torch.library.opcheck(torch.ops.anystride.contraction.default, arguments).values()) == {"SUCCESS"}


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_of_any_order_stay_on_the_back_end(backend, dtype):
    def function(a, b, c):
        return anystride.einsum("iij,jk,kl->il", a, b.conj(), c, alpha=2j if dtype.is_complex else 2, backend=backend)

    operands = randn(2, 2, 3, dtype=dtype), randn(3, 1, dtype=dtype), randn(2, 2, dtype=torch.float64)
    with anystride.trace() as launches:
        assert torch.autograd.gradcheck(function, operands, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, operands, check_fwd_over_rev=True)
    assert {(launch.op, launch.backend) for launch in launches} == {("contraction", backend)}


@pytest.mark.parametrize("modes", list(itertools.product((jacfwd, jacrev), repeat=3)))
def test_third_derivatives(modes):
    def derivative(einsum):
        return functools.reduce(lambda f, mode: mode(f), modes, lambda x: einsum("ij,jk,ki,ll->", x, x, x, x))(x)

    x = torch.randn(2, 2, dtype=torch.float64)
    torch.testing.assert_close(derivative(anystride.einsum), derivative(torch.einsum))


@pytest.mark.parametrize("axes", [(0, 0), (None, 2), (1, None)])
def test_vmap(axes):
    operands = [torch.randn((4, 4, 4) if axis is not None else (4, 4)) for axis in axes]

    def run(einsum):
        function = functools.partial(einsum, "ij,kj->ki")
        return vmap(function, axes)(*operands), vmap(grad(lambda *x: function(*x).sin().sum(), (0, 1)), axes)(*operands)

    torch.testing.assert_close(run(anystride.einsum), run(torch.einsum))


def layer(a, b, c):
    chain = anystride.einsum("...ij,jk,kl->l...i", a * 2, b, c, alpha=0.5).tanh()
    pair = anystride.tensordot(chain, anystride.transpose(c), ([0], [0]))
    total = anystride.ncon([pair, b], [[-1, -2, 1], [-3, 1]])
    return anystride.einsum(total, [0, 1, 2], [2, 1, 0], out=torch.ones_like(total).permute(2, 1, 0), beta=3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    operands = randn(2, 3, 4), randn(5, 4).T, randn(5, 6)
    results = [f(*operands) for f in (compiled, layer)]
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), operands)] for x in results))


def test_one_graph_serves_a_pair_of_all_sizes():
    compiled = torch.compile(
        lambda a, b: anystride.einsum("ij,kj", a, b, optimize="greedy", out=a.new_empty(len(a), len(b))),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    for stance, (i, j, k) in (("default", (3, 4, 5)), ("fail_on_recompile", (9, 7, 6))):
        a, b = randn(i, j), randn(k, j)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(a, b), a @ b.T)
