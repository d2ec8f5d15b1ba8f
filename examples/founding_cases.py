"""Five calls that broke other libraries because of a layout, each on anystride and on stock PyTorch."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import anystride
from anystride import LazyTensor, ragged
from anystride.testing.memory import allocations


class Case(NamedTuple):
    name: str
    report: str
    operands: list[Tensor]
    """Those that need a gradient."""
    ours: Callable[..., Tensor]
    stock: Callable[..., Tensor]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def pair_bias() -> Case:
    mask = torch.rand(1, 248) < 0.5
    weights = [(randn(*shape) * shape[1] ** -0.5).detach() for shape in ((16, 128), (512, 384), (384, 512))]

    def stock(s: Tensor, q: Tensor, k: Tensor, v: Tensor, z: Tensor) -> Tensor:
        bias = F.linear(F.layer_norm(z, (128,)), weights[0]).movedim(-1, 1) - 1e6 * ~mask[:, None, None]
        mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        return F.linear(F.linear(s, weights[1]).sigmoid() * mixed, weights[2])

    return Case(
        "Pair bias, whose backward gets a strided gradient",
        "cuEquivariance #177",
        [randn(1, 248, 384), *(randn(1, 16, 248, 32) for _ in "qkv"), randn(1, 248, 248, 128)],
        lambda *x: anystride.attention_pair_bias(*x, mask, 16, *weights)[0],
        stock,
    )


def strided_mask() -> Case:
    mask = torch.randn(1, 2048, 2048, 8).movedim(-1, 1)
    ours, stock = (
        lambda *x, f=f: f(*x, mask) for f in (anystride.scaled_dot_product_attention, F.scaled_dot_product_attention)
    )
    operands = [randn(1, 8, 2048, 64) for _ in "qkv"]
    return Case("Attention with a mask whose last stride is not 1", "PyTorch #158424", operands, ours, stock)


def batch_first() -> Case:
    A, p = torch.randn(24, 256), torch.randn(4096)

    def ours(u: Tensor) -> Tensor:
        exponents = LazyTensor(p[None, None, None, :, None]) * LazyTensor(A[None, :, :, None, None])
        return (LazyTensor(u[:, :, None, :, None]) * exponents.exp()).sum(dim=3)[..., 0]

    def stock(u: Tensor) -> Tensor:
        return torch.einsum("bhl,hnl->bhn", u, (p * A[..., None]).exp())

    return Case("A lazy sum with its batch axis first", "KeOps #299", [randn(32, 24, 4096)], ours, stock)


def nested_product() -> Case:
    def product(bmm: Callable[..., Tensor], pad: Callable[..., Tensor]) -> Callable[..., Tensor]:
        nest = torch.nested.as_nested_tensor
        return lambda *x: pad(bmm(nest(list(x[:2])), nest(list(x[2:]))), 0.0)

    return Case(
        "Nested bmm, whose backward multiplies by transposes",
        "PyTorch #88108",
        [randn(2, 3), randn(4, 5), randn(3, 2), randn(5, 1)],
        product(ragged.bmm, ragged.to_padded_tensor),
        product(torch.bmm, torch.nested.to_padded_tensor),
    )


def gradient_of_a_contraction() -> Case:
    def ours(x: Tensor) -> Tensor:
        return anystride.einsum("ij,ij->", x, x, backend="cpu")

    operands = [torch.ones(3, 3, dtype=torch.float64, requires_grad=True)]
    name = "A contraction's gradient on a named back end"
    return Case(name, "TensorOperations.jl #167", operands, ours, lambda x: torch.einsum("ij,ij->", x, x))


def step(function: Callable[..., Tensor], operands: list[Tensor]) -> list[Tensor]:
    result = function(*operands)
    return [result.detach(), *torch.autograd.grad(result.sum(), operands)]


def measured(case: Case, rounds: int) -> Iterator[str]:
    """Milliseconds and megabytes, for ours and then for stock PyTorch."""
    times: dict[Callable[..., Tensor], list[float]] = {case.ours: [], case.stock: []}
    for _ in range(rounds):
        for function, samples in times.items():
            start = time.perf_counter()
            step(function, case.operands)
            samples.append(time.perf_counter() - start)
    for function, samples in times.items():
        with allocations() as memory:
            step(function, case.operands)
        yield f"{statistics.median(samples) * 1e3:8.2f} ms {memory.peak / 1e6:5.0f} MB"


def main(rounds: int = 5) -> float:
    """Returns the greatest difference from stock PyTorch."""
    warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
    torch.manual_seed(0)
    print(f"{'Forward and backward':54}{'anystride':>20}{'stock PyTorch':>22}{'difference':>12}")
    worst = 0.0
    for make in (pair_bias, strided_mask, batch_first, nested_product, gradient_of_a_contraction):
        case = make()
        with anystride.trace() as launches:
            found = step(case.ours, case.operands)
        pairs = zip(found, step(case.stock, case.operands), strict=True)
        difference = max(((a.double() - b).norm() / b.double().norm()).item() for a, b in pairs)
        worst, backends = max(worst, difference), ", ".join({launch.backend for launch in launches})
        print(f"{case.name:54}{'  '.join(measured(case, rounds))}{difference:12.0e}")
        print(
            f"  {case.report}; {len(launches)} launches on {backends}, {sum(x.copied for x in launches)} bytes copied"
        )
    return worst


if __name__ == "__main__":
    main()
