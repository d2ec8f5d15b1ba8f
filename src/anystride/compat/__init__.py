"""Adapters that put anystride behind other libraries' interfaces."""

import importlib

__all__ = ["install"]

PROGRAMS = {name: f"_folding.{name}" for name in ("boltz", "openfold3", "protenix")}
ADAPTERS = {
    "transformers": "_transformers",
    "cuequivariance_torch": "_cuequivariance",
    "pykeops": "_pykeops",
    "flash_attn": "_flash_attn",
    "xformers": "_xformers",
    **PROGRAMS,
}


def install(name: str) -> None:
    """Make the named library use anystride. Calling it again changes nothing.

    "transformers" makes `attn_implementation="anystride"` and `experts_implementation="anystride"` available
    to its models.
    "cuequivariance_torch" provides that module, with its three pair operators.
    "pykeops" provides that package, for PyTorch and NumPy, and a minimal `keopscore`.
    "flash_attn" and "xformers" provide those packages' attention functions.
    "boltz", "openfold3" and "protenix" apply `patch` to that program's models as they are built.
    """
    if not isinstance(name, str) or name not in ADAPTERS:
        raise ValueError(f"name is {name!r}, but one of {', '.join(map(repr, ADAPTERS))} is expected")
    importlib.import_module(f"{__name__}.{ADAPTERS[name]}").install()
