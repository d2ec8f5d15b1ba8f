"""Expressions that a kernel evaluates at each of its points.

`graph` builds them, `functions` is the table of elementwise functions, and `algebra` and `derivatives` make expressions
of expressions. Three modules evaluate one: `reference` in PyTorch, `cpu` inside a CPU kernel, and `gpu` inside Triton.
"""
