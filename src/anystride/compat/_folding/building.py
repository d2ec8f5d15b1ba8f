"""Patching a program's modules as they are built, for programs that build their own models."""

import functools
import importlib
import warnings
from typing import Any

from torch import nn

from anystride.compat._folding.recognising import UNKNOWN, Table
from anystride.compat._patch import patch
from anystride.compat._rows import library_of

_programs: set[str] = set()


def patch_when_built(table: Table) -> None:
    """Each child is patched when it joins one of the program's modules, and a known layer also when it is made."""
    program = table.package.partition(".")[0]
    if program in _programs:
        return
    kinds = [kind for name in table.classes if (kind := _located(name, program))]
    for kind in {x for base in kinds for x in (base, *base.__subclasses__())}:
        kind.__init__ = _then_patched(kind.__init__, kind)
    if not _programs:
        nn.modules.module.register_module_module_registration_hook(_on_registration)
    _programs.add(program)


def _located(name: str, program: str) -> Any:
    """None if this version of the program lacks the class."""
    module, _, last = name.rpartition(".")
    try:
        return getattr(importlib.import_module(module), last, None)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(f"{program}."):
            raise
        return None


def _then_patched(build: Any, kind: type) -> Any:
    @functools.wraps(build)
    def __init__(module: nn.Module, *arguments: Any, **keywords: Any) -> None:
        build(module, *arguments, **keywords)
        if type(module) is kind and patch(module).left.get("") == UNKNOWN:
            warnings.warn(f"{kind.__name__} runs its own code: {UNKNOWN}", stacklevel=1)

    return __init__


def _on_registration(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    if child is not None and library_of(type(parent)) in _programs and library_of(type(child)) not in _programs:
        patch(child)
