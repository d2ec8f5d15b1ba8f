"""Collecting doctests imports every module, and some need a package that may be absent."""

import importlib.util

_NEEDS = {"*/gpu/*": "triton", "*/_transformers/*": "transformers", "*/_diffusers.py": "diffusers"}
collect_ignore_glob = [pattern for pattern, package in _NEEDS.items() if not importlib.util.find_spec(package)]
