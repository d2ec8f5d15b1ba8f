"""Benchmarks: `python -m benchmarks [FAMILY]`."""
