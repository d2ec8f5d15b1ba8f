"""Tensor contractions: einsum and its relatives."""
