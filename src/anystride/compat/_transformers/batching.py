"""`generate_batch`, whose layers hand over packed queries and the keys that they have read from the paged cache."""

import functools
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import ContinuousBatchingManager

from anystride import routing
from anystride.attention.options import Options
from anystride.attention.packed import attend_packed
from anystride.compat._transformers.switching import NAME, Switched


def allow_continuous_batching() -> None:
    """transformers takes only its own implementations there, by name."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_unless_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        chosen = model.config._attn_implementation
        if chosen != NAME:
            switch(manager, model, *arguments, **keywords)
        elif isinstance(chosen, Switched) and (model.device.type != "cpu" or model.dtype in routing.calls.SLOWER):
            model.set_attn_implementation(chosen.before)
            switch(manager, model, *arguments, **keywords)
            manager._original_attn_impl = chosen

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_unless_ours  # type: ignore[method-assign,assignment]


def attend_requests(
    query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], options: Options
) -> Tensor:
    """Each request's queries are its newest tokens."""
    operands = {name: x[0].transpose(0, 1) for name, x in (("query", query), ("key", key), ("value", value))}
    result: Tensor = attend_packed(operands, *offsets, None, None, options._replace(is_causal=True, from_end=True))
    return result[None]
