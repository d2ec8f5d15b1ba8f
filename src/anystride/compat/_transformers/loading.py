"""Prepares a model for anystride when it is loaded or switched to it.

transformers checks that a model supports its own implementations, but takes a registered one on trust.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from anystride.compat._transformers.masks import ADDITIVE_MODELS
from anystride.compat._transformers.sparse import keep_minimax_padding
from anystride.compat._transformers.switching import NAME


def check_models_on_loading() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def choose_and_check(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        chosen = choose(model, *arguments, **keywords)
        if chosen == NAME:
            if _fill_class_tables(model) or _is_eager_only(model):
                ADDITIVE_MODELS.update(_model_types(model.config))
            if model.config.model_type.startswith("minimax_m3"):
                keep_minimax_padding()
            if list(model.children()):  # a finished model is being switched. A new one has no layers yet
                _warn_if_unused(model)
        return chosen

    @functools.wraps(finish)
    def finish_and_check(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> None:
        finish(model, *arguments, **keywords)  # type: ignore[no-untyped-call]
        if model.config._attn_implementation == NAME:
            _warn_if_unused(model)

    PreTrainedModel.get_correct_attn_implementation = choose_and_check  # type: ignore[method-assign,assignment]
    PreTrainedModel.post_init = finish_and_check  # type: ignore[method-assign,assignment]


def _is_eager_only(model: PreTrainedModel) -> bool:
    """Such a model would add a boolean mask to its scores, and so hide nothing."""
    fused = model._supports_flash_attn or model._supports_flex_attn
    return not (model._supports_sdpa or (model._supports_attention_backend and fused))


def _model_types(config: Any) -> Iterator[str]:
    """With those of its own parts. A part that is another architecture is checked when it is built."""
    yield config.model_type
    for name in config.sub_configs:
        if type(part := getattr(config, name, None)).__module__ == type(config).__module__:
            yield from _model_types(part)


def _fill_class_tables(model: PreTrainedModel) -> bool:
    """Some models look their layers' class up by the implementation's name. They get the class they have by default.

    Returns whether that is an eager class anywhere. Other parts of such a model, as in SAM and GIT, may still call us.
    """
    stays_eager = False
    for table in _globals_beside(type(model)):
        eager = table.get("eager") if type(table) is dict else None
        if isinstance(eager, type) and issubclass(eager, torch.nn.Module):
            stays_eager |= table.setdefault(NAME, table.get("sdpa", eager)) is eager
    return stays_eager


def _warn_if_unused(model: PreTrainedModel) -> None:
    """Not an error, because the result is right, and this may be one tower of a model whose others do use it."""
    layers = {type(layer) for layer in model.modules()}
    if not any(isinstance(x, AttentionInterface) for layer in layers for x in _globals_beside(layer)):
        warnings.warn(
            f"attn_implementation is {NAME!r}, but it has no effect on {type(model).__name__}, "
            "which has no layer that calls a registered attention function",
            stacklevel=3,
        )


def _globals_beside(layer: type) -> Iterator[Any]:
    """The globals of the files that define this class and its bases, short of those that every model has."""
    for name in {base.__module__ for base in layer.__mro__ if base not in PreTrainedModel.__mro__}:
        yield from list(getattr(sys.modules.get(name), "__dict__", {}).values())
