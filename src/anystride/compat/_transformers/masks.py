"""The mask function, and the masks that it describes without building them.

For an unpadded batch, transformers' own mask function returns None, which may mean "causal" or "every key". The
layer's `is_causal` can disagree with what was asked for, and a model that slices its mask cannot slice None. Ours
returns a `PatternMask` there instead. It also returns one for windows, chunks, packed sequences and long padded
batches, whose mask function then runs in the kernel as a `mask_mod`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask

from anystride.attention.flex import trace_mods
from anystride.attention.problem import Mods
from anystride.core.internals import in_dispatch_mode
from anystride.core.operators import is_jit_tracing

# These read no element. Properties such as `shape` all arrive as `__get__`.
_SHAPE = ("__get__", "__len__", "dim", "size", "numel", "is_floating_point")
# `torch.compile` asks these of each input.
_LAYOUT = ("stride", "storage_offset", "untyped_storage", "is_conj", "is_neg", "is_inference", "_is_view")
# These keep every element. Generation, device maps and checkpointing apply them to whatever they pass on.
_MOVES = ("contiguous", "detach", "to")

# The model types that do arithmetic on their mask as if it were additive. Loading adds the eager-only ones.
ADDITIVE_MODELS = {"beit", "deepseek_v4"}


_SMALL = 128 * 128  # scores of one sequence, up to which a plain padded mask costs less to build than to describe


class Rule(NamedTuple):
    function: Callable[..., Any]
    """A mask_mod."""
    traced: Mods
    build: Callable[[], Tensor]


class PatternMask(Tensor):
    """A boolean (batch, 1 or heads, L, S) mask that takes no memory until something other than our kernel uses it.

    With no `rule`, query i sees keys j <= i if `causal`, and otherwise every key. Any tensor operation acts on the
    dense mask, which is built once, so a model may slice it, combine it or write into it.
    """

    causal: bool
    rule: Rule | None
    built: Tensor | None

    @staticmethod
    def of(shape: tuple[int, ...], device: torch.device | str, causal: bool, rule: Rule | None = None) -> "PatternMask":
        mask = torch.ones((), dtype=torch.bool, device=device).expand(shape).as_subclass(PatternMask)
        mask.causal, mask.rule = causal, rule
        mask.built = None
        return mask

    def dense(self) -> Tensor:
        if self.built is None and self.rule is not None:
            self.built = self.rule.build()
        if self.built is None:
            batch, _, queries, keys = self.shape
            visible = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=self.device)
            self.built = (visible.tril() if self.causal else visible).expand(batch, -1, -1, -1)
        return self.built

    def is_intact(self) -> bool:
        """Whether it surely is still as described, since nothing wrote into the dense mask."""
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
            if moved.dtype == torch.bool and (mask.rule is None or moved.device == mask.device):
                stays = name != "detach" and moved.device == mask.device and not kwargs.get("copy")
                return mask if stays else cls.of(mask.shape, moved.device, mask.causal, mask.rule)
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
    request: dict[str, Any] = {**sizes, "q_offset": q_offset, "kv_offset": kv_offset, "device": device, **pattern}
    if getattr(pattern.get("config"), "model_type", None) in ADDITIVE_MODELS:
        return eager_mask(**request, allow_is_bidirectional_skip=allow_is_bidirectional_skip)

    if not is_jit_tracing() and not in_dispatch_mode():  # whose tensors cannot be of a class of ours
        causal = allow_is_causal_skip and not allow_is_bidirectional_skip
        skips: dict[str, Any] = {
            "allow_is_causal_skip": causal,
            "allow_is_bidirectional_skip": allow_is_bidirectional_skip,
        }
        shape, plain = (batch_size, 1, q_length, kv_length), any(skips.values()) and pattern.get("local_size") is None
        describes = not torch.compiler.is_compiling() and q_length > 1 and (not plain or q_length * kv_length > _SMALL)
        # Whether a mask is needed does not depend on its function, so one that costs nothing finds that out.
        probe: dict[str, Any] = {"mask_function": lambda b, h, q, kv: kv >= 0, "use_vmap": False} if describes else {}
        if (mask := sdpa_mask(**request | probe, **skips)) is not None:
            return _described(request, shape) if describes else mask
        earlier_keys = q_offset - kv_offset
        if not causal or earlier_keys >= kv_length - 1:
            return PatternMask.of(shape, device, causal=False)
        if earlier_keys == 0:
            return PatternMask.of(shape, device, causal=True)
    return sdpa_mask(**request, allow_is_causal_skip=False)


def _described(request: dict[str, Any], shape: tuple[int, ...]) -> Tensor | None:
    """The dense mask, if its function cannot be traced."""
    # A static cache goes on to advance its offset in place.
    request = {name: x.clone() if isinstance(x, Tensor) else x for name, x in request.items()}
    function = request.get("mask_function", causal_mask_function)
    build = partial(sdpa_mask, **request, allow_is_causal_skip=False)
    padding = prepare_padding_mask(request.get("attention_mask"), shape[3], request["kv_offset"])

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        q_idx, kv_idx = q_idx + request["q_offset"], kv_idx + request["kv_offset"]
        visible = function(b, h * 0, q_idx, kv_idx)
        return visible if padding is None else visible & padding[b, kv_idx]

    try:
        traced = trace_mods(shape, torch.float32, torch.empty(0, device=request["device"]).device, mask_mod=mask_mod)
    except (TypeError, ValueError, IndexError):
        return build()
    return PatternMask.of(shape, request["device"], False, Rule(mask_mod, traced, build))  # type: ignore[arg-type]
