"""Contractions. The first seven are from Springer and Bientinesi's TCCG benchmark, spelled for row-major order."""

import math
from collections.abc import Mapping
from typing import Any

import torch

import anystride
from benchmarks.rows import Cost, Family, Operands, Operator, Row

_TCCG = {
    "dabfe,fc->edcba": (48, 36, 24, 36, 48, 36),
    "aebd,ce->dcba": (96, 84, 24, 96, 96),
    "adb,cd->cba": (384, 384, 24, 384),
    "aged,cbfg->fedcba": (24, 20, 20, 24, 20, 20, 24),
    "ce,deba->dcba": (96, 84, 84, 84, 96),
    "ceda,dbe->cba": (96, 84, 84, 84, 96),
    "dac,bcd->ba": (384, 376, 384, 384),
}
_QUBITS = "abcdefghijklmnopqrst"


def _tblis(equation: str) -> dict[str, Operator]:
    try:
        import pytblis
    except ImportError:
        return {}
    pytblis.set_num_threads(torch.get_num_threads())
    return {"TBLIS": lambda **x: torch.from_numpy(pytblis.einsum(equation, *(y.numpy() for y in x.values())))}


def contraction_row(
    name: str,
    equation: str,
    sizes: Mapping[str, int],
    dtype: torch.dtype = torch.float32,
    backward: bool = True,
    work: int | None = None,
    **targets: Any,
) -> Row:
    *terms, result = equation.replace("->", ",").split(",")

    def operands() -> Operands:
        shapes = [[sizes[label] for label in term] for term in terms]
        return {f"x{n}": torch.randn(shape, dtype=dtype, requires_grad=True) for n, shape in enumerate(shapes)}

    def ours(**x: torch.Tensor) -> torch.Tensor:
        return anystride.einsum(equation, *x.values())

    def pytorch(**x: torch.Tensor) -> torch.Tensor:
        found = torch.einsum(equation, *x.values())
        return found if len(terms) > 1 else found.contiguous()  # a permutation alone would be only a view

    operations = (work or math.prod(sizes.values())) * (8 if dtype.is_complex else 2) * (len(terms) > 1)
    moved = sum(math.prod(sizes[label] for label in term) for term in (*terms, result)) * dtype.itemsize
    costs = [Cost(operations, moved), Cost(3 * operations, (1 + len(terms)) * moved)][: 1 + backward]
    return Row(name, operands, ours, {"einsum": pytorch, **({} if backward else _tblis(equation))}, costs, **targets)


def _sized(labels: str, *sizes: int) -> dict[str, int]:
    return dict(zip(labels, sizes, strict=False))


def _tccg_row(equation: str, *sizes: int) -> Row:
    return contraction_row(equation, equation, _sized("abcdefg", *sizes), backward=False, speedup=2, efficiency=0.45)


_TCCG_ROWS = [_tccg_row(equation, *sizes) for equation, sizes in _TCCG.items()]

FAMILY = Family(
    rows=[
        *_TCCG_ROWS,
        contraction_row("Product of 2048² matrices", "ij,jk->ik", dict.fromkeys("ijk", 2048), speedup=0.9),
        contraction_row("Matrix of 4096² times vector", "ij,j->i", dict.fromkeys("ij", 4096), speedup=0.9),
        contraction_row("100,000 products of 4 × 4", "bij,bjk->bik", _sized("bijk", 100_000, 4, 4, 4), speedup=0.9),
        contraction_row("Dot product of 2²⁴", "i,i->", {"i": 2**24}, speedup=0.9),
        contraction_row("Outer product of 4096", "i,j->ij", dict.fromkeys("ij", 4096), speedup=0.9),
        contraction_row("Permutation of 256³", "abc->cab", dict.fromkeys("abc", 256), speedup=0.9),
        contraction_row(
            "Matrix product state, bond 256, complex128",
            "ab,asc,bsd->cd",
            dict.fromkeys("abcd", 256) | {"s": 2},
            torch.complex128,
            work=2 * 2 * 256**3,
            speedup=0.9,
        ),
        contraction_row(
            "Gate on 20 qubits",
            f"{_QUBITS},XYfm->{_QUBITS.replace('f', 'X').replace('m', 'Y')}",
            dict.fromkeys(_QUBITS + "XY", 2),
            speedup=0.9,
        ),
        contraction_row("Product of 3 × 3", "ij,jk->ik", dict.fromkeys("ijk", 3), backward=False, overhead=30e-6),
    ],
    tenfold=(_TCCG_ROWS[4], lambda: _tccg_row("ce,deba->dcba", 152, 133, 133, 133, 152)),
    first_call='result = anystride.einsum("bij,bkj->bik", x, x)',
)
