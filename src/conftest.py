"""Collecting doctests imports every module, and those of the GPU back end need Triton."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*/gpu/*"]
