import functools

import pytest
import torch
from torch import ones, tensor

import anystride
from anystride import LazyTensor, Pm, Vi, Vj

X, Y = Vi(ones(5, 3)), Vj(ones(7, 3))
K = X | Y
RANGES = [tensor(x) for x in ([[0, 5]], [1], [[0, 7]], [[0, 7]], [1], [[0, 5]])]


def with_ranges(**changes):
    return K.sum(1, ranges=[tensor(changes[f"r{n}"]) if f"r{n}" in changes else x for n, x in enumerate(RANGES)])


CASES = [
    (lambda: X + Vi(ones(6, 3)), ValueError, r"\+ is given the shapes \(5, 1, 3\) and \(6, 1, 3\)"),
    (lambda: X * Vj(ones(7, 2)), ValueError, r"\(5, 1, 3\) and \(1, 7, 2\)"),
    (
        lambda: LazyTensor(ones(2, 5, 1, 3)) - LazyTensor(ones(3, 1, 7, 3)),
        ValueError,
        r"\(2, 5, 1, 3\) and \(3, 1, 7, 3\)",
    ),
    (lambda: LazyTensor(ones(5, 3)), ValueError, "axis=0 for i"),
    (lambda: Vi(ones(5)), ValueError, r"\(length, D\)"),
    (lambda: Vi(ones(5, 0)), ValueError, "width 0"),
    (lambda: LazyTensor("x"), TypeError, "x is of type str"),
    (lambda: LazyTensor(ones(3).to_sparse()), TypeError, "layout"),
    (lambda: X[3], IndexError, "range"),
    (lambda: X[0, :, :], IndexError, "only the last axis"),
    (lambda: X.extract(2, 2), IndexError, "entries 2 to 3"),
    (lambda: X.matvecmult(Pm([1.0, 2.0])), ValueError, "width 3"),
    (lambda: X.weightedsqnorm([1.0, 2.0]), ValueError, "1, 3 or 9"),
    (lambda: K.grad(X + 1, 1), ValueError, "a variable is expected"),
    (lambda: X.exp1j().log(), TypeError, "log is given a complex formula"),
    (lambda: X.exp1j().min(0), TypeError, "min is given a complex formula"),
    (lambda: bool(X > 0), TypeError, "no truth value"),
    (lambda: K.sum(5), ValueError, "the axis is 5, but 0 for i or 1 for j"),
    (lambda: K.logsumexp(), ValueError, "logsumexp is given the last axis"),
    (lambda: K.Kmin(8, 1), ValueError, "K is 8, but one from 1 to the 7"),
    (lambda: K.Kmin(2.0, 1, call=False), TypeError, "K is 2.0, but an integer"),
    (lambda: K.sum(0, dim=1), TypeError, "axis is 0 and dim is 1"),
    (lambda: K.sum(1, call="no"), TypeError, "call is 'no', but True or False"),
    (lambda: K.sum(1, use_double_acc="no"), TypeError, "use_double_acc is 'no'"),
    (lambda: K.logsumexp(1, weight=K, other=K), TypeError, "weight and other"),
    (lambda: K.reduction("LogSumExpWeight", axis=1), ValueError, "no second formula"),
    (lambda: X.sin(Y), TypeError, "takes 1 positional argument"),
    (lambda: X.bspline(K, 2), ValueError, "an order from 0 to 1"),
    (lambda: X.laplacian(X), ValueError, "width of 3, but 1"),
    (lambda: K.divergence(X), ValueError, "width 1, but the variable's, 3"),
    (lambda: X.keops_tensordot(Y, [3], [3], [], [], [0, 0]), ValueError, "one permutation"),
    (lambda: K @ ones(6, 0), ValueError, r"\(5, 7\) and \(6, 0\)"),
    (lambda: K @ ones(6, 2), ValueError, r"\(5, 7\) and \(6, 2\)"),
    (lambda: (X * Vj(ones(7, 3).double())).sum(1), TypeError, "one floating dtype"),
    (lambda: (X * Vj(ones(7, 3, device="meta"))).sum(1), ValueError, "on meta"),
    (lambda: K.sum(1, chunks=2), TypeError, "chunks is given"),
    (lambda: X.sum(-1, out=ones(5, 1)), TypeError, "stays lazy"),
    (lambda: K.solve(ones(7), out=ones(7)), TypeError, "solve has no such"),
    (lambda: K.reduction("Mean", axis=1), ValueError, "reduction_op is 'Mean'"),
    (lambda: K.sum(1, backend="TPU"), ValueError, "backend is 'TPU'"),
    (lambda: K.sum(1, sum_scheme="pairwise"), ValueError, "sum_scheme"),
    (lambda: K.sum(1, out=ones(1).expand(5, 1)), ValueError, "overlaps itself"),
    (lambda: K.sum(1, out=ones(7, 1)), ValueError, r"out is .* \(7, 1\)"),
    (lambda: K.min_argmin(1, out=ones(5, 1)), TypeError, "two results"),
    (lambda: (Vi(0, 3) * Y).sum(1)(ones(5, 3), ones(5, 3)), TypeError, "2 arguments are given, but 1"),
    (lambda: (Vi(0, 3) * Y).sum(1)(ones(5, 2)), ValueError, r"argument 0 has shape \(5, 2\)"),
    (lambda: (Vj(0, 3) * Y).sum(1)(ones(5, 3)), ValueError, "argument 0 spans"),
    (lambda: K.solve(Vi(ones(5, 1))), ValueError, "other has 5 rows, but the operator is 5 × 7"),
    (lambda: (X | X.t()).solve(ones(4)), ValueError, "other has 4 rows, but the operator is 5 × 5"),
    (lambda: (Vi(0, 3) | Vj(1, 3)).solve(Vi(2, 1))(ones(5, 3), ones(5, 3), ones(4, 1)), ValueError, "other has 4 rows"),
    (lambda: (Vi(ones(2, 5, 3)) | X.t()).solve(ones(3, 5, 1)), ValueError, r"other has the batch \(3,\)"),
    (lambda: (Vi(0, 3) * Y).sum(1)(ones(5, 3) * 1j), TypeError, "argument 0 has dtype torch.complex64"),
    (lambda: K.sum(1, ranges=RANGES[:3]), TypeError, "tuple of 6"),
    (lambda: with_ranges(r2=[[0, 8]]), ValueError, r"ranges\[2\]\[0\] is \[0, 8\]"),
    (lambda: with_ranges(r5=[[-1, 5]]), ValueError, r"ranges\[5\]\[0\]"),
    (lambda: with_ranges(r1=[2]), ValueError, r"ranges\[1\] is expected to rise"),
    (lambda: with_ranges(r0=[[0, 3], [2, 5]], r1=[1, 1]), ValueError, "overlap"),
    (lambda: with_ranges(r0=[[0.0, 5.0]]), TypeError, "not an array of integers"),
    (lambda: functools.reduce(lambda x, _: x.sin(), range(2000), X), ValueError, "too deep"),
    (lambda: sum(Vi(ones(5, 3)) for _ in range(33)).sum(0), ValueError, "33 tensors"),
    (
        lambda: (Vi(ones(1, 1).expand(10**7, 1)) * Vj(ones(1, 1).expand(10**7, 1))).dense(),
        torch.OutOfMemoryError,
        "bytes",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), CASES)
def test_bad_input_raises_before_any_kernel(call, error, message):
    with anystride.trace() as launches, pytest.raises(error, match=message):
        call()
    assert not launches
