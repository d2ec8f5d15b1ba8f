"""FlexAttention: attention whose scores and mask are changed by the caller's own Python."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorchs
from torch.nn.attention.flex_attention import BlockMask

from anystride.attention.api import attend_with_mods
from anystride.attention.mods import INDICES, Leaf, leaves, text_of
from anystride.attention.options import checked_numbers
from anystride.attention.problem import CAPTURED, Mods, Settings, scores_shape
from anystride.attention.statistics import greatest_scores, log_sum_exp
from anystride.core import backends
from anystride.core.layouts import Shape, padded
from anystride.core.operands import autocast_type, check_operands, compute_type, flag, refuse_jit_tracing, result_type
from anystride.expr.graph import Node, apply
from anystride.expr.tracer import Capture, Kind, Traced
from anystride.expr.tracer.values import any_of, untraceable
from anystride.expr.typed import cast, load, whole

_PARTIAL, _FULL = 1, 2  # the states of a block that is not hidden
_REQUEST: Any = getattr(pytorchs, "AuxRequest", ())  # which came in PyTorch 2.9
_LONGEST = 1 << 30


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "pytorchs.AuxRequest | None" = None,
    mask_mod: Callable[..., Any] | None = None,
    backend: str | None = None,
) -> Any:
    """softmax(score_mod(scale · query keyᵀ)) value over the scores that a mask leaves, fused in both directions.

    >>> import anystride, torch
    >>> q, k, v = torch.randn(3, 2, 4, 100, 32)
    >>> table = torch.zeros(4, 100, requires_grad=True)
    >>> out = anystride.flex_attention(
    ...     q, k, v,
    ...     score_mod=lambda score, b, h, i, j: score + table[h, i - j],
    ...     mask_mod=lambda b, h, i, j: j <= i,
    ... )
    >>> out.sum().backward()
    >>> table.grad.shape
    torch.Size([4, 100])

    A drop-in for `torch.nn.attention.flex_attention.flex_attention` that needs no `torch.compile`.

    Args:
        query: (B, Hq, L, E).
        key: (B or 1, H, S, E).
        value: (B or 1, H, S, Ev).
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, on scalar tensors. Tensors that it indexes get gradients.
        block_mask: PyTorch's `BlockMask`.
        scale: The factor on the products. The default is E ** -0.5.
        enable_gqa: Let H divide Hq.
        return_lse: Also return each row's log-sum-exp, (B, Hq, L), which is differentiable.
        kernel_options: Ignored. They tune PyTorch's kernels.
        return_aux: PyTorch's `AuxRequest`, to return an `AuxOutput` too.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, where True attends. Tiles that it hides are skipped.
        backend: "cpu", "triton" or "reference".
    """
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux, mask_mod, backend
    return (torch.compiler.disable(_flex_attention) if torch.compiler.is_compiling() else _flex_attention)(*arguments)


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: "pytorchs.AuxRequest | None",
    mask_mod: Callable[..., Any] | None,
    backend: str | None,
) -> Any:
    refuse_jit_tracing("flex_attention")
    operands = {"query": query, "key": key, "value": value}
    device = check_operands(operands)
    for name, x in operands.items():
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but (batch, heads, length, head_dim) is expected")
    if return_aux is not None and (flag("return_lse", return_lse) or not isinstance(return_aux, _REQUEST)):
        raise ValueError(f"return_aux is {return_aux!r}, but an AuxRequest is expected, and no return_lse beside it")
    dtype = result_type({name: x.dtype for name, x in operands.items()}, autocast_type(device.type))
    grouped, factor = flag("enable_gqa", enable_gqa), checked_numbers(scale, None, 0.0)[0]
    scores = scores_shape(tuple(query.shape), tuple(key.shape), tuple(value.shape), grouped)
    settings = Settings(factor, None, None, None, 0.0, dtype, backends.choose(backend, device), None, grouped)

    mods = trace_mods(scores, compute_type(dtype), device, score_mod, mask_mod, block_mask)
    with_rows = flag("return_lse", return_lse) or return_aux is not None
    result, statistics = attend_with_mods([query, key, value, None, None], settings, mods, None, with_rows)
    if return_aux is not None:
        lse = log_sum_exp(statistics) if return_aux.lse else None
        return result, pytorchs.AuxOutput(lse, greatest_scores(statistics) if return_aux.max_scores else None)
    return (result, log_sum_exp(statistics)) if with_rows else result


def trace_mods(
    scores: Shape,
    dtype: torch.dtype,
    device: torch.device,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
) -> Mods:
    """For scores of this shape, which are computed in this dtype."""
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} is of type {type(function).__name__}, but a function or None is expected")
    if max(scores) > _LONGEST:
        raise ValueError(f"the scores have shape {scores}, but sizes up to {_LONGEST} are expected")
    capture, nodes = Capture(dtype, device), leaves()
    indices = [capture.index(nodes[number], size) for number, size in zip(INDICES, scores, strict=True)]
    score_text = mask_text = ""

    if score_mod is not None:
        score = capture.lift(_called(score_mod, Traced(capture, nodes[Leaf.SCORE], Kind.REAL), *indices), Kind.REAL)
        value = score.as_real()
        score_text = text_of(value, _fault(score, apply("ne", value, -math.inf)))
    masks: list[Any] = [] if mask_mod is None else [_traced_mask(mask_mod, indices)]
    masks += [] if block_mask is None else [_within_blocks(block_mask, scores, indices)]
    if masks:
        mask = masks[0] & masks[1] if len(masks) == 2 else masks[0]
        mask_text = text_of(mask.node, _fault(mask, mask.node))

    if len(capture.tensors) > len(CAPTURED):
        count = len(capture.tensors)
        raise ValueError(f"score_mod and mask_mod capture {count} tensors, but at most {len(CAPTURED)} are expected")
    for tensor in capture.tensors:
        if (own := check_operands({"a captured tensor": tensor})) != device:
            raise ValueError(f"a captured tensor is on {own}, but is expected on {device}, where query is")
    return Mods(score_text, mask_text, tuple(capture.numbers), capture.tensors)


def _called(mod: Callable[..., Any], *arguments: Traced) -> Any:
    try:
        return mod(*map(copy.copy, arguments))  # It may change them in place.
    except RuntimeError as error:
        if Traced.__name__ not in str(error):
            raise
        untraceable("`torch.tensor` or the like on a computed value", "it is a tensor already")


def _fault(result: Traced, visible: Node) -> Node | None:
    """Where the result rests on a fault, or there is one at a score that stays visible."""
    faults, result.capture.faults = any_of(result.capture.faults), []
    return faults if faults is None or faults is result.doubt else any_of([result.doubt, apply("and", faults, visible)])


def _traced_mask(mask_mod: Callable[..., Any], indices: list[Traced]) -> Any:
    mask = indices[0].capture.lift(_called(mask_mod, *indices))
    if mask.kind is not Kind.BOOL:
        raise TypeError(f"mask_mod returns a tensor of dtype {mask.dtype}, but bool is expected")
    return mask


def _within_blocks(block_mask: Any, scores: Shape, indices: list[Traced]) -> Any:
    """As in PyTorch's kernels, a full block is visible and an unlisted one hidden, whatever the function says."""
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask is of type {type(block_mask).__name__}, but a BlockMask or None is expected")
    capture, partial = indices[0].capture, _traced_mask(block_mask.mask_mod, indices)
    if min(block_mask.BLOCK_SIZE) >= _LONGEST:  # PyTorch's way to say that there are no blocks
        return partial
    sizes = [cast(capture.lift(size).node, "int32") for size in block_mask.BLOCK_SIZE]
    blocks = [apply("quotient", index.node, size) for index, size in zip(indices[2:], sizes, strict=True)]
    state = cast(
        load(capture.slot_of(_block_states(block_mask, scores)), [x.node for x in indices[:2]] + blocks), "int32"
    )
    is_partial, is_full = (Traced(capture, apply("eq", state, whole(n, "int32")), Kind.BOOL) for n in (_PARTIAL, _FULL))
    return partial & is_partial | is_full


