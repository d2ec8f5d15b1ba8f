"""What we need of PyTorch, beside registering operators, and can reach only through private names."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils import _python_dispatch

EMPTY_STRIDED_CPU: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
in_func_transform = torch._C._are_functorch_transforms_active
outside_dispatch_modes = _python_dispatch._disable_current_modes
outside_func_transforms = torch._C._DisableFuncTorch
"""A context in which `torch.func` wraps no new tensor."""
IN_PROJECTIONS = "_in_projection", "_in_projection_packed"
"""The functions through which multi-head attention calls `linear`."""
REPLICATE = "_replicate_for_data_parallel"
_modules = torch.nn.modules.module


def parameters_of(module: Any) -> dict[str, Any]:
    """A module's own, by name, with None for an absent bias. It is several times faster than `getattr`."""
    parameters: dict[str, Any] = module._parameters
    return parameters


def children_of(module: Any) -> dict[str, Any]:
    children: dict[str, Any] = module._modules
    return children


def has_hooks(module: Any) -> bool:
    """Its own, or those of all modules."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    forward = _modules._global_forward_hooks or _modules._global_forward_pre_hooks
    return bool(own or forward or _modules._global_backward_hooks or _modules._global_backward_pre_hooks)


def overrides_encoder_blocks(layer: Any) -> bool:
    kind, stock = type(layer), torch.nn.TransformerEncoderLayer
    inherited = kind._sa_block is stock._sa_block and kind._ff_block is stock._ff_block
    return not inherited or "_sa_block" in layer.__dict__ or "_ff_block" in layer.__dict__


def function_modes() -> list[Any]:
    modes: list[Any] = torch.overrides._get_current_function_mode_stack()
    return modes


def in_dispatch_mode() -> bool:
    """Such as that of fake tensors, other than while the compiler is tracing."""
    return not torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack() > 0


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A plain tensor or parameter, or what stands for one while PyTorch traces."""
    tracing = torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor
    return type(tensor) in (torch.Tensor, torch.nn.Parameter, *tracing)


@functools.cache
def tensor_offsets() -> tuple[int, int]:
    """Where a Python tensor holds its C++ one, and where that holds its dispatch keys. Both are found by looking."""

    def place(words: Mapping[int, int]) -> int:
        """The first at which each of these objects holds its word. Nothing past it is read."""
        read = ctypes.c_uint64.from_address
        return next(n for n in range(0, 256, 8) if all(read(start + n).value == x for start, x in words.items()))

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        probes = [torch.empty(1, device="cpu"), torch.empty(1, device="meta")]
    keys = {x._cdata: torch._C._dispatch_keys(x).raw_repr() for x in probes}
    return place({id(x): x._cdata for x in probes}), place(keys)


def within_a_custom_forward() -> bool:
    """Nothing else switches forward mode off, but for inference mode."""
    if torch.compiler.is_compiling():
        return False
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@functools.cache
def around_recomputation(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, what non-reentrant checkpointing keeps to run again is `wrap(function)`. It has no hook for that."""
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    original = frame.__init__

    @functools.wraps(original)
    def wrapping(self: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        original(self, wrap(function), *arguments, **keywords)

    frame.__init__ = wrapping
