"""Which of PyTorch's calls on a GPU `accelerate` takes: those for which PyTorch has no fused kernel of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from anystride.core import internals, versions
from anystride.core.operands import autocast_type


def reason_to_leave(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
    if function is functional.scaled_dot_product_attention:
        fused = _fuses_attention(*arguments, **keywords)
    elif function is versions.GROUPED_MM:
        fused = _fuses_groups(*arguments, **keywords)
    else:  # Its nested products pad their operands, or raise.
        fused = function not in (torch.bmm, Tensor.bmm)
    return "PyTorch has a kernel for it on this GPU, and ours has not been shown to be faster" if fused else None


def _fuses_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    enable_gqa: bool = False,
    **_: Any,
) -> bool:
    """If not, it forms all the scores."""
    tensors = query, key, value, attn_mask
    if any(x is not None and (x.is_nested or not internals.is_ordinary(x)) for x in tensors):
        return True
    if (dtype := autocast_type("cuda")) and any(x is not None and x.dtype not in (dtype, torch.bool) for x in tensors):
        # It chooses after casting, which we cannot ask about.
        return attn_mask is None or attn_mask.stride()[-1:] == (1,)
    call = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    kernels = cuda.can_use_cudnn_attention, cuda.can_use_flash_attention, cuda.can_use_efficient_attention
    return any([can_use(call) for can_use in kernels])  # noqa: C419


def _fuses_groups(input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> bool:
    """If not, it reads the offsets and loops over the groups, or raises."""
    aligned = all(1 in x.stride()[-2:] and all(n == 1 or n % 8 == 0 for n in x.stride()) for x in (input, mat2))
    plain = {input.dtype, mat2.dtype, out_dtype or input.dtype} == {torch.bfloat16} and bias is None
    return aligned and plain and torch.cuda.get_device_capability(input.device)[0] in (9, 10)
