"""Many tensors, the other spellings, and other libraries."""

import functools

import numpy
import opt_einsum
import pytest
import torch

import anystride
from anystride import contract_path, einsum, ncon, tensordot, transpose
from anystride.testing.verify import assert_close
from tests.contraction.cases import formula, operands_for, randn

RING = "ab,bcx,cd,dey,ea->yx"
SIZES = {"a": 3, "b": 40, "c": 2, "d": 30, "e": 5, "x": 4, "y": 6}


def shapes_seen(function):
    with anystride.trace() as launches:
        function()
    return [[layout.shape for layout in launch.layouts.values()] for launch in launches]


def test_a_chain_of_1000_matrices():
    matrices = [torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64))[0].requires_grad_() for _ in range(1000)]
    found = einsum(*(x for n, matrix in enumerate(matrices) for x in (matrix, [n, n + 1])))
    expected = functools.reduce(torch.matmul, matrices)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.sum(), matrices)] for x in (found, expected)))


@pytest.mark.parametrize(
    "optimize",
    [
        "auto",
        "greedy",
        "optimal",
        "dp",
        True,
        False,
        [(3, 4), (0, 3), (0, 1, 2)],
        ["einsum_path", (1,), (0, 1, 2, 3, 4)],
        opt_einsum.RandomGreedy,
    ],
)
def test_every_way_to_order(optimize):
    operands = operands_for(RING, SIZES).values()
    optimize = optimize() if isinstance(optimize, type) else optimize
    assert_close(einsum(RING, *operands, optimize=optimize), formula(RING, *operands), 1e-5)


def test_the_order_is_the_cheap_one_or_the_given_one():
    operands = randn(20, 30), randn(30, 40), randn(40)
    assert sorted(shapes_seen(lambda: einsum("ij,jk,k", *operands))[0]) == [(30, 40), (40,)]
    assert shapes_seen(lambda: einsum("ij,jk,k", *operands, optimize=[(0, 1), (0, 1)]))[0] == [(20, 30), (30, 40)]


def test_contract_path(capsys):
    operands = operands_for(RING, SIZES).values()
    with anystride.trace() as launches:
        path = contract_path(RING, *operands)
    assert not launches and capsys.readouterr().out == f"{path}\n" and len(str(path).splitlines()) == 6
    assert path == contract_path(RING, *(x.shape for x in operands))
    assert torch.equal(einsum(RING, *operands, optimize=path), einsum(RING, *operands))
    assert "1,000,000,000,000,000,000" in str(contract_path("ij,jk", (10**6, 10**6), (10**6, 10**6)))
    assert "permutation" in str(contract_path("ij->ji", (numpy.int64(3), 4)))


@pytest.mark.parametrize(
    "axes", [0, 1, 2, ((), ()), ([0, -1], [2, 1]), (1, 0), torch.tensor([[0], [2]]), numpy.int64(1)]
)
def test_tensordot(axes):
    a, b = randn(2, 3, 3), randn(3, 3, 2)
    plain = axes.tolist() if hasattr(axes, "tolist") else axes
    expected = torch.from_numpy(numpy.tensordot(a.detach().double(), b.detach().double(), plain))
    assert_close(tensordot(a, b, axes), expected, 1e-6)
    assert_close(tensordot(a, b, dims=axes), expected, 1e-6)


def test_transpose_is_a_view():
    a = randn(2, 3, 4)
    assert transpose(a).stride() == (1, 4, 12) and transpose(a, (1, -1, 0)).shape == (3, 4, 2)
    assert transpose(a).data_ptr() == a.data_ptr()


