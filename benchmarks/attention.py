"""Attention: batch 1, 16 heads, length 2048 and width 64, unless a row says otherwise."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as pytorch

import anystride
from anystride import scaled_dot_product_attention as ours
from benchmarks.rows import Cost, Family, Limit, Operands, Operator, Row

HEADS, LENGTH, WIDTH = 16, 2048, 64


def _operands(dtype: torch.dtype = torch.float32, heads: int = HEADS, length: int = LENGTH) -> Operands:
    return {
        name: torch.randn(1, heads, length, WIDTH, dtype=dtype).requires_grad_() for name in ("query", "key", "value")
    }


def _transposed() -> Operands:
    return {name: torch.randn(1, HEADS, WIDTH, LENGTH).mT.requires_grad_() for name in ("query", "key", "value")}


def _masked(arrange: Callable[[torch.Tensor], torch.Tensor]) -> Operands:
    return _operands() | {"attn_mask": arrange(torch.randn(1, HEADS, LENGTH, LENGTH))}


def _one_query() -> Operands:
    return _operands(heads=8, length=8192) | {"query": torch.randn(1, 32, 1, WIDTH)}


def _costs(
    share: float = 1, itemsize: int = 4, mask_moves: tuple[int, int] = (0, 0), length: int = LENGTH
) -> list[Cost]:
    """Two products forward and five backward, over the share of the scores that is visible."""
    product = 2 * HEADS * length**2 * WIDTH * share
    tensor = HEADS * length * WIDTH * itemsize
    mask = HEADS * length**2 * 4
    return [Cost(2 * product, 4 * tensor + mask_moves[0] * mask), Cost(7 * product, 12 * tensor + mask_moves[1] * mask)]


def _copy_first(**arguments: Any) -> torch.Tensor:
    return pytorch(**{name: x.contiguous() if torch.is_tensor(x) else x for name, x in arguments.items()})


def _in_float32(**operands: torch.Tensor) -> torch.Tensor:
    return pytorch(**{name: x.float() for name, x in operands.items()}).to(operands["query"].dtype)


def _heads_as_queries(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> torch.Tensor:
    return pytorch(query.view(*key.shape[:2], -1, WIDTH), key, value).view(query.shape)


def _row(
    name: str,
    operands: Callable[[], Operands],
    costs: list[Cost],
    options: dict[str, Any],
    peers: dict[str, Operator],
    **targets: Any,
) -> Row:
    @cache
    def compiled() -> Operator:
        torch.compiler.reset()
        return torch.compile(lambda **arguments: pytorch(**arguments), dynamic=False)

    peers = {"as passed": pytorch, "compiled": lambda **arguments: compiled()(**arguments), **peers}
    bound: dict[str, Operator] = {how: partial(peer, **options) for how, peer in peers.items()}
    return Row(name, operands, partial(ours, **options), bound, costs, **targets)


def _alibi(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return score - _SLOPES[h] * (i - j).abs()


def _documents(b: Any, h: Any, i: Any, j: Any) -> Any:
    return _DOCUMENT[i] == _DOCUMENT[j]


def _flex(name: str, share: float, limit: float, score_mod: Any = None, mask_mod: Any = None) -> Row:
    """FlexAttention has no backward on the CPU, so the peer there is plain attention with the whole mask."""
    i, j, h = torch.arange(LENGTH)[:, None], torch.arange(LENGTH), torch.arange(HEADS)[:, None, None]

    @cache
    def prepared() -> tuple[Any, Any, torch.Tensor]:
        blocks = mask_mod and create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "cpu")
        dense = mask_mod(0, h, i, j) if mask_mod else score_mod(0, 0, h, i, j)[None]
        return torch.compile(flex_attention, dynamic=False), blocks, dense

    def with_dense_mask(**operands: torch.Tensor) -> torch.Tensor:
        return pytorch(**operands, attn_mask=prepared()[2])

    def compiled(**operands: torch.Tensor) -> Any:
        if torch.is_grad_enabled() and operands["query"].requires_grad:
            return with_dense_mask(**operands)
        return prepared()[0](*(x.detach() for x in operands.values()), score_mod, prepared()[1])

    run, peers = (
        partial(anystride.flex_attention, score_mod=score_mod, mask_mod=mask_mod),
        {"dense mask": with_dense_mask, "FlexAttention": compiled},
    )
    return Row(name, _operands, run, peers, _costs(share), 1, limit=Limit(_PLAIN, limit), taxed=False)


_SLOPES, _DOCUMENT = 2 ** -torch.linspace(0.5, 8, HEADS), torch.arange(LENGTH) * 10 // LENGTH
_COPY = {"copied first": _copy_first}
_PLAIN = _row("Plain", _operands, _costs(), {}, {}, speedup=2)

FAMILY = Family(
    rows=[
        _PLAIN,
        _row("Causal", _operands, _costs(share=0.5), {"is_causal": True}, {}, speedup=2),
        _row("Transposed mask", partial(_masked, lambda x: x.mT), _costs(mask_moves=(1, 2)), {}, _COPY, speedup=4),
        _row(
            "Mask with gradient",
            partial(_masked, torch.Tensor.requires_grad_),
            _costs(mask_moves=(1, 3)),
            {},
            {},
            speedup=5,
        ),
        _row(
            "Dropout 0.1",
            _operands,
            _costs(),
            {"dropout_p": 0.1},
            {},
            speedup=8,
            limit=Limit(_PLAIN, 1.5),
            oracle=partial(ours, dropout_p=0.1, backend="reference"),
        ),
        _row("Transposed q, k, v", _transposed, _costs(), {}, _COPY, speedup=2, peer_speedups={"as passed": 6}),
        _flex("ALiBi as a score_mod", 1, 1.15, score_mod=_alibi),
        _flex("Ten documents as a mask_mod", 0.1, 0.2, mask_mod=_documents),
        _row(
            "bfloat16",
            partial(_operands, torch.bfloat16),
            _costs(itemsize=2),
            {},
            {"in float32": _in_float32},
            speedup=1.5,
            limit=Limit(_PLAIN, 1),
        ),
        _row(
            "One query, 8192 keys, 32 heads on 8",
            _one_query,
            [Cost(4 * 32 * 8192 * WIDTH, 2 * 8 * 8192 * WIDTH * 4)],
            {"enable_gqa": True},
            {"heads as queries": _heads_as_queries},
            speedup=1.2,
        ),
        _row(
            "4 heads of length 32",
            partial(_operands, heads=4, length=32),
            [Cost(4 * 4 * 32 * 32 * WIDTH, 4 * 4 * 32 * WIDTH * 4)],
            {},
            {},
            overhead=30e-6,
        ),
    ],
    tenfold=(_PLAIN, lambda: _row("Plain", partial(_operands, length=6476), _costs(length=6476), {}, {})),
    first_call="result = anystride.scaled_dot_product_attention(x, x, x)",
)
