"""No false alarms: sound operators of PyTorch, and anystride's own."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import anystride
from anystride.testing import Checker, assert_layouts

INDEX = torch.tensor([[2, 0, 1, 1, 4], [3, 3, 0, 2, 1], [4, 1, 0, 2, 2]])
MASK = INDEX % 2 == 0
ROWS, CUBE, IMAGE = (3, 5), (2, 3, 5), (2, 3, 4, 5)

# An operator, and its arguments. A tuple stands for a random tensor of that shape.
OPERATORS = {
    "add": (torch.add, ROWS, (1, 5)),
    "mul by a scalar tensor": (torch.mul, ROWS, ()),
    "div": (torch.div, ROWS, ROWS),
    "exp": (torch.exp, (3, 37)),
    "log of some negatives": (torch.log, ROWS),
    "tanh": (torch.tanh, (70,)),
    "erf": (torch.erf, ROWS),
    "floor": (torch.floor, ROWS),
    "softplus": (F.softplus, (3, 37)),
    "silu": (F.silu, CUBE),
    "glu": (F.glu, (3, 6)),
    "relu in place": (torch.relu_, ROWS),
    "add in place": (torch.Tensor.add_, ROWS, ROWS),
    "clamp": (lambda x: x.clamp(-0.5, 0.5), ROWS),
    "where": (torch.where, MASK, ROWS, ROWS),
    "masked_fill": (torch.masked_fill, ROWS, MASK, -1e9),
    "masked_select": (torch.masked_select, ROWS, MASK),
    "comparison": (torch.gt, ROWS, ROWS),
    "sum": (torch.sum, (37, 301)),
    "sum that cancels": (lambda x: (x - x.mean()).sum(), (17, 33)),
    "sum of nothing": (lambda x: x.sum(0), (0, 3)),
    "item": (lambda x: x.sum().item(), (17, 33)),
    "mean": (lambda x: x.mean(1), CUBE),
    "var_mean": (lambda x: torch.var_mean(x, -1), CUBE),
    "prod": (lambda x: x.prod(0), ROWS),
    "norm": (torch.linalg.vector_norm, CUBE),
    "logsumexp": (lambda x: x.logsumexp(-1), CUBE),
    "cumsum": (lambda x: x.cumsum(1), (3, 50)),
    "max": (lambda x: x.max(1), CUBE),
    "argmin": (torch.argmin, CUBE),
    "sort": (torch.sort, (3, 21)),
    "topk": (torch.topk, (3, 21), 4),
    "unique": (lambda x: x.unique(return_counts=True), INDEX),
    "softmax": (torch.softmax, (2, 3, 19), -1),
    "log_softmax": (torch.log_softmax, CUBE, 1),
    "mm": (torch.mm, (3, 70), (70, 5)),
    "bmm": (torch.bmm, CUBE, (2, 5, 4)),
    "linear": (F.linear, ROWS, (4, 5), (4,)),
    "einsum": (torch.einsum, "bij,jk->kb", CUBE, (5, 4)),
    "outer": (torch.outer, (3,), (5,)),
    "tril": (torch.tril, ROWS),
    "inverse": (lambda x: torch.linalg.inv(x.float()), (4, 4)),
    "cholesky": (lambda x: torch.linalg.cholesky(x.float() @ x.float().mT), ROWS),
    "singular values": (lambda x: torch.linalg.svdvals(x.float()), ROWS),
    "fft": (lambda x: torch.fft.rfft(x.float()), (3, 12)),
    "stft": (lambda x: x.float().stft(8, window=torch.ones(8), center=False, return_complex=True), (3, 20)),
    "cat": (lambda x, y: torch.cat([x, y], 1), ROWS, (3, 2)),
    "split": (torch.split, ROWS, 2, 1),
    "reshape": (torch.flatten, CUBE),
    "flip": (lambda x: x.flip(0, 2), CUBE),
    "roll": (torch.roll, ROWS, 2, 1),
    "pad": (lambda x: F.pad(x, (2, 1), "reflect"), CUBE),
    "gather": (torch.gather, ROWS, 1, INDEX),
    "scatter_add": (torch.scatter_add, ROWS, 1, INDEX, ROWS),
    "index_select": (torch.index_select, ROWS, 1, INDEX[0]),
    "embedding": (F.embedding, INDEX, (5, 4)),
    "conv1d": (F.conv1d, CUBE, (4, 3, 2)),
    "max_pool2d": (F.max_pool2d, IMAGE, 2),
    "avg_pool2d": (F.avg_pool2d, IMAGE, 2),
    "interpolate": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "layer_norm": (lambda x, weight: F.layer_norm(x, (5,), weight), ROWS, (5,)),
    "rms_norm": (lambda x: F.rms_norm(x, (5,)), CUBE),
    "cosine_similarity": (F.cosine_similarity, ROWS, ROWS),
    "cross_entropy": (F.cross_entropy, ROWS, INDEX[:, 0]),
    "mse_loss": (F.mse_loss, ROWS, ROWS),
    "dropout": (F.dropout, (2, 3, 17)),
    "noise": (lambda x: x + torch.randn_like(x), (3, 17)),
}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_pytorch(name, dtype, seed):
    torch.manual_seed(seed)
    fn, *args = OPERATORS[name]
    report = Checker(seed=seed).check_layouts(fn, *(randn(*x, dtype=dtype) if type(x) is tuple else x for x in args))
    assert report.ok, str(report)
    assert len(report.to_dict()["passed"]) > 2 * len(report.to_dict()["skipped"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64], ids=str)
def test_other_types(dtype):
    assert_layouts(lambda x, y: (x * y).sum(-1), randn(3, 19, dtype=dtype), randn(19, dtype=dtype))


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Conv2d(3, 4, 2), IMAGE), (lambda: nn.GRU(5, 4, bias=False), CUBE)],
    ids=["conv", "gru"],
)
def test_modules(make, shape):
    assert_layouts(make(), randn(*shape))


def gaussian_sum(x, y):
    return (-anystride.Vi(x).sqdist(anystride.Vj(y))).exp().sum(dim=1)


def jagged(*shape):
    return torch.nested.nested_tensor_from_jagged(randn(*shape), torch.tensor([0, 2, 2, shape[0]]))


FAMILIES = {
    "attention": lambda: (anystride.scaled_dot_product_attention, randn(2, 3, 8), randn(2, 5, 8), randn(2, 5, 4), MASK),
    "einsum": lambda: (anystride.einsum, "bij,bjk->bki", randn(*CUBE), randn(2, 5, 4)),
    "triangle attention": lambda: (
        anystride.triangle_attention,
        *(randn(1, 3, 2, 3, 4) for _ in range(3)),
        randn(1, 1, 2, 3, 3),
    ),
    "ragged product": lambda: (anystride.ragged.bmm, jagged(7, 5), randn(3, 5, 4)),
    "lazy reduction": lambda: (gaussian_sum, randn(5, 3), randn(7, 3)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_anystride(name):
    with anystride.trace() as launches:
        assert_layouts(*FAMILIES[name]())
    assert {launch.backend for launch in launches} == {"cpu"}
