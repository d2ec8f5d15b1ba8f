"""The rows, most informative first. Each is built only by a process that runs it, with the GPU as default device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import grouped_mm, pad, scaled_dot_product_attention

import anystride
from anystride import LazyTensor, ragged
from benchmarks import pair
from benchmarks import rows as cpu_rows
from benchmarks.rows import Operands, Operator

OURS = "ours"


class Problem(NamedTuple):
    """Backward is timed too, if an operand requires a gradient."""

    operands: Operands
    contestants: Mapping[str, Operator]


class Row(NamedTuple):
    build: Callable[[int], Problem]
    """From a divisor of its lengths, which is 1 except in a rehearsal."""
    peers: tuple[str, ...]
    target: float
    """Against the fastest peer."""


def _randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _qkv(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Operands:
    return {name: _randn(*shape, dtype=dtype) for name in ("query", "key", "value")}


_compiled = partial(torch.compile, dynamic=False)


def _attention(operands: Operands, **options: Any) -> Problem:
    ours, theirs = anystride.scaled_dot_product_attention, scaled_dot_product_attention
    return Problem(operands, {OURS: partial(ours, **options), "fused": partial(theirs, **options)})


def _plain(width: int, causal: bool = False, dtype: torch.dtype = torch.bfloat16, length: int = 4096) -> Row:
    def build(shrink: int) -> Problem:
        return _attention(_qkv(4, 16, -(-length // shrink), width, dtype=dtype), is_causal=causal)

    return Row(build, ("fused",), 0.8)


def _decoding(shrink: int) -> Problem:
    cache = {name: _randn(16, 8, 8192 // shrink, 128).detach() for name in ("key", "value")}
    return _attention({"query": _randn(16, 32, 1, 128).detach(), **cache}, enable_gqa=True)


def _masked(order: tuple[int, ...], learned: bool) -> Row:
    """`order` is that of the mask's heads, queries and keys in memory."""

    def flex(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor) -> Tensor:
        return flex_attention(query, key, value, lambda score, _, h, i, j: score + attn_mask[0, h, i, j])

    def build(shrink: int) -> Problem:
        length = 4096 // shrink
        mask = torch.empty_permuted((16, length, length), order, dtype=torch.bfloat16).normal_()[None]
        contestants = {
            OURS: anystride.scaled_dot_product_attention,
            "eager": scaled_dot_product_attention,
            "copied first": lambda **x: scaled_dot_product_attention(**{n: y.contiguous() for n, y in x.items()}),
            "compiled": _compiled(lambda **x: scaled_dot_product_attention(**x)),
            "flex_attention": _compiled(flex),
        }
        return Problem(_qkv(4, 16, length, 64) | {"attn_mask": mask.requires_grad_(learned)}, contestants)

    return Row(build, ("eager", "copied first", "compiled", "flex_attention"), 2)


def _pair(row_of: Callable[[int], cpu_rows.Row], tokens: int) -> Row:
    def build(shrink: int) -> Problem:
        row = row_of(tokens // shrink)
        halves = {n: x if n == "mask" else x.detach().bfloat16().requires_grad_() for n, x in row.operands().items()}
        return Problem(halves, {OURS: row.ours, **row.peers})

    return Row(build, tuple(row_of(tokens).peers), 2)


def _contraction(equation: str, **short: int) -> Row:
    def build(shrink: int) -> Problem:
        terms = equation.partition("->")[0].split(",")
        a, b = (_randn(*[max(short.get(x, 384) // shrink, 2) for x in term]) for term in terms)
        contestants = {OURS: anystride.einsum, "eager": torch.einsum}
        return Problem({"a": a, "b": b}, {how: lambda a, b, f=f: f(equation, a, b) for how, f in contestants.items()})

    return Row(build, ("eager",), 0.95)


def _segments(shrink: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Offsets, and a function that nests values by them. `grouped_mm` needs aligned groups."""
    lengths = 16 * (1 + (128 // shrink * torch.rand(max(64 // shrink, 2)) ** 2).long())
    offsets, known = pad(lengths.cumsum(0), (1, 0)), {"min_seqlen": int(min(lengths)), "max_seqlen": int(max(lengths))}
    return offsets, partial(nested_tensor_from_jagged, offsets=offsets, **known)


def _ragged_product(shrink: int) -> Problem:
    (offsets, nested), width = _segments(shrink), 1024 // shrink
    ends = offsets[1:].int()
    contestants: dict[str, Operator] = {
        OURS: lambda x, w: ragged.segment_matmul(x, offsets, w),
        "grouped_mm": lambda x, w: grouped_mm(x, w, offs=ends),
        "jagged bmm": lambda x, w: nested(x).bmm(w).values(),
    }
    return Problem({"x": _randn(int(offsets[-1]), width), "w": _randn(len(ends), width, width)}, contestants)


def _ragged_attention(shrink: int) -> Problem:
    offsets, nested = _segments(shrink)

    def jagged(**x: Tensor) -> Tensor:
        return scaled_dot_product_attention(*[nested(y).transpose(1, 2) for y in x.values()]).transpose(1, 2).values()

    ours = partial(ragged.varlen_attention, q_offsets=offsets, k_offsets=offsets)
    return Problem({x: _randn(int(offsets[-1]), 8, 64) for x in "qkv"}, {OURS: ours, "jagged": jagged})


def _gaussian(shrink: int) -> Problem:
    def lazy(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
        return ((-LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))).exp() * LazyTensor(b[None])).sum(1)

    def dense(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
        return ((-((x[:, None] - y[None]) ** 2).sum(-1, keepdim=True)).exp() * b[None]).sum(1)

    operands = {name: _randn(20_000 // shrink, 1 if name == "b" else 3) for name in "xyb"}
    return Problem(operands, {OURS: lazy, "eager": dense, "compiled": _compiled(dense)})


ROWS = {
    "Learned mask, heads innermost": _masked((1, 2, 0), True),
    "Learned mask, contiguous": _masked((0, 1, 2), True),
    "Transposed mask": _masked((0, 2, 1), False),
    "Triangle multiplication": _pair(pair.update_row, 512),
    "Triangle attention": _pair(pair.triangle_attention_row, 512),
    "Pair bias": _pair(lambda tokens: pair.pair_bias_row(tokens, 32, 2), 1024),
    "Attention, width 64": _plain(64),
    "Attention, width 128": _plain(128),
    "Causal attention, width 64": _plain(64, True),
    "Causal attention, width 128": _plain(128, True),
    "Attention, width 72": _plain(72),
    "Attention in float32": _plain(64, dtype=torch.float32, length=2048),
    "Attention on 128 tokens": _plain(64, length=128),
    "Decoding, forward": Row(_decoding, ("fused",), 0.8),
    "adb,cd->cba": _contraction("adb,cd->cba", c=96),
    "dac,bcd->ba": _contraction("dac,bcd->ba"),
    "Ragged product": Row(_ragged_product, ("grouped_mm", "jagged bmm"), 0.95),
    "Ragged attention": Row(_ragged_attention, ("jagged",), 0.95),
    "Gaussian kernel product": Row(_gaussian, ("eager", "compiled"), 0.95),
}
