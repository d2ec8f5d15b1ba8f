"""Checks that a model can use anystride, made when it is loaded or switched to it.

transformers checks that a model supports its own implementations, but takes a registered one on trust.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, PreTrainedModel

from anystride.compat._transformers.masks import ADDITIVE_MODELS
from anystride.compat._transformers.switching import NAME


def check_models_on_loading() -> None:
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def choose_and_check(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        chosen = choose(model, *arguments, **keywords)
        if chosen == NAME:
            _refuse_eager_only(model)
            _refuse_in_class_tables(model)
            if not (model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn):
                ADDITIVE_MODELS.add(model.config.model_type)  # it has only ever been run on eager attention's masks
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


def _refuse_eager_only(model: PreTrainedModel) -> None:
    """A model written for eager attention alone would add our boolean masks to its scores, and so hide nothing."""
    if not (model._supports_sdpa or model._supports_attention_backend):
        raise ValueError(
            f"attn_implementation is {NAME!r}, but {type(model).__name__} supports no fused attention: use 'eager'"
        )


def _refuse_in_class_tables(model: PreTrainedModel) -> None:
    """Some models, such as SAM, look their layers' class up by the implementation's name. Give ours a clear error.

    The error waits for the look-up, because other parts of the same model may serve.
    """
    for table in _globals_beside(type(model)):
        eager = table.get("eager") if type(table) is dict else None
        if isinstance(eager, type) and issubclass(eager, torch.nn.Module) and NAME not in table:
            table[NAME] = functools.partial(_refuse_layer, eager.__name__, tuple(table))


def _refuse_layer(layer: str, known: tuple[str, ...], /, *arguments: Any, **keywords: Any) -> NoReturn:
    raise ValueError(
        f"attn_implementation is {NAME!r}, but {layer} takes no registered attention: "
        f"use {' or '.join(map(repr, known))} for the model, or for the sub-config that holds this layer"
    )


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
