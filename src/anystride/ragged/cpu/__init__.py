"""Ragged operators on the CPU. One small kernel checks and measures the components, and a second does the work."""

from anystride.ragged.cpu.product import product
from anystride.ragged.cpu.softmax import softmax

__all__ = ["product", "softmax"]
