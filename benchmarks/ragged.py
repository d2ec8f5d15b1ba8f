"""Ragged batches, against the fastest of jagged `bmm`, `grouped_mm` and a loop. Lengths are 1 + floor(longest · u²)."""

import torch
from torch import Tensor
from torch.nested import nested_tensor_from_jagged
from torch.nn.functional import grouped_mm, pad, scaled_dot_product_attention

from anystride import ragged
from benchmarks.rows import Cost, Family, Operands, Row


def _lengths(count: int, longest: int) -> tuple[list[int], Tensor]:
    """And the offsets."""
    lengths = 1 + (longest * torch.rand(count, generator=torch.Generator().manual_seed(0)) ** 2).long()
    return lengths.tolist(), pad(lengths.cumsum(0), (1, 0))


def _product_row(count: int, longest: int, width: int, speedup: float) -> Row:
    lengths, offsets = _lengths(count, longest)
    rows, ends, known = sum(lengths), offsets[1:].int(), {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}

    def operands() -> Operands:
        shapes = {"values": (rows, width), "weights": (count, width, width)}
        return {name: torch.randn(shape, requires_grad=True) for name, shape in shapes.items()}

    peers = {
        "jagged bmm": lambda values, weights: nested_tensor_from_jagged(values, offsets, **known).bmm(weights).values(),
        "grouped_mm": lambda values, weights: grouped_mm(values, weights, offs=ends),
        "loop": lambda values, weights: torch.cat(list(map(torch.mm, values.split(lengths), weights.unbind()))),
    }
    operations, moved = 2 * rows * width**2, 4 * width * (2 * rows + count * width)
    return Row(
        f"{count} components, longest {longest}, weights {width} × {width}",
        operands,
        lambda values, weights: ragged.segment_matmul(values, offsets, weights),
        peers,
        [Cost(operations, moved), Cost(3 * operations, 4 * width * (5 * rows + 3 * count * width))],
        speedup,
    )


def _attention_row(count: int = 64, longest: int = 1024, heads: int = 8, width: int = 64) -> Row:
    lengths, offsets = _lengths(count, longest)

    def loop(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sequences = zip(*(x[None].transpose(1, 2).split(lengths, 2) for x in (q, k, v)), strict=True)
        return torch.cat([scaled_dot_product_attention(*x)[0].transpose(0, 1) for x in sequences])

    product, tensor = 2 * sum(n * n for n in lengths) * heads * width, 4 * sum(lengths) * heads * width
    return Row(
        f"Attention over {count} sequences",
        lambda: {name: torch.randn(sum(lengths), heads, width, requires_grad=True) for name in "qkv"},
        lambda q, k, v: ragged.varlen_attention(q, k, v, offsets, offsets),
        {"loop": loop},  # PyTorch's attention on jagged tensors takes 50 to 80 times as long.
        [Cost(2 * product, 4 * tensor), Cost(7 * product, 12 * tensor)],
        2,
    )


_FIRST = _product_row(1024, 200, 64, 2.5)

FAMILY = Family(
    rows=[
        _FIRST,
        _product_row(64, 1024, 512, 1.8),
        _product_row(4096, 8, 64, 4),
        _attention_row(),
    ],
    tenfold=(_FIRST, lambda: _product_row(10240, 200, 64, 2.5)),
    first_call="result = anystride.ragged.segment_matmul(x[0], torch.tensor([0, 20, 64]), x)",
)
