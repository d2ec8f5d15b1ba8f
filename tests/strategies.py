"""Hypothesis strategies that all families share."""

import os

import torch
from hypothesis import strategies as st

from anystride.core.layouts import dense_strides
from anystride.testing.layouts import strided

EXAMPLES = int(os.environ.get("EXAMPLES", 250))


@st.composite
def tensors(draw, shape, dtype):
    """Any order of axes, with gaps, steps, an offset, and some strides of 0."""
    values = torch.rand(shape) > 0.4 if dtype == torch.bool else torch.randn(shape, dtype=dtype)
    room = tuple(size + draw(st.sampled_from([0, 0, 1, 5])) for size in shape)
    step = draw(st.sampled_from([1, 1, 1, 3]))
    dense = dense_strides(room, draw(st.permutations(range(len(shape)))))
    strides = [stride * draw(st.sampled_from([step] * 9 + [0])) for stride in dense]
    tensor = strided(values, strides, draw(st.integers(0, 3)))
    return tensor.requires_grad_(dtype != torch.bool and draw(st.sampled_from([True, True, False])))
