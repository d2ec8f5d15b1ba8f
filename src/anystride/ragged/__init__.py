"""Ragged batches: nested tensors, and packed tensors with offsets. One call covers all components, with no padding."""

from anystride.attention.packed import varlen_attention
from anystride.ragged.nested_products import bmm, matmul
from anystride.ragged.packed_products import grouped_mm, segment_matmul
from anystride.ragged.padding import from_padded, to_padded_tensor
from anystride.ragged.softmax import softmax

__all__ = [
    "bmm",
    "from_padded",
    "grouped_mm",
    "matmul",
    "segment_matmul",
    "softmax",
    "to_padded_tensor",
    "varlen_attention",
]
