"""Adapters that put anystride behind other libraries' interfaces. They do no arithmetic."""

import importlib

__all__ = ["install"]

_ADAPTERS = {"transformers": "anystride.compat._transformers"}


def install(name: str) -> None:
    """Make the named library use anystride. Calling it again changes nothing.

    "transformers" makes `attn_implementation="anystride"` available to its models.
    """
    if not isinstance(name, str) or name not in _ADAPTERS:
        raise ValueError(f"name is {name!r}, but one of {', '.join(map(repr, _ADAPTERS))} is expected")
    importlib.import_module(_ADAPTERS[name]).install()
