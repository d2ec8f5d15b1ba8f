"""Adapters that put anystride behind other libraries' interfaces."""

import importlib

__all__ = ["install"]

_ADAPTERS = {
    "transformers": "_transformers",
    "cuequivariance_torch": "_cuequivariance",
    "pykeops": "_pykeops",
    "flash_attn": "_flash_attn",
    "xformers": "_xformers",
}


def install(name: str) -> None:
    """Make the named library use anystride. Calling it again changes nothing.

    "transformers" makes `attn_implementation="anystride"` and `experts_implementation="anystride"` available
    to its models.
    "cuequivariance_torch" provides that module, with its three pair operators.
    "pykeops" provides that package, for PyTorch and NumPy, and a minimal `keopscore`.
    "flash_attn" and "xformers" provide those packages' attention functions.
    """
    if not isinstance(name, str) or name not in _ADAPTERS:
        raise ValueError(f"name is {name!r}, but one of {', '.join(map(repr, _ADAPTERS))} is expected")
    importlib.import_module(f"{__name__}.{_ADAPTERS[name]}").install()