def test_ncon():
    tensors = [randn(*shape, dtype=torch.complex128) for shape in ((2, 3, 4), (4, 5, 6, 6), (5, 3, 7), (8,))]
    labels = [[-2, 3, 1], [1, 2, 9, 9], [2, 3, -1], [-3]]
    a, b, c, d = tensors
    torch.testing.assert_close(ncon(tensors, labels), torch.einsum("bzx,xytt,yza,c->abc", *tensors))
    found = ncon(tensors, labels, conj=[True, False, True, False], order=[3, 9, 2, 1], output=[-3, -1, -2])
    torch.testing.assert_close(found, torch.einsum("bzx,xytt,yza,c->cab", a.conj(), b, c.conj(), d))
    chain = [randn(2, 3), randn(3, 4), randn(4, 5)]
    assert shapes_seen(lambda: ncon(chain, [[-1, 2], [2, 1], [1, -2]]))[0] == [(3, 4), (4, 5)]
    assert shapes_seen(lambda: ncon(chain, [[-1, 2], [2, 1], [1, -2]], order=[2, 1]))[0] == [(2, 3), (3, 4)]
    assert torch.equal(ncon(chain[:1], [[-2, -1]]), chain[0].T)


A, B = torch.ones(2, 3), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: tensordot(A, B, 3), ValueError, "axes is 3"),
        (lambda: tensordot(A, B, ([0], [0])), ValueError, "has size 2 in operand 0, .* size 3 in operand 1"),
        (lambda: tensordot(A, B, ([1, -1], [0, 1])), ValueError, "distinct axes"),
        (lambda: tensordot(A, B, ([2], [0])), ValueError, "distinct axes of the shape"),
        (lambda: tensordot(A, B, ([1], [])), ValueError, "two lists of one length"),
        (lambda: tensordot(A, B, "1"), TypeError, "axes is '1'"),
        (lambda: tensordot(A, B, 1, dims=1), TypeError, "only one of them"),
        (lambda: transpose(A, 1), TypeError, "a list of axes"),
        (lambda: transpose(A, (0, 0)), ValueError, "a permutation"),
        (lambda: ncon([A, B], [[-1, 1], [2, -2]]), ValueError, r"label 1 appears 1 times, in operands \[0\]"),
        (lambda: ncon([A, B], [[-1, 1], [1, -1]]), ValueError, "label -1 appears 2 times"),
        (lambda: ncon([A, B], [[1, -1], [1, -2]]), ValueError, "label 1 has size 2 in operand 0"),
        (lambda: ncon([A, B], [[-1, 1], [1, -2]], order=[2]), ValueError, "order is"),
        (lambda: ncon([A, B], [[-1, 1], [1, -2]], output=[-1]), ValueError, "output is"),
        (lambda: ncon([A, B], [[-1, 1], [1, -2]], conj=[True]), ValueError, "conj is"),
        (lambda: ncon([A], [["i", "j"]]), TypeError, "a list of integers"),
        (lambda: contract_path("ij", "shape"), TypeError, "a tensor or a shape"),
    ],
)
def test_bad_input(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("library", ["opt_einsum", "cotengra"])
@pytest.mark.parametrize("equation", [RING, "ab,xy->yaxb", "aab,bcx,bcy->xby"])
def test_as_another_librarys_back_end(library, equation):
    contract = opt_einsum.contract if library == "opt_einsum" else pytest.importorskip("cotengra").einsum
    operands = list(operands_for(equation, SIZES, torch.float64).values())
    with anystride.trace() as launches:
        found = contract(equation, *operands, backend="anystride")
    assert len(launches) >= len(operands) - 1 and {launch.backend for launch in launches} == {"cpu"}
    expected = formula(equation, *operands)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), operands)] for x in (found, expected)))


def test_a_path_finder_sees_the_true_sizes_and_may_change_its_mind():
    seen = []

    def finder(inputs, output, sizes, limit):
        seen.append(max(sizes.values()))
        return [(0, 1), (0, 1)] if len(seen) % 2 else [(1, 2), (0, 1)]

    for n in (700, 760):
        chain = [torch.randn(shape, dtype=torch.float64) for shape in ((n, 3), (3, 4), (4, 5))]
        torch.testing.assert_close(anystride.einsum("ab,bc,cd", *chain, optimize=finder), torch.linalg.multi_dot(chain))
    assert seen == [700, 760]
