"""Lazy reductions, against KeOps and against dense PyTorch. KeOps needs a C++ compiler. faiss is optional."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import anystride
from benchmarks.rows import Cost, Family, Operands, Operator, Row

_PACKAGES = ("pykeops", "keopscore", "geomloss")


def _keops() -> ModuleType:
    importlib.import_module("pykeops").set_verbose(False)
    return importlib.import_module("pykeops.torch")


@cache
def _geomloss(real: bool) -> ModuleType:
    """On KeOps; or a second copy, imported while the stand-in has KeOps's place."""
    _keops()
    module = importlib.import_module("geomloss")
    if real:
        return module
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.partition(".")[0] in _PACKAGES]:
            del sys.modules[name]
        anystride.compat.install("pykeops")
        return importlib.import_module("geomloss")


def _on_keops(formula: Callable[..., Tensor]) -> Operator:
    return lambda **operands: formula(_keops().LazyTensor, **{name: x.contiguous() for name, x in operands.items()})


def _points(count: int, width: int, columns: int = 0) -> Operands:
    operands = {name: torch.randn(count, width) * (3 / width) ** 0.5 for name in "xy"}
    return operands | ({"b": torch.randn(count, columns)} if columns else {})


def _distances(lazy: Any, x: Tensor, y: Tensor) -> Any:
    return ((lazy(x[:, None]) - lazy(y[None])) ** 2).sum(-1)


