"""Linear layers and matrix products, in the shapes that models use."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import anystride
from benchmarks.rows import Cost, Family, Operands, Operator, Row


def _drawn(dtype: torch.dtype, transposed: bool = False, **shapes: tuple[int, ...]) -> Callable[[], Operands]:
    """All but the first are scaled as weights are."""

    def draw(shape: tuple[int, ...], scale: float) -> torch.Tensor:
        x = (torch.randn(shape) * scale).to(dtype)
        return (x.mT.contiguous().mT if transposed else x).requires_grad_()

    return lambda: {name: draw(x, x[-1] ** -0.5 if n else 1) for n, (name, x) in enumerate(shapes.items())}


def _peers(formula: Operator, dtype: torch.dtype) -> dict[str, Operator]:
    def widened(**operands: torch.Tensor) -> torch.Tensor:
        return formula(**{name: x.float() for name, x in operands.items()}).to(dtype)

    return {"as passed": formula} if dtype == torch.float32 else {"as passed": formula, "in float32": widened}


def _costs(work: int, elements: int, dtype: torch.dtype, backward: bool) -> list[Cost]:
    moved = elements * dtype.itemsize
    return [Cost(2 * work, moved), Cost(6 * work, 3 * moved)][: 1 + backward]


def _linear(name: str, m: int, n: int, k: int, dtype: torch.dtype = torch.float32, gelu: bool = False) -> Row:
    def ours(**x: torch.Tensor) -> torch.Tensor:
        return anystride.linear(**x, activation="gelu" if gelu else None)

    def formula(**x: torch.Tensor) -> torch.Tensor:
        return functional.gelu(functional.linear(**x)) if gelu else functional.linear(**x)

    operands, costs = _drawn(dtype, input=(m, k), weight=(n, k)), _costs(m * n * k, (m + n) * k + m * n, dtype, m > 32)
    return Row(name, operands, ours, _peers(formula, dtype), costs, speedup=0.95)


def _matmul(name: str, batch: int, m: int, n: int, k: int, dtype: torch.dtype = torch.float32, **layout: Any) -> Row:
    leading = (batch,) if batch > 1 else ()
    operands = _drawn(dtype, **layout, input=(*leading, m, k), other=(*leading, k, n))
    costs = _costs(batch * m * n * k, batch * ((m + n) * k + m * n), dtype, m > 32)
    return Row(name, operands, anystride.matmul, _peers(torch.matmul, dtype), costs, speedup=0.95)


def _gated_mlp(name: str, m: int, width: int, hidden: int) -> Row:
    def formula(input: Any, gate_weight: Any, up_weight: Any, down_weight: Any) -> torch.Tensor:
        gate, up = functional.linear(input, gate_weight), functional.linear(input, up_weight)
        return functional.linear(functional.silu(gate) * up, down_weight)

    inward, dtype = (hidden, width), torch.float32
    operands = _drawn(dtype, input=(m, width), gate_weight=inward, up_weight=inward, down_weight=inward[::-1])
    costs = _costs(3 * m * width * hidden, (2 * m + 3 * hidden) * width, dtype, True)
    return Row(
        name, operands, anystride.gated_mlp, {"as passed": formula, "compiled": torch.compile(formula)}, costs, 1
    )


FAMILY = Family(
    rows=[
        _linear("Linear and GELU, 512 rows, 1024 to 4096", 512, 4096, 1024, gelu=True),
        _linear("One row, weight of 8192²", 1, 8192, 8192),
        _linear("Linear in bfloat16, 512 rows, 1024 to 4096", 512, 4096, 1024, torch.bfloat16),
        _gated_mlp("Gated MLP, 2048 rows, 576 by 1536", 2048, 576, 1536),
        _matmul("One row, transposed weight of 8192²", 1, 1, 8192, 8192),
        _linear("One row in bfloat16, weight of 8192²", 1, 8192, 8192, torch.bfloat16),
        _linear("8 rows, weight of 8192²", 8, 8192, 8192),
        _linear("32 rows, weight of 8192²", 32, 8192, 8192),
        _matmul("1024 products of 64²", 1024, 64, 64, 64),
        _matmul("Product of two transposed 1024²", 1, 1024, 1024, 1024, transposed=True),
        _matmul("Product of 2048 × 16 and 16 × 2048", 1, 2048, 2048, 16),
    ],
    first_call='result = anystride.linear(x, x[0], activation="gelu")',
)
