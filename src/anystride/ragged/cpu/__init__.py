"""Ragged operators on the CPU. Components are cut into pieces, which a table lists for one launch."""

from anystride.ragged.cpu.launches import product
from anystride.ragged.cpu.softmax import run as run_softmax

__all__ = ["product", "run_softmax"]