def _gaussian(lazy: Any, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return (-_distances(lazy, x, y) / 0.7).exp() @ b


def _log_sum_exp(lazy: Any, x: Tensor, y: Tensor) -> Tensor:
    return (-_distances(lazy, x, y) / 0.7).logsumexp(1)


def _matern(lazy: Any, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    scaled = _distances(lazy, x, y).sqrt() * (3**0.5 / 0.7)
    return ((1 + scaled) * (-scaled).exp()) @ b


def _nearest(lazy: Any, x: Tensor, y: Tensor, keep: int = 10) -> Tensor:
    return _distances(lazy, x, y).Kmin_argKmin(keep, 1)[0]


def _flat_index(x: Tensor, y: Tensor) -> Tensor:
    """The search of faiss's `IndexFlatL2`, without the copy that adding to an index makes."""
    faiss = importlib.import_module("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    return torch.from_numpy(faiss.knn(x.contiguous().numpy(), y.contiguous().numpy(), 10)[0])


@cache
def _compiled_gaussian() -> Operator:
    def fused(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
        squares = sum((x[:, n, None] - y[:, n]) ** 2 for n in range(3))
        return ((-squares / 0.7).exp() * b[:, 0]).sum(1, keepdim=True)

    return torch.compile(fused, dynamic=False)


def _in_chunks(finish: Callable[..., Tensor], x: Tensor, y: Tensor, **rest: Tensor) -> Tensor:
    """Squared distances by a matrix product, as `cdist` finds them, in chunks that stay in the cache."""
    norms = y.square().sum(1)
    return torch.cat(
        [
            finish(torch.addmm(norms, rows, y.T, alpha=-2).add_(rows.square().sum(1, True)), **rest)
            for rows in x.split(256)
        ]
    )


def _row(name: str, operands: Callable[[], Operands], formula: Any, cost: float, keops: float, **others: Any) -> Row:
    """Each other peer comes with its target."""
    peers = {how: peer for how, (peer, _) in others.items()} | ({"KeOps": _on_keops(formula)} if keops else {})
    targets = {how: target for how, (_, target) in others.items()} | ({"KeOps": keops} if keops else {})
    return Row(name, operands, partial(formula, anystride.LazyTensor), peers, [Cost(cost, 0)], peer_speedups=targets)


def _batch_first(lazy: Any, u: Tensor, A: Tensor, p: Tensor) -> Tensor:
    return (lazy(u[:, :, None, :, None]) * (lazy(p.view(1, 1, 1, -1, 1)) * lazy(A[None, :, :, None, None])).exp()).sum(
        dim=3
    )[..., 0]


def _batch_last(lazy: Any, u: Tensor, A: Tensor, p: Tensor) -> Tensor:
    return (lazy(u[:, None]) * (lazy(p.view(1, 1, -1, 1)) * lazy(A[:, :, None, None])).exp()).sum(dim=2)


def _founding_row(first: bool, B: int = 32, H: int = 24, N: int = 256, L: int = 4096) -> Row:
    """KeOps is given its better order, batch last, for both."""

    def operands() -> Operands:
        return {
            "u": torch.randn((B, H, L) if first else (H, L, B), requires_grad=True),
            "A": torch.randn(H, N),
            "p": torch.randn(L),
        }

    keops = _on_keops(_batch_last)
    peer = (lambda u, **rest: keops(u=u.permute(1, 2, 0), **rest).permute(2, 0, 1)) if first else keops
    ours, product = partial(_batch_first if first else _batch_last, anystride.LazyTensor), 2 * H * N * L * (B + 1)
    name = f"Sum of exponentials, batch {'first' if first else 'last'}"
    return Row(name, operands, ours, {"KeOps": peer}, [Cost(product, 0), Cost(2 * product, 0)], 8)


def _sinkhorn(real: bool, x: Tensor, y: Tensor) -> Tensor:
    return _geomloss(real).SamplesLoss("sinkhorn", blur=0.05, diameter=2.0, backend="online")(x, y)


def _gaussian_row(count: int) -> Row:
    name, compiled = f"Gaussian product, {count:,}² in 3 dimensions", (lambda **x: _compiled_gaussian()(**x), 4)
    return _row(name, partial(_points, count, 3, 1), _gaussian, count**2 * 12, 25, compiled=compiled)


def _nearest_row(count: int, width: int, keops: float) -> Row:
    name, work = f"10 nearest of {count:,}² in {width} dimensions", count**2 * 2 * width
    chunked = partial(_in_chunks, lambda squares: squares.topk(10, largest=False)[0]), 1.5
    faiss = {"faiss": (_flat_index, 1.3)} if importlib.util.find_spec("faiss") else {}
    return _row(name, partial(_points, count, width), _nearest, work, keops, chunked=chunked, **faiss)


_GAUSSIAN = _gaussian_row(20_000)

FAMILY = Family(
    rows=[
        _GAUSSIAN,
        _row("Log-sum-exp of the same", partial(_points, 20_000, 3), _log_sum_exp, 20_000**2 * 12, 15),
        _row("Matérn 3/2 product of the same", partial(_points, 20_000, 3, 1), _matern, 20_000**2 * 12, 18),
        _nearest_row(20_000, 3, keops=5),
        _nearest_row(20_000, 128, keops=5),
        _nearest_row(5_000, 768, keops=0),
        _row(
            "3,000 nearest of 16 × 100,000 in 3 dimensions",
            lambda: {"x": torch.randn(16, 3), "y": torch.randn(100_000, 3)},
            partial(_nearest, keep=3_000),
            16 * 100_000 * 2 * 3,
            0,
            dense=(partial(_in_chunks, lambda squares: squares.topk(3_000, largest=False)[0]), 1),
        ),
        _row(
            "Gaussian product, 10,000² in 256 dimensions, 32 columns",
            partial(_points, 10_000, 256, 32),
            _gaussian,
            10_000**2 * 2 * (256 + 32),
            0,
            chunked=(partial(_in_chunks, lambda squares, b: squares.div_(-0.7).exp_() @ b), 1.5),
        ),
        _founding_row(first=True),
        _founding_row(first=False),
        Row(
            "GeomLoss's Sinkhorn, 10,000 points",
            lambda: {name: torch.rand(10_000, 3) for name in "xy"},
            partial(_sinkhorn, False),
            {"KeOps": partial(_sinkhorn, True)},
            [Cost(40 * 10_000**2 * 12, 0)],  # four reductions at each of eight scales, and at the start and the end
            10,
        ),
    ],
    tenfold=(_GAUSSIAN, partial(_gaussian_row, 63_246)),
    first_call="result = (-anystride.Vi(x[0, :, :3]).sqdist(anystride.Vj(x[1, :, :3]))).exp().sum(1)",
)
