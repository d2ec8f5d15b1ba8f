"""Attention under the names of `xformers.ops`."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anystride.attention.api import scaled_dot_product_attention
from anystride.attention.options import Options
from anystride.attention.packed import attend_packed
from anystride.compat._modules import provide
from anystride.core.operands import check_operands

_VERSION = "0.0.32"  # whose interface this is


class AttentionBias:
    """A mask that is described, and never built."""

    causal, from_end = False, False

    def to(self, *_: Any, **__: Any) -> "AttentionBias":
        return self

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """As an additive tensor."""
        dense = torch.full(tuple(shape[-2:]), -math.inf, dtype=dtype, device=device)
        for rows, columns in self.blocks(*shape[-2:]):
            block = dense[slice(*rows), slice(*columns)]
            block.triu_(1 + (block.shape[1] - block.shape[0]) * self.from_end) if self.causal else block.zero_()
        return dense.expand(shape)

    def blocks(self, queries: int, keys: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        return [((0, queries), (0, keys))]


class LowerTriangularMask(AttentionBias):
    causal = True

    def __init__(self, *_: Any, **__: Any) -> None:
        """Callers may pass a device."""


class LowerTriangularFromBottomRightMask(AttentionBias):
    causal = from_end = True


@dataclass
class _Sequences:
    seqstart_py: list[int]
    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int

    @staticmethod
    def of(lengths: Sequence[int]) -> "_Sequences":
        starts = [0, *itertools.accumulate(map(int, lengths))]
        return _Sequences(starts, torch.tensor(starts, dtype=torch.int32), max(lengths), min(lengths))

    def intervals(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.seqstart_py))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None) -> list[Tensor]:
        """Each part has so many sequences, of one length."""
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise ValueError(f"a tensor has shape {tuple(x.shape)}, but (1, {self.seqstart_py[-1]}, ...) is expected")
        firsts = [0, *itertools.accumulate(batch_sizes or [1] * len(self.intervals()))]
        starts = self.seqstart_py
        return [
            x[0, starts[a] : starts[b]].unflatten(0, (b - a, starts[a + 1] - starts[a]))
            for a, b in itertools.pairwise(firsts)
        ]


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _Sequences
    k_seqinfo: _Sequences
    _batch_sizes: Sequence[int] | None = None
    """Callers set it by this name."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, **_: Any
    ) -> "BlockDiagonalMask":
        if kv_seqlen is not None and len(kv_seqlen) != len(q_seqlen):
            raise ValueError(f"kv_seqlen has {len(kv_seqlen)} lengths, but {len(q_seqlen)} are expected")
        return cls(_Sequences.of(q_seqlen), _Sequences.of(q_seqlen if kv_seqlen is None else kv_seqlen))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        mask = cls.from_seqlens([x.shape[1] for x in tensors for _ in x])
        mask._batch_sizes = [len(x) for x in tensors]
        return mask, torch.cat([x.flatten(0, 1) for x in tensors])[None]

    def split(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    split_queries = split

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def blocks(self, queries: int, keys: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
        covered = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if covered != (queries, keys):
            raise ValueError(f"attn_bias is for {covered} queries and keys, but one for {(queries, keys)} is expected")
        return list(zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True))


class BlockDiagonalCausalMask(BlockDiagonalMask):
    causal = True


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    causal = from_end = True


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Tensors are (batch, length, head_dim), with heads or groups and heads before the last axis. `op` is ignored."""
    operands = {"query": query, "key": key, "value": value}
    check_operands(operands)
    if not 3 <= query.ndim == key.ndim == value.ndim <= 5:
        shapes = [tuple(x.shape) for x in operands.values()]
        raise ValueError(f"query, key and value have shapes {shapes}, but 3, 4 or 5 axes each are expected")
    if isinstance(attn_bias, BlockDiagonalMask):
        result = _block_diagonal(operands, attn_bias, p, scale)
    else:
        window = None
        if isinstance(attn_bias, AttentionBias):
            reach = (key.shape[1] - query.shape[1]) * attn_bias.from_end
            window, attn_bias = (None, reach if attn_bias.causal else None), None
        q, k, v = (x.movedim(1, -2) for x in operands.values())
        result = scaled_dot_product_attention(q, k, v, None, p, scale=scale, bias=attn_bias, window=window).movedim(
            -2, 1
        )
    return result.contiguous().to(output_dtype or result.dtype)  # It is so already, unless query's axes lie otherwise.


def _block_diagonal(operands: dict[str, Tensor], mask: BlockDiagonalMask, p: float, scale: float | None) -> Tensor:
    query, key, value = operands.values()
    if {len(query), len(key), len(value)} != {1}:
        raise ValueError(f"query has a batch of {len(query)}, but 1 is expected beside a BlockDiagonalMask")
    mask.blocks(query.shape[1], key.shape[1])  # which checks the lengths
    if query.ndim == 5 and key.stride(3) == value.stride(3) == 0:  # The heads of a group share their keys.
        operands = operands | {"key": key[:, :, :, :1], "value": value[:, :, :, :1]}
    packed = {name: x[0, :, None] if x.ndim == 3 else x[0].flatten(1, -2) for name, x in operands.items()}
    offsets = [x.seqstart.to(query.device) for x in (mask.q_seqinfo, mask.k_seqinfo)]
    options = Options(mask.causal, p, scale, True, None, None, None, from_end=mask.from_end)
    result: Tensor = attend_packed(packed, offsets[0], offsets[1], None, None, options)
    return result.view(*query.shape[:-1], value.shape[-1])


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def install() -> None:
    lower = LowerTriangularMask, LowerTriangularFromBottomRightMask
    blocks = BlockDiagonalMask, BlockDiagonalCausalMask, BlockDiagonalCausalFromBottomRightMask
    biases: dict[str, Any] = {x.__name__: x for x in (AttentionBias, *lower, *blocks)}
    attention = biases | {"memory_efficient_attention": memory_efficient_attention}
    modules: dict[str, dict[str, Any]] = {
        "xformers": {"__version__": _VERSION},
        "xformers.ops": attention | {"unbind": unbind},
        "xformers.ops.fmha": attention,
        "xformers.ops.fmha.attn_bias": biases,
    }
    provide(modules, _VERSION)
