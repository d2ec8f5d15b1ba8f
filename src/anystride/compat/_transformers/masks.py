"""The mask function, and the masks that it describes without building them.

For an unpadded batch, transformers' own mask function returns None, which may mean "causal" or "every key". The
layer's `is_causal` can disagree with what was asked for, and a model that slices its mask cannot slice None. Ours
returns a `PatternMask` there instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, sdpa_mask

from anystride.core.internals import in_dispatch_mode
from anystride.core.operators import is_jit_tracing

# These read no element. Properties such as `shape` all arrive as `__get__`.
_SHAPE = ("__get__", "__len__", "dim", "size", "numel", "is_floating_point")
# `torch.compile` asks these of each input.
_LAYOUT = ("stride", "storage_offset", "untyped_storage", "is_conj", "is_neg", "is_inference", "_is_view")
# These keep every element. Generation, device maps and checkpointing apply them to whatever they pass on.
_MOVES = ("contiguous", "detach", "to")

# The model types that do arithmetic on their mask as if it were additive. Loading adds any that look like it.
ADDITIVE_MODELS = {"beit", "deepseek_v4"}


class PatternMask(Tensor):
    """A boolean (batch, 1, L, S) mask that takes no memory until something other than our kernel uses it.

    If `causal`, query i sees keys j <= i; otherwise it sees every key. Any tensor operation acts on the dense mask,
    which is built once, so a model may slice it, combine it or write into it.
    """

    causal: bool
    built: Tensor | None

    @staticmethod
    def of(shape: tuple[int, ...], device: torch.device | str, causal: bool) -> "PatternMask":
        mask = torch.ones((), dtype=torch.bool, device=device).expand(shape).as_subclass(PatternMask)
        mask.causal = causal
        mask.built = None
        return mask

    def dense(self) -> Tensor:
        if self.built is None:
            batch, _, queries, keys = self.shape
            visible = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=self.device)
            self.built = (visible.tril() if self.causal else visible).expand(batch, -1, -1, -1)
        return self.built

    def is_intact(self) -> bool:
        """Whether `causal` surely still describes it, since nothing wrote into the dense mask."""
        if self.built is None:
            return True
        counts_writes = not torch.compiler.is_compiling() and not self.built.is_inference()
        return counts_writes and self.built._version == 0

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", None)
        if name in _SHAPE or name in _LAYOUT:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
            # `mT` and `data` are properties too, and need elements. `_base` is only the compiler looking at the layout.
            if not isinstance(result, Tensor) or func == Tensor._base.__get__:  # type: ignore[union-attr]
                return result
        elif name in _MOVES and args and isinstance(args[0], cls) and args[0].built is None:
            mask = args[0]
            moved = func(torch.ones((), dtype=torch.bool, device=mask.device), *args[1:], **kwargs)
            if moved.dtype == torch.bool:
                stays = name != "detach" and moved.device == mask.device and not kwargs.get("copy")
                return mask if stays else cls.of(mask.shape, moved.device, mask.causal)
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    *,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **pattern: Any,
) -> Tensor | None:
    """The boolean (batch, 1, L, S) mask that a model asks for, or eager attention's for the `ADDITIVE_MODELS`.

    The offsets are the positions of the first query and the first key. A caller allows one skip or the other to say
    that its pattern is plainly causal or plainly bidirectional, apart from padding and a window.
    """
    sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
    request = {**sizes, "q_offset": q_offset, "kv_offset": kv_offset, "device": device, **pattern}
    if getattr(pattern.get("config"), "model_type", None) in ADDITIVE_MODELS:
        return eager_mask(**request, allow_is_bidirectional_skip=allow_is_bidirectional_skip)

    if not is_jit_tracing() and not in_dispatch_mode():  # whose tensors cannot be of a class of ours
        causal = allow_is_causal_skip and not allow_is_bidirectional_skip
        mask = sdpa_mask(
            **request, allow_is_causal_skip=causal, allow_is_bidirectional_skip=allow_is_bidirectional_skip
        )
        if mask is not None:
            return mask
        shape = (batch_size, 1, q_length, kv_length)
        earlier_keys = q_offset - kv_offset
        if not causal or earlier_keys >= kv_length - 1:
            return PatternMask.of(shape, device, causal=False)
        if earlier_keys == 0:
            return PatternMask.of(shape, device, causal=True)
    return sdpa_mask(**request, allow_is_causal_skip=False)
