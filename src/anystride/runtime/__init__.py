"""From a planning function to calls that cost microseconds, whatever their sizes."""

from anystride.runtime.program import Program

__all__ = ["Program"]
