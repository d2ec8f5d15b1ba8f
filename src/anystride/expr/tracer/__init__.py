"""Tracing ordinary Python on tensors into typed expressions.

The function is run on `Traced` values, which stand for scalar tensors. The tensors and the numbers that it meets become
arguments of the expression and not parts of it. It is traced again on every call, so nothing that it captured is stale.
"""

from anystride.expr.tracer import functions as functions  # which gives `Traced` its operators
from anystride.expr.tracer.values import Capture, Kind, Traced

__all__ = ["Capture", "Kind", "Traced"]
