"""Modules that stand in for another library's, under its import names."""

import sys
from collections.abc import Mapping
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_versions: dict[str, str] = {}


def _absence(name: str) -> str:
    return f"{name} is not provided by anystride's stand-in for {name.partition('.')[0]}"


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_absence(f"{self.__name__}.{name}"))


class _Metadata(metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._files = {"METADATA": f"Name: {name.replace('_', '-')}\nVersion: {version}\n", "top_level.txt": name}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder:
    @staticmethod
    def find_distributions(context: Any = None) -> list[_Metadata]:
        """Libraries ask for a package's installed version before they use it."""
        wanted = getattr(context, "name", None)
        names = _versions if wanted is None else {wanted.lower().replace("-", "_")} & _versions.keys()
        return [_Metadata(name, _versions[name]) for name in names]

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        """Python looks for a submodule before it gives up on `from package import name`, which lets us say why."""
        if isinstance(sys.modules.get(name.rpartition(".")[0]), _StandIn):
            raise ModuleNotFoundError(_absence(name))  # with no `name`, or `from` would swallow it


def provide(modules: Mapping[str, Mapping[str, Any]], version: str | None = None) -> None:
    """Make these modules importable, with these contents. Each comes after its parent.

    With a version, the first also counts as an installed distribution.
    """
    for name in modules:
        if sys.modules.get(name) is not None and not isinstance(sys.modules[name], _StandIn):
            raise RuntimeError(f"{name} is already imported, but the stand-in is expected to be installed first")
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if version:
        _versions[next(iter(modules))] = version
    for name, contents in modules.items():
        if sys.modules.get(name) is None:
            sys.modules[name] = module = _StandIn(name)
            vars(module).update(contents, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
            parent, _, last = name.rpartition(".")
            if parent and last not in vars(sys.modules[parent]):  # A function may hide the module that it is from.
                setattr(sys.modules[parent], last, module)
