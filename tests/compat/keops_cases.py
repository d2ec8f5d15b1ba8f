"""Calls whose results on the real KeOps are recorded in keops.json.

To record them again, run this file where pykeops 2.3, geomloss and a C++ compiler are installed.
"""

import json
from pathlib import Path

import torch

ALIASES = ["x = Vi(4)", "y = Vj(4)", "p = Pm(1)"]
STRINGS = [
    "Exp(-p * SqDist(x, y)) * y + IntInv(3) * Inv(Square(x) + IntCst(1)) - Pow(y, 3) + Powf(Abs(x), p) + (x | y)",
    "Concat(Mod(x * y, p, IntCst(-1)), Concat(Round(x * y, 1), Clamp(x, y, y + 1) + ClampInt(x, 0, 1) + IfElse(x - y, x, y)))",
    "Concat(ElemT(Elem(x, 1), 3, 2), Concat(ExtractT(Extract(y, 1, 2), 1, 5), OneHot(ArgMax(x * y), 4) * Min(y) + SumT(p, 4)))",
    "Concat(MatVecMult(x, Extract(y, 0, 2)), Concat(VecMatMult(Extract(y, 0, 2), x), TensorProd(x, Extract(y, 0, 2))))",
    "WeightedSqDist(y, x, y) + WeightedSqNorm(p, x) + WeightedSqNorm(TensorProd(y, y), x) + Norm2(Normalize(x) - y)",
    "TensorDot(x, TensorProd(y, Extract(x, 0, 3)), [2, 2], [2, 2, 3], [1], [0], [1, 2, 0])",
    "Kron(x, Extract(y, 0, 3), [2, 2], [3, 1])",
    "Grad(Sin(x * y) * p, x, y) + SinXDivX(x - y) + Atan2(x, y) + Step(x) * ReLU(y) + XLogX(Abs(y)) + Rsqrt(Abs(x))",
    "ComplexMult(y, ComplexExp(ComplexMult(x, Conj(y)))) + ComplexDivide(x, y) + ComplexExp1j(ComplexAngle(x) + ComplexAbs(y))",
    "ComplexSum(ComplexDivide(x * Sum(ComplexReal(y)) - Real2Complex(ComplexImag(x * y)), ComplexMult(x - y, x - Conj(y))))",
    "SqNormIso(p, x) + SqNormDiag(y, x) + SymSqNorm(TensorProd(x, y), x) + DiffClampInt(x, 0, 1)",
    "Concat(GradMatrix(Extract(x * y, 1, 2) * (x | y), x), Concat(Laplacian(Exp(-p * SqDist(x, y)), x), Divergence(Sin(x * y) * p, x) + TraceOperator(x * y, x)))",
]
LOSSES = ["sinkhorn online", "sinkhorn multiscale", "gaussian online", "gaussian multiscale", "energy online"]


def _spread(count, width, start):
    """Points in the unit cube that are the same in every version of PyTorch."""
    return (
        (torch.arange(start, start + count * width, dtype=torch.float64) ** 2 * 0.6180339887).frac().view(count, width)
    )


def arguments():
    return _spread(2, 4, 10) * 4 - 2, _spread(3, 4, 50) * 4 - 2, torch.tensor([0.7], dtype=torch.float64)


def geomloss_figures(name, backend):
    """The loss, and a few projections of its gradient."""
    from geomloss import SamplesLoss

    x, y = _spread(700, 2, 1).requires_grad_(), _spread(800, 2, 5000).square()
    loss = SamplesLoss(name, blur=0.05, backend=backend, cluster_scale=0.1)(x, y)
    (gradient,) = torch.autograd.grad(loss, x)
    return [loss.item(), *(_spread(3, 700, 9000) @ gradient).flatten().tolist()]


if __name__ == "__main__":
    from pykeops.torch import Genred

    recorded = {
        "strings": {formula: Genred(formula, ALIASES, axis=1)(*arguments()).tolist() for formula in STRINGS},
        "geomloss": {name: geomloss_figures(*name.split()) for name in LOSSES},
    }
    Path(__file__).with_name("keops.json").write_text(json.dumps(recorded) + "\n", "utf-8")
