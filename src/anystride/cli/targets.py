"""The `module:function` that names what to check."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from anystride.testing.calls import Call
from anystride.testing.conditions import same_draws


class WrongCall(Exception):
    """The command cannot check what it was given. The message says why."""


@dataclass(frozen=True)
class Target:
    module: str
    function: str
    folder: str = "."
    """Searched first for the module."""

    @classmethod
    def parse(cls, text: str) -> "Target":
        module, _, function = text.rpartition(":")
        folder = "."
        if module.endswith(".py"):
            path = Path(module)
            if not path.is_file():
                raise WrongCall(f"target names the file {module!r}, which does not exist")
            module, folder = path.stem, str(path.parent)
        if not all(name.isidentifier() for name in (*module.split("."), function)):
            raise WrongCall(
                f"target is {text!r}, but must be module:function or path/to/file.py:function, with Python names"
            )
        return cls(module, function, folder)

    def __str__(self) -> str:
        return f"{self.module}:{self.function}"

    def load(self, seed: int) -> tuple[Call, str]:
        """Run the user's function. Gives its call, and source that defines `fn`, `args` and `kwargs` likewise."""
        sys.path[:0] = [str(Path(self.folder).resolve()), str(Path.cwd())]
        with same_draws(seed=seed):  # Each child process must make the same arguments, even if an import draws them.
            try:
                module = importlib.import_module(self.module)
            except ModuleNotFoundError as error:
                if not f"{self.module}.".startswith(f"{error.name}."):
                    raise
                raise WrongCall(
                    f"target names the module {self.module!r}, which is not in this folder or installed"
                ) from None
            function = getattr(module, self.function, None)
            if not callable(function):
                where = getattr(module, "__file__", None) or self.module
                raise WrongCall(f"target names the function {self.function!r}, but {where} has none of that name")
            torch.manual_seed(seed)
            fn, args, kwargs, unpacking = self._unpack(function())
        lines = ["import sys", f"sys.path.insert(0, {self.folder!r})"] * (self.folder != ".")
        lines += ["import torch", f"import {self.module}", "", f"torch.manual_seed({seed})"]
        lines += [unpacking.format(f"{self.module}.{self.function}()")]
        try:
            return Call(fn, args, kwargs), "\n".join(lines)
        except ValueError as error:
            raise WrongCall(str(error)) from None

    def _unpack(self, made: Any) -> tuple[Any, Any, Any, str]:
        match made:
            case (fn, tuple() | list() as args, dict() as kwargs) if callable(fn):
                return fn, args, kwargs, "fn, args, kwargs = {}"
            case (fn, tuple() | list() as args) if callable(fn):
                return fn, args, {}, "(fn, args), kwargs = {}, dict()"
            case (fn, dict() as kwargs) if callable(fn):
                return fn, (), kwargs, "(fn, kwargs), args = {}, ()"
            case (fn, torch.Tensor(), *_) if callable(fn):
                return fn, made[1:], {}, "(fn, *args), kwargs = {}, dict()"
        got = (
            f"({', '.join(type(x).__name__ for x in made)})" if isinstance(made, tuple) else f"a {type(made).__name__}"
        )
        raise WrongCall(f"{self} returned {got}, but must return (fn, args) or (fn, args, kwargs)")
