"""Expressions in Triton: `emitter` writes their source, which calls the functions in `support`."""
