"""Which of the keywords that reach an attention function can be left unused.

They come from two places. A layer passes its own options, and a model forwards whatever its caller gave it.
"""

import inspect
import re
import warnings
from typing import Any

import torch

# fmt: off
HARMLESS = frozenset({
    # For the model's outputs, loss and cache
    "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "return_dict", "use_cache",
    "output_hidden_states", "output_router_logits", "output_attention_mask", "return_shared_kv_states",
    # Already applied to the query, the key or the mask
    "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "position_embeddings", "cache",
    # Inputs to other parts of the model, which some models hand to every layer
    "input_ids", "inputs_embeds", "encoder_outputs", "decoder_input_ids", "decoder_inputs_embeds",
    "decoder_attention_mask", "decoder_position_ids", "image_sizes", "grid_thw", "image_attention_mask",
    "cross_attention_gate",
    # For FlashAttention, recurrent layers and continuous batching
    "write_index", "logits_indices", "logits_processor_args",
    "max_length_q", "max_length_k", "seq_idx", "deterministic",
})
# fmt: on
_UNSUPPORTED = {"head_mask": "head mask", "block_indices": "block size or padding mask for them"}
_strays: set[tuple[type, str]] = set()  # the layers and keywords that have been excused


def check_unused(layer: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Raise if leaving out one of these keywords could change the result."""
    for name, given in keywords.items():
        if given is None or name in HARMLESS:
            continue
        if name in _UNSUPPORTED:
            raise NotImplementedError(f"{name} is given, but anystride has no {_UNSUPPORTED[name]}: use 'eager'")
        if not _excuse(type(layer), name):
            raise NotImplementedError(
                f"{name} is given to {type(layer).__name__}'s attention and may change its result, "
                "but anystride does not know that keyword: leave it out, or use 'eager'"
            )


# Under `torch.compile` this runs while tracing, and leaves nothing in the graph.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _excuse(layer: type[torch.nn.Module], name: str) -> bool:
    """If the keyword is a caller's stray one, which eager attention would drop too, warn and return True."""
    key = layer, name
    if key not in _strays:
        if not _only_passes_through(layer, name):
            return False
        _strays.add(key)
        warnings.warn(f"{name} is ignored: neither anystride nor {layer.__name__} knows that keyword", stacklevel=2)
    return True


def _only_passes_through(layer: type[torch.nn.Module], name: str) -> bool:
    """Whether the source shows that the layer does not pass this keyword itself, nor its eager attention read it."""
    forwards = [inspect.unwrap(vars(base)["forward"]) for base in layer.__mro__ if "forward" in vars(base)]
    named = re.compile(rf"""\b{re.escape(name)}(=|["'])""")  # as a keyword, or as a key
    try:
        eager = [f.__globals__[x] for f in forwards for x in f.__code__.co_names if "eager_attention" in x]
        if not eager or any(named.search(inspect.getsource(f)) for f in forwards):
            return False
        return not any(_may_read(function, name) for function in eager)
    except (AttributeError, KeyError, OSError, TypeError):  # no source to go by
        return False


def _may_read(function: Any, name: str) -> bool:
    spec = inspect.getfullargspec(inspect.unwrap(function))
    if name in spec.args or name in spec.kwonlyargs or spec.varkw is None:
        return True
    mentions = re.findall(rf"\b{spec.varkw}\b", inspect.getsource(function))
    return len(mentions) > 1  # the signature holds one
