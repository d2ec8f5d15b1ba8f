"""`patch`'s rows for timm."""

from typing import Any

import torch

from anystride.compat import _mlps
from anystride.compat._rebinding import ATTENTION, names_in, rebound
from anystride.compat._rows import library_of, replacing


def attention(module: Any, *arguments: Any, **keywords: Any) -> Any:
    forward = type(module).forward
    return (forward if torch.compiler.is_compiling() else rebound(forward))(module, *arguments, **keywords)


def _attends(module: Any) -> bool:
    return library_of(type(module).forward) == "timm" and ATTENTION in names_in(type(module).forward)


ROWS = [replacing(_attends, attention, "attention"), *_mlps.rows_for("timm")]
