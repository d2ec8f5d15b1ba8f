"""Doing a call's checks and planning once for each set of shapes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")

_MOST = 4096
_answers: dict[tuple[Any, ...], Any] = {}


def recall(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """`function(*arguments)`, for a pure function. It runs afresh while compiling, and for symbolic sizes."""
    if torch.compiler.is_compiling():
        return function(*arguments)
    key = (function, *arguments)
    try:
        answer: _Result | None = _answers.get(key)
    except TypeError:  # unhashable
        return function(*arguments)
    if answer is None:
        if len(_answers) >= _MOST:
            _answers.clear()
        answer = _answers[key] = function(*arguments)
    return answer
