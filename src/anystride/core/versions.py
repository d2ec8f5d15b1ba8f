"""What older releases of PyTorch lack, or have under another name. Each entry goes when its releases do."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

THREADS_IN_C = torch.__version__ >= "2.10"
"""Whether the stable C interface tells the number of threads."""
THREADS_IN_CPP = "?get_num_threads@at@@YAHXZ" if os.name == "nt" else "_ZN2at15get_num_threadsEv"


def cpu_capabilities() -> Mapping[str, Any]:
    """`torch.cpu.get_capabilities`, or before 2.11 those of its entries that can be had."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    cpu: Any = torch._C._cpu
    amx = {"amx_bf16": cpu._is_amx_tile_supported(), "amx_fp16": cpu._is_amx_fp16_supported()}
    return {"l2_cache_size": cpu._L2_cache_size(), **amx}


def size_hint(size: int) -> int:
    """The value that a dynamic size has now, for a choice that is right for any other too. It adds no guard."""
    if not torch.compiler.is_compiling() and not isinstance(size, torch.SymInt):
        return size
    from torch.fx.experimental import symbolic_shapes  # slow to import

    older = getattr(symbolic_shapes, "size_hint", None) or getattr(symbolic_shapes, "hint_int", None)
    hint: int = getattr(symbolic_shapes, "optimization_hint", older)(size)  # type: ignore[misc]
    return hint


# All that follows came in 2.8.
GROUPED_MM: Any = getattr(torch, "_grouped_mm", None)
"""What `torch.nn.functional.grouped_mm` calls. A mode sees only this one."""
EXACT_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
NOT_IN_GRAPHS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
any_requires_grad: Callable[..., bool] = getattr(
    torch._C, "_any_requires_grad", lambda *given: any(isinstance(x, torch.Tensor) and x.requires_grad for x in given)
)
top_saved_tensor_hooks: Callable[[bool], Any] = getattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None
)