def _block_states(block_mask: Any, scores: Shape) -> Tensor:
    """A byte for each block: (B or 1, Hq or 1, blocks of queries, blocks of keys)."""
    leading = padded(tuple(block_mask.kv_num_blocks.shape), 3)
    rows, columns = (max(1, -(-n // size)) for n, size in zip(scores[2:], block_mask.BLOCK_SIZE, strict=True))
    fits = len(leading) == 3 and all(n in (1, own) for n, own in zip(leading[:2], scores, strict=False))
    if not fits or tuple(block_mask.seq_lengths) != scores[2:] or (leading[2] < rows and scores[2]):
        raise ValueError(
            f"block_mask has shape {tuple(block_mask.shape)}, but one for the scores' {scores} is expected"
        )
    # Entries past a row's count go to a spare column.
    states: Tensor = block_mask.kv_indices.new_zeros((*leading, columns + 1), dtype=torch.uint8)
    lists = (
        (block_mask.kv_num_blocks, block_mask.kv_indices),
        (block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    )
    for state, (counts, listed) in zip((_PARTIAL, _FULL), lists, strict=True):
        if counts is not None:
            used = torch.arange(listed.shape[-1], device=listed.device) < counts[..., None]
            places = torch.where(used & (listed >= 0) & (listed < columns), listed, columns).long()
            states.scatter_(-1, places.expand(*leading, -1), state)
    return states[..., :columns] if rows <= leading[2] else states.new_zeros(1, 1, 1, 1)
